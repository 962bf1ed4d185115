"""Tells sets of weights apart. A name is not enough, since the files behind it can change."""

import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from . import contents
from .client import log
from .keys import digest

MAX_ADAPTERS = 65536
# So many adapters are hashed at once. A request waits so long for one, and then does not share.
MAX_HASHING = 4
HASH_SECONDS = 1.0
# File times move in ticks no longer than this, unless they are whole seconds.
TICK_SECONDS = 0.02

K = TypeVar("K")
V = TypeVar("V")


class Files(NamedTuple):
    """The state of a weights file or folder, and the time of its last change."""

    digest: bytes
    changed: float


def survey(path: str) -> Files | None:
    """Describes the file or the folder's files, or returns None if they are not on this machine.

    It reads none of them. On one machine a file's change time stands for its contents: every write moves
    it, and unlike the modification time no copying tool can set it.
    """
    try:
        return _list(_absolute(path))[0]
    except (OSError, ValueError):
        return None


def read_model(path: str, engine_started: float, cache: Path | None, code: bool = False) -> bytes:
    """Returns a digest of a model's contents, or raises OSError unless they are what the engine loaded."""
    root = _absolute(path)
    files, stats = _list(root)
    changed = max(files.changed, _last_move(root))
    if root.is_dir():
        stats = contents.select(stats, code)
        for folder in contents.subfolders(root):
            files, inner = _list(folder)
            if inner := contents.select(inner, code):
                stats |= {f"{folder.name}/{name}": stat for name, stat in inner.items()}
                changed = max(changed, files.changed)
    elif "-of-" in root.name or any(root.parent.glob("*mmproj*")):
        raise OSError(f"{root} may be only a part of the model")
    else:
        stats = {"": stats[root.name]}
    if not stats:
        raise OSError(f"{root} has no file of weights in a known format")
    if changed >= engine_started:
        raise OSError(f"{root} changed after the engine started")
    return contents.read(root, stats, cache)


def _read_adapter(path: str, state: bytes, cache: Path | None) -> bytes | None:
    """Returns a digest of an adapter's contents, or None unless its files still have this state."""
    root = _absolute(path)
    try:
        files, stats = _list(root)
        if files.digest == state and root.is_dir() and (stats := contents.select(stats)):
            return contents.read(root, stats, cache)
    except (OSError, ValueError, RuntimeError) as error:  # Such as a loop of links.
        log.warning("Stoker: an adapter shares no blocks with other machines: %s", error)
    return None


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _list(root: Path) -> tuple[Files, dict[str, os.stat_result]]:
    files = sorted(file for file in root.iterdir() if file.is_file()) if root.is_dir() else [root]
    stats = {file.name: file.stat() for file in files}
    links = [link for link in (*files, *root.parents) if link.is_symlink()]
    moves = [step.lstat().st_ctime for step in (root, root.resolve(), *links)]
    state = {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()}
    return Files(digest(state), max(moves + [stat.st_ctime for stat in stats.values()])), stats


def _last_move(root: Path) -> float:
    """Returns when a folder above `root` may last have been renamed.

    A new entry moves both of a folder's times. A rename moves only its change time, and modifies its parent.
    """
    pairs = pairwise(folder.stat() for folder in root.resolve().parents)
    moves = (min(own.st_ctime, above.st_mtime) for own, above in pairs if own.st_ctime_ns != own.st_mtime_ns)
    return max(moves, default=0)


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
        if before and abs(time.time() - before.changed) < TICK_SECONDS:
            time.sleep(TICK_SECONDS)  # A write in the same tick would not show.
        weights = load(self, adapter)
        files = before.digest if before else None
        elsewhere = getattr(adapter, "_lora_tensors", None) if before else adapter.load_inplace
        if survey(adapter.lora_path) != before or elsewhere:
            files = secrets.token_bytes(32)  # Nobody can tell what it got.
        report(Read(adapter.lora_int_id, adapter.lora_path, files))
        return weights

    manager._load_adapter = watched  # type: ignore[attr-defined]


class Adapters:
    """Gives each version of an adapter its own key space.

    `identify` goes by the state of its files. A machine's engines share that key space if the files are older
    than they are. For newer files it is private to this run of the engine and to this load of the adapter.
    `share` goes by their contents, where it is certain that the ranks run with those.

    vLLM holds one set of weights for each adapter id, whatever path a request names. So an id that has
    stood for two sets of files is private too, and a request whose files are not those that the ranks
    last read must keep away from the store.
    """

    def __init__(self, engine_started: float, cache: Path | None = None) -> None:
        """`cache` is a folder for the digests of files."""
        self._cache = cache
        self._started = engine_started
        self._run = secrets.token_hex(16)
        self._first: dict[tuple[str, str], bytes | None] = {}
        self._sources: dict[int, tuple[str, bytes | None] | None] = {}
        self._surveys: dict[str, Files | None] = {}
        self._held: dict[int, Read] = {}
        # The digest of each state of files, and until when requests wait for it.
        self._contents: dict[tuple[str, bytes], tuple[Future[bytes | None], float]] = {}
        self._hashers = ThreadPoolExecutor(MAX_HASHING, "stoker-adapter")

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

    def share(self, adapter: Adapter) -> bytes | None:
        """Returns an identity that holds on any machine, if there is one yet. Call it after `identify`."""
        hashed = self._hash_if_certain(adapter)
        found = hashed[0].result() if hashed and hashed[0].done() else None
        return found and digest(found.hex(), getattr(adapter, "is_3d_lora_weight", False))

    def hashing(self, adapter: Adapter) -> bool:
        """Reports whether `share` is worth waiting for."""
        hashed = self._hash_if_certain(adapter)
        return hashed is not None and not hashed[0].done() and time.monotonic() < hashed[1]

    def read(self, read: Read) -> None:
        """Notes what a rank has read."""
        if read.files:
            self._hash(read.path, read.files)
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

    def close(self) -> None:
        self._hashers.shutdown(wait=False, cancel_futures=True)

    def _hash_if_certain(self, adapter: Adapter) -> tuple[Future[bytes | None], float] | None:
        files = self._survey(adapter.lora_path)
        if not files or self._sources.get(adapter.lora_int_id) != (adapter.lora_path, files.digest):
            return None
        # With times in whole seconds, the files may have been written again after the ranks read them.
        certain = files.changed < self._started or (self.confirmed(adapter) and files.changed % 1)
        return self._hash(adapter.lora_path, files.digest) if certain else None

    def _hash(self, path: str, state: bytes) -> tuple[Future[bytes | None], float] | None:
        if (path, state) not in self._contents and len(self._contents) < MAX_ADAPTERS:
            future = self._hashers.submit(_read_adapter, path, state, self._cache)
            self._contents[path, state] = future, time.monotonic() + HASH_SECONDS
        return self._contents.get((path, state))

    def _survey(self, path: str) -> Files | None:
        if path not in self._surveys:
            self._surveys[path] = survey(path)
        return self._surveys[path]


def _unchanged(seen: dict[K, V | None], key: K, value: V) -> bool:
    """Reports whether a key is known to have had only this value. One that has had two maps to None."""
    if key in seen or len(seen) < MAX_ADAPTERS:
        seen[key] = value if seen.get(key, value) == value else None
    return seen.get(key) is not None
