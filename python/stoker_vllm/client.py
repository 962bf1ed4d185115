"""The client's side of docs/internals/store-protocol.md."""

import functools
import json
import logging
import mmap
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from itertools import starmap
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

VERSION = 1
MAX_BODY = 4 << 20
MAX_BLOCKS = 65536
MAX_UNANSWERED = 16384
PRESENT = 2**64 - 1
HEADER = struct.Struct("<IIB")
_NAME = struct.Struct("<16sQQ")

T = TypeVar("T")

# vLLM configures only the loggers under its own name.
log = logging.getLogger("vllm.stoker")


class StoreError(Exception):
    """The store is unreachable, refused a request, or broke the protocol."""


class Type(IntEnum):
    ERROR = 0
    HELLO = 1
    JOIN = 2
    LOOKUP = 3
    LOAD = 4
    RESERVE = 5
    COMMIT = 6
    RELEASE = 7
    AWAIT = 11
    EARLIER = 13


_MAY_BE_LATE = Type.LOAD, Type.AWAIT


class Tier(IntEnum):
    HOST = 1
    DISK = 2


class Stop(IntEnum):
    DONE = 0
    FULL = 1
    BUSY = 2
    ORPHAN = 3


@dataclass(frozen=True)
class Kind:
    """The blocks of one namespace and size."""

    namespace: str
    block_bytes: int


@dataclass(frozen=True)
class Trait:
    """One thing that went into a namespace. Routers show it, so it holds no path or secret."""

    name: str
    value: str


@dataclass(frozen=True)
class Hello:
    worker: str
    url: str
    model: str
    rank: int
    block_tokens: int
    block_bytes: int
    namespace: str
    # What earlier connectors stored, newest first. The session may look these up and load them.
    earlier: tuple[Kind, ...] = ()
    traits: tuple[Trait, ...] = ()

    def encode(self) -> bytes:
        fields = {"version": VERSION, **asdict(self), "awaits": True}
        if self.earlier:  # An older store takes only one.
            newest = self.earlier[0]
            fields |= {"also_namespace": newest.namespace, "also_block_bytes": newest.block_bytes}
        return json.dumps(fields).encode()


class Name(NamedTuple):
    """What the store and the router call one block."""

    key: bytes
    local_hash: int
    sequence_hash: int


NO_PARENT = Name(bytes(16), 0, 0)


class Found(NamedTuple):
    """A pinned prefix: one `Tier` a block. Speeds are in bytes a second, or 0 if unknown."""

    lease: int
    host_speed: int
    disk_speed: int
    tiers: bytes


class Reserved(NamedTuple):
    """Memory to write: an offset for each block, or `PRESENT`."""

    lease: int
    stop: Stop
    offsets: tuple[int, ...]


class Reply(Generic[T]):
    """The answer to a request. `value` is None until the session has read it."""

    def __init__(self, kind: Type, parse: Callable[[bytes], T]) -> None:
        self.kind = kind
        self.parse = parse
        self.sent = time.monotonic()
        self.value: T | None = None
        self.abandoned = False


class Session:
    """An engine's session. Only `wait` blocks, and any thread may call any method.

    A fault closes the session and sets `error`. Requests are then accepted and never answered.
    """

    def __init__(self, path: str, hello: Hello) -> None:
        """Connects, or raises StoreError. Requests may follow at once, before `welcome` is answered."""
        self.error: str | None = None
        self._lock = threading.RLock()
        self._socket = _connect(path, 0)
        self._input = bytearray()
        self._output = bytearray()
        self._unanswered: dict[int, Reply] = {}
        self._last_id = 0
        self.hello = hello
        # The earlier kinds of which the store may have blocks, and whether it takes `survey`.
        self.earlier: list[Kind] = []
        self.surveys = False
        # Whether the store takes `await_blocks`.
        self.awaits = False
        self.welcome = self._send(Type.HELLO, hello.encode(), self._welcomed)

    def lookup(self, keys: Sequence[bytes]) -> Reply[Found]:
        return self._send(Type.LOOKUP, b"".join(keys), functools.partial(_found, limit=len(keys)))

    def await_blocks(self, keys: Sequence[bytes], on_device: int, block_seconds: float) -> Reply[Found]:
        """Is `lookup`, but waits for blocks that are on their way faster than one in `block_seconds`."""
        body = struct.pack("<QI", int(min(block_seconds * 1e9, 2**62)), on_device) + b"".join(keys)
        return self._send(Type.AWAIT, body, functools.partial(_found, limit=len(keys)))

    def survey(self) -> Reply[list[Kind]]:
        """Brings `earlier` up to date. The store answers at once, so this also shows that it is alive."""
        return self._send(Type.EARLIER, b"", lambda body: self._note_earlier(json.loads(body)))

    def load(self, lease: int, first: int, count: int) -> Reply[tuple[int, ...]]:
        return self._send(Type.LOAD, struct.pack("<QII", lease, first, count), lambda b: _offsets(b, count))

    def reserve(self, parent: Name, blocks: Sequence[Name]) -> Reply[Reserved]:
        def parse(body: bytes) -> Reserved:
            lease, stop = struct.unpack_from("<QB", body)
            return Reserved(lease, Stop(stop), _offsets(body[9:], count))

        count = len(blocks)
        run = b"".join(starmap(_NAME.pack, blocks))
        return self._send(Type.RESERVE, struct.pack("<16sQ", parent.key, parent.sequence_hash) + run, parse)

    def commit(self, lease: int) -> Reply[bytes]:
        return self._send(Type.COMMIT, struct.pack("<Q", lease), bytes)

    def release(self, lease: int, copied_bytes: int = 0, seconds: float = 0) -> None:
        """Ends a lease, if there is one, and tells the store how fast its blocks reached the device."""
        if lease:
            self._send(Type.RELEASE, struct.pack("<QQQ", lease, copied_bytes, int(seconds * 1e9)), bytes)

    def abandon(self, reply: Reply[Found] | Reply[Reserved]) -> None:
        """Releases the lease of a reply, now or when it comes."""
        with self._lock:
            reply.abandoned = True
            if reply.value is not None:
                self.release(reply.value.lease)

    def wait(self, reply: Reply[T], seconds: float) -> T | None:
        """Returns the reply's value, or None if the time passes or the session fails first."""
        deadline = time.monotonic() + seconds
        with self._lock:
            while reply.value is None and not self.error and (left := deadline - time.monotonic()) > 0:
                poller = select.poll()
                poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._output else 0))
                poller.poll(left * 1000)
                self.poll()
        return reply.value

    def poll(self) -> None:
        """Sends what is queued and reads the replies that have come."""
        with self._lock:
            self._flush()
            try:
                while not self.error:
                    # Without room for ancillary data, the kernel closes the descriptor sent with Hello.
                    data = self._socket.recv(1 << 16)
                    if not data:
                        raise StoreError("the store closed the connection")
                    self._input += data
                    self._read_replies()
                    if len(data) < 1 << 16 and not self._unanswered:
                        return
            except BlockingIOError:
                pass
            except (OSError, StoreError) as error:
                self.close(str(error))
            except (ValueError, KeyError, TypeError, struct.error) as error:
                self.close(f"malformed reply: {error!r}")

    def delay(self) -> float:
        """Returns how many seconds the oldest request that needs no disk or peer has waited."""
        with self._lock:
            waiting = (reply for reply in self._unanswered.values() if reply.kind not in _MAY_BE_LATE)
            oldest = next(waiting, None)
            return time.monotonic() - oldest.sent if oldest else 0

    def close(self, reason: str = "the session was closed") -> None:
        with self._lock:
            self.error = self.error or reason
            self._unanswered.clear()
            self._output.clear()
            self._socket.close()

    def _welcomed(self, body: bytes) -> str:
        welcome = json.loads(body)
        session = str(welcome["session"])
        self.awaits, self.surveys = welcome.get("await") is True, "earlier" in welcome
        self._note_earlier(welcome.get("earlier", [welcome.get("also")]))
        return session

    def _note_earlier(self, held: list[object]) -> list[Kind]:
        self.earlier = [kind for kind, some in zip(self.hello.earlier, held, strict=False) if some is True]
        return self.earlier

    def _send(self, kind: Type, body: bytes, parse: Callable[[bytes], T]) -> Reply[T]:
        with self._lock:
            reply = Reply(kind, parse)
            if len(self._unanswered) >= MAX_UNANSWERED:
                self.close(f"the store left {MAX_UNANSWERED} requests unanswered")
            if not self.error:
                self._last_id = (self._last_id + 1) % 2**32
                self._unanswered[self._last_id] = reply
                self._output += HEADER.pack(len(body), self._last_id, kind) + body
                self._flush()
            return reply

    def _flush(self) -> None:
        try:
            while self._output:
                del self._output[: self._socket.send(self._output)]
        except BlockingIOError:
            pass
        except OSError:
            self._output.clear()  # The next read finds the reason: an Error, or the end of the stream.

    def _read_replies(self) -> None:
        while len(self._input) >= HEADER.size:
            length, request, kind = _header(self._input)
            end = HEADER.size + length
            if len(self._input) < end:
                return
            body = bytes(self._input[HEADER.size : end])
            del self._input[:end]
            _check(kind, body)
            reply = self._unanswered.pop(request)
            if kind != reply.kind:
                raise ValueError(f"type {kind} answers {reply.kind.name}")
            reply.value = reply.parse(body)
            if reply.abandoned:
                self.abandon(reply)


class Memory:
    """The host tier, mapped by one process. While it is open, the session's leases stay alive."""

    def __init__(self, path: str, session: str, timeout: float = 5) -> None:
        """Joins a session, or raises StoreError."""
        self.session = session
        self._socket = _connect(path, timeout)
        descriptors: list[int] = []
        try:
            body = json.dumps({"version": VERSION, "session": session}).encode()
            self._socket.sendall(HEADER.pack(len(body), 0, Type.JOIN) + body)
            start, descriptors, _, _ = socket.recv_fds(self._socket, HEADER.size, 1)
            with self._socket.makefile("rb") as stream:
                length, _, kind = _header(start + stream.read(HEADER.size - len(start)))
                body = stream.read(length)
            _check(kind, body)
            # A fault on each page would cost more than copying it.
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            mapping = mmap.mmap(descriptors[0], json.loads(body)["memory_bytes"], flags)
        except (OSError, StoreError, ValueError, LookupError, TypeError, struct.error) as error:
            self._socket.close()
            raise StoreError(f"cannot join the store at {path}: {error}") from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self.bytes: NDArray[np.uint8] = np.frombuffer(mapping, np.uint8)

    def orphaned(self) -> bool:
        """Reports whether the store has gone."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        """Leaves the session. No view of `bytes` may be used afterwards; the last one unmaps it."""
        self.bytes = np.empty(0, np.uint8)
        self._socket.close()


def _connect(path: str, timeout: float) -> socket.socket:
    connection = None
    try:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(timeout)
        connection.connect(path)
        if (user := _listening_user(connection, path)) not in (0, os.geteuid()):
            _warn_of_stranger(path, user)
    except OSError as error:
        if connection:
            connection.close()
        raise StoreError(f"cannot connect to {path}: {error.strerror or error}") from error
    return connection


@functools.cache  # Once is enough, however often the engine reconnects.
def _warn_of_stranger(path: str, user: int) -> None:
    log.warning(
        "Stoker: %s belongs to user %d, who chooses the bytes that this engine takes for its own cache; "
        "unless that is your store's user, move the socket to a folder that only the store can write to",
        path,
        user,
    )


def _listening_user(connection: socket.socket, path: str) -> int:
    if not hasattr(socket, "SO_PEERCRED"):  # macOS
        return os.stat(path).st_uid
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _process, user, _group = struct.unpack("iII", credentials)
    return user


def _header(data: bytes | bytearray) -> tuple[int, int, int]:
    length, request, kind = HEADER.unpack_from(data)
    if length > MAX_BODY:
        raise ValueError(f"a body of {length} bytes")
    return length, request, kind


def _check(kind: int, body: bytes) -> None:
    if kind == Type.ERROR:
        raise StoreError(f"the store refused: {body[:500].decode(errors='replace')}")


def _found(body: bytes, limit: int) -> Found:
    lease, host_speed, disk_speed = struct.unpack_from("<QQQ", body)
    if len(body) - 24 > limit:
        raise ValueError("more blocks than were asked for")
    return Found(lease, host_speed, disk_speed, body[24:])


def _offsets(body: bytes, limit: int) -> tuple[int, ...]:
    if len(body) > 8 * limit:
        raise ValueError("more blocks than were asked for")
    return struct.unpack(f"<{len(body) // 8}Q", body)
