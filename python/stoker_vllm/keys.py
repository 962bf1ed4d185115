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
        for block in range(len(self._names), end):
            data = self._packed[block]
            if media := self._media.get(block):
                data += struct.pack(f"<{len(media)}Q", *sorted(_image_hash(m.identifier) for m in media))
            local = xxh3(data, (self._seed + (0 if block else self._salt_seed)) % 2**64)
            sequence = (
                xxh3(struct.pack("<QQ", self._names[-1].sequence_hash, local), SEED) if block else local
            )
            self._names.append(Name(self._keys[block], local, sequence))
        return self._names[first - 1] if first else NO_PARENT, self._names[first:end]

    def _extend_keys(self, count: int) -> None:
        first = len(self._keys)
        if count <= first:
            return
        size = self._size
        data = np.array(self._tokens[first * size : count * size], np.int64).astype("<u4").tobytes()
        for block in range(first, count):
            packed = data[4 * size * (block - first) : 4 * size * (block - first + 1)]
            media = digest(self._media[block]) if block in self._media else b""
            # The chain runs on all 256 bits, so two prompts whose keys collide once do not stay joined.
            self._digest = hashlib.sha256(self._digest + packed + media).digest()
            self._packed.append(packed)
            self._keys.append(self._digest[:16])


def _image_hash(identifier: str) -> int:
    if re.fullmatch("[0-9a-fA-F]{64}", identifier):
        return int(identifier[:16], 16)
    return xxh3(_utf8(identifier))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
