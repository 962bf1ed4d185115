"""The part that the engines' oracles share.

Each line of input is a job: a model's folder, the engine's flags and
environment, and requests as [route, body]. Each line of output has {"ids"} or
{"error"} for every request, or is empty if the engine does not start.
"""

import asyncio
import json
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from typing import Any
from unittest import mock

import httpx

Answer = dict[str, Any]
Handler = Callable[[str, list[str], list[list[str]]], Awaitable[list[Answer]]]

# Engines log to standard output, so import this module before theirs.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def client(app: Any) -> httpx.AsyncClient:
    """Returns a client that calls an application in this process."""
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    headers = {"content-type": "application/json"}
    return httpx.AsyncClient(transport=transport, base_url="http://engine", headers=headers)


def serve(handler: Handler) -> None:
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            job = json.loads(line)
            with mock.patch.dict(os.environ, job.get("env", {})):
                try:
                    result = runner.run(handler(job["folder"], job["flags"], job["requests"]))
                except (Exception, SystemExit):
                    traceback.print_exc()
                    result = []
            print(json.dumps(result), file=answers, flush=True)
    os._exit(0)  # An engine's threads may never end.
