"""Requests whose blocks are on their way to the store."""

import json
import signal
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pytest
from conftest import Store, eventually
from engine import SIZE, Engine, Start, prompt

from stoker_vllm import loads, scheduler
from stoker_vllm.client import HEADER, Type
from stoker_vllm.keys import Chain

# The frames of a watcher, which the connector never is.
WATCH, SPEEDS, PREFETCH = 8, 10, 12


class Fetcher:
    """Stands before a real store, offers Await, and keeps those back that name `slow` blocks or more."""

    def __init__(self, store: Store, offer: bool = True) -> None:
        self.slow, self.offer = 1 << 20, offer
        self.hello: dict[str, object] = {}
        self.seen: list[int] = []
        self.asked: list[tuple[int, ...]] = []
        self.held: list[tuple[socket.socket, bytes]] = []
        self._awaits: set[int] = set()
        self._sending = threading.Lock()
        self._store, self.path = store, store.path + "2"
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def arrive(self) -> None:
        with self._sending:
            while self.held:
                store, frame = self.held.pop()
                store.sendall(frame)

    def _accept(self) -> None:
        while True:
            client, store = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
            store.connect(self._store.path)
            for relay in self._requests, self._replies:
                threading.Thread(target=relay, args=(client, store), daemon=True).start()

    def _requests(self, client: socket.socket, store: socket.socket) -> None:
        for request, kind, body, _ in frames(client):
            self.seen.append(kind)
            late = False
            if kind == Type.HELLO:
                self.hello = json.loads(body)
            elif kind == Type.AWAIT:
                self.asked.append((*struct.unpack_from("<QI", body), len(body) // 16))
                self._awaits.add(request)
                kind, body, late = Type.LOOKUP, body[12:], len(body) // 16 >= self.slow
            with self._sending:
                frame = HEADER.pack(len(body), request, kind) + body
                self.held.append((store, frame)) if late else store.sendall(frame)
        store.shutdown(socket.SHUT_WR)

    def _replies(self, client: socket.socket, store: socket.socket) -> None:
        for request, kind, body, descriptors in frames(store):
            if kind == Type.HELLO:
                body = json.dumps({**json.loads(body), "await": self.offer}).encode()
            kind = Type.AWAIT if request in self._awaits else kind
            with suppress(OSError):
                socket.send_fds(client, [HEADER.pack(len(body), request, kind) + body], descriptors)


def frames(connection: socket.socket) -> Iterator[tuple[int, int, bytes, list[int]]]:
    with suppress(OSError, struct.error):
        while True:
            header, descriptors, _, _ = socket.recv_fds(connection, HEADER.size, 1)
            length, request, kind = HEADER.unpack(header)
            yield request, kind, connection.recv(length, socket.MSG_WAITALL) if length else b"", descriptors


@pytest.fixture
def fetcher(store: Store) -> Fetcher:
    store.start()
    return Fetcher(store)


def joined(start: Start, fetcher: Fetcher, prefill_speed: float | None = 1e-2) -> Engine:
    engine = start(path=fetcher.path, prefill_speed=prefill_speed)
    engine.drain()
    return engine


def test_await_is_sent_only_where_it_is_offered(store: Store, start: Start) -> None:
    store.start()
    fetcher = Fetcher(store, offer=False)
    engine = joined(start, fetcher)
    assert [engine.run(prompt()) for _ in range(2)] == [0, 8]
    assert fetcher.hello["awaits"] is True and not fetcher.asked


@pytest.mark.parametrize(("speed", "nanoseconds"), [(None, 0), (SIZE / 2, 2 * 10**9)])
def test_with_nothing_under_way_the_first_call_has_its_answer(
    start: Start, fetcher: Fetcher, monkeypatch: pytest.MonkeyPatch, speed: float | None, nanoseconds: int
) -> None:
    monkeypatch.setattr(scheduler, "BLOCK_SECONDS_A_STEP", 60)
    start().run(prompt())
    engine = joined(start, fetcher, speed)
    fetcher.seen.clear()
    assert engine.scheduler.match(prompt(), 3 * SIZE) == 5 * SIZE
    assert (fetcher.seen, fetcher.asked) == ([Type.AWAIT, Type.LOAD], [(nanoseconds, 3, 8)])


def test_waiting_requests_hold_nobody_up_and_get_their_blocks(
    store: Store, start: Start, fetcher: Fetcher, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(scheduler, "MAX_SEARCHES", 2)
    engine, fetcher.slow = joined(start, fetcher), 8
    engine.waiting += (late := [prompt(8, start=100 * i) for i in range(5)])
    for blocks in 0, 3:
        engine.evict()
        engine.waiting.append(other := prompt(3, start=900))
        engine.until(lambda: not engine.running and len(engine.waiting) == 5 and not engine.scheduler.busy)
        assert other.ended and other.loaded == blocks
    assert len(fetcher.held) == 5

    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "BLOCK_SECONDS_A_STEP", 3600)  # A step that blocked would hang.
        for _ in range(3):
            engine.step()
    source = start()
    for i in range(5):
        source.run(prompt(8, start=100 * i))
    fetcher.arrive()
    engine.drain()
    assert [request.loaded for request in late] == [8] * 5
    eventually(lambda: store.blocks("active") == 0)


def test_the_late_lease_of_an_aborted_request_is_released(
    store: Store, start: Start, fetcher: Fetcher
) -> None:
    start().run(prompt())
    engine, fetcher.slow = joined(start, fetcher), 1
    engine.waiting.append(request := prompt())
    engine.until(lambda: fetcher.held)
    engine.abort(request)
    fetcher.arrive()
    eventually(lambda: Type.RELEASE in fetcher.seen and store.blocks("active") == 0)


def test_fault_an_await_with_no_answer_ends_with_what_has_arrived(
    store: Store, start: Start, fetcher: Fetcher, monkeypatch: pytest.MonkeyPatch
) -> None:
    start().run(prompt(3))
    monkeypatch.setattr(loads, "AWAIT_SECONDS", 0.1)
    engine, fetcher.slow = joined(start, fetcher, None), 1
    began = time.monotonic()
    assert engine.run(prompt()) == 3
    assert time.monotonic() - began >= 0.1
    fetcher.arrive()
    eventually(lambda: fetcher.seen.count(Type.RELEASE) == 2 and store.blocks("active") == 0)


def test_fault_a_store_that_hangs_is_not_awaited(
    store: Store, start: Start, fetcher: Fetcher, monkeypatch: pytest.MonkeyPatch
) -> None:
    engine = joined(start, fetcher)  # Its prefill would take an hour.
    monkeypatch.setattr(loads, "LOOKUP_SECONDS", (0.02, 0.02))
    store.send(signal.SIGSTOP)
    engine.waiting.append(request := prompt())
    engine.until(lambda: request.ended)


def test_a_request_gets_the_blocks_that_a_router_has_its_store_fetch(store: Store, start: Start) -> None:
    def send(watcher: socket.socket, kind: int, fields: dict[str, Any]) -> None:
        body = json.dumps(fields).encode()
        watcher.sendall(HEADER.pack(len(body), 1, kind) + body)

    def watch(daemon: Store, engine: Engine) -> tuple[socket.socket, dict[str, Any]]:
        """Returns a router's connection and the store's report, once it can fetch."""
        watcher = stack.enter_context(socket.socket(socket.AF_UNIX))
        watcher.settimeout(60)
        watcher.connect(daemon.path)
        send(watcher, WATCH, {"version": 1, "worker": engine.hello.worker})
        reports = (json.loads(body) for _, kind, body, _ in frames(watcher) if kind == SPEEDS)
        return watcher, next(report for report in reports if "tokens_per_second" in report.get("link", {}))

    with ExitStack() as stack:
        peer = Store(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(peer.stop)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        peer.start(more=["--peer-listen", address])
        store.start(more=["--peer-listen", "127.0.0.1:0", "--peer", address])
        engine = start(prefill_speed=1e-2)
        engine.drain()
        source = start(path=peer.path)
        for first in 0, 200:
            source.run(prompt(start=first))
        (_, report), (watcher, _) = watch(peer, source), watch(store, engine)

        tip = Chain(b"", SIZE, prompt().all_token_ids).run(7, 8)[1][0].sequence_hash
        send(watcher, PREFETCH, {"from": report["id"], "tip": str(tip), "worth_seconds": 60})
        request = prompt()

        def offer() -> int | None:
            tokens = engine.scheduler.match(request, 0)
            if tokens == 0:  # On a busy machine the hint may come too late, so it asks anew.
                engine.scheduler.finished(request.request_id)
            return tokens

        engine.until(offer)
        assert [engine.run(request), engine.run(prompt(start=200))] == [8, 0]
