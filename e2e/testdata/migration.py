"""Streams several greedy replies twice. The second time their engine gets a signal while all are under way.

Usage: migration.py ROUTER_URL ADMIN_URL SPARE_ENGINE_URL PROCESS_GROUP SIGNAL

The router starts with one worker, the one in PROCESS_GROUP, so that every stream begins there.
"""

import json
import os
import signal
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai

router, admin, spare, group, name = sys.argv[1:]
client = openai.OpenAI(base_url=router + "/v1", api_key="none", max_retries=0)
common = {
    "model": client.models.list().data[0].id,
    "temperature": 0,
    "max_tokens": 70,
    "stream": True,
    "stream_options": {"include_usage": True},
}
story = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
code = [{"role": "user", "content": "Write a long Python program that sorts a list, with comments."}]
cases = {
    "chat": lambda: client.chat.completions.create(messages=story, **common),
    "code": lambda: client.chat.completions.create(messages=code, **common),
    "stop strings": lambda: client.chat.completions.create(messages=story, stop=["THE END."], **common),
    "completion": lambda: client.completions.create(prompt="The history of Rome begins", **common),
}


def read(send, under_way=None):
    record = {"text": "", "finishes": "", "usage": ""}
    ids = set()
    for i, chunk in enumerate(send()):
        ids.add(chunk.id)
        if i == 8 and under_way:
            under_way.set()
        for choice in chunk.choices:
            record["text"] += (choice.delta.content if hasattr(choice, "delta") else choice.text) or ""
            record["finishes"] += choice.finish_reason or ""
        if chunk.usage:
            record["usage"] += f"{chunk.usage.prompt_tokens}+{chunk.usage.completion_tokens}"
    return record | {"ids": len(ids)}


def ready_workers():
    with urllib.request.urlopen(admin + "/workers") as reply:
        return sum(worker["state"] == "ready" for worker in json.load(reply)["workers"])


with ThreadPoolExecutor(len(cases)) as pool:
    calm = dict(zip(cases, pool.map(read, cases.values()), strict=True))
    events = {case: threading.Event() for case in cases}
    running = {case: pool.submit(read, cases[case], events[case]) for case in cases}
    for event in events.values():
        assert event.wait(300)
    urllib.request.urlopen(admin + "/workers", json.dumps({"spec": spare}).encode()).close()
    while ready_workers() < 2:
        time.sleep(0.01)
    os.killpg(int(group), getattr(signal, name))
    print(json.dumps({case: {"calm": calm[case], "disturbed": running[case].result()} for case in cases}))
