"""Stores the blocks of a model with sliding windows, under vLLM's hybrid cache manager.

A stored block holds every layer, as it does with that manager off. So any stored prefix can be loaded, and
what the store tells a router is true. On the device it is a row of blocks, from each of vLLM's groups.

vLLM gives most blocks of a window no hash, and reuses them in the very step that frees them. A save must
therefore hold them, from the step that fills them until its copy ends.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, Protocol

from .client import Session
from .groups import Group, stored_tokens
from .keys import Chain
from .messages import ABSENT, Copy
from .saves import Save

# A prefix that has kept so many requests from being saved is computed again.
STRANDED_REQUESTS = 3
MAX_STRANDING_PREFIXES = 1024

# vLLM's KVCacheBlock.
Block = Any


class BlockPool(Protocol):
    """The part of vLLM's BlockPool that a save uses."""

    def touch(self, blocks: Sequence[Block]) -> None: ...

    def free_blocks(self, ordered_blocks: Iterable[Block]) -> None: ...

    def evict_blocks(self, block_ids: set[int]) -> None: ...


class Row:
    """The device blocks that make up one stored block. To a save or a load it is one DeviceBlock."""

    def __init__(self, pool: BlockPool, blocks: list[tuple[Block | None, bool]]) -> None:
        """Takes each block, or None for one that the request lacks, and whether it is a window's."""
        self.block_id = tuple(block.block_id if block else ABSENT for block, _ in blocks)
        self.windows = [block for block, window in blocks if block and window]
        self.held = False
        self._full = [block for block, window in blocks if block and not window]
        self._hashes: list[object] = []
        self._pool = pool

    @property
    def block_hash(self) -> object:
        """Is the row itself while it has the bytes that it had at `seal`, and None otherwise."""
        same = all(block.block_hash is had for block, had in zip(self._full, self._hashes, strict=True))
        return self if self.held and same else None

    def seal(self) -> bool:
        """Notes the hashes of the blocks that are not held, and reports whether vLLM has given them any."""
        self._hashes = [block.block_hash for block in self._full]
        return None not in self._hashes

    def hold(self) -> None:
        if ABSENT not in self.block_id:
            self._pool.touch(self.windows)
            self.held = True

    def release(self) -> None:
        if self.held:
            self._pool.free_blocks(self.windows)
            self.held = False


class Hybrid:
    """An engine's groups, and the pool that their blocks come from."""

    def __init__(self, groups: Sequence[Group], pool: BlockPool) -> None:
        self._groups = [(stored_tokens(groups) // group.block_tokens, group.window) for group in groups]
        self._pool = pool
        self._stranded: Counter[object] = Counter()

    def rows(self, tables: Sequence[Sequence[Block]], first: int, end: int) -> list[Row]:
        """Returns some rows of a request, given its block table in each group."""
        return [Row(self._pool, list(self._row(tables, index))) for index in range(first, end)]

    def strand(self, checkpoint: list[tuple[Block, object]]) -> None:
        """Notes that a request hit this window on the device, and that the store lacks what comes before.

        The device has freed that too, so nothing after it can be saved. A system prompt would stay so for
        good. Once its window is evicted, the next request computes it and saves it.
        """
        if len(self._stranded) >= MAX_STRANDING_PREFIXES:
            self._stranded.clear()
        _, prefix = checkpoint[-1]
        self._stranded[prefix] += 1
        if self._stranded[prefix] >= STRANDED_REQUESTS:
            del self._stranded[prefix]
            self._pool.evict_blocks({block.block_id for block, had in checkpoint if block.block_hash is had})

    def _row(self, tables: Sequence[Sequence[Block]], index: int) -> Iterator[tuple[Block | None, bool]]:
        for table, (width, window) in zip(tables, self._groups, strict=True):
            for at in range(index * width, (index + 1) * width):
                yield (table[at] if at < len(table) and not table[at].is_null else None), window


class HybridSave(Save):
    """A save of rows. It holds each from the step that fills it until it is stored or given up."""

    def __init__(self, chain: Chain, block_bytes: int, hybrid: Hybrid) -> None:
        super().__init__(chain, block_bytes)
        self._hybrid = hybrid
        # The rows after the noted ones, which steps in flight are filling.
        self._ahead: list[Row] = []
        self._held: deque[tuple[int, Row]] = deque()
        # The window that the request found on the device, with its hashes.
        self._checkpoint: list[tuple[Block, object]] = []

    @property
    def following(self) -> bool:
        return bool(self._ahead)

    @property
    def withholding(self) -> bool:
        rows = [row for _, row in self._held] + self._ahead
        return any(block.ref_cnt == 1 for row in rows if row.held for block in row.windows)

    def follow(self, tables: Callable[[], Any], settled: int, scheduled: int) -> None:
        known = self.noted + len(self._ahead)
        if scheduled > known:
            rows = self._hybrid.rows(tables(), known, scheduled)
            if not known:
                found = (block for row in rows[:settled] for block in row.windows)
                self._checkpoint = [(block, block.block_hash) for block in found if block.block_hash]
            for row in rows[max(self.stored - known, 0) :]:
                row.hold()
            self._ahead += rows
        ready = list(takewhile(Row.seal, self._ahead[: max(settled - self.noted, 0)]))
        if not ready:
            return
        del self._ahead[: len(ready)]
        self._held += [(index, row) for index, row in enumerate(ready, self.noted) if row.held]
        self._add([(row, row) for row in ready])
        # Rows that are gone may be in the store. If they are not, it refuses the next one as an orphan.
        if not self.leased:
            self.stored = max(self.stored, self._held[0][0] if self._held else self.noted)

    def stop_following(self) -> None:
        while self._ahead:
            self._ahead.pop().release()

    def rest(self) -> None:
        while self._held:
            self._held.pop()[1].release()

    def forget(self) -> None:
        self.stop_following()
        self.rest()
        super().forget()

    def granted(self, usable: Session | None, now: float) -> Copy | None:
        before = self.stored
        copy = super().granted(usable, now)
        if self.stored < before and self._checkpoint:
            self._hybrid.strand(self._checkpoint)
            self._checkpoint = []
        while not self.leased and self._held and self._held[0][0] < self.stored:
            self._held.popleft()[1].release()
        return copy
