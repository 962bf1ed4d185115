"""Calls an engine's own routes that generate, at the engine and through the router.

Usage: generate.py ROUTER_URL ENGINE_URL KEY
"""

import json
import sys
import time
import urllib.request

ROUTER, ENGINE, KEY = sys.argv[1:]


def call(url, body=None):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + KEY}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        text = reply.read().decode()
    if not text.startswith("data:"):
        return json.loads(text), reply.headers
    *events, last = [line[6:] for line in text.splitlines() if line]
    assert last == "[DONE]", text
    return [json.loads(event) for event in events], reply.headers


def check_cache(path, body, cached):
    """A prompt that comes again is expected where it is, and is found there."""
    call(ROUTER + path, body)
    time.sleep(1)
    reply, headers = call(ROUTER + path, body)
    predicted = int(headers["X-Stoker-Predicted-Tokens"])
    assert predicted == cached(reply) >= 64, (predicted, reply)


def vllm(url):
    path = "/inference/v1/generate"
    body = {"token_ids": IDS, "sampling_params": {"max_tokens": 4, "temperature": 0}}
    if url == ROUTER:
        check_cache(path, body, lambda r: r["usage"]["prompt_tokens_details"]["cached_tokens"])
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    greedy = {"max_tokens": 3, "temperature": 0}
    events = call(url + path, body | {"stream": True})[0]
    batch = call(url + "/v1/chat/completions/batch", greedy | {"messages": chats})[0]
    biased = greedy | {"prompt": "Hello", "logit_bias": {"28": float("-inf")}}
    return {
        "whole": call(url + path, body)[0]["choices"][0]["token_ids"],
        "stream": [token for event in events for token in event["choices"][0]["token_ids"]],
        "batch": [choice["message"]["content"] for choice in batch["choices"]],
        "infinity": call(url + "/v1/completions", biased)[0]["choices"][0]["text"],
    }


def sglang(url):
    greedy = {"sampling_params": {"max_new_tokens": 4, "temperature": 0}}
    if url == ROUTER:
        for prompt in {"input_ids": IDS}, {"text": "The river runs past the old mill. " * 11 + "So"}:
            check_cache("/generate", greedy | prompt, lambda r: r["meta_info"]["cached_tokens"])

    def generate(**fields):
        return call(url + "/generate", greedy | fields)[0]

    events = generate(text=TEXTS, stream=True)
    return {
        "whole": generate(input_ids=IDS)["output_ids"],
        "stream": generate(text=TEXTS[0], stream=True)[-1]["text"],
        "batch": [reply["text"] for reply in generate(text=TEXTS)],
        "batch stream": sorted({event["index"]: event["text"] for event in events}.items()),
    }


IDS, TEXTS = list(range(1000, 1070)), ["A cat sleeps on", "Stocks fell as"]
routes = {"vllm": vllm, "sglang": sglang}[call(ENGINE + "/v1/models")[0]["data"][0]["owned_by"]]
got = {"routed": routes(ROUTER), "direct": routes(ENGINE)}
print(json.dumps({way: {k: json.dumps(v) for k, v in calls.items()} for way, calls in got.items()}))
