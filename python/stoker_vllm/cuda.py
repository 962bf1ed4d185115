"""Copies blocks between a GPU and shared memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from .client import log
from .pages import Bytes

# Small enough for the slack that vLLM leaves in GPU memory, and large enough to fill the bus.
STAGING_BYTES = 32 << 20
HOST_REGISTER_PORTABLE = 1


class Staging:
    """Gathers pages on their own device, so that a block crosses the bus in one transfer.

    `runs` have the shape (blocks, layers, page bytes). All work goes to the current stream.
    """

    def __init__(self, runs: Sequence[torch.Tensor], staging_bytes: int = STAGING_BYTES) -> None:
        self.part_bytes: int = sum(run[0].numel() for run in runs)
        rows = max(staging_bytes // self.part_bytes, 1)
        self._parts = torch.empty((rows, self.part_bytes), dtype=torch.uint8, device=runs[0].device)
        shares = self._parts.split([run[0].numel() for run in runs], dim=1)
        self._pairs = [
            (run, share.unflatten(1, run.shape[1:])) for run, share in zip(runs, shares, strict=True)
        ]

    def load(self, memory: torch.Tensor, blocks: Sequence[int], offsets: Sequence[int]) -> None:
        for ids, parts in self._batches(memory, blocks, offsets):
            for row, part in enumerate(parts):
                self._parts[row].copy_(part, non_blocking=True)
            for run, share in self._pairs:
                run.index_copy_(0, ids, share[: len(parts)])

    def save(self, memory: torch.Tensor, blocks: Sequence[int], offsets: Sequence[int]) -> None:
        for ids, parts in self._batches(memory, blocks, offsets):
            for run, share in self._pairs:
                torch.index_select(run, 0, ids, out=share[: len(parts)])
            for row, part in enumerate(parts):
                part.copy_(self._parts[row], non_blocking=True)

    def _batches(
        self, memory: torch.Tensor, blocks: Sequence[int], offsets: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
        ids, rows = torch.tensor(blocks, device=self._parts.device), len(self._parts)
        for i in range(0, len(blocks), rows):
            yield ids[i : i + rows], [memory.narrow(0, at, self.part_bytes) for at in offsets[i : i + rows]]


class CudaPages:
    """A KV cache on a GPU. It pins the shared memory, and copies on a stream of its own."""

    def __init__(self, runs: Sequence[torch.Tensor]) -> None:
        self._device = runs[0].device
        self._staging = Staging(runs)
        self._stream = torch.cuda.Stream(self._device)
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._pinned = False
        self.part_bytes = self._staging.part_bytes

    def attach(self, memory: Bytes) -> None:
        torch.cuda.set_device(self._device)
        self._memory = torch.from_numpy(memory)
        status = torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), HOST_REGISTER_PORTABLE)
        self._pinned = int(status) == 0
        if not self._pinned:
            log.warning(
                "Stoker: cannot pin the store's memory (CUDA error %d); copies are slower", int(status)
            )
            with suppress(RuntimeError):  # This thread's next kernel launch reports the error, once.
                torch.zeros(1, device=self._device).add_(1)

    def detach(self) -> None:
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
        self._memory, self._pinned = torch.empty(0, dtype=torch.uint8), False

    def mark(self) -> object:
        return torch.cuda.current_stream(self._device).record_event()

    def load(self, blocks: Sequence[int], offsets: Sequence[int]) -> None:
        # vLLM hands a load only blocks that no step in flight writes, so there is nothing to wait for.
        with self._copying():
            self._staging.load(self._memory, blocks, offsets)

    def save(self, blocks: Sequence[int], offsets: Sequence[int], mark: object) -> None:
        with self._copying():
            self._stream.wait_event(mark)
            self._staging.save(self._memory, blocks, offsets)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()
