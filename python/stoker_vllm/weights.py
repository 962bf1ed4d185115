"""Tells sets of weights apart. A name is not enough, since the files behind it can change."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from .keys import digest

MAX_ADAPTERS = 65536

K = TypeVar("K")
V = TypeVar("V")


class Files(NamedTuple):
    """The state of a weights file or folder, and the time of its last change."""

    digest: bytes
    changed: float


def survey(path: str) -> Files | None:
    """Describes the file or the folder's files, or returns None if they are not on this machine.

    Reading weights takes too long. A file's change time stands for its contents: every write moves
    it, and unlike the modification time no copying tool can set it.
    """
    root = Path(os.path.expanduser(path)).absolute()
    try:
        files = sorted(file for file in root.iterdir() if file.is_file()) if root.is_dir() else [root]
        stats = {file.name: file.stat() for file in files}
        links = [link for link in (*files, *root.parents) if link.is_symlink()]
        moves = [step.lstat().st_ctime for step in (root, root.resolve(), *links)]
    except (OSError, ValueError):
        return None
    state = {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()}
    return Files(digest(state), max(moves + [stat.st_ctime for stat in stats.values()]))


class Adapter(Protocol):
    """The part of vLLM's LoRARequest that says which weights run."""

    lora_name: str
    lora_path: str
    lora_int_id: int
    load_inplace: bool


class Read(NamedTuple):
    """A rank has read these files as the weights of an adapter id."""

    adapter_id: int
    path: str
    # None if they are not on this machine.
    files: bytes | None


def watch_reads(manager: type, report: Callable[[Read], None]) -> None:
    """Makes vLLM's WorkerLoRAManager report each adapter that it reads. vLLM has no hook for this."""
    load = manager._load_adapter  # type: ignore[attr-defined]

    def watched(self: object, adapter: Adapter) -> Any:
        before = survey(adapter.lora_path)
        weights = load(self, adapter)
        files = before.digest if before else None
        if survey(adapter.lora_path) != before or (adapter.load_inplace and not before):
            files = secrets.token_bytes(32)  # Nobody can tell what it got.
        report(Read(adapter.lora_int_id, adapter.lora_path, files))
        return weights

    manager._load_adapter = watched  # type: ignore[attr-defined]


class Adapters:
    """Gives each version of an adapter its own key space.

    Engines share the blocks of files that are older than they are. The key space of newer files is private
    to this run of the engine and to this load of the adapter.

    vLLM holds one set of weights for each adapter id, whatever path a request names. So an id that has
    stood for two sets of files is private too, and a request whose files are not those that the ranks
    last read must keep away from the store.
    """

    def __init__(self, engine_started: float) -> None:
        self._started = engine_started
        self._run = secrets.token_hex(16)
        self._first: dict[tuple[str, str], bytes | None] = {}
        self._sources: dict[int, tuple[str, bytes | None] | None] = {}
        self._surveys: dict[str, Files | None] = {}
        self._held: dict[int, Read] = {}

    def expire(self) -> None:
        """Makes `identify` look at the files again. Call it whenever the engine may have run."""
        self._surveys.clear()

    def identify(self, adapter: Adapter) -> bytes:
        files = self._survey(adapter.lora_path)
        sole = _unchanged(self._sources, adapter.lora_int_id, (adapter.lora_path, files and files.digest))
        if sole and files and files.changed < self._started:
            identity = files.digest
        else:
            load = (adapter.lora_path, adapter.lora_int_id, adapter.load_inplace, sole)
            identity = digest(self._run, load, files and files.digest.hex())
        _unchanged(self._first, (adapter.lora_name, adapter.lora_path), identity)
        return identity

    def read(self, read: Read) -> None:
        """Notes what a rank has read."""
        _unchanged(self._sources, read.adapter_id, (read.path, read.files))
        if read.adapter_id in self._held or len(self._held) < MAX_ADAPTERS:
            self._held[read.adapter_id] = read

    def confirmed(self, adapter: Adapter) -> bool:
        """Reports whether the ranks last read this adapter's files, as they are now."""
        files = self._survey(adapter.lora_path)
        named = Read(adapter.lora_int_id, adapter.lora_path, files.digest if files else None)
        return self._held.get(adapter.lora_int_id) == named

    def vouch(self, adapter: Adapter) -> bool:
        """Reports whether a request can run with the weights that it names. If not, it is `replaced`."""
        unread = adapter.lora_int_id not in self._held and len(self._held) < MAX_ADAPTERS
        if unread or self.confirmed(adapter):
            return True
        if (name := (adapter.lora_name, adapter.lora_path)) in self._first:
            self._first[name] = None
        return False

    def replaced(self, adapter: Adapter) -> bool:
        """Reports whether vLLM's own cache, keyed by name and path, may hold another version's blocks."""
        return self._first.get((adapter.lora_name, adapter.lora_path)) is None

    def _survey(self, path: str) -> Files | None:
        if path not in self._surveys:
            self._surveys[path] = survey(path)
        return self._surveys[path]


def _unchanged(seen: dict[K, V | None], key: K, value: V) -> bool:
    """Reports whether a key is known to have had only this value. One that has had two maps to None."""
    if key in seen or len(seen) < MAX_ADAPTERS:
        seen[key] = value if seen.get(key, value) == value else None
    return seen.get(key) is not None
