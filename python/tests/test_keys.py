from typing import Any

import pytest

from stoker_vllm.client import NO_PARENT
from stoker_vllm.keys import Chain, Media

TOKENS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 70000]
IMAGES = [Media("f123456789abcdef" + "0" * 48, 2, 3), Media("cat", 6, 2)]


# The last block's hashes from Go's kv package: AppendSaltedOnce or Block, then AppendSequence.
@pytest.mark.parametrize(
    ("request_", "local", "sequence"),
    [
        ({}, 15835785496912074955, 17257986380650980870),
        ({"salt": "é"}, 15835785496912074955, 8348642601846696942),
        ({"adapter": "X", "salt": "a"}, 5440739707292871523, 15610950309107440446),
        ({"media": IMAGES}, 15835785496912074955, 4416288535835937172),
    ],
)
def test_hashes_equal_the_routers(request_: dict[str, Any], local: int, sequence: int) -> None:
    _, (last,) = Chain(b"", 4, TOKENS, **request_).run(2, 3)
    assert (last.local_hash, last.sequence_hash) == (local, sequence)


def test_a_growing_chain_equals_a_whole_one() -> None:
    tokens = TOKENS[:5]
    growing, whole = Chain(b"", 4, tokens, media=IMAGES), Chain(b"", 4, TOKENS, media=IMAGES)
    parent, names = whole.run(0, 3)
    assert parent == NO_PARENT
    assert growing.keys(1) == [names[0].key]
    tokens += TOKENS[5:]
    assert growing.run(1, 3) == (names[0], names[1:])


def test_everything_before_a_block_is_in_its_key() -> None:
    chains = [
        Chain(b"", 4, TOKENS),
        Chain(b"other", 4, TOKENS),
        Chain(b"", 4, [0, *TOKENS[1:]]),
        Chain(b"", 4, TOKENS, adapter="ab"),
        Chain(b"", 4, TOKENS, adapter="a", salt="b"),
        Chain(b"", 4, TOKENS, salt="ab"),
        Chain(b"", 4, TOKENS, salt="\ud800"),
        Chain(b"", 4, TOKENS, media=[Media("ab", 0, 1)]),
        Chain(b"", 4, TOKENS, media=[Media("ab", 0, 2)]),
    ]
    keys = {chain.run(2, 3)[1][0].key for chain in chains}
    assert len(keys) == len(chains)
    assert {len(key) for key in keys} == {16}
