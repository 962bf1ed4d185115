"""Copies blocks between the pages of a KV cache and shared memory, as opaque bytes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .messages import ABSENT, BlockId

Bytes: TypeAlias = NDArray[np.uint8]


class Pages(Protocol):
    """One rank's KV cache. Its part of a block is its layers' pages, one after another.

    A block is given as a row of device blocks, and each layer takes its page from one column of the row.

    `mark` runs on the engine's thread, and the rest on the copying thread. A copy has ended when its
    method returns or raises.
    """

    part_bytes: int

    def attach(self, memory: Bytes) -> None: ...

    def detach(self) -> None: ...

    def mark(self) -> object:
        """Returns what a copy must wait for, to come after everything that the engine has launched."""

    def wait(self, mark: object) -> None: ...

    def load(self, blocks: Sequence[BlockId], offsets: Sequence[int]) -> None: ...

    def save(self, blocks: Sequence[BlockId], offsets: Sequence[int], mark: object) -> None: ...


class Layers(NamedTuple):
    """Where some layers keep their pages, in bytes: at `start + block * block_step + layer * layer_step`."""

    storage: int
    start: int
    page: int
    block_step: int
    layers: int = 1
    layer_step: int = 0
    column: int = 0


def merge(layers: Sequence[Layers]) -> list[Layers]:
    """Joins single layers that lie evenly spaced in one allocation, so that one call copies them all."""
    runs: list[Layers] = []
    for layer in layers:
        if runs and runs[-1]._replace(start=layer.start, layers=1, layer_step=0) == layer:
            run = runs[-1]
            step = run.layer_step or layer.start - run.start
            if step > 0 and layer.start == run.start + run.layers * step:
                runs[-1] = run._replace(layers=run.layers + 1, layer_step=step)
                continue
        runs.append(layer)
    return runs


class HostPages:
    """A KV cache in host memory, given as arrays of shape (blocks, layers, page bytes).

    It copies blocks in the cache's order, which lets the CPU prefetch from one page into the next.
    """

    def __init__(self, runs: Sequence[Bytes], columns: Sequence[int] = ()) -> None:
        self._columns = columns or [0] * len(runs)
        self.part_bytes = sum(run[0].size for run in runs)
        self._runs = runs
        self._memory: Bytes = np.empty(0, np.uint8)

    def attach(self, memory: Bytes) -> None:
        self._memory = memory

    def detach(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def mark(self) -> object:
        return None

    def wait(self, mark: object) -> None:
        """A CPU has finished whatever it has launched."""

    def load(self, blocks: Sequence[BlockId], offsets: Sequence[int]) -> None:
        for run, parts, pairs in self._shares(blocks, offsets):
            for block, offset in pairs:
                run[block] = parts[offset]

    def save(self, blocks: Sequence[BlockId], offsets: Sequence[int], mark: object) -> None:
        for run, parts, pairs in self._shares(blocks, offsets):
            for block, offset in pairs:
                parts[offset] = run[block]

    def _shares(
        self, blocks: Sequence[BlockId], offsets: Sequence[int]
    ) -> Iterator[tuple[Bytes, Bytes, list[tuple[int, int]]]]:
        """Yields each run, a view whose row n is its share of the part at offset n, and what it copies."""
        table, start = np.array(blocks).reshape(len(offsets), -1), 0
        for run, column in zip(self._runs, self._columns, strict=True):
            _, layers, page = run.shape
            shape = (len(self._memory) - self.part_bytes + 1, layers, page)
            pairs = sorted(zip(table[:, column].tolist(), offsets, strict=True))
            parts = np.ndarray(shape, np.uint8, self._memory, start, (1, page, 1))
            yield run, parts, [pair for pair in pairs if pair[0] != ABSENT]
            start += layers * page
