"""The connector's half in each of vLLM's workers. It copies one rank's part of each block."""

import threading
import time
from collections import deque

from .client import Memory, StoreError, log
from .link import RETRY_SECONDS
from .messages import Copied, Copy, Plan
from .pages import Pages


class Rank:
    """Makes copies on a thread of its own, loads first. The scheduler's leases bound its queues."""

    def __init__(self, path: str, pages: Pages, part_offset: int) -> None:
        self._path = path
        self._pages = pages
        self._part_offset = part_offset
        self._memory: Memory | None = None
        self._changed = threading.Condition()
        self._session: str | None = None
        self._join_at = 0.0
        self._loads: deque[Copy] = deque()
        self._saves: deque[tuple[Copy, object]] = deque()
        self._done: list[Copied] = []
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="stoker-copy", daemon=True)
        self._thread.start()

    def submit(self, plan: Plan) -> None:
        """Queues a step's copies, and follows the scheduler into a new session.

        The engine must have launched all earlier steps: the blocks to save are theirs.
        """
        moved = plan.session not in (None, self._session)
        if not (moved or plan.loads or plan.saves):
            return
        mark = self._pages.mark() if plan.saves else None
        with self._changed:
            if moved:
                self._session, self._join_at = plan.session, 0
            self._loads += plan.loads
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
            if self._loads:
                return self._loads.popleft(), None
            return self._saves.popleft() if self._saves else (None, None)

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
            self._memory = Memory(self._path, session)
            self._pages.attach(self._memory.bytes)

    def _leave(self) -> None:
        if self._memory:
            self._pages.detach()
            self._memory.close()
            self._memory = None

    def _copy(self, copy: Copy, mark: object) -> bool:
        if not self._memory or self._memory.session != copy.session:
            return False
        offsets = [offset + self._part_offset for offset in copy.offsets]
        if copy.request is None:
            self._pages.save(copy.blocks, offsets, mark)
        else:
            self._pages.load(copy.blocks, offsets)
        return True
