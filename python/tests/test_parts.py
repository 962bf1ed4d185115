"""The cost model, settings, page arithmetic and the state of weights files."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from stoker_vllm.client import Found
from stoker_vllm.cost import Cost
from stoker_vllm.pages import HostPages, Layers, merge
from stoker_vllm.settings import Settings
from stoker_vllm.weights import survey


@pytest.mark.parametrize(
    ("tiers", "first", "host", "disk", "loaded"),
    [
        ("hhdd", 0, 10_000, 2000, 4),
        ("hhdd", 0, 10_000, 25, 2),
        ("hhdd", 2, 10_000, 25, 0),
        ("hhdd", 0, 10_000, 1100, 2),  # A disk block pays for both copies.
        ("hhdd", 0, 900, 0, 0),
        ("hhdd", 1, 0, 0, 3),
        ("dhhh", 0, 10_000, 500, 4),  # One slow block is worth the fast ones behind it.
        ("dhhh", 0, 10_000, 25, 0),
        ("hh", 3, 0, 0, 0),
    ],
)
def test_fault_tier_cost(tiers: str, first: int, host: int, disk: int, loaded: int) -> None:
    one_block_a_second = Cost(16, 1000, prefill_speed=16)
    found = Found(1, host, disk, bytes(" hd".index(tier) for tier in tiers))
    assert one_block_a_second.choose(found, first) == loaded


def test_prefill_speed_is_learned_from_long_steps() -> None:
    cost = Cost(100, 1)
    cost.observe(3, 9)
    assert cost.recompute(1) is None
    cost.observe(1000, 30)
    assert cost.recompute(10) == 30
    cost.observe(1000, 3)
    assert cost.recompute(10) == 3, "the first may have compiled kernels"
    for _ in range(100):
        cost.observe(1000, 1)
    assert cost.recompute(20) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({}, 'needs "socket"'),
        ({"socket": 1}, "socket must be a string"),
        ({"socket": "s", "sockett": "s"}, "unknown setting 'sockett'"),
        ({"socket": "s", "url": "localhost:8000"}, "url must be like"),
        ({"socket": "s", "prefill_tokens_per_second": 0}, "positive number"),
        ({"socket": "s", "prefill_tokens_per_second": "9"}, "positive number"),
    ],
)
def test_bad_settings_are_named(config: dict[str, Any], problem: str) -> None:
    with pytest.raises(ValueError, match=problem):
        Settings.parse(config)


def test_the_worker_is_named_for_its_url() -> None:
    config = {"socket": "s", "url": "http://10.0.0.5:8000/"}
    assert Settings.parse(config).worker == "10.0.0.5:8000"
    assert Settings.parse({**config, "worker": "a"}).worker == "a"


def test_evenly_spaced_layers_merge() -> None:
    layers = [Layers(1, start, 8, 8) for start in (0, 80, 160, 400, 320)] + [Layers(2, 400, 8, 8)]
    assert merge(layers) == [Layers(1, 0, 8, 8, 3, 80), *layers[3:]]


def test_a_part_is_its_layers_in_order_and_stays_inside_the_memory() -> None:
    runs = [np.arange(24, dtype=np.uint8).reshape(2, 3, 4).swapaxes(0, 1), np.full((3, 1, 2), 99, np.uint8)]
    pages, memory = HostPages(runs), np.zeros(12, np.uint8)
    pages.attach(memory)
    pages.save([1], [2], None)
    assert memory.tolist() == [0, 0, 4, 5, 6, 7, 16, 17, 18, 19, 99, 99]
    pages.load([2], [0])
    assert [run[2].tolist() for run in runs] == [[[0, 0, 4, 5], [6, 7, 16, 17]], [[18, 19]]]
    with pytest.raises(IndexError):
        pages.save([1], [3], None)


def test_weights_differ_after_a_write_that_keeps_size_and_time(tmp_path: Path) -> None:
    file = tmp_path / "weights"
    file.write_text("1")
    before, stat = survey(str(tmp_path)), file.stat()
    time.sleep(0.02)
    file.write_text("2")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = survey(str(tmp_path))
    assert before and after and before.digest != after.digest
    assert survey(str(tmp_path / "absent")) is None


def test_a_new_link_to_old_weights_is_a_change(tmp_path: Path) -> None:
    (tmp_path / "v1" / "x").mkdir(parents=True)
    time.sleep(0.02)
    (tmp_path / "latest").symlink_to("v1")
    direct, linked = survey(str(tmp_path / "v1" / "x")), survey(str(tmp_path / "latest" / "x"))
    assert direct and linked and direct.changed < linked.changed
