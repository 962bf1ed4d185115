"""Decides whether loading beats recomputing."""

from .client import Found, Tier

# A shorter step shows the engine's fixed cost more than its speed.
MIN_PREFILL_TOKENS = 128
DECAY = 0.9


class Cost:
    """Learns the engine's prefill speed from its steps, unless given one in tokens a second."""

    def __init__(self, block_tokens: int, block_bytes: int, prefill_speed: float | None = None) -> None:
        self._block_tokens = block_tokens
        self._block_bytes = block_bytes
        self._fixed = prefill_speed is not None
        self._tokens = prefill_speed or 0.0
        self._seconds = 1.0 if self._fixed else 0.0
        self._steps = 0

    def observe(self, prefill_tokens: int, seconds: float) -> None:
        if prefill_tokens >= MIN_PREFILL_TOKENS and not self._fixed:
            # The first prefill may compile kernels, and so counts only until the second.
            kept = DECAY if self._steps > 1 else 0
            self._tokens = self._tokens * kept + prefill_tokens
            self._seconds = self._seconds * kept + seconds
            self._steps += 1

    def recompute(self, blocks: int) -> float | None:
        """Returns the seconds that prefill of so many blocks takes, or None before the first prefill."""
        return blocks * self._block_tokens * self._seconds / self._tokens if self._tokens else None

    def choose(self, found: Found, first: int) -> int:
        """Returns how many of the found blocks after `first` to load: as many as save the most time.

        An unknown speed costs nothing. The store forgets old speeds, so a slow tier is tried again.
        """
        tiers = found.tiers[first:]
        recompute = self.recompute(1)
        if recompute is None:
            return len(tiers)
        host = self._block_bytes / found.host_speed if found.host_speed else 0
        disk = self._block_bytes / found.disk_speed if found.disk_speed else 0
        best, most, saved = 0, 0.0, 0.0
        for count, tier in enumerate(tiers, 1):
            saved += recompute - host - (disk if tier == Tier.DISK else 0)
            if saved > most:
                best, most = count, saved
        return best
