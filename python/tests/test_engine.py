"""The connector's halves between the test engine and the real store."""

import os
import random
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
from conftest import Store, eventually
from engine import SIZE, Gate, Lora, Request, Start, image, prompt

from stoker_vllm import link, loads, saves

SEEDS = int(os.environ.get("STOKER_TEST_SEEDS", "3"))


def fail(blocks: Sequence[int], *rest: object) -> None:
    raise RuntimeError("the device failed")


@pytest.mark.parametrize("ranks", [1, 3])
def test_evicted_blocks_come_back_to_any_engine(store: Store, start: Start, ranks: int) -> None:
    store.start()
    engine = start(ranks=ranks)
    first = prompt(to_generate=2 * SIZE)
    assert engine.run(first) == 0
    assert engine.run(prompt()) == 8
    assert engine.run(Request(list(range(8 * SIZE)))) == 7, "the last token is computed"
    assert start(ranks=ranks).run(Request(first.all_token_ids)) == 10, "generated blocks are saved too"
    assert start(ranks=2).run(prompt()) == 0
    eventually(lambda: store.blocks("active") == 0)


def test_only_what_the_device_lacks_is_loaded(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    engine.run(prompt(8))
    engine.run(prompt(3))
    engine.waiting.append(request := prompt(8))
    engine.drain()
    assert request.loaded == 5


def test_a_prefix_evicted_while_its_request_waits_is_loaded(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    engine.run(prompt())
    request = prompt()
    assert engine.scheduler.match(request, 8 * SIZE) == 0
    engine.until(lambda: engine.scheduler.match(request, 6 * SIZE) == 2 * SIZE)
    assert engine.run(request) == 8
    eventually(lambda: store.blocks("active") == 0)


def test_a_long_prompt_is_saved_in_batches(
    store: Store, start: Start, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(saves, "BATCH_BYTES", 1)
    store.start()
    engine = start()
    engine.run(prompt(30))
    assert engine.run(prompt(30)) == 30


def test_requests_that_tokens_do_not_describe_bypass_the_store(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    engine.run(prompt(prompt_embeds=object()))
    engine.run(prompt(resumable=True))
    assert engine.run(prompt()) == 0
    assert engine.run(prompt(prompt_embeds=object())) == 0
    assert engine.run(prompt(skip_reading_prefix_cache=True)) == 0


def test_fault_tenancy(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    for expected in 0, 8:
        assert [engine.run(prompt(cache_salt=salt)) for salt in (None, "a", "b")] == [expected] * 3


def test_fault_multimodal_key(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    # These agree in the 64 bits that the router's hash uses, and in their last 64.
    one, other = "a" * 31 + "0" + "a" * 32, "a" * 31 + "1" + "a" * 32
    engine.run(prompt(mm_features=[image(one, 13, 6)]))
    assert engine.run(prompt(mm_features=[image(other, 13, 6)])) == 3
    assert engine.run(prompt(mm_features=[image(one, 14, 6)])) == 3
    assert engine.run(prompt()) == 3
    assert engine.run(prompt(mm_features=[image(one, 13, 6)])) == 8


def write_adapter(folder: Path, weights: str) -> str:
    time.sleep(0.02)  # File times move in ticks.
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.bin").write_text(weights)
    time.sleep(0.02)
    return str(folder)


def test_fault_lora(store: Store, start: Start, tmp_path: Path) -> None:
    x, y = Lora("X", write_adapter(tmp_path / "x", "1")), Lora("Y", write_adapter(tmp_path / "y", "2"), 2)
    store.start()
    engine = start()
    kinds: list[dict[str, Any]] = [{}, {"lora_request": x}, {"lora_request": y}, {"cache_salt": "X"}]
    assert [engine.run(prompt(**kind)) for kind in kinds] == [0] * 4
    assert [start().run(prompt(**kind)) for kind in kinds] == [8] * 4

    reloaded = Lora("X", write_adapter(tmp_path / "x", "3"), load_inplace=True)
    assert [engine.run(prompt(lora_request=reloaded)) for _ in range(2)] == [0, 8]
    restarted = start()
    assert [restarted.run(prompt(lora_request=reloaded)) for _ in range(2)] == [0, 8]


def test_adapter_files_that_change_without_a_reload_poison_nobody(
    store: Store, start: Start, tmp_path: Path
) -> None:
    old = Lora("X", write_adapter(tmp_path, "1"))
    store.start()
    engine = start()
    write_adapter(tmp_path, "2")
    engine.run(prompt(lora_request=old))
    assert engine.run(prompt(lora_request=Lora("X", str(tmp_path), load_inplace=True))) == 0
    assert start().run(prompt(lora_request=Lora("X", str(tmp_path)))) == 0


def test_stale_device_blocks_of_a_reloaded_adapter_are_not_saved(
    store: Store, start: Start, tmp_path: Path
) -> None:
    old = Lora("X", write_adapter(tmp_path, "1"))
    store.start()
    engine = start()
    engine.run(prompt(lora_request=old))
    new = Lora("X", write_adapter(tmp_path, "2"), load_inplace=True)
    engine.checking = False  # The engine's own cache now gives it the old blocks, as vLLM's does.
    engine.waiting.append(prompt(lora_request=new))
    engine.drain()
    engine.checking = True
    assert engine.run(prompt(lora_request=new)) == 0


def test_an_adapter_reloaded_under_a_running_request_ends_its_saves(
    store: Store, start: Start, tmp_path: Path
) -> None:
    lora = Lora("X", write_adapter(tmp_path, "1"))
    store.start()
    engine = start()
    engine.waiting.append(request := prompt(30, lora_request=lora))
    engine.until(lambda: request.num_computed_tokens >= 5 * SIZE)
    write_adapter(tmp_path, "2")
    engine.drain()
    eventually(lambda: store.blocks("active") == 0)
    assert store.blocks("inactive") <= 5


def test_an_adapter_replaced_from_a_new_path_poisons_nobody(
    store: Store, start: Start, tmp_path: Path
) -> None:
    paths = write_adapter(tmp_path / "old", "1"), write_adapter(tmp_path / "new", "2")
    store.start()
    engine = start()
    old, new = Lora("X", paths[0]), Lora("X", paths[1], load_inplace=True)
    engine.run(prompt(start=100, lora_request=old))
    old.weights = new.weights  # The two have one id, so a request that is queued runs with the new weights.
    engine.scheduler.arrived(prompt(lora_request=new))
    engine.run(prompt(lora_request=old))
    assert start().run(prompt(lora_request=Lora("X", paths[0]))) == 0


def test_an_adapter_whose_parent_folder_is_swapped_poisons_nobody(
    store: Store, start: Start, tmp_path: Path
) -> None:
    live, staged = tmp_path / "live", tmp_path / "staged"
    for folder in live, staged:
        folder.mkdir()
        write_adapter(folder / "x", folder.name)
    store.start()
    engine = start()
    held = Lora("X", str(live / "x"))
    engine.run(prompt(start=100, lora_request=held))
    live.rename(tmp_path / "retired")
    staged.rename(live)
    engine.run(prompt(lora_request=held))
    assert start().run(prompt(lora_request=Lora("X", str(live / "x")))) == 0


def test_an_adapter_reloaded_in_place_stops_the_saves_of_its_requests(
    store: Store, start: Start, tmp_path: Path
) -> None:
    paths = write_adapter(tmp_path / "old", "1"), write_adapter(tmp_path / "new", "2")
    store.start()
    engine = start()
    engine.checking = False  # The running request mixes two sets of weights, as it does in vLLM.
    engine.read_adapter(Lora("X", paths[0]))
    engine.waiting.append(running := prompt(30, lora_request=Lora("X", paths[0])))
    engine.until(lambda: store.blocks("inactive"))
    before = running.num_computed_tokens // SIZE
    engine.waiting.append(prompt(start=500, lora_request=Lora("X", paths[0])))
    engine.read_adapter(Lora("X", paths[1], load_inplace=True))  # No request names the new files.
    engine.drain()
    other = start()
    assert 0 < other.run(prompt(30, lora_request=Lora("X", paths[0]))) <= before
    assert other.run(prompt(start=500, lora_request=Lora("X", paths[0]))) == 0


def test_an_adapter_whose_folder_is_swapped_before_its_first_request_poisons_nobody(
    store: Store, start: Start, tmp_path: Path
) -> None:
    live, staged = tmp_path / "live", tmp_path / "staged"
    for folder in live, staged:
        folder.mkdir()
        write_adapter(folder / "x", folder.name)
    store.start()
    engine = start()
    engine.read_adapter(held := Lora("X", str(live / "x")))
    live.rename(tmp_path / "retired")
    staged.rename(live)
    engine.run(prompt(lora_request=held))
    assert start().run(prompt(lora_request=Lora("X", str(live / "x")))) == 0


def test_a_drafters_last_block_is_not_loaded(store: Store, start: Start) -> None:
    store.start()
    engine = start(lookahead_tokens=1)
    assert [engine.run(prompt()) for _ in range(2)] == [0, 7]
    assert engine.run(prompt(12)) == 7, "the last that was found, not the prompt's last"
    assert start(lookahead_tokens=SIZE + 1).run(prompt(12)) == 10
    eventually(lambda: store.blocks("active") == 0)


def test_a_prompt_that_another_connector_brings_is_saved_but_not_loaded(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    assert [engine.run(prompt(kv_transfer_params={"do_remote_prefill": True})) for _ in range(2)] == [0, 0]
    assert engine.run(prompt(kv_transfer_params={"do_remote_decode": True})) == 8


def test_memory_is_pinned_before_any_request_and_no_request_waits_it_out(
    store: Store, start: Start, monkeypatch: pytest.MonkeyPatch
) -> None:
    store.start()
    start(ranks=2).run(prompt())
    engine = start(ranks=2)
    gate = Gate(engine, 1, "attach")
    engine.until(lambda: gate.reached.is_set() or not engine.scheduler.busy)
    assert engine.scheduler.busy, "an idle engine steps until its ranks have joined"
    with monkeypatch.context() as patch:
        patch.setattr(loads, "LOOKUP_SECONDS", (0, 0))
        engine.waiting.append(request := prompt())
        engine.until(lambda: request.ended)
    assert request.loaded == 0 and not gate.passed
    gate.open.set()
    engine.drain()
    assert engine.run(prompt()) == 8


def test_updated_weights_share_nothing(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    engine.run(prompt())
    engine.scheduler.weights_changed()
    assert [engine.run(prompt(9)) for _ in range(2)] == [0, 9]
    assert start().run(prompt(9)) == 8


def test_fault_tier_cost(store: Store, start: Start) -> None:
    store.start()
    start().run(prompt())
    slow, fast = start(prefill_speed=1e-3), start(prefill_speed=1e12)
    assert [slow.run(prompt()) for _ in range(2)] == [8, 8]
    assert [fast.run(prompt()) for _ in range(2)] == [8, 0], "one load is enough to measure the tier"
    eventually(lambda: store.blocks("active") == 0)


def test_a_block_is_no_hit_until_every_rank_has_written(store: Store, start: Start) -> None:
    store.start()
    engine, other = start(ranks=2), start(ranks=2)
    gate = Gate(engine, 1, "save")
    engine.waiting.append(prompt(1))
    engine.until(gate.reached.is_set)
    for _ in range(20):
        engine.step()
    other.waiting.append(early := prompt(1))
    other.until(lambda: early.ended)
    assert early.loaded == 0
    gate.open.set()
    engine.drain()
    assert engine.run(prompt(1)) == 1


def test_a_block_reused_during_its_save_is_not_stored(store: Store, start: Start) -> None:
    store.start()
    engine = start(blocks=3)
    gate = Gate(engine, 0, "save")
    engine.waiting.append(prompt(2))
    engine.until(gate.reached.is_set)
    engine.waiting.append(evictor := prompt(2, start=100))
    engine.until(lambda: evictor.ended)
    gate.open.set()
    engine.drain()
    assert engine.run(prompt(2)) == 0


@pytest.mark.parametrize("method", ["load", "save"])
def test_a_rank_whose_copy_fails_costs_only_the_hit(store: Store, start: Start, method: str) -> None:
    store.start()
    engine = start(ranks=2)
    setattr(engine.pages[1], method, fail)
    assert [engine.run(prompt()) for _ in range(2)] == [0, 0]
    assert engine.counts["failed loads"] == (method == "load")
    eventually(lambda: store.blocks("active") == 0)


def test_an_abort_keeps_the_lease_until_the_load_ends(store: Store, start: Start) -> None:
    store.start()
    engine = start()
    engine.run(prompt())
    engine.evict()
    gate = Gate(engine, 0, "load")
    engine.waiting.append(request := prompt())
    engine.until(gate.reached.is_set)
    engine.abort(request)
    engine.step()
    assert store.blocks("active") == 8
    gate.open.set()
    engine.drain()
    eventually(lambda: store.blocks("active") == 0)


def test_an_engine_runs_without_a_store_and_follows_its_restarts(store: Store, start: Start) -> None:
    engine = start()
    for _ in range(2):
        assert [engine.run(prompt()) for _ in range(2)] == [0, 0]
        store.start()
        eventually(lambda: engine.run(prompt()) == 8)
        store.stop()


def test_a_stalled_store_holds_nothing_up(
    store: Store, start: Start, monkeypatch: pytest.MonkeyPatch
) -> None:
    store.start()
    engine = start()
    engine.run(prompt())
    monkeypatch.setattr(link, "STALLED_SECONDS", 0.1)
    monkeypatch.setattr(loads, "LOOKUP_SECONDS", (0.02, 0.02))
    monkeypatch.setattr(loads, "LOAD_SECONDS", (0.02, 0.02))
    store.send(signal.SIGSTOP)
    eventually(lambda: engine.run(prompt(9)) == 0)
    assert engine.run(prompt(start=100)) == 0
    store.send(signal.SIGCONT)
    eventually(lambda: engine.run(prompt()) == 8)
    eventually(lambda: store.blocks("active") == 0)


def test_blocks_come_back_from_disk_unless_damaged(store: Store, start: Start) -> None:
    store.start(disk=True)
    engine = start(ranks=2)
    for _ in range(2):
        engine.run(prompt())
    eventually(lambda: store.blocks("inactive", "disk") == 8)
    store.stop(signal.SIGTERM)
    store.start(disk=True)
    assert start(ranks=2).run(prompt()) == 8

    store.stop(signal.SIGTERM)
    request = prompt()
    engine = start(ranks=2)
    engine.waiting.append(request)
    engine.until(lambda: len(request.blocks) > 5)
    sixth = engine.caches[1][request.blocks[5].block_id]
    engine.drain()
    for file in store.disk.iterdir():
        if (at := file.read_bytes().find(sixth[0].tobytes())) >= 0:
            with file.open("r+b") as stream:
                os.pwrite(stream.fileno(), bytes([sixth[0, 0] ^ 1]), at)
    store.start(disk=True)
    engine = start(ranks=2)
    assert [engine.run(prompt()) for _ in range(2)] == [5, 8]
    assert engine.counts["disk"] == 5


@pytest.mark.parametrize("window", [0, 2])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_hit_is_right_under_preemption_aborts_and_restarts(
    store: Store, start: Start, seed: int, window: int
) -> None:
    rng = random.Random(seed)
    options: dict[str, Any] = {"host": rng.choice(["1MiB", "4MiB"]), "disk": rng.random() < 0.5}
    store.start(**options)
    ranks, replicas = rng.choice([(1, 1), (2, 1), (2, 2)])
    blocks, longest = (36, 48) if window else (24, 24)
    engines = [start(blocks=blocks, ranks=ranks, window=window, replicas=replicas) for _ in range(2)]
    for turn in range(1200):
        engine = rng.choice(engines)
        live = engine.waiting + engine.running + [r for r, _ in engine.loading.values() if not r.ended]
        if len(live) < 6:
            salt = rng.choice([None, "a"])
            request = prompt(
                rng.randint(1, 9), rng.randrange(6), to_generate=rng.randrange(longest), cache_salt=salt
            )
            engine.waiting.append(request)
        elif rng.random() < 0.05:
            engine.abort(rng.choice(live))
        if turn == 600:
            store.stop()
            store.start(**options)
        engine.step()
    for engine in engines:
        engine.drain()
        assert engine.counts["loads"] and engine.counts["preempted"], engine.counts
        assert len(engine.free) == blocks
    eventually(lambda: store.blocks("active") == 0)
