"""Answers with the ids that SGLang's HTTP server would hand its scheduler.

The application is called without a socket, and no scheduler starts.
"""

import os
from collections.abc import AsyncIterator
from typing import Any
from unittest import mock

import oracle

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"

from sglang.srt.entrypoints import engine, http_server
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.server_args import prepare_server_args

FLAGS = ["--served-model-name", "m", "--device", "cpu", "--attention-backend", "torch_native"]


class Catcher(TokenizerManager):
    """Keeps a request's ids, and goes no further."""

    caught: list[int] | None = None

    def init_ipc_channels(self, port_args: Any) -> None:
        self.tokenizer_ipc_name = None

    def init_metric_collector_watchdog(self) -> None:
        pass

    def _create_tokenized_object(self, obj: Any, text: Any, ids: list[int], *_: Any, **__: Any) -> None:
        self.caught = list(ids)

    async def generate_request(self, obj: Any, request: Any = None) -> AsyncIterator[None]:
        obj.normalize_batch_and_arguments()
        await self._tokenize_one_request(obj if obj.is_single else obj[0])
        raise ValueError("caught")
        yield


async def render(folder: str, flags: list[str], requests: list[list[str]]) -> list[oracle.Answer]:
    args = prepare_server_args(["--model-path", folder, *FLAGS, *flags])
    args.resolve_once()
    engine.resolve_auto_parsers(args)
    engine.publish(args, role="tokenizer")
    manager, templates = engine.init_tokenizer_manager(args, mock.Mock(), Catcher)
    manager.max_req_len = manager.max_req_input_len = manager.model_config.context_len
    http_server.set_global_state(http_server._GlobalState(manager, templates, {}))
    app = http_server.app
    app.is_single_tokenizer_mode, app.server_args, app.warmup_thread_kwargs = True, args, {}
    answers: list[oracle.Answer] = []
    with mock.patch.object(http_server, "_wait_and_warmup"):
        async with http_server.lifespan(app), oracle.client(app) as client:
            for route, body in requests:
                manager.caught = None
                response = await client.post(route, content=body)
                answers.append(
                    {"error": response.text} if manager.caught is None else {"ids": manager.caught}
                )
    return answers


oracle.serve(render)
