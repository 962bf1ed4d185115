"""Prints what vLLM's own request handling makes of requests, for each model folder given.

No engine starts: only the validators, adapters and renderer run. Reads a JSON
list of [api, body]. Writes one list for each folder, of {"text", "ids"}, or
null where vLLM refuses.
"""

import copy
import json
import sys
from types import SimpleNamespace
from typing import Any

from transformers import AutoTokenizer
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_input_messages, construct_tool_dicts
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import _detect_content_format, safe_apply_chat_template

CONFIG = SimpleNamespace(
    max_model_len=100_000,
    multimodal_config=None,
    enable_prompt_embeds=False,
    is_multimodal_model=False,
)


def render(tokenizer: Any, request: Any) -> str:
    if isinstance(request, ResponsesRequest):
        messages = construct_input_messages(
            request_instructions=request.instructions, request_input=request.input
        )
        tools = construct_tool_dicts(request.tools, request.tool_choice)
    else:
        messages = request.messages
        tools = None if request.tools is None else [tool.model_dump() for tool in request.tools]
    template = tokenizer.chat_template
    params = request.build_chat_params(template, "auto").with_defaults({"tools": tools, "tokenize": False})
    conversation, _, _ = parse_chat_messages(
        messages, CONFIG, _detect_content_format(template, default="string")
    )
    return str(
        safe_apply_chat_template(CONFIG, tokenizer, conversation, **params.get_apply_chat_template_kwargs())
    )


def apply(tokenizer: Any, api: str, body: dict[str, Any]) -> dict[str, Any] | None:
    body = {"model": "m", **copy.deepcopy(body)}
    if api == "messages":
        merge = AnthropicServingMessages._detect_merge_inline_system(tokenizer.chat_template)
        request = AnthropicServingMessages.to_chat_completion_request(
            AnthropicMessagesRequest(**body), merge_inline_system=merge
        )
    else:
        request = {
            "chat": ChatCompletionRequest,
            "completions": CompletionRequest,
            "responses": ResponsesRequest,
        }[api](**body)
    if api == "completions":
        text = request.prompt if isinstance(request.prompt, str) else request.prompt[0]
    else:
        try:
            text = render(tokenizer, request)
        except Exception as error:
            print(api, repr(error), file=sys.stderr)
            return None
    params = request.build_tok_params(CONFIG)
    ids = tokenizer.encode(text, **params.get_encode_kwargs())
    return {"text": text, "ids": params._token_truncation(tokenizer, ids)}


cases = json.load(sys.stdin)
tokenizers = (AutoTokenizer.from_pretrained(folder, truncation_side="left") for folder in sys.argv[1:])
results = [[apply(tokenizer, api, body) for api, body in cases] for tokenizer in tokenizers]
print("\n" + json.dumps(results))
