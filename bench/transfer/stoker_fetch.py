"""Has one `stoker store` fetch blocks from another, with a router's hint and then an engine's lookup.

Usage: stoker_fetch.py FOLDER PORT [FLAG...]. The stores have their sockets in the folder, listen on
the port and the next one, and both get the flags.
"""

import json
import os
import socket
import sys
import threading
import time
from typing import Any

from rounds import HOST, PATIENCE, TOTAL, Round, serve, spawn, until

from stoker_vllm.client import HEADER, VERSION, Hello, Memory, Session
from stoker_vllm.keys import Chain, digest

TOKENS = 16
WATCH, SPEEDS, PREFETCH = 8, 10, 12


class Watcher:
    """A router's connection to a store, which keeps the latest report."""

    def __init__(self, path: str, worker: str) -> None:
        self.report: dict[str, Any] = {}
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.send(WATCH, {"version": VERSION, "worker": worker})
        threading.Thread(target=self.read, daemon=True).start()

    def send(self, kind: int, fields: dict[str, Any]) -> None:
        body = json.dumps(fields).encode()
        self.socket.sendall(HEADER.pack(len(body), 0, kind) + body)

    def read(self) -> None:
        with self.socket.makefile("rb") as frames:
            while header := frames.read(HEADER.size):
                length, _, kind = HEADER.unpack(header)
                body = frames.read(length)
                if kind == SPEEDS:
                    self.report = json.loads(body)


class Engine:
    def __init__(self, path: str, block_bytes: int) -> None:
        name = f"m{block_bytes}"
        self.session = Session(path, Hello(name, "", name, 0, TOKENS, block_bytes, digest(name)[:16].hex()))
        self.memory = Memory(path, self.session.wait(self.session.welcome, PATIENCE) or "", PATIENCE)
        self.watcher = Watcher(path, name)


class StokerFetch:
    def __init__(self, folder: str, first_port: str, *flags: str) -> None:
        ports = int(first_port), int(first_port) + 1
        self.paths = [os.path.join(folder, str(port)) for port in ports]
        self.engines: dict[int, list[Engine]] = {}
        for path, port, peer in zip(self.paths, ports, reversed(ports), strict=True):
            spawn(
                *(
                    "bin/stoker",
                    "store",
                    f"--socket={path}",
                    f"--admin={HOST}:0",
                    f"--host-size={TOTAL * 3 // 2}",
                ),
                *(f"--peer-listen={HOST}:{port}", f"--peer={HOST}:{peer}", *flags),
            )
        until("the stores' sockets", lambda: all(map(os.path.exists, self.paths)))

    def fill(self, blocks: Round) -> None:
        if blocks.block_bytes not in self.engines:
            self.engines[blocks.block_bytes] = [Engine(path, blocks.block_bytes) for path in self.paths]
        self.source, self.target = self.engines[blocks.block_bytes]
        until("the source's id", lambda: self.source.watcher.report.get("id"))
        until("the link's speed", lambda: self.target.watcher.report.get("link", {}).get("tokens_per_second"))

        chain = Chain(b"", TOKENS, [blocks.number] * (blocks.count * TOKENS))
        parent, self.names = chain.run(0, blocks.count)
        self.keys = chain.keys(blocks.count)
        session = self.source.session
        reserved = session.wait(session.reserve(parent, self.names), PATIENCE)
        assert reserved, session.error
        blocks.write(blocks.at(self.source.memory.bytes, reserved.offsets))
        session.wait(session.commit(reserved.lease), PATIENCE)
        early = self.target.session.wait(self.target.session.lookup(self.keys), PATIENCE)
        assert early and not early.tiers, "the target has blocks before the hint"

    def move(self, blocks: Round) -> None:
        hint = {"from": self.source.watcher.report["id"], "tip": str(self.names[-1].sequence_hash)}
        self.target.watcher.send(PREFETCH, {**hint, "wait_seconds": 0, "worth_seconds": PATIENCE})
        session = self.target.session
        deadline = time.monotonic() + PATIENCE
        # No engine stands between the two here, so the lookup can overtake the hint.
        while True:
            self.found = session.wait(session.await_blocks(self.keys, 0, PATIENCE / blocks.count), PATIENCE)
            if not self.found or self.found.lease or time.monotonic() > deadline:
                return

    def check(self, blocks: Round) -> None:
        session = self.target.session
        assert self.found, session.error
        assert self.found.lease, "no block had arrived when the lookup was answered"
        offsets = session.wait(session.load(self.found.lease, 0, len(self.found.tiers)), PATIENCE)
        blocks.check(blocks.at(self.target.memory.bytes, offsets or ()))
        session.release(self.found.lease)


if __name__ == "__main__":
    serve(StokerFetch(*sys.argv[1:]))
