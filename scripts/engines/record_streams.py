"""Records what real engines stream from the scripted models: record_streams.py [ENGINE-MODEL...].

It needs `scripts/e2e-deps.sh sglang scripted`. Each stream is saved as it came, beside its request.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"
OUTPUT = ROOT / "internal/proxy/dialect/testdata"

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TIKTOKEN_ENCODINGS_BASE": str(CACHE / "models/gptoss/harmony"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
}
COMMANDS = {
    "vllm": "vllm serve {} --max-model-len=4096 --enforce-eager --block-size=32 --enable-prefix-caching"
    " --kv-cache-memory-bytes=200000000 --gpu-memory-utilization=0.1 --enable-prompt-tokens-details"
    " --enable-auto-tool-choice",
    "sglang": "python -m sglang.launch_server --model-path={} --device=cpu --attention-backend=torch_native"
    " --sampling-backend=pytorch --grammar-backend=none --disable-overlap-schedule --sleep-on-idle"
    " --skip-server-warmup --page-size=16 --max-total-tokens=16384 --context-length=4096"
    " --max-running-requests=8 --enable-cache-report",
}
EVERY = "chat chat-usage completions messages responses responses-custom"
# Each pairing has its engine's flags and the streams to record.
PAIRINGS = {
    "vllm-qwen3": ("--reasoning-parser=qwen3 --tool-call-parser=hermes", EVERY),
    "sglang-qwen3": ("--reasoning-parser=qwen3 --tool-call-parser=qwen", EVERY),
    "vllm-gptoss": (
        "--reasoning-parser=openai_gptoss --tool-call-parser=openai --dtype=bfloat16",
        "chat-usage messages responses",
    ),
    "vllm-deepseek": (
        "--reasoning-parser=deepseek_v3 --tool-call-parser=deepseek_v32 --tokenizer-mode=deepseek_v32"
        ' --default-chat-template-kwargs={"thinking":true}',
        "chat-usage",
    ),
}

SYSTEM = "You are a careful assistant."
QUESTION = "Will it rain in Zürich? Save the answer."
PARAMETERS = {
    "weather__forecast": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "apply_patch": {"input": {"type": "string"}},
}


def requests(pairing: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """Returns the route and the body of each kind of stream."""
    engine, model = pairing.split("-")
    common = {"model": model, "stream": True, "temperature": 0}
    user = {"role": "user", "content": QUESTION}
    functions: list[dict[str, Any]] = [
        {"name": name, "description": "A tool.", "parameters": {"type": "object", "properties": properties}}
        for name, properties in PARAMETERS.items()
    ]
    usage = {"stream_options": {"include_usage": True}}
    chat = common | {
        "max_tokens": 400,
        "messages": [{"role": "system", "content": SYSTEM}, user],
        "tools": [{"type": "function", "function": function} for function in functions],
    }
    prompt = "<|im_start|>user\nAnswer briefly.<|im_end|>\n<|im_start|>assistant\n"
    messages = common | {
        "max_tokens": 400,
        "system": SYSTEM,
        "messages": [user],
        "tools": [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ],
    }
    flat = [{"type": "function"} | function for function in functions]
    responses = common | {"max_output_tokens": 400, "instructions": SYSTEM, "input": [user], "store": False}
    namespace = {"type": "namespace", "name": "weather", "description": "Weather."}
    unusual = [
        # SGLang leaves a namespace's tools out of the prompt.
        flat[0] if engine == "sglang" else namespace | {"tools": [flat[0] | {"name": "forecast"}]},
        {"type": "custom", "name": "apply_patch", "description": "A tool."},
    ]
    return {
        "chat": ("chat/completions", chat),
        "chat-usage": ("chat/completions", chat | usage),
        "completions": ("completions", common | usage | {"max_tokens": 400, "prompt": prompt}),
        "messages": ("messages", messages),
        "responses": ("responses", responses | {"tools": flat}),
        "responses-custom": ("responses", responses | {"tools": unusual}),
    }


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=60).close()
    except OSError:
        return False
    return True


@contextmanager
def serve(pairing: str) -> Iterator[str]:
    """Runs an engine, and gives its URL once it is ready."""
    engine, model = pairing.split("-")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    program, *arguments = COMMANDS[engine].format(model).split()
    arguments += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", *PAIRINGS[pairing][0].split()]
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}
        process = subprocess.Popen(
            [str(CACHE / engine / "bin" / program), *arguments],
            cwd=CACHE / "scripted",  # The model's name is then no more than its folder's.
            env=os.environ | ENVIRONMENT | rendezvous,
            start_new_session=True,
        )
        try:
            url = f"http://127.0.0.1:{port}"
            while not is_healthy(url):
                if process.poll() is not None:
                    sys.exit(f"{pairing} ended before it was ready")
                time.sleep(1)
            yield url
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def record(pairing: str, url: str) -> None:
    for kind in PAIRINGS[pairing][1].split():
        route, body = requests(pairing)[kind]
        text = (json.dumps(body, ensure_ascii=False) + "\n").encode()
        request = urllib.request.Request(f"{url}/v1/{route}", text, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as reply:
            (OUTPUT / f"{pairing}-{kind}.sse").write_bytes(reply.read())
        (OUTPUT / f"{pairing}-{kind}.json").write_bytes(text)


if __name__ == "__main__":
    OUTPUT.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or PAIRINGS:
        with serve(name) as address:
            record(name, address)
