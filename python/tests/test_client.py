"""The client against the real store, and against a socket whose replies the test writes."""

import json
import os
import random
import resource
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import pytest
from conftest import Store, eventually

from stoker_vllm import client
from stoker_vllm.client import HEADER, PRESENT, Hello, Kind, Memory, Session, Stop, StoreError, Type
from stoker_vllm.cost import Cost
from stoker_vllm.keys import Chain
from stoker_vllm.loads import Search

HELLO = Hello("worker", "", "model", 0, 1, 4096, "1" * 32)
CHAIN = Chain(b"", 1, range(client.MAX_BLOCKS))


def frame(request: int, kind: int, body: bytes) -> bytes:
    return HEADER.pack(len(body), request, kind) + body


@pytest.fixture
def listener(store: Store) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(store.path)
        listener.listen()
        yield listener


def test_a_lack_of_descriptors_is_a_store_error(store: Store) -> None:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(StoreError, match="Too many open files"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            Session(store.path, HELLO)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.skipif(not hasattr(socket, "SO_PEERCRED"), reason="needs Linux")
def test_another_users_socket_is_used_with_one_warning(
    store: Store, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(store.path)
        owner = os.geteuid() or 12345
        if os.geteuid() == 0:  # Root can listen as someone else; others can only connect as if they were.
            os.seteuid(owner)
            try:
                listener.listen()
            finally:
                os.seteuid(0)
        else:
            listener.listen()
            monkeypatch.setattr(os, "geteuid", lambda: owner + 1)
        with monkeypatch.context() as as_owner:
            as_owner.setattr(os, "geteuid", lambda: owner)
            Session(store.path, HELLO).close()
            listener.accept()[0].close()
        assert not caplog.messages

        for _ in range(2):
            with closing(Session(store.path, HELLO)), listener.accept()[0] as connection:
                assert connection.recv(1), "the greeting was not sent"
        assert len(caplog.messages) == 1
        assert f"belongs to user {owner}" in caplog.messages[0]


def test_a_rank_keeps_its_dead_schedulers_leases(store: Store) -> None:
    store.start()
    session = Session(store.path, HELLO)
    reserved = session.wait(session.reserve(*CHAIN.run(0, 2)), 60)
    assert reserved and session.welcome.value
    memory = Memory(store.path, session.welcome.value, 60)
    session.close()
    with closing(Session(store.path, HELLO)) as other:

        def reserve() -> client.Reserved:
            reply = other.wait(other.reserve(*CHAIN.run(0, 2)), 60)
            assert reply
            other.release(reply.lease)
            return reply

        assert reserve().stop == Stop.BUSY
        memory.close()
        eventually(lambda: reserve().stop == Stop.DONE)
        assert PRESENT not in reserve().offsets
    with pytest.raises(StoreError, match="refused"):
        Memory(store.path, session.welcome.value, 60)


def test_the_largest_request_outgrows_the_socket(store: Store) -> None:
    store.start(host="1MiB")
    with closing(Session(store.path, HELLO)) as session:
        reserved = session.wait(session.reserve(*CHAIN.run(0, client.MAX_BLOCKS)), 60)
        assert reserved and (reserved.stop, len(reserved.offsets)) == (Stop.FULL, 256)


def test_a_refusal_carries_the_stores_reason(store: Store) -> None:
    store.start(host="1MiB")
    session = Session(store.path, replace(HELLO, block_bytes=2 << 20))
    assert session.wait(session.welcome, 60) is None
    assert session.error and "refused" in session.error and "host" in session.error


def test_fault_tier_cost_a_load_that_hangs_is_given_up(store: Store, listener: socket.socket) -> None:
    with closing(Session(store.path, HELLO)) as session, listener.accept()[0] as peer:
        search = Search(session, Cost(1, 4096, prefill_speed=20), CHAIN, 0, 2)
        peer.sendall(frame(2, Type.LOOKUP, struct.pack("<QQQ", 7, 0, 0) + b"\2\2"))
        session.poll()
        start = time.monotonic()
        eventually(lambda: search.offsets(0) == ())
        assert time.monotonic() - start >= 0.1, "it waits as long as the prefill would take"
        search.cancel()
        load, release = struct.pack("<QII", 7, 0, 2), struct.pack("<QQQ", 7, 0, 0)
        assert peer.recv(4096).endswith(frame(3, Type.LOAD, load) + frame(4, Type.RELEASE, release))


def test_a_store_that_takes_one_earlier_kind_is_given_the_newest(
    store: Store, listener: socket.socket
) -> None:
    kinds = Kind("2" * 32, 4096), Kind("3" * 32, 8192)
    with closing(Session(store.path, replace(HELLO, earlier=kinds))) as session, listener.accept()[0] as peer:
        hello = json.loads(peer.recv(4096)[HEADER.size :])
        assert Kind(hello["also_namespace"], hello["also_block_bytes"]) == kinds[0]
        peer.sendall(frame(1, Type.HELLO, b'{"session":"s","also":true}'))
        assert session.wait(session.welcome, 60)
        assert (session.earlier, session.surveys, session.awaits) == ([kinds[0]], False, False)


def test_unanswered_requests_are_bounded(store: Store, listener: socket.socket) -> None:
    session = Session(store.path, HELLO)
    for _ in range(client.MAX_UNANSWERED):
        session.release(1)
    assert session.error and "unanswered" in session.error


def test_mangled_replies_close_the_session_and_never_raise(store: Store, listener: socket.socket) -> None:
    good = (
        frame(1, Type.HELLO, b'{"session":"s"}')
        + frame(2, Type.LOOKUP, struct.pack("<QQQ", 1, 2, 3) + b"\1\2")
        + frame(4, Type.RESERVE, struct.pack("<QBQ", 2, 0, 8192))
        + frame(3, Type.LOAD, struct.pack("<QQ", 0, 4096))
    )
    rng, malformed = random.Random(1), 0
    for trial in range(2000):
        data = bytearray(good)
        for _ in range(trial % 3):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 8, 255, rng.randrange(256)])
        with closing(Session(store.path, HELLO)) as session, listener.accept()[0] as peer:
            session.lookup(CHAIN.keys(2))
            load = session.load(1, 0, 2)
            session.reserve(*CHAIN.run(0, 1))
            cut = rng.randrange(len(data))
            peer.sendall(data[:cut])
            session.poll()
            if not session.error:
                peer.sendall(data[cut:])
                session.poll()
            assert data != good or (load.value, session.error) == ((0, 4096), None)
            assert len(load.value or ()) <= 2
            malformed += bool(session.error)
    assert malformed > 500
