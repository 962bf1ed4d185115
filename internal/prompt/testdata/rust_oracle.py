"""Answers with the ids from `vllm-rs render`, the Rust front end with no engine behind it."""

import asyncio
import importlib.metadata
import socket
import subprocess

import oracle

# isort: split
import httpx


async def render(folder: str, flags: list[str], requests: list[list[str]]) -> list[oracle.Answer]:
    # Without a parser it refuses tools. It would also guess parsers from the folder's name.
    if "--tool-call-parser" not in flags:
        flags = [*flags, "--tool-call-parser", "hermes", "--reasoning-parser", "none"]
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    program = str(importlib.metadata.distribution("vllm").locate_file("vllm/vllm-rs"))
    address = ["--host", "127.0.0.1", "--port", str(port)]
    sizes = ["--max-model-len", "1000000", "--language-model-only"]
    command = [program, "render", folder, *address, "--served-model-name", "m", *sizes, *flags]
    answers: list[oracle.Answer] = []
    headers = {"content-type": "application/json"}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60) as client:
        with subprocess.Popen(command) as server:
            try:
                while len(answers) < len(requests) and server.poll() is None:
                    route, body = requests[len(answers)]
                    try:
                        response = await client.post(route + "/render", content=body)
                    except httpx.ConnectError:  # It is still starting.
                        await asyncio.sleep(0.5)
                        continue
                    if response.is_success:
                        result = response.json()
                        answers.append(
                            {"ids": (result[0] if isinstance(result, list) else result)["token_ids"]}
                        )
                    else:
                        answers.append({"error": response.text})
            finally:
                server.kill()
    return answers


oracle.serve(render)
