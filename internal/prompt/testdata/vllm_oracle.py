"""Answers with the ids from `vllm launch render`, whose application is called without a socket."""

from typing import Any
from unittest import mock

import oracle

# isort: split
import httpx
from vllm.entrypoints.cli.launch import make_arg_parser
from vllm.entrypoints.launchers.render import entry
from vllm.utils.argparse_utils import FlexibleArgumentParser


async def render(folder: str, flags: list[str], requests: list[list[str]]) -> list[oracle.Answer]:
    if "--tool-call-parser" not in flags:  # Without one, vLLM refuses tools.
        flags = [*flags, "--tool-call-parser", "pythonic"]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(
        ["--model", folder, "--served-model-name", "m", "--enable-auto-tool-choice", *flags]
    )
    answers: list[oracle.Answer] = []

    async def ask(app: Any) -> None:
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        headers = {"content-type": "application/json"}
        async with httpx.AsyncClient(transport=transport, base_url="http://engine", headers=headers) as client:
            for route, body in requests:
                response = await client.post(route + "/render", content=body)
                if response.is_success:
                    result = response.json()
                    answers.append({"ids": (result[0] if isinstance(result, list) else result)["token_ids"]})
                else:
                    answers.append({"error": response.text})

    async def serve_http(app: Any, **_: Any) -> Any:
        return ask(app)

    with mock.patch.multiple(entry, serve_http=serve_http, setup_server=lambda *_, **__: ("", mock.Mock())):
        await entry.run_launch_fastapi(args)
    return answers


oracle.serve(render)
