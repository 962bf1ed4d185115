"""What needs torch and vLLM but no engine. `make e2e` runs it; on a machine with a GPU it tests CUDA too."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

pytest.importorskip("vllm")

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec

from stoker_vllm import layout
from stoker_vllm.cuda import CudaPages, Staging
from stoker_vllm.pages import HostPages

BLOCKS, OFFSETS = [4, 0, 3, 1, 5], [4096, 0, 300, 9000, 600]
SHAPE = {"block_size": 16, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float16}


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_moves_the_same_bytes_as_the_host_path() -> None:
    runs, memory = [run.cuda() for run in random_runs()], np.zeros(16384, np.uint8)
    pages = CudaPages(runs)
    pages.attach(memory)
    pages.save(BLOCKS, OFFSETS, pages.mark())
    assert np.array_equal(memory, saved_by_host(random_runs()))
    for run in runs:
        run.zero_()
    torch.cuda.synchronize()
    pages.load(BLOCKS, OFFSETS)
    pages.detach()
    check_loaded(runs)


@pytest.mark.parametrize(
    ("order", "start", "block_step"),
    [("LBNHC", 1200, 240), ("LBHNC", 1200, 240), ("BLNHC", 240, 480), ("BLHNC", 240, 480)],
)
def test_pages_are_found_in_any_order_that_keeps_them_whole(order: str, start: int, block_step: int) -> None:
    found = layout.locate("layer", second_layer(order), 5, 240)
    assert (found.start, found.page, found.block_step) == (start, 240, block_step)


def test_a_block_may_be_several_of_the_kernels() -> None:
    assert layout.locate("layer", torch.zeros(10, 30), 5, 240).block_step == 240


@pytest.mark.parametrize("order", ["BHLNC", "LHBNC"])
def test_scattered_pages_are_refused(order: str) -> None:
    with pytest.raises(ValueError, match="pages of layer are not contiguous"):
        layout.locate("layer", second_layer(order), 5, 240)


def second_layer(order: str) -> torch.Tensor:
    sizes = {"L": 2, "B": 5, "H": 3, "N": 4, "C": 10}
    cache = torch.zeros([sizes[axis] for axis in order], dtype=torch.float16)
    return cache.permute([order.index(axis) for axis in "LBHNC"])[1]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"kv_role": "kv_producer"}, "kv_both"),
        ({"kv_load_failure_policy": "fail"}, "recompute"),
        ({"enable_prefix_caching": False}, "--enable-prefix-caching"),
        ({"decode_context_parallel_size": 2}, "context parallelism"),
        ({"specs": []}, "0 KV cache groups"),
        ({"specs": [FullAttentionSpec(**SHAPE)] * 2}, "2 KV cache groups"),
        ({"specs": [SlidingWindowSpec(**SHAPE, sliding_window=64)]}, "SlidingWindowSpec"),
    ],
)
def test_what_cannot_be_kept_is_refused_at_start(change: dict[str, Any], problem: str) -> None:
    good = {
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "enable_prefix_caching": True,
        "decode_context_parallel_size": 1,
        "prefill_context_parallel_size": 1,
        "specs": [FullAttentionSpec(**SHAPE)],
    }
    flat = SimpleNamespace(**good | change)
    groups = [SimpleNamespace(layer_names=["layer"], kv_cache_spec=spec) for spec in flat.specs]
    config = SimpleNamespace(kv_transfer_config=flat, parallel_config=flat, cache_config=flat)
    with pytest.raises(ValueError, match=problem):
        layout.check(config, SimpleNamespace(kv_cache_groups=groups))
