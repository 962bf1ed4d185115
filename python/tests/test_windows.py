"""A model with sliding windows, whose engine frees and reuses a request's blocks while it runs."""

import pytest
from conftest import Store, eventually
from engine import SIZE, Gate, Request, Start, prompt

from stoker_vllm.hybrid import STRANDED_REQUESTS


def test_any_prefix_of_a_prompt_comes_back(store: Store, start: Start) -> None:
    store.start()
    engine = start(window=2)
    assert engine.run(first := prompt(20, to_generate=2 * SIZE)) == 0
    assert [engine.run(prompt(blocks)) for blocks in (20, 9, 1)] == [20, 9, 1]
    assert engine.run(Request(first.all_token_ids)) == 22
    assert len(engine.free) == 64
    eventually(lambda: store.blocks("active") == 0)


def test_a_load_goes_on_from_a_window_on_the_device(store: Store, start: Start) -> None:
    store.start()
    engine = start(window=2)
    engine.run(prompt(20))
    for blocks in 9, 20:
        engine.run(prompt(8))
        engine.waiting.append(request := prompt(blocks))
        engine.drain()
        assert request.loaded == blocks - 8


def test_a_slow_save_keeps_the_blocks_that_a_window_has_left(store: Store, start: Start) -> None:
    store.start()
    engine = start(window=2)
    gate = Gate(engine, 0, "save")
    engine.waiting.append(request := prompt(20))
    engine.until(lambda: request.ended)
    gate.open.set()
    engine.drain()
    assert [engine.run(prompt(blocks)) for blocks in range(2, 21, 2)] == list(range(2, 21, 2))


def test_a_request_that_only_just_fits_waits_for_its_saves(
    store: Store, start: Start, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("engine.CHUNK", 10 * SIZE)  # So a step fills blocks that the next one frees.
    store.start()
    engine = start(window=2, blocks=21 + 13)
    engine.waiting.append(request := prompt(20))
    engine.until(lambda: request.ended or engine.counts["preempted"])
    assert not engine.counts["preempted"]
    engine.drain()
    assert engine.run(prompt(20)) == 20


def test_without_a_store_no_block_stays_held(start: Start) -> None:
    engine = start(window=2, blocks=21 + 5)
    assert engine.run(prompt(20)) == 0
    assert len(engine.free) == 26 and not engine.counts["preempted"]


def test_a_prefix_that_the_store_has_lost_is_computed_again(store: Store, start: Start) -> None:
    engine = start(window=2)
    engine.run(prompt())
    store.start()
    eventually(lambda: engine.scheduler.plan().session)
    for turn in range(STRANDED_REQUESTS + 1):
        assert store.blocks("inactive") == 0
        engine.waiting.append(Request(prompt().all_token_ids + [100 + turn] * 2 * SIZE))
        engine.drain()
    assert engine.run(prompt()) == 8
