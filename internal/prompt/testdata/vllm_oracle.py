"""Answers with the ids from `vllm launch render`, whose application is called without a socket."""

from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import oracle

# isort: split
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.cli.launch import make_arg_parser
from vllm.entrypoints.launchers.render import entry
from vllm.utils.argparse_utils import FlexibleArgumentParser


async def serving_conversion(renderer: Any) -> Any:
    """Makes 0.32's render route choose the effort for disabled thinking as /v1/messages does."""
    if not hasattr(AnthropicServingMessages, "_probe_disabled_thinking_effort"):
        return nullcontext()
    serving = object.__new__(AnthropicServingMessages)
    serving.online_renderer, serving.model_config = renderer, renderer.model_config
    effort = await serving._probe_disabled_thinking_effort()
    convert = partial(AnthropicServingMessages.to_chat_completion_request, disabled_thinking_effort=effort)
    return mock.patch.object(AnthropicServingMessages, "to_chat_completion_request", convert)


def answer(response: Any) -> oracle.Answer:
    if not response.is_success:
        return {"error": response.text}
    result = response.json()
    return {"ids": (result[0] if isinstance(result, list) else result)["token_ids"]}


async def render(folder: str, flags: list[str], requests: list[list[str]]) -> list[oracle.Answer]:
    if "--tool-call-parser" not in flags:  # Without one, vLLM refuses tools.
        flags = [*flags, "--tool-call-parser", "pythonic"]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(
        ["--model", folder, "--served-model-name", "m", "--enable-auto-tool-choice", *flags]
    )
    answers: list[oracle.Answer] = []

    async def ask(app: Any) -> None:
        with await serving_conversion(app.state.online_renderer):
            async with oracle.client(app) as client:
                answers.extend(
                    [answer(await client.post(route + "/render", content=body)) for route, body in requests]
                )

    async def serve_http(app: Any, **_: Any) -> Any:
        return ask(app)

    with mock.patch.multiple(entry, serve_http=serve_http, setup_server=lambda *_, **__: ("", mock.Mock())):
        await entry.run_launch_fastapi(args)
    return answers


oracle.serve(render)
