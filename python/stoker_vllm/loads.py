"""Finds a waiting request's blocks in the store, without holding the scheduler up."""

import time

from .client import Found, Reply, Session, Tier
from .cost import Cost
from .keys import Chain

# A lookup may delay a request by this share of its prefill, and a load by the prefill that it saves.
LOOKUP_SHARE = 0.1
LOOKUP_SECONDS = (0.02, 1.0)
LOAD_SECONDS = (0.05, 5.0)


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
        unshared: Chain | None = None,
    ) -> None:
        """Starts to look for the blocks from `first` up to `end`. It leaves out the last `dropped` it finds.

        `unshared` names the same blocks as stored with a part for every rank. The longer match is loaded.
        """
        self.session = session
        self.first = first
        # How many of the request's blocks the store is known to hold.
        self.stored = 0
        self.unshared = False
        self._cost = cost
        self._dropped = dropped
        # It is asked first, so its answer is in when the other's is.
        self._rival = session.lookup(unshared.keys(end)) if unshared else None
        self._lookup: Reply[Found] = session.lookup(chain.keys(end))
        self._load: Reply[tuple[int, ...]] | None = None
        self._count = 0
        least, most = LOOKUP_SECONDS
        recompute = cost.recompute(end - first)
        patience = most if recompute is None else min(max(LOOKUP_SHARE * recompute, least), most)
        self._deadline = time.monotonic() + patience

    @property
    def lease(self) -> int:
        return self._lookup.value.lease if self._lookup.value else 0

    def offsets(self, block_until: float) -> tuple[int, ...] | None:
        """Returns the offsets of the readable blocks from `first` on, or None if it is too soon to say."""
        if self.session.error:
            return ()
        found = self.session.wait(self._lookup, block_until - time.monotonic())
        if found is None:
            return self._overdue()
        if self._load is None:
            self.stored = len(found.tiers)
            found = self._longer(found)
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
        if self._rival:
            self.session.abandon(self._rival)

    def _longer(self, found: Found) -> Found:
        rival, self._rival = self._rival, None
        if rival and rival.value and len(rival.value.tiers) > len(found.tiers):
            self.unshared, found, self._lookup, rival = True, rival.value, rival, self._lookup
        if rival:
            self.session.abandon(rival)
        return found

    def _overdue(self) -> tuple[int, ...] | None:
        return None if time.monotonic() < self._deadline else ()
