"""What the sides of the transfer benchmark share.

Each side is a script that starts its own processes, and then moves blocks between two of them once for each
line of its input. It runs in a network namespace of the benchmark's own, so its ports are fixed.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

TOTAL = 256 << 20
PATIENCE = 180
HOST = "127.0.0.1"

_children: list[int] = []


class Round:
    """One prompt's blocks. No 8 bytes of them equal any others, of this round or of another."""

    def __init__(self, block_bytes: int, number: int) -> None:
        self.block_bytes, self.number, self.count = block_bytes, number, TOTAL // block_bytes
        self._ramp = np.arange(0, block_bytes, 8, dtype=np.uint64)

    def _words(self, index: int) -> NDArray[np.uint64]:
        return self._ramp + np.uint64(self.number * TOTAL + index * self.block_bytes)

    def at(self, memory: Bytes, offsets: Iterable[int] | None = None) -> list[Bytes]:
        """Returns the blocks at some offsets, which by default follow each other."""
        if offsets is None:
            offsets = range(0, TOTAL, self.block_bytes)
        return [memory[offset : offset + self.block_bytes] for offset in offsets]

    def write(self, blocks: list[Bytes]) -> None:
        assert len(blocks) == self.count, f"there was room for {len(blocks)} of {self.count} blocks"
        for index, block in enumerate(blocks):
            block.view(np.uint64)[:] = self._words(index)

    def check(self, blocks: list[Bytes]) -> None:
        assert len(blocks) == self.count, f"{len(blocks)} of {self.count} blocks arrived"
        for index, block in enumerate(blocks):
            assert np.array_equal(block.view(np.uint64), self._words(index)), (
                f"block {index} has the wrong bytes"
            )


class Side(Protocol):
    def fill(self, blocks: Round) -> None:
        """Leaves the blocks in the source's memory alone."""

    def move(self, blocks: Round) -> None:
        """Returns once they are all in the target's memory. Only this is measured."""

    def check(self, blocks: Round) -> None:
        """Checks the target's bytes, and makes room for the next round."""


def spawn(*command: str) -> "subprocess.Popen[bytes]":
    """Starts a process whose CPU time counts. It ends with the side, which leads a PID namespace."""
    child = subprocess.Popen(command, stdin=subprocess.PIPE)
    _children.append(child.pid)
    return child


def until(what: str, done: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not done():
        for pid in _children:
            assert os.waitpid(pid, os.WNOHANG)[0] == 0, f"a process ended before {what}"
        assert time.monotonic() < deadline, f"{PATIENCE} s passed without {what}"
        time.sleep(0.05)


def until_listening(port: int) -> None:
    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    until(f"a listener on port {port}", listens)


def _cpu() -> float:
    """Returns the user and system time of this process and its children, on all their threads."""
    # That is Linux's id for a process's CPU clock.
    return time.process_time() + sum(time.clock_gettime(~pid << 3 | 2) for pid in _children)


def serve(side: Side) -> None:
    """Answers each line `BLOCK_BYTES NUMBER` with one of JSON, on descriptor 3."""
    with open(3, "w", buffering=1) as replies:
        for line in sys.stdin:
            blocks = Round(*map(int, line.split()))
            side.fill(blocks)
            cpu, start = _cpu(), time.perf_counter()
            side.move(blocks)
            result = {"bytes": TOTAL, "seconds": time.perf_counter() - start, "cpu": _cpu() - cpu}
            side.check(blocks)
            print(json.dumps(result), file=replies)
