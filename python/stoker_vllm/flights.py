"""Follows what the ranks are doing: joining a session, and copying."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from . import loads
from .client import Session
from .messages import Copied, Copy


@dataclass
class _Flight:
    """A copy that some ranks have not finished."""

    ranks: int
    finish: Callable[[bool, float], None]
    ok: bool = True
    seconds: float = 0


class Flights:
    """Adds up the ranks' reports."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._copies: dict[tuple[str, int], _Flight] = {}
        self._session: Session | None = None
        self._usable = False
        self._since = 0.0
        self._joined = 0
        self._refused = False

    @property
    def busy(self) -> bool:
        """Whether a report is due, which only a step can bring."""
        return bool(self._copies) or (self._usable and not self._refused and self._joined < self._ranks)

    def ready(self, session: Session | None) -> bool | None:
        """Reports whether every rank can copy at once, or returns None if that is worth waiting for.

        Mapping and pinning a small tier takes a moment, and a large one far longer than a prefill.
        """
        self._usable = session is not None
        if not session:
            return False
        if session is not self._session:
            self._session, self._since, self._joined, self._refused = session, time.monotonic(), 0, False
        if self._joined >= self._ranks:
            return True
        _, patience = loads.LOOKUP_SECONDS
        return None if not self._refused and time.monotonic() < self._since + patience else False

    def launch(self, copy: Copy, finish: Callable[[bool, float], None]) -> None:
        """Has `finish` called with the copy's success and seconds when the last rank has reported."""
        self._copies[copy.session, copy.lease] = _Flight(self._ranks, finish)

    def report(self, report: Copied) -> None:
        session, lease = report.copy
        if not lease:
            if self._session and session == self._session.welcome.value:
                self._joined += report.ok
                self._refused |= not report.ok
            return
        flight = self._copies[report.copy]
        flight.ranks -= 1
        flight.ok &= report.ok
        flight.seconds = max(flight.seconds, report.seconds)
        if not flight.ranks:
            del self._copies[report.copy]
            flight.finish(flight.ok, flight.seconds)
