"""Ranks that hold the same bytes, as they do with latent attention."""

import pytest
from conftest import Store, eventually
from engine import LAYERS, PAGE, Start, prompt

from stoker_vllm.client import Hello, Kind
from stoker_vllm.messages import Part
from stoker_vllm.replicas import arrange


@pytest.mark.parametrize(("ranks", "replicas"), [(4, 4), (4, 2)])
def test_replicas_share_one_part(store: Store, start: Start, ranks: int, replicas: int) -> None:
    store.start()
    engine = start(ranks=ranks, replicas=replicas)
    assert [engine.run(prompt(9)) for _ in range(2)] == [0, 9]
    assert store.pool()["used_bytes"] == 9 * LAYERS * PAGE * ranks // replicas


def test_blocks_with_a_part_for_every_replica_still_hit(store: Store, start: Start) -> None:
    store.start()
    released = start(ranks=4, replicas=2, share_replicas=False, released=True)
    released.run(prompt())
    engine = start(ranks=4, replicas=2)
    assert [engine.run(prompt(10)) for _ in range(2)] == [8, 10]
    assert store.pool()["used_bytes"] == (8 * 4 + 10 * 2) * LAYERS * PAGE
    assert released.run(prompt(10)) == 8
    eventually(lambda: store.blocks("active") == 0)


def test_only_equal_parts_of_one_stage_are_shared() -> None:
    old = Kind("1" * 32, 60)
    hello, same, other = (
        Hello("", "", "", 0, 16, 60, "0" * 32, (old,)),
        Part(10, "a", "", 2),
        Part(20, "b", "", 2),
    )
    shared, places = arrange(hello, {(0, 0): same, (0, 1): same, (1, 0): other, (1, 1): other})
    assert [place.offset for place in places.values()] == [0, 0, 10, 10]
    assert [shared.block_bytes, *(kind.block_bytes for kind in shared.earlier)] == [30, 30, 60]
    assert len({hello.namespace, shared.namespace, *(kind.namespace for kind in shared.earlier)}) == 4
    assert shared.earlier[1] == old
    assert arrange(hello, {(0, 0): same, (0, 1): other})[0] == hello
