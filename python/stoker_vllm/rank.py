"""The connector's half in each of vLLM's workers. It copies one rank's part of each block."""

import threading
import time
from collections import deque

from .client import Memory, StoreError, log
from .link import RETRY_SECONDS
from .messages import Copied, Copy, Place, Plan
from .pages import Pages


class Rank:
    """Makes copies on a thread of its own, loads first. The scheduler's leases bound its queues."""

    def __init__(self, path: str, pages: Pages, part_offset: int | Place) -> None:
        self._path = path
        self._pages = pages
        self._place = part_offset if isinstance(part_offset, Place) else Place(part_offset, part_offset)
        self._memory: Memory | None = None
        self._changed = threading.Condition()
        self._session: str | None = None
        self._refused: str | None = None
        self._join_at = 0.0
        self._loads: deque[tuple[Copy, object]] = deque()
        self._saves: deque[tuple[Copy, object]] = deque()
        self._done: list[Copied] = []
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="stoker-copy", daemon=True)
        self._thread.start()

    def submit(self, plan: Plan, mark: object = None) -> None:
        """Queues a step's copies, and follows the scheduler into a new session.

        The engine must have launched all earlier steps: the blocks to save are theirs, and so may be a last
        write to a block to load. `mark` is from that moment, so that no copy waits for the present step.
        """
        moved = plan.session not in (None, self._session)
        if not (moved or plan.loads or plan.saves):
            return
        if mark is None and (plan.loads or plan.saves):
            mark = self._pages.mark()
        with self._changed:
            if moved:
                self._session, self._join_at = plan.session, 0
            self._loads += [(copy, mark) for copy in plan.loads]
            self._saves += [(copy, mark) for copy in plan.saves]
            self._changed.notify()

    def take(self) -> list[Copied]:
        """Returns the copies that have ended since the last call."""
        with self._changed:
            done, self._done = self._done, []
        return done

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        trouble = None
        while not self._closed:
            copy, mark = self._next()
            ok, start = False, 0.0
            try:
                self._follow()
                if copy:
                    self._pages.wait(mark)
                start = time.monotonic()
                ok = copy is not None and self._copy(copy, mark)
            except StoreError as error:
                if str(error) != trouble:
                    trouble = str(error)
                    log.warning("Stoker: %s", trouble)
            except Exception:  # A request waits for the report, so this thread must outlive any fault.
                log.exception("Stoker: a copy failed")
            if copy:
                with self._changed:
                    seconds = time.monotonic() - start if ok else 0
                    self._done.append(Copied((copy.session, copy.lease), ok, seconds, copy.request))
        self._leave()

    def _next(self) -> tuple[Copy | None, object]:
        with self._changed:
            joining = self._session and not self._join_at
            if not (self._loads or self._saves or joining or self._closed):
                self._changed.wait(RETRY_SECONDS)
            queue = self._loads or self._saves
            return queue.popleft() if queue else (None, None)

    def _follow(self) -> None:
        """Maps the memory of the scheduler's session, and lets go of any other."""
        with self._changed:
            session, due = self._session, time.monotonic() >= self._join_at
            if due:
                self._join_at = time.monotonic() + RETRY_SECONDS
        if self._memory and self._memory.session != session:
            self._leave()
        elif self._memory and due and self._memory.orphaned():  # Its successor needs the RAM.
            self._leave()
            with self._changed:
                if self._session == session:
                    self._session = None
            return
        if session and due and not self._memory:
            self._join(session)

    def _join(self, session: str) -> None:
        ok = False
        try:
            self._memory = Memory(self._path, session)
            self._pages.attach(self._memory.bytes)
            ok = True
        finally:
            if ok or session != self._refused:
                with self._changed:
                    self._done.append(Copied((session, 0), ok, 0, None))
            if not ok:
                self._refused = session
                self._leave()

    def _leave(self) -> None:
        if self._memory:
            self._pages.detach()
            self._memory.close()
            self._memory = None

    def _copy(self, copy: Copy, mark: object) -> bool:
        if not self._memory or self._memory.session != copy.session:
            return False
        start = self._place.unshared_offset if copy.unshared else self._place.offset
        offsets = [offset + start for offset in copy.offsets]
        turn = slice(self._place.replica, None, self._place.replicas)  # Replicas take turns to write.
        if copy.request is not None:
            self._pages.load(copy.blocks, offsets)
        elif offsets[turn]:
            self._pages.save(copy.blocks[turn], offsets[turn], mark)
        return True
