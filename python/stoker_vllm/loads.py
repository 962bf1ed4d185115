"""Finds a waiting request's blocks in the store, without holding the scheduler up."""

import time
from collections.abc import Sequence

from .client import Found, Kind, Reply, Session, Tier, Type
from .cost import Cost
from .keys import Chain

# A lookup may delay a request by this share of its prefill, and a load by the prefill that it saves.
LOOKUP_SHARE = 0.1
LOOKUP_SECONDS = (0.02, 1.0)
LOAD_SECONDS = (0.05, 5.0)
# Blocks on their way to the store may delay it by its prefill, or by this if that is unknown to the engine.
AWAIT_SECONDS = 10.0


class Search:
    """One request's Lookup and Load. It holds a lease until `cancel`, or until the caller takes it."""

    def __init__(
        self,
        session: Session,
        cost: Cost,
        chain: Chain,
        first: int,
        end: int,
        dropped: int = 0,
        earlier: Sequence[tuple[Kind, Chain]] = (),
    ) -> None:
        """Starts to look for the blocks from `first` up to `end`. It leaves out the last `dropped` it finds.

        `earlier` names the same blocks as earlier connectors did. The longest match is loaded.
        """
        self.session = session
        self.first = first
        # How many of the request's blocks the store is known to hold.
        self.stored = 0
        # The kind that is loaded, if it is an earlier one.
        self.kind: Kind | None = None
        self._cost = cost
        self._dropped = dropped
        self._keys = chain.keys(end)
        # They are asked first, so their answers are in when the other's is.
        self._rivals = [(kind, session.lookup(names.keys(end))) for kind, names in earlier]
        if session.awaits:
            self._lookup = session.await_blocks(self._keys, first, cost.recompute(1) or 0)
        else:
            self._lookup = session.lookup(self._keys)
        # It follows an Await that has no answer, and tells a store that waits for blocks from one that hangs.
        self._probe: Reply[list[Kind]] | None = None
        self._load: Reply[tuple[int, ...]] | None = None
        self._count = 0
        least, most = LOOKUP_SECONDS
        recompute, now = cost.recompute(end - first), time.monotonic()
        self._patience = most if recompute is None else min(max(LOOKUP_SHARE * recompute, least), most)
        self._deadline = now + self._patience
        self._awaited_until = now + (AWAIT_SECONDS if recompute is None else recompute - self._patience)

    @property
    def waiting(self) -> bool:
        """Whether the store keeps its answer until blocks have come from elsewhere."""
        return self._lookup.value is None and self._alive

    @property
    def _alive(self) -> bool:
        return self._probe is not None and self._probe.value is not None

    @property
    def lease(self) -> int:
        return self._lookup.value.lease if self._lookup.value else 0

    def offsets(self, block_until: float) -> tuple[int, ...] | None:
        """Returns the offsets of the readable blocks from `first` on, or None if it is too soon to say."""
        if self.session.error:
            return ()
        found = self._found(block_until)
        if found is None:
            return None if self._alive else self._overdue()
        if self._load is None:
            self.stored = len(found.tiers)
            found = self._longest(found)
            usable = found.tiers[: max(len(found.tiers) - self._dropped, 0)]
            self._count = self._cost.choose(found._replace(tiers=usable), self.first)
            if not self._count:
                return ()
            self._load = self.session.load(found.lease, self.first, self._count)
            least, unknown = LOAD_SECONDS
            self._deadline = time.monotonic() + max(self._cost.recompute(self._count) or unknown, least)
        if not self.on_disk(self.first, self._count):
            self.session.wait(self._load, block_until - time.monotonic())
        offsets = self._load.value
        if offsets is None:
            return self._overdue()
        if len(offsets) < self._count:
            self.stored = min(self.stored, self.first + len(offsets))
        return offsets

    def granted(self, first: int, count: int) -> list[int]:
        """Returns the offsets of some of the blocks that `offsets` has returned."""
        assert self._load and self._load.value
        return list(self._load.value[first - self.first :][:count])

    def on_disk(self, first: int, count: int) -> int:
        """Returns how many of these blocks the lookup found on disk alone."""
        return self._lookup.value.tiers.count(Tier.DISK, first, first + count) if self._lookup.value else 0

    def cancel(self) -> None:
        self.session.abandon(self._lookup)
        for _, rival in self._rivals:
            self.session.abandon(rival)

    def _found(self, block_until: float) -> Found | None:
        session = self.session
        if self.waiting and time.monotonic() >= self._awaited_until:  # It takes what has arrived.
            session.abandon(self._lookup)
            self._lookup, self._probe = session.lookup(self._keys), None
            self._deadline = time.monotonic() + self._patience
        if self._lookup.kind != Type.AWAIT or self._lookup.value is not None:
            return session.wait(self._lookup, block_until - time.monotonic())
        if not self._probe:
            # The other half is for the requests behind this one.
            if found := session.wait(self._lookup, (block_until - time.monotonic()) / 2):
                return found
            self._probe = session.survey()
        session.wait(self._probe, block_until - time.monotonic())
        return self._lookup.value

    def _longest(self, found: Found) -> Found:
        rivals, self._rivals = self._rivals, []
        for kind, rival in rivals:
            if rival.value and len(rival.value.tiers) > len(found.tiers):
                self.kind, found, self._lookup, rival = kind, rival.value, rival, self._lookup
            self.session.abandon(rival)
        return found

    def _overdue(self) -> tuple[int, ...] | None:
        return None if time.monotonic() < self._deadline else ()
