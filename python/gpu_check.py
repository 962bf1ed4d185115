"""Runs the connector's CUDA path against a real `stoker store`: `make gpu-check`.

It needs PyTorch with NumPy, and neither vLLM nor a network. It compares every byte, and prints each speed
beside that of one plain copy of as many bytes between pinned memory and the device.
"""

import argparse
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from stoker_vllm import cuda
from stoker_vllm.client import NO_PARENT, Hello, Memory, Name, Reply, Session, StoreError
from stoker_vllm.messages import ABSENT, BlockId, Copied, Copy, Plan
from stoker_vllm.rank import Rank

TARGET = 0.8
ROUNDS = 5
WAYS = "save", "load"
PATIENCE_SECONDS = 120

T = TypeVar("T")


class CheckError(Exception):
    """The check failed, or could not run."""


class Shape(NamedTuple):
    """One rank's KV cache, with the sizes of a real model at 16 tokens a block."""

    name: str
    layers: int
    page: int
    # How it is allocated: in one piece by "layer" or by "block", or with each layer "apart".
    order: str
    ranks: int = 1
    # Whether every second layer has a window. Those take their pages from a second block of the row.
    windows: bool = False


SHAPES = [
    Shape("Qwen3-8B", 36, 65536, "layer"),
    Shape("Qwen3-8B, by block", 36, 65536, "block"),
    Shape("Llama 70B, 1 rank of 8", 80, 8192, "layer", ranks=8),
    Shape("DeepSeek V3", 61, 18432, "apart"),
    Shape("gpt-oss-120b", 36, 32768, "layer", windows=True),
]


class Cache:
    """A cache of random bytes. It finds a block's bytes by plain indexing, with none of the connector."""

    def __init__(self, shape: Shape, rows: int, device: torch.device) -> None:
        self.width = 2 if shape.windows else 1
        self.blocks, slots = rows * self.width + 7, shape.layers // self.width
        empty = partial(torch.empty, dtype=torch.uint8, device=device)
        if shape.order == "apart":
            self.slots = [empty(self.blocks, shape.page) for _ in range(slots)]
        elif shape.order == "block":
            self.slots = list(empty(self.blocks, slots, shape.page).unbind(1))
        else:
            self.slots = list(empty(slots, self.blocks, shape.page))
        # As in vLLM, the groups of a hybrid cache draw their blocks from the same memory.
        self.layers = [(slot, column) for slot in self.slots for column in range(self.width)]
        self.scramble()

    def scramble(self) -> None:
        for slot in self.slots:
            slot.random_(256)

    def choose(self, rows: int, rng: random.Random) -> list[tuple[int, ...]]:
        ids = rng.sample(range(self.blocks), rows * self.width)
        return [tuple(ids[at : at + self.width]) for at in range(0, len(ids), self.width)]

    def parts(self, rows: list[tuple[int, ...]]) -> torch.Tensor:
        return torch.cat([slot[[row[column] for row in rows]] for slot, column in self.layers], 1)

    def after_load(self, rows: list[tuple[int, ...]], parts: torch.Tensor) -> list[torch.Tensor]:
        """Returns what the whole cache should hold once these parts are loaded."""
        slots = [slot.clone() for slot in self.slots]
        for layer, pages in enumerate(parts.chunk(len(self.layers), 1)):
            slot, column = divmod(layer, self.width)
            present = [i for i, row in enumerate(rows) if row[column] != ABSENT]
            slots[slot][[rows[i][column] for i in present]] = pages[present]
        return slots


class Trial:
    """One shape's session, and its rank."""

    def __init__(self, stack: ExitStack, path: str, shape: Shape, size: int, device: torch.device) -> None:
        self.shape, self.device, self.rng = shape, device, random.Random(1)
        self.part = shape.layers * shape.page
        self.start = self.part * (shape.ranks // 2)
        block_bytes = self.part * shape.ranks
        self.count = size * 9 // 10 // block_bytes
        require(self.count >= 2, f"--host-mib is too small for {shape.name}")
        self.cache = Cache(shape, self.count, device)
        layers = self.cache.layers
        self.pages = cuda.CudaPages([slot[:, None] for slot, _ in layers], [column for _, column in layers])

        self.session = Session(path, Hello("gpu-check", "", shape.name, 0, 16, block_bytes, "1" * 32))
        stack.callback(self.session.close)
        self.id = self.answer(self.session.welcome)
        memory = Memory(path, self.id)  # A mapping of its own shows what really reached the store.
        stack.callback(memory.close)
        self.memory = torch.from_numpy(memory.bytes)
        self.rank = Rank(path, self.pages, self.start)
        stack.callback(self.rank.close)
        began = time.monotonic()
        self.run(Plan(self.id))
        self.join_seconds = time.monotonic() - began
        require(device.type == "cpu" or self.pages.pinned, "the store's memory could not be pinned")

    def answer(self, reply: Reply[T]) -> T:
        value = self.session.wait(reply, PATIENCE_SECONDS)
        if value is None:
            raise CheckError(self.session.error or "the store does not answer")
        return value

    def run(self, plan: Plan) -> Copied:
        self.rank.submit(plan)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (reports := self.rank.take()):
            require(time.monotonic() < deadline, "a copy hangs")
            time.sleep(0.005)
        require(reports[0].ok, f"{self.shape.name}: a copy failed")
        return reports[0]

    def fastest(self, plan: Plan) -> float:
        return min(self.run(plan).seconds for _ in range(ROUNDS))

    def ids(self, rows: list[tuple[int, ...]]) -> list[BlockId]:
        return [row if self.shape.windows else row[0] for row in rows]

    def scramble_slowly(self) -> None:
        """Stands for a step that is still running when a copy is submitted. The copy must wait for it."""
        if self.device.type == "cuda":
            torch.cuda._sleep(200_000_000)  # Cycles.
        self.cache.scramble()

    def save(self) -> tuple[list[bytes], torch.Tensor, float]:
        """Returns the keys of the stored blocks, their right bytes, and the seconds of the copy."""
        names = [Name(self.rng.randbytes(16), i, i) for i in range(self.count)]
        lease, _, offsets = self.answer(self.session.reserve(NO_PARENT, names))
        require(len(offsets) == self.count, "the store has no room")
        rows = self.cache.choose(self.count, self.rng)
        plan = Plan(self.id, saves=[Copy(self.id, lease, self.ids(rows), list(offsets))])
        seconds = self.fastest(plan)

        self.memory.fill_(0xA5)
        self.scramble_slowly()
        self.run(plan)
        parts, want = self.cache.parts(rows), torch.full_like(self.memory, 0xA5)
        for offset, part in zip(offsets, parts.cpu(), strict=True):
            want[offset + self.start :][: self.part] = part
        require(torch.equal(self.memory, want), f"{self.shape.name}: a save wrote wrong bytes")
        self.answer(self.session.commit(lease))
        return [name.key for name in names], parts, seconds

    def load(self, keys: list[bytes], parts: torch.Tensor) -> float:
        found = self.answer(self.session.lookup(keys))
        require(len(found.tiers) == self.count, "the store lost some blocks")
        offsets = list(self.answer(self.session.load(found.lease, 0, self.count)))
        rows = self.cache.choose(self.count, self.rng)
        if self.shape.windows:  # The engine has no blocks for what is behind a window.
            rows = [(full, ABSENT) for full, _ in rows[: self.count // 2]] + rows[self.count // 2 :]
        plan = Plan(self.id, loads=[Copy(self.id, found.lease, self.ids(rows), offsets, "request")])
        seconds = self.fastest(plan)

        torch.manual_seed(2)
        self.cache.scramble()
        want = self.cache.after_load(rows, parts)
        torch.manual_seed(2)
        self.scramble_slowly()
        self.run(plan)
        same = all(map(torch.equal, self.cache.slots, want))
        require(same, f"{self.shape.name}: a load wrote wrong bytes")
        self.session.release(found.lease)
        return seconds


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


def plain_seconds(size: int, device: torch.device) -> tuple[float, float]:
    """Times one plain copy from the device, and one to it."""
    gpu = device.type == "cuda"
    host = torch.ones(size, dtype=torch.uint8, pin_memory=gpu)
    there = torch.ones(size, dtype=torch.uint8, device=device)
    finish: Callable[[], None] = partial(torch.cuda.synchronize, device) if gpu else lambda: None

    def timed(target: torch.Tensor, source: torch.Tensor) -> float:
        finish()
        began = time.monotonic()
        target.copy_(source, non_blocking=True)
        finish()
        return time.monotonic() - began

    return min(timed(host, there) for _ in range(ROUNDS)), min(timed(there, host) for _ in range(ROUNDS))


@contextmanager
def store(binary: str, size: int) -> Iterator[str]:
    """Runs a store with an empty host tier, and yields its socket."""
    require(os.access(binary, os.X_OK), f"{binary} is missing; run `make build`")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        path = f"{folder}/socket"
        flags = ["--socket", path, "--admin", "127.0.0.1:0", "--host-size", str(size)]
        with subprocess.Popen([binary, "store", *flags], stderr=log) as process:
            try:
                deadline = time.monotonic() + PATIENCE_SECONDS
                while not listening(path):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise CheckError(f"the store did not start: {log.read().strip()}")
                    time.sleep(0.02)
                yield path
            finally:
                process.kill()


def listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def check(binary: str, size: int, device: torch.device) -> None:
    gpu = device.type == "cuda"
    if gpu:
        found = (device.index or 0) < torch.cuda.device_count()
        require(found, f"PyTorch sees no GPU at {device}; DEVICE=cpu checks the rest")
        torch.cuda.set_device(device)
        device = torch.device("cuda", torch.cuda.current_device())
    where = torch.cuda.get_device_name(device) if gpu else "a CPU, so with no streams and no pinning"
    print(f"PyTorch {torch.__version__} on {where}. Speeds are in GB/s.")
    print(f"{'cache':24}{'join, s':>8}" + "".join(f"{way:>8}{'plain':>7}{'ratio':>7}" for way in WAYS))
    ratios = []
    for shape in SHAPES:
        with ExitStack() as stack:
            trial = Trial(stack, stack.enter_context(store(binary, size)), shape, size, device)
            keys, parts, saving = trial.save()
            took, moved = (saving, trial.load(keys, parts)), parts.numel()
        line = f"{shape.name:24}{trial.join_seconds:8.2f}"
        del trial, parts
        for ours, plain in zip(took, plain_seconds(moved, device), strict=True):
            ratios.append(plain / ours)
            line += f"{moved / ours / 1e9:8.1f}{moved / plain / 1e9:7.1f}{plain / ours:7.2f}"
        print(line, flush=True)
    verdict = "meets" if min(ratios) >= TARGET else "misses"
    print("Every byte was right." + (f" The lowest ratio {verdict} the target of {TARGET}." if gpu else ""))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu runs the same code on CPU tensors")
    parser.add_argument("--stoker", default=str(Path(__file__).parents[1] / "bin" / "stoker"))
    parser.add_argument("--host-mib", type=int, default=1536, help="the store's host tier")
    options = parser.parse_args(arguments)
    try:
        require(
            re.fullmatch(r"cpu|cuda(:[1-9]?\d)?", options.device), "--device must be cpu, cuda or like cuda:1"
        )
        check(options.stoker, options.host_mib << 20, torch.device(options.device))
    except (CheckError, StoreError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
