"""Publishes recorded batches through libzmq, on one socket for each engine.

Usage: publish.py FILE ENGINES. It prints the sockets' addresses. Then, for each
line of input, it waits for a subscriber on every socket and plays the file at
the speed on that line, or flat out if that is 0.
"""

import struct
import sys
import time
from pathlib import Path

from zmq.constants import LAST_ENDPOINT, SNDMORE, XPUB, XPUB_VERBOSE
from zmq.sugar.context import Context

HEADER = struct.Struct(">QIQI")  # Nanoseconds, engine, sequence number, payload size.


def read(path: str) -> list[tuple[float, int, bytes, bytes]]:
    data, at, batches = Path(path).read_bytes(), 0, []
    while at < len(data):
        nanoseconds, engine, sequence, size = HEADER.unpack_from(data, at)
        at += HEADER.size + size
        batches.append((nanoseconds / 1e9, engine, sequence.to_bytes(8, "big"), data[at - size : at]))
    return batches


def main(path: str, engines: int) -> None:
    batches = read(path)
    context = Context()
    sockets = [context.socket(XPUB) for _ in range(engines)]
    for socket in sockets:
        socket.sndhwm = 0
        socket.setsockopt(XPUB_VERBOSE, 1)
        socket.bind("tcp://127.0.0.1:*")
        print(socket.getsockopt_string(LAST_ENDPOINT), flush=True)

    more = int(SNDMORE)
    for line in sys.stdin:
        for socket in sockets:
            while socket.recv() != b"\x01":
                pass
        speed, start = float(line), time.monotonic()
        for due, engine, sequence, payload in batches:
            if speed and (early := start + due / speed - time.monotonic()) > 0:
                time.sleep(early)
            socket = sockets[engine]
            socket.send(b"kv", more)
            socket.send(sequence, more)
            socket.send(payload)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
