"""Holds several conversations with an official client, and prints a record of each turn.

Usage: conversations.py ROUTER_URL ADMIN_URL chat|messages
"""

import json
import random
import sys
import time
import urllib.request

import anthropic
import openai

CONVERSATIONS, TURNS = 5, 3
WORDS = "river stone garden window letter market winter candle bridge forest engine harbor".split()
# Claude Code's system prompt has several blocks, and starts with this line.
SYSTEM = [
    {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli;"},
    {"type": "text", "text": "Be brief."},
]

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none", max_retries=0)
claude = anthropic.Anthropic(base_url=sys.argv[1], api_key="none", max_retries=0)
model = client.models.list().data[0].id
rng = random.Random(1)


def text(words):
    return " ".join(rng.choices(WORDS, k=words))


def chat(body):
    raw = client.chat.completions.with_raw_response.create(
        **body, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    first, answer = None, ""
    for chunk in raw.parse():
        first = first or time.monotonic()
        answer += "".join(choice.delta.content or "" for choice in chunk.choices)
    details = chunk.usage.prompt_tokens_details
    return raw, first, answer, chunk.usage.prompt_tokens, details.cached_tokens if details else 0


def message(body):
    raw = claude.messages.with_raw_response.create(**body, stream=True)
    first, answer, fresh, cached = None, "", 0, 0
    for event in raw.parse():
        if event.type == "content_block_delta":
            first = first or time.monotonic()
            answer += event.delta.text
        elif event.type in ("message_start", "message_delta"):
            usage = event.message.usage if event.type == "message_start" else event.usage
            computed = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
            fresh, cached = computed or fresh, usage.cache_read_input_tokens or cached
    return raw, first or time.monotonic(), answer, fresh + cached, cached


def take_turn(messages):
    send, fields = {"chat": (chat, {}), "messages": (message, {"system": SYSTEM})}[sys.argv[3]]
    body = {"model": model, "messages": messages, "max_tokens": 8, **fields}
    with urllib.request.urlopen(sys.argv[2] + "/explain", json.dumps(body).encode()) as reply:
        explained = json.load(reply)
    start = time.monotonic()
    raw, first, answer, prompt, cached = send(body)
    messages.append({"role": "assistant", "content": answer or "Yes."})
    worker = raw.headers["X-Stoker-Worker"]
    return {
        "worker": worker,
        "ttft": first - start,
        "counted": explained["prompt_tokens"],
        "confirmed": next(w["cached_tokens"]["device"] for w in explained["workers"] if w["id"] == worker),
        "prompt": prompt,
        "cached": cached,
    }


histories = [[] for _ in range(CONVERSATIONS)]
records = []
for turn in range(TURNS):
    for conversation in rng.sample(range(CONVERSATIONS), CONVERSATIONS):
        histories[conversation].append({"role": "user", "content": text(30 if turn else 600) + ". Go on."})
        records.append({"conversation": conversation, "turn": turn, **take_turn(histories[conversation])})
print(json.dumps(records))
