"""The CUDA path on CPU tensors, and `gpu_check.py` itself. It needs torch, so `make e2e` runs it."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.overrides import TorchFunctionMode

import gpu_check
from stoker_vllm import cuda
from stoker_vllm.cuda import CudaPages, Staging
from stoker_vllm.messages import ABSENT
from stoker_vllm.pages import HostPages, Pages

BLOCKS, OFFSETS = [4, 0, 3, 1, 5], [4096, 0, 300, 9000, 600]
SMALL_CHECK = ["--device", "cpu", "--host-mib", "24"]


def random_runs() -> list[torch.Tensor]:
    noise = torch.Generator().manual_seed(1)
    by_layer = torch.randint(256, (3, 6, 64), dtype=torch.uint8, generator=noise).transpose(0, 1)
    return [by_layer, torch.randint(256, (6, 2, 32), dtype=torch.uint8, generator=noise)]


def saved_by_host(runs: list[torch.Tensor]) -> np.ndarray:
    pages, memory = HostPages([run.numpy() for run in runs]), np.zeros(16384, np.uint8)
    pages.attach(memory)
    pages.save(BLOCKS, OFFSETS, None)
    return memory


def check_loaded(runs: list[torch.Tensor]) -> None:
    for got, want in zip(runs, random_runs(), strict=True):
        want[2] = 0
        assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("staging_bytes", [1, 512, 1 << 20])
def test_staging_moves_the_same_bytes_as_the_host_path(staging_bytes: int) -> None:
    runs, memory = random_runs(), torch.zeros(16384, dtype=torch.uint8)
    staging = Staging(runs, staging_bytes)
    staging.save(memory, BLOCKS, OFFSETS)
    assert np.array_equal(memory.numpy(), saved_by_host(runs))
    for run in runs:
        run.zero_()
    staging.load(memory, BLOCKS, OFFSETS)
    check_loaded(runs)


@pytest.mark.parametrize("seed", range(20))
def test_rows_of_a_hybrid_cache_move_as_on_the_host(seed: int, monkeypatch: pytest.MonkeyPatch) -> None:
    rng, page = random.Random(seed), [8, 24, 7][seed % 3]
    monkeypatch.setattr(cuda, "STAGING_BYTES", rng.randint(1, 30) * page)
    monkeypatch.setattr(cuda, "PIN_BYTES", rng.randint(1, 200))
    first = np.frombuffer(rng.randbytes(3 * 40 * page), np.uint8).reshape(3, 40, page)
    caches, columns = [torch.tensor(first), torch.tensor(first)], [0, 1] * 3
    runs = [[layer[:, None] for layer in cache for _ in range(2)] for cache in caches]
    both: list[Pages] = [CudaPages(runs[0], columns), HostPages([run.numpy() for run in runs[1]], columns)]
    memories = np.zeros((2, 12 * 6 * page), np.uint8)
    ids, offsets = rng.sample(range(40), 36), [6 * page * slot for slot in rng.sample(range(12), 9)]
    rows = list(zip(ids[::2], ids[1::2], strict=True))
    targets = [(full, rng.choice([window, ABSENT])) for full, window in rows[9:]]
    for pages, memory in zip(both, memories, strict=True):
        pages.attach(memory)
        pages.save(rows[:9], offsets, None)
        pages.load(targets, offsets)
    assert np.array_equal(*memories) and torch.equal(*caches)
    assert not np.array_equal(caches[0].numpy(), first)


@pytest.mark.parametrize(("block", "offset"), [(6, 0), (-2, 0), (ABSENT, 0), (0, -1), (0, 16384 - 255)])
def test_a_save_stays_inside_the_cache_and_the_memory(block: int, offset: int) -> None:
    with pytest.raises(IndexError):
        Staging(random_runs()).save(torch.zeros(16384, dtype=torch.uint8), [block], [offset])


@pytest.mark.parametrize("method", [Staging.load, Staging.save])
def test_a_batch_takes_as_many_calls_for_any_number_of_blocks_and_layers(method: Callable[..., None]) -> None:
    class Counter(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.calls += 1
            return function(*args, **kwargs or {})

    def calls(blocks: int, layers: int) -> int:
        staging = Staging([torch.zeros(blocks, 1, 64, dtype=torch.uint8) for _ in range(layers)])
        apart = 2 * staging.part_bytes
        memory = torch.zeros(blocks * apart, dtype=torch.uint8)
        with Counter() as counter:
            method(staging, memory, range(blocks), range(0, len(memory), apart))
        return counter.calls

    assert 0 < calls(2, 1) == calls(200, 40)


class Driver:
    """Stands for CUDA's runtime. It pins so many pieces, and refuses a transfer that crosses one's edge."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch, pieces: int) -> None:
        self.pinned: dict[int, int] = {}
        self._pieces, self._copy = pieces, torch._foreach_copy_
        monkeypatch.setattr(cuda, "PIN_BYTES", 4200)
        monkeypatch.setattr(torch, "_foreach_copy_", self.copy)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: self)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        if len(self.pinned) == self._pieces:
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address: int) -> None:
        del self.pinned[address]

    def copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor], non_blocking: bool) -> None:
        for span in (*targets, *sources):
            for address, size in self.pinned.items():
                assert not any(0 < edge - span.data_ptr() < len(span) for edge in (address, address + size))
        self._copy(targets, sources)


@pytest.mark.parametrize(("pieces", "sizes"), [(9, [4200, 4200, 4200, 3784]), (1, [4200])])
def test_memory_is_pinned_in_pieces_that_no_transfer_crosses(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture, pieces: int, sizes: list[int]
) -> None:
    driver, memory = Driver(monkeypatch, pieces), np.zeros(16384, np.uint8)
    monkeypatch.setattr(cuda.log, "handlers", [caplog.handler])
    pages = CudaPages(random_runs())
    pages._streams = [SimpleNamespace(synchronize=lambda: None)] * cuda.LANES
    pages.attach(memory)
    assert list(driver.pinned.values()) == sizes
    assert pages.pinned == (sum(sizes) == len(memory)) == ("cannot pin" not in caplog.text)
    pages.save(BLOCKS, OFFSETS, None)
    assert np.array_equal(memory, saved_by_host(random_runs()))
    pages.detach()
    assert not driver.pinned


def test_the_check_passes_on_a_cpu(capsys: pytest.CaptureFixture[str]) -> None:
    assert gpu_check.main(SMALL_CHECK) == 0
    report = capsys.readouterr().out
    assert all(shape.name in report for shape in gpu_check.SHAPES) and "Every byte was right" in report


@pytest.mark.parametrize("way", gpu_check.WAYS)
def test_the_check_finds_one_wrong_bit(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str], way: str
) -> None:
    copy = getattr(CudaPages, way)

    def spoiled(pages: CudaPages, *arguments: Any) -> None:
        copy(pages, *arguments)
        (pages._memory if way == "save" else pages._lanes[0]._runs[-1][-1, 0])[-1] ^= 1

    monkeypatch.setattr(CudaPages, way, spoiled)
    assert gpu_check.main(SMALL_CHECK) == 1
    assert f"a {way} wrote wrong bytes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--device", "tpu"], "--device must be"),
        (["--device", "cuda:99"], "no GPU"),
        ([*SMALL_CHECK, "--stoker", "/absent"], "/absent is missing"),
        ([*SMALL_CHECK, "--host-mib", "1"], "--host-mib is too small"),
        ([*SMALL_CHECK, "--host-mib", "0"], "the store did not start"),
    ],
)
def test_the_check_names_what_it_lacks(
    capsys: pytest.CaptureFixture[str], arguments: list[str], problem: str
) -> None:
    assert gpu_check.main(arguments) == 1
    assert problem in capsys.readouterr().err
