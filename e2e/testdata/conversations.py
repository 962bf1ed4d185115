"""Holds several conversations with the official OpenAI client, and prints a record of each turn.

Usage: conversations.py ROUTER_URL ADMIN_URL
"""

import json
import random
import sys
import time
import urllib.request

import openai

CONVERSATIONS, TURNS = 5, 3
WORDS = "river stone garden window letter market winter candle bridge forest engine harbor".split()

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none", max_retries=0)
model = client.models.list().data[0].id
rng = random.Random(1)


def text(words):
    return " ".join(rng.choices(WORDS, k=words))


def explain(messages):
    body = json.dumps({"model": model, "messages": messages}).encode()
    with urllib.request.urlopen(sys.argv[2] + "/explain", body) as reply:
        return json.load(reply)


def take_turn(messages):
    explained = explain(messages)
    start, ttft, answer = time.monotonic(), None, ""
    raw = client.chat.completions.with_raw_response.create(
        model=model,
        messages=messages,
        max_tokens=8,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    for chunk in raw.parse():
        ttft = ttft or time.monotonic() - start
        answer += "".join(choice.delta.content or "" for choice in chunk.choices)
    messages.append({"role": "assistant", "content": answer})
    worker = raw.headers["X-Stoker-Worker"]
    return {
        "worker": worker,
        "ttft": ttft,
        "counted": explained["prompt_tokens"],
        "confirmed": next(w["cached_tokens"]["device"] for w in explained["workers"] if w["id"] == worker),
        "prompt": chunk.usage.prompt_tokens,
        "cached": chunk.usage.prompt_tokens_details.cached_tokens,
    }


histories = [[] for _ in range(CONVERSATIONS)]
records = []
for turn in range(TURNS):
    for conversation in rng.sample(range(CONVERSATIONS), CONVERSATIONS):
        histories[conversation].append({"role": "user", "content": text(30 if turn else 600) + ". Go on."})
        records.append({"conversation": conversation, "turn": turn, **take_turn(histories[conversation])})
print(json.dumps(records))
