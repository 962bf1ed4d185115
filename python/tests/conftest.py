"""Runs the real `stoker store`, which `make build` writes."""

import json
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
from engine import Engine, Start

from stoker_vllm import link, loads, weights

STOKER = Path(__file__).parents[2] / "bin" / "stoker"


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


class Store:
    def __init__(self, folder: Path) -> None:
        self.path = str(folder / "socket")
        self.disk = folder / "disk"
        self._process: subprocess.Popen | None = None

    def start(self, host: str = "16MiB", disk: bool = False, more: Sequence[str] = ()) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._admin = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = ["--socket", self.path, "--admin", self._admin, "--host-size", host]
        flags += ["--disk-dir", str(self.disk), "--disk-size", "64MiB"] if disk else []
        self._process = subprocess.Popen([STOKER, "store", *flags, *more])
        eventually(self._ready)

    def send(self, number: int) -> None:
        assert self._process
        self._process.send_signal(number)

    def stop(self, number: int = signal.SIGKILL) -> None:
        if self._process:
            self.send(number)
            self._process.wait()

    def pool(self, tier: str = "host") -> dict[str, int]:
        with urllib.request.urlopen(f"http://{self._admin}/pools/{tier}") as reply:
            return json.load(reply)

    def reset(self) -> None:
        urllib.request.urlopen(f"http://{self._admin}/pools/host/reset", b"").close()

    def blocks(self, state: str, tier: str = "host") -> int:
        return self.pool(tier)[f"{state}_blocks"]

    def _ready(self) -> bool:
        assert self._process and self._process.poll() is None, "the store ended"
        try:
            return self.blocks("active") >= 0
        except OSError:
            return False


@pytest.fixture
def store() -> Iterator[Store]:
    """A store that has not started."""
    with tempfile.TemporaryDirectory() as folder:  # The path of a socket must be short.
        daemon = Store(Path(folder))
        yield daemon
        daemon.stop()


@pytest.fixture
def start(store: Store, monkeypatch: pytest.MonkeyPatch) -> Iterator[Start]:
    """Starts engines that wait for the store however busy the machine is."""
    monkeypatch.setattr(link, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(link, "STALLED_SECONDS", 60)
    monkeypatch.setattr(loads, "LOOKUP_SECONDS", (60, 60))
    monkeypatch.setattr(loads, "LOAD_SECONDS", (60, 60))
    monkeypatch.setattr(weights, "HASH_SECONDS", 60)
    engines: list[Engine] = []

    def start(**options: Any) -> Engine:
        engines.append(Engine(**{"path": store.path, **options}))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
