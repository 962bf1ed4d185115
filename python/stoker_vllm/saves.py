"""Writes a request's blocks through to the store as the engine computes them.

A save holds no block of full attention, so a slow store cannot cause a preemption. vLLM takes a block's hash
away before it reuses the block. A copy is therefore right if, after every rank has finished, each
block still has the very hash object that it had when it was noted. Otherwise the copy is discarded.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Protocol

from .client import MAX_BLOCKS, PRESENT, Reply, Reserved, Session, Stop
from .keys import Chain
from .messages import BlockId, Copy

# A load waits for at most one batch, since a rank has one copying thread.
BATCH_BYTES = 256 << 20
RETRY_SECONDS = 0.02
# A save gives up, until its request computes more, after 100 waits for another writer or 4 setbacks.
PATIENCE = 100
SETBACK = 25


class DeviceBlock(Protocol):
    """The part of vLLM's KVCacheBlock that a save reads."""

    @property
    def block_id(self) -> BlockId: ...

    @property
    def block_hash(self) -> object: ...


# A block, and the hash that it had when it was noted.
_Noted = tuple[DeviceBlock, object]


class Save:
    """One request's blocks on their way to the store, a batch at a time and in order."""

    def __init__(self, chain: Chain, block_bytes: int) -> None:
        # How many blocks the store is believed to hold.
        self.stored = 0
        self._chain = chain
        self._batch = min(max(BATCH_BYTES // block_bytes, 1), MAX_BLOCKS)
        self._blocks: list[_Noted] = []
        self._reserving: tuple[Session, Reply[Reserved], int, list[_Noted]] | None = None
        self._writing: tuple[int, list[_Noted]] | None = None
        self._patience = PATIENCE
        self._retry_at = 0.0
        self._discarded = False

    @property
    def noted(self) -> int:
        return len(self._blocks)

    @property
    def leased(self) -> bool:
        return bool(self._reserving or self._writing)

    @property
    def wanted(self) -> bool:
        """Whether there is a block to send."""
        return self._patience > 0 and self.stored < self.noted and _intact(self._blocks[self.stored])

    @property
    def following(self) -> bool:
        """Whether it holds blocks that it has yet to note, and so needs `follow` at every step."""
        return False

    @property
    def withholding(self) -> bool:
        """Whether it holds blocks that would otherwise be free."""
        return False

    def follow(self, tables: Callable[[], Sequence[DeviceBlock]], settled: int, scheduled: int) -> None:
        """Learns how many of the request's blocks are computed, and how many will be after this step."""
        if settled > self.noted:
            self.note(tables()[self.noted : settled])

    def stop_following(self) -> None:
        """Lets go of the blocks that it has yet to note."""

    def rest(self) -> None:
        """Lets go of the noted blocks, when it leaves the queue."""

    def note(self, computed: Sequence[DeviceBlock]) -> None:
        """Takes the request's further blocks, after the first `noted`, that hold their final bytes."""
        hashed = takewhile(lambda block: block.block_hash is not None, computed)
        self._add([(block, block.block_hash) for block in hashed])

    def forget(self) -> None:
        """Forgets the device blocks, which a preempted request has lost."""
        self._blocks = []

    def discard(self) -> None:
        """Saves nothing more of what was noted, not even a copy under way: its bytes may be wrong."""
        self._discarded = True
        self.forget()

    def reserve(self, session: Session, now: float) -> None:
        """Asks for memory for the next batch. The save must be wanted and not leased."""
        if now < self._retry_at:
            return
        batch = list(takewhile(_intact, self._blocks[self.stored : self.stored + self._batch]))
        reply = session.reserve(*self._chain.run(self.stored, self.stored + len(batch)))
        self._reserving = session, reply, self.stored, batch

    def granted(self, usable: Session | None, now: float) -> Copy | None:
        """Returns the copy to make, once the store has answered `reserve`."""
        if not self._reserving:
            return None
        session, reply, first, batch = self._reserving
        if session is not usable:
            self._reserving = None
            session.abandon(reply)
            return None
        if reply.value is None or session.welcome.value is None:
            return None
        self._reserving = None
        lease, stop, offsets = reply.value
        batch = batch[: len(offsets)]
        if stop == Stop.ORPHAN:
            first = 0
        if not offsets:
            self._patience -= 1 if stop == Stop.BUSY else SETBACK
            self._retry_at = now + RETRY_SECONDS
        self.stored = first + len(offsets)
        if not lease:
            return None
        needed = [(noted, offset) for noted, offset in zip(batch, offsets, strict=True) if offset != PRESENT]
        self._writing = first, [noted for noted, _ in needed]
        blocks = [block.block_id for (block, _), _ in needed]
        return Copy(session.welcome.value, lease, blocks, [offset for _, offset in needed])

    def finish(self, session: Session, lease: int, ok: bool) -> None:
        """Commits or aborts the copy, which no rank is touching any more."""
        assert self._writing
        (first, batch), self._writing = self._writing, None
        if ok and not self._discarded and all(map(_intact, batch)):
            session.commit(lease)
        else:
            session.release(lease)
            self.stored = min(self.stored, first)
            self._patience -= SETBACK

    def _add(self, noted: list[_Noted]) -> None:
        self._blocks += noted
        self._patience = PATIENCE


def _intact(noted: _Noted) -> bool:
    block, block_hash = noted
    return block.block_hash is block_hash
