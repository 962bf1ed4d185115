"""Names a request's blocks: keys for the store, and hashes for the router."""

import hashlib
import json
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as xxh3

from .client import NO_PARENT, Name

SEED = 1337
_PAIR = struct.Struct("<QQ")


class Media(NamedTuple):
    """An image or other input that fills `length` placeholder tokens from `offset`."""

    identifier: str
    offset: int
    length: int


def digest(*parts: object) -> bytes:
    """Returns the SHA-256 of JSON values. No two lists of values share an encoding."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


class Chain:
    """The names of one request's blocks, computed as they are needed.

    `tokens` may grow. `space` stands for the namespace and the adapter's weights, and goes into the
    keys alone. The hashes equal those that the router computes from vLLM's events.
    """

    def __init__(
        self,
        space: bytes,
        block_tokens: int,
        tokens: Sequence[int],
        adapter: str = "",
        salt: str = "",
        media: Sequence[Media] = (),
    ) -> None:
        self._size = block_tokens
        self._tokens = tokens
        self._digest = digest(space.hex(), block_tokens, adapter, salt)
        self._seed = SEED + (xxh3(_utf8(adapter), 0) if adapter else 0)
        self._salt_seed = xxh3(_utf8(salt), 1) if salt else 0
        self._media: dict[int, list[Media]] = {}
        for item in media:
            for block in range(item.offset // block_tokens, -(-(item.offset + item.length) // block_tokens)):
                self._media.setdefault(block, []).append(item)
        self._packed: list[bytes] = []
        self._keys: list[bytes] = []
        self._names: list[Name] = []

    def keys(self, count: int) -> list[bytes]:
        """Returns the keys of the first `count` blocks, which must be whole."""
        self._extend_keys(count)
        return self._keys[:count]

    def run(self, first: int, end: int) -> tuple[Name, list[Name]]:
        """Returns the name of the block before `first`, and the names from `first` up to `end`."""
        self._extend_keys(end)
        self._extend_names(end)
        return self._names[first - 1] if first else NO_PARENT, self._names[first:end]

    def _extend_keys(self, count: int) -> None:
        first = len(self._keys)
        if count <= first:
            return
        tokens = self._tokens[first * self._size : count * self._size]
        # NumPy takes longer than struct to read a list.
        words = np.frombuffer(struct.Struct(f"{len(tokens)}q").pack(*tokens), np.int64).astype("<u4")
        blocks: list[bytes] = words.view(f"V{4 * self._size}").tolist()
        link, keys, media, sha256 = self._digest, [], self._media, hashlib.sha256
        for block, data in enumerate(blocks, first):
            if block in media:
                data += digest(media[block])
            # The chain runs on all 256 bits, so two prompts whose keys collide once do not stay joined.
            link = sha256(link + data).digest()
            keys.append(link[:16])
        self._digest = link
        self._packed += blocks
        self._keys += keys

    def _extend_names(self, count: int) -> None:
        names, media, seed = self._names, self._media, self._seed % 2**64
        sequence = names[-1].sequence_hash if names else 0
        for block in range(len(names), count):
            data = self._packed[block]
            if block in media:
                images = sorted(_image_hash(item.identifier) for item in media[block])
                data += struct.pack(f"<{len(images)}Q", *images)
            if block:
                local = xxh3(data, seed)
                sequence = xxh3(_PAIR.pack(sequence, local), SEED)
            else:
                local = sequence = xxh3(data, (seed + self._salt_seed) % 2**64)
            # Name's own constructor costs more than both hashes.
            names.append(tuple.__new__(Name, (self._keys[block], local, sequence)))


def _image_hash(identifier: str) -> int:
    if re.fullmatch("[0-9a-fA-F]{64}", identifier):
        return int(identifier[:16], 16)
    return xxh3(_utf8(identifier))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
