"""Copies blocks between a GPU and shared memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .client import log
from .messages import ABSENT, BlockId
from .pages import Bytes

# Small enough for the slack that vLLM leaves in GPU memory, and large enough to fill the bus.
STAGING_BYTES = 32 << 20
# While one lane's batch crosses the bus, the other's is gathered or scattered.
LANES = 2
# Drivers limit the size of a registration, and the engine's kernels may have to wait while one is made.
PIN_BYTES = 1 << 30
HOST_REGISTER_PORTABLE = 1


class Staging:
    """Gathers pages on their own device, so that a block crosses the bus in one transfer.

    `runs` have the shape (blocks, layers, page bytes). All work goes to the current stream.

    A batch takes the same few calls however many layers and blocks it has. For that, the device's addresses
    are seen as one table of equal cells, and a batch is a list of cells. No other cell is touched.
    """

    def __init__(
        self, runs: Sequence[torch.Tensor], staging_bytes: int = STAGING_BYTES, columns: Sequence[int] = ()
    ) -> None:
        self.part_bytes: int = sum(run[0].numel() for run in runs)
        self.batch_blocks = max(staging_bytes // self.part_bytes, 1)
        self._runs, device = runs, runs[0].device  # The table does not keep their memory alive.
        pages = [
            (layer.data_ptr(), layer.shape[1], layer.stride(0), column)
            for run, column in zip(runs, columns or [0] * len(runs), strict=True)
            for layer in run.unbind(1)
        ]
        base = min(address for address, *_ in pages)
        end = max(address + (len(runs[0]) - 1) * step + size for address, size, step, _ in pages)
        cell = math.gcd(*(n for address, size, step, _ in pages for n in (address - base, size, step)))
        addresses, sizes, steps, of_column = np.array(pages, np.int64).T
        # For each cell of a part: where block 0 has it, how far on the next block has, and its column.
        self._firsts = np.concatenate(
            [np.arange(at, at + size, cell) // cell for at, size in zip(addresses - base, sizes, strict=True)]
        )
        self._steps = np.repeat(steps // cell, sizes // cell)
        self._columns = np.repeat(of_column, sizes // cell)

        # A kernel moves one element a thread, so wide ones are quicker.
        word = torch.int64 if cell % 8 == base % 8 == 0 else torch.uint8
        storage = torch._C._construct_storage_from_data_pointer(base, device, end - base)
        self._table = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).view(-1, cell).view(word)
        self._bytes = torch.empty(self.batch_blocks * self.part_bytes, dtype=torch.uint8, device=device)
        self._staged = self._bytes.view(-1, cell).view(word)

    def load(self, memory: torch.Tensor, blocks: Sequence[BlockId], offsets: Sequence[int]) -> None:
        for cells, on_host, on_device in self._batches(memory, blocks, offsets):
            wanted = np.flatnonzero(cells != ABSENT)
            if not len(wanted):
                continue
            # An upload waits for the stream, so both come before the transfer.
            index = self._upload(cells[wanted])
            picks = self._upload(wanted) if len(wanted) < len(cells) else None
            torch._foreach_copy_(on_device, on_host, non_blocking=True)
            staged = self._staged[: len(cells)]
            self._table.index_copy_(0, index, staged if picks is None else staged.index_select(0, picks))

    def save(self, memory: torch.Tensor, blocks: Sequence[BlockId], offsets: Sequence[int]) -> None:
        for cells, on_host, on_device in self._batches(memory, blocks, offsets):
            if cells.min() == ABSENT:
                raise IndexError("a block to save is absent")
            torch.index_select(self._table, 0, self._upload(cells), out=self._staged[: len(cells)])
            torch._foreach_copy_(on_host, on_device, non_blocking=True)

    def _upload(self, numbers: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(numbers).to(self._table.device)

    def _batches(
        self, memory: torch.Tensor, blocks: Sequence[BlockId], offsets: Sequence[int]
    ) -> Iterator[tuple[NDArray[np.int64], Sequence[torch.Tensor], Sequence[torch.Tensor]]]:
        """Yields each batch's cells, and its spans of the shared memory and of the staging buffer."""
        order = np.argsort(offsets)
        rows, starts = np.array(blocks, np.int64).reshape(len(order), -1)[order], np.array(offsets)[order]
        # On a GPU a bad index would be another tensor's memory, or the end of the process.
        if rows.min() < ABSENT or rows.max() >= len(self._runs[0]):
            raise IndexError("a block is outside the cache")
        if starts[0] < 0 or starts[-1] + self.part_bytes > len(memory):
            raise IndexError("a part is outside the memory")
        for i in range(0, len(order), self.batch_blocks):
            ids = rows[i : i + self.batch_blocks, self._columns]
            cells = np.where(ids == ABSENT, ABSENT, self._firsts + ids * self._steps).ravel()
            spans = _spans(starts[i : i + self.batch_blocks], self.part_bytes)
            sizes = (spans[:, 1] - spans[:, 0]).tolist()
            on_host = memory.tensor_split(spans.ravel().tolist())[1::2]
            yield cells, on_host, self._bytes[: sum(sizes)].split_with_sizes(sizes)


def _spans(starts: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Returns the start and end of each transfer for parts at sorted offsets.

    Neighbours are joined. CUDA refuses a transfer that runs from one pinned piece into the next.
    """
    ends = starts + size
    apart = starts[1:] != ends[:-1]
    starts, ends = starts[np.append(True, apart)], ends[np.append(apart, True)]
    cuts = np.arange(starts[0] // PIN_BYTES + 1, -(-ends[-1] // PIN_BYTES)) * PIN_BYTES
    cuts = cuts[cuts < ends[np.searchsorted(starts, cuts) - 1]]
    return np.sort(np.concatenate([starts, ends, cuts, cuts])).reshape(-1, 2)


class CudaPages:
    """A KV cache on a GPU. It pins the shared memory, and copies in lanes, each with a stream of its own.

    For tests it also takes CPU tensors, and then has no streams and pins nothing.
    """

    def __init__(self, runs: Sequence[torch.Tensor], columns: Sequence[int] = ()) -> None:
        self._device = runs[0].device
        self._lanes = [Staging(runs, STAGING_BYTES, columns) for _ in range(LANES)]
        self._streams = [torch.cuda.Stream(self._device) for _ in range(LANES)] if runs[0].is_cuda else []
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._pinned: list[int] = []
        self.part_bytes = self._lanes[0].part_bytes

    @property
    def pinned(self) -> bool:
        """Whether all of the attached memory is pinned."""
        return len(self._pinned) * PIN_BYTES >= len(self._memory)

    def attach(self, memory: Bytes) -> None:
        self._memory = torch.from_numpy(memory)
        if not self._streams:
            return
        torch.cuda.set_device(self._device)
        for start in range(0, len(memory), PIN_BYTES):
            address, size = memory.ctypes.data + start, min(PIN_BYTES, len(memory) - start)
            if status := int(torch.cuda.cudart().cudaHostRegister(address, size, HOST_REGISTER_PORTABLE)):
                log.warning(
                    "Stoker: cannot pin the store's memory beyond %d MiB (CUDA error %d); copies are slower",
                    start >> 20,
                    status,
                )
                with suppress(RuntimeError):  # This thread's next kernel launch reports the error, once.
                    torch.zeros(1, device=self._device).add_(1)
                return
            self._pinned.append(address)

    def detach(self) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop())
        self._memory = torch.empty(0, dtype=torch.uint8)

    def mark(self) -> object:
        if not self._streams:
            return None
        event = torch.cuda.Event(blocking=True)  # The thread that waits for it sleeps, and does not spin.
        event.record(torch.cuda.current_stream(self._device))
        return event

    def wait(self, mark: Any) -> None:
        if mark is not None:
            mark.synchronize()

    def load(self, blocks: Sequence[BlockId], offsets: Sequence[int]) -> None:
        self._copy(Staging.load, blocks, offsets)

    def save(self, blocks: Sequence[BlockId], offsets: Sequence[int], mark: object) -> None:
        self.wait(mark)
        self._copy(Staging.save, blocks, offsets)

    def _copy(self, move: Callable[..., None], blocks: Sequence[BlockId], offsets: Sequence[int]) -> None:
        size = self._lanes[0].batch_blocks
        try:
            for turn, first in enumerate(range(0, len(blocks), size)):
                lane, batch = turn % LANES, slice(first, first + size)
                on_stream = torch.cuda.stream(self._streams[lane]) if self._streams else nullcontext()
                with torch.inference_mode(), on_stream:
                    move(self._lanes[lane], self._memory, blocks[batch], offsets[batch])
        finally:
            for stream in self._streams:
                stream.synchronize()
