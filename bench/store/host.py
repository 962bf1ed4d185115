"""Times saves and loads through the Python client beside a plain memory copy, and prints JSON.

Usage: host.py SOCKET RUNS. Every side moves the same bytes between buffers larger than the CPU's caches:
`copy` a block at a time, `bulk` in one call, and `save` and `load` with their keys and requests.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import closing

import numpy as np

from stoker_vllm.client import Hello, Memory, Session
from stoker_vllm.keys import Chain, digest
from stoker_vllm.pages import Bytes, HostPages

TOTAL = 256 << 20
LAYERS = 32
TOKENS = 16
PATIENCE = 60


def allocate() -> Bytes:
    """Aligns to 64 bytes, as torch does."""
    buffer = np.empty(TOTAL + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:TOTAL]


def compare(path: str, block_bytes: int, runs: int) -> dict[str, list[float]]:
    count = TOTAL // block_bytes
    rng = np.random.default_rng(block_bytes)
    source, target = allocate(), allocate()
    source.view(np.uint64)[:] = np.arange(TOTAL // 8)
    # As in vLLM, each layer has its own pages, and a prompt's blocks lie in no order.
    saved, loaded = (cache.reshape(LAYERS, count, -1).swapaxes(0, 1) for cache in (source, target))
    blocks, tokens = rng.permutation(count).tolist(), list(range(count * TOKENS))

    hello = Hello("bench", "", "bench", 0, TOKENS, block_bytes, digest(block_bytes)[:16].hex())
    session = Session(path, hello)
    memory = Memory(path, session.wait(session.welcome, PATIENCE) or "", PATIENCE)
    writer, reader = HostPages([saved]), HostPages([loaded])
    writer.attach(memory.bytes)
    reader.attach(memory.bytes)

    def copy(space: bytes) -> None:
        for to, block in zip(target.reshape(count, -1), source.reshape(count, -1), strict=True):
            np.copyto(to, block)

    def bulk(space: bytes) -> None:
        np.copyto(target, source)

    def save(space: bytes) -> None:
        reserved = session.wait(session.reserve(*Chain(space, TOKENS, tokens).run(0, count)), PATIENCE)
        assert reserved, session.error
        writer.save(blocks, reserved.offsets, None)
        session.wait(session.commit(reserved.lease), PATIENCE)

    def load(space: bytes) -> None:
        found = session.wait(session.lookup(Chain(space, TOKENS, tokens).keys(count)), PATIENCE)
        assert found, session.error
        reader.load(blocks, session.wait(session.load(found.lease, 0, count), PATIENCE) or ())
        session.release(found.lease)

    sides: list[Callable[[bytes], None]] = [copy, bulk, save, load]
    speeds: dict[str, list[float]] = {side.__name__: [] for side in sides}
    with closing(session), closing(memory):
        for run in range(runs + 1):
            for side in sides:
                target.fill(1)
                start = time.perf_counter()
                side(digest(block_bytes, run))
                if run:  # The first warms up.
                    speeds[side.__name__].append(TOTAL / (time.perf_counter() - start) / 1e9)
            assert np.array_equal(source, target), "the loaded bytes differ from the saved"
    return speeds


if __name__ == "__main__":
    sizes = [256 << 10, 1 << 20, 8 << 20]
    print(json.dumps([{"bytes": size, **compare(sys.argv[1], size, int(sys.argv[2]))} for size in sizes]))
