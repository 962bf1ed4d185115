"""Sends a long request and its sequel on each API, and prints what became of the sequel.

Usage: apis.py ROUTER_URL
"""

import json
import sys

import anthropic
import openai

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none", max_retries=0)
claude = anthropic.Anthropic(base_url=sys.argv[1], api_key="none", max_retries=0)
model = client.models.list().data[0].id


def turns(text, more):
    messages = [{"role": "user", "content": text}]
    return messages + [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}] * more


def completion(text, more):
    raw = client.completions.with_raw_response.create(model=model, prompt=text + " and" * more, max_tokens=2)
    return raw, raw.parse().usage.prompt_tokens_details.cached_tokens


def salted_chat(text, more):
    raw = client.chat.completions.with_raw_response.create(
        model=model, messages=turns(text, more), max_tokens=2, extra_body={"cache_salt": "tenant-a"}
    )
    return raw, raw.parse().usage.prompt_tokens_details.cached_tokens


def response(text, more):
    raw = client.responses.with_raw_response.create(model=model, input=turns(text, more), max_output_tokens=2)
    return raw, raw.parse().usage.input_tokens_details.cached_tokens


def message(text, more):
    raw = claude.messages.with_raw_response.create(model=model, messages=turns(text, more), max_tokens=2)
    return raw, raw.parse().usage.cache_read_input_tokens


records = {}
for send in completion, salted_chat, response, message:
    text = send.__name__ + " one two three four" * 50
    first, _ = send(text, 0)
    second, cached = send(text, 1)
    records[send.__name__] = {
        "stuck": first.headers["X-Stoker-Worker"] == second.headers["X-Stoker-Worker"],
        "predicted": int(second.headers["X-Stoker-Predicted-Tokens"]),
        "cached": cached,
    }

# Only the engine that made a response can continue it.
previous = client.responses.create(model=model, input="Hello.", max_output_tokens=2)
for _ in range(3):
    previous = client.responses.create(
        model=model, input="Again.", previous_response_id=previous.id, max_output_tokens=2
    )
assert client.responses.retrieve(previous.id).id == previous.id
print(json.dumps(records))
