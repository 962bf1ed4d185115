"""Keeps a session open across restarts of the store."""

import threading
import time

from .client import Hello, Session, StoreError, log

RETRY_SECONDS = 1.0
STALLED_SECONDS = 1.0


class Link:
    """Reconnects in the background too, so that a restarted store learns of an idle engine."""

    def __init__(self, path: str, hello: Hello) -> None:
        self._path = path
        self._hello = hello
        self._session: Session | None = None
        self._retry_at = 0.0
        self._trouble: str | None = "not connected yet"
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.poll()
        self._keeper = threading.Thread(target=self._keep, name="stoker-link", daemon=True)
        self._keeper.start()

    def poll(self) -> Session | None:
        """Reads replies, and returns the session unless the store is down or stalled. It never blocks."""
        with self._lock:
            if self._session:
                self._session.poll()
                if self._session.error:
                    self._report(self._session.error)
                    self._session = None
            if not self._session and time.monotonic() >= self._retry_at and not self._closed.is_set():
                self._retry_at = time.monotonic() + RETRY_SECONDS
                try:
                    self._session = Session(self._path, self._hello)
                except StoreError as error:
                    self._report(str(error))
            if not self._session:
                return None
            if self._session.delay() > STALLED_SECONDS:
                self._report("the store does not answer")
                return None
            if self._session.welcome.value:
                self._report(None)
            return self._session

    def rename(self, hello: Hello) -> None:
        """Ends the session, as a restart of the store would, and opens another. Any thread may call it."""
        with self._lock:
            if self._session:
                self._session.close()
            self._hello, self._session, self._retry_at = hello, None, 0.0
        self.poll()

    def close(self) -> None:
        self._closed.set()
        self._keeper.join()
        with self._lock:
            if self._session:
                self._session.close()

    def _keep(self) -> None:
        while not self._closed.wait(RETRY_SECONDS):
            session = self.poll()
            if session and session.surveys and session.earlier:
                session.survey()

    def _report(self, trouble: str | None) -> None:
        if trouble == self._trouble:
            return
        self._trouble = trouble
        if trouble:
            log.warning("Stoker: %s; prompts are recomputed until `stoker store` is back", trouble)
        else:
            log.info("Stoker: using the store at %s", self._path)
