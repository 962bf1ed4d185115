"""Asks for greedy replies with the official clients, and says what they make of each.

It reads a request from each line of its input, and answers with a line.
"""

import json
import sys

import anthropic
import openai

MODEL, TOKENS = "smol", 12
PROMPT = (
    "A lighthouse keeper lived alone on a rock, far from any town or harbour. " * 4
    + "One stormy night he saw"
)
ASK = [{"role": "user", "content": PROMPT}]


def chunks(create, stream, text, **args):
    if stream:
        args["stream_options"] = {"include_usage": True}
    raw = create(stream=stream, temperature=0, max_tokens=TOKENS, **args)
    parts = list(raw.parse()) if stream else [raw.parse()]
    choices = [choice for part in parts for choice in part.choices]
    (usage,) = [part.usage for part in parts if part.usage]
    assert len({part.id for part in parts}) == 1
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return raw.headers, {
        "text": "".join(text(choice) or "" for choice in choices),
        "finish": "".join(choice.finish_reason or "" for choice in choices),
        "input": usage.prompt_tokens,
        "output": usage.completion_tokens,
        "cached": getattr(usage.prompt_tokens_details, "cached_tokens", 0),
        "written": getattr(usage.prompt_tokens_details, "created_cache_tokens", 0),
    }


def chat(client, stream, **args):
    def text(choice):
        return (choice.delta if stream else choice.message).content

    return chunks(client.chat.completions.with_raw_response.create, stream, text, messages=ASK, **args)


def completions(client, stream, **args):
    return chunks(
        client.completions.with_raw_response.create, stream, lambda c: c.text, prompt=PROMPT, **args
    )


def responses(client, stream, **args):
    raw = client.responses.with_raw_response.create(
        input=ASK, temperature=0, max_output_tokens=TOKENS, stream=stream, **args
    )
    reply = raw.parse()
    if stream:
        events = list(reply)
        reply = events[-1].response
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == reply.output_text
    return raw.headers, {
        "text": reply.output_text,
        "finish": reply.status,
        "input": reply.usage.input_tokens,
        "output": reply.usage.output_tokens,
        "cached": reply.usage.input_tokens_details.cached_tokens,
        "written": getattr(reply.usage.input_tokens_details, "cache_write_tokens", 0),
    }


def messages(client, stream, extra_body, **args):
    args |= {"messages": ASK, "max_tokens": TOKENS, "extra_body": extra_body | {"temperature": 0}}
    if stream:
        with client.messages.stream(**args) as events:
            headers, reply = events.response.headers, events.get_final_message()
    else:
        raw = client.messages.with_raw_response.create(**args)
        headers, reply = raw.headers, raw.parse()
    usage = reply.usage
    cached, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    return headers, {
        "text": "".join(block.text for block in reply.content),
        "finish": reply.stop_reason,
        "input": usage.input_tokens + cached + written,
        "output": usage.output_tokens,
        "cached": cached,
        "written": written,
    }


def answer(url, api, stream, body, headers):
    make, base = (anthropic.Anthropic, url) if api == "messages" else (openai.OpenAI, url + "/v1")
    try:
        with make(base_url=base, api_key="none", max_retries=0, timeout=180) as client:
            got, reply = globals()[api](client, stream, model=MODEL, extra_body=body, extra_headers=headers)
    except (openai.APIError, anthropic.APIError) as error:
        return {
            "error": repr(error),
            "status": getattr(error, "status_code", 0),
            "json": isinstance(error.body, dict),
        }
    except Exception as error:  # A reply that is not what its API promises.
        return {"error": repr(error)}
    return reply | {"worker": got.get("X-Stoker-Worker"), "prefiller": got.get("X-Stoker-Prefill-Worker")}


for line in sys.stdin:
    print(json.dumps(answer(**json.loads(line))), flush=True)
