"""Names weights by their bytes, so that machines with copies of them agree."""

import fcntl
import hashlib
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from .keys import digest

# A file's digest is that of its pieces' digests, so that threads can share one file. Keys depend on this.
PIECE_BYTES = 64 << 20
# Each read has to win the interpreter back from the scheduler.
READ_BYTES = 8 << 20
MAX_THREADS = 16
# The oldest go first.
MAX_CACHED = 4096

_TENSORS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|tensors|npz|npy)")
_SETTINGS = re.compile(r".*config\.json|.*\.index\.json|params\.json")
# These match one of the above, and take no part in computing a block.
_IDLE_FILES = re.compile(
    r"\..*|(tokenizer|generation)_config\.json|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+"
)
_IDLE_FOLDERS = re.compile(r"\..*|original|metal|onnx|openvino|coreml|checkpoint-\d+")

T = TypeVar("T")


def select(stats: Mapping[str, os.stat_result], code: bool = False) -> dict[str, os.stat_result]:
    """Returns those of one folder's files that decide what a model computes, or none if it has no tensors.

    `code` says that the engine may run the folder's Python.
    """
    names = [name for name in stats if not _IDLE_FILES.fullmatch(name)]
    tensors = list(filter(_TENSORS.fullmatch, names))
    others = [name for name in names if _SETTINGS.fullmatch(name) or (code and name.endswith(".py"))]
    return {name: stats[name] for name in tensors + others} if tensors else {}


def subfolders(root: Path) -> list[Path]:
    """Lists the folders in which a model may keep a part, such as an encoder. vLLM looks no deeper."""
    paths = [path for path in root.iterdir() if not _IDLE_FOLDERS.fullmatch(path.name)]
    return [path for path in paths if path.is_dir() and os.access(path, os.X_OK)]


def read(root: Path, stats: Mapping[str, os.stat_result], cache: Path | None) -> bytes:
    """Returns a digest of the names and bytes of files, or raises OSError if one no longer has its `stats`.

    Names are relative to `root`. `cache` is a folder for digests, which need not exist or be writable.
    """
    keys = {name: _cache_key(root / name, stat) for name, stat in stats.items()}
    with _turn(cache, digest(keys).hex()):
        digests = {name: _recall(cache, key) for name, key in keys.items()}
        unread = [name for name, known in digests.items() if not known]
        for name, found in zip(unread, _hash([(root / name, stats[name]) for name in unread]), strict=True):
            digests[name] = found
            _remember(cache, keys[name], found)
        if unread:
            _prune(cache)
    return digest(digests)


def in_background(work: Callable[[], T]) -> Future[T]:
    """Is an executor's `submit`, on a thread that does not keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="stoker-hash", daemon=True).start()
    return future


def _hash(files: Sequence[tuple[Path, os.stat_result]]) -> list[str]:
    starts = [range(0, stat.st_size, PIECE_BYTES) for _, stat in files]
    pieces = iter([(file, start) for file, each in enumerate(starts) for start in each])
    done: dict[tuple[int, int], bytes] = {}

    def work() -> None:
        try:
            for file, start in pieces:
                done[file, start] = _hash_piece(*files[file], start)
        finally:
            list(pieces)  # After a fault, the other threads find no more work.

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for thread in [in_background(work) for _ in range(min(cores, MAX_THREADS, sum(map(len, starts))))]:
        thread.result()
    joined = (b"".join(done[file, start] for start in each) for file, each in enumerate(starts))
    return [hashlib.sha256(digests).hexdigest() for digests in joined]


def _hash_piece(path: Path, stat: os.stat_result, start: int) -> bytes:
    # A mapping would be quicker, and would kill the engine if the file were cut short.
    sha, buffer = hashlib.sha256(), memoryview(bytearray(min(READ_BYTES, stat.st_size)))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        left = min(PIECE_BYTES, stat.st_size - start)
        while left and (count := file.readinto(buffer[:left])):
            sha.update(buffer[:count])
            left -= count
        if left or _stamp(os.fstat(file.fileno())) != _stamp(stat):
            raise OSError(f"{path} has changed")
    return sha.digest()


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _cache_key(path: Path, stat: os.stat_result) -> str | None:
    """Returns None for a change time in whole seconds, which images and object stores may make up."""
    return digest(str(path.resolve()), stat.st_ino, _stamp(stat)).hex() if stat.st_ctime_ns % 10**9 else None


def _recall(cache: Path | None, key: str | None) -> str | None:
    with suppress(OSError, ValueError):
        if cache and key:
            with (cache / key).open() as file:
                found, check = file.read(256).split()
            return found if check == digest(key, found).hex() else None
    return None


def _remember(cache: Path | None, key: str | None, found: str) -> None:
    with suppress(OSError):
        if cache and key:
            draft = cache / secrets.token_hex(32)
            draft.write_text(f"{found} {digest(key, found).hex()}\n")
            draft.replace(cache / key)


def _prune(cache: Path | None) -> None:
    with suppress(OSError):
        files = list(cache.iterdir()) if cache else []
        if len(files) > MAX_CACHED:
            for file in sorted(files, key=lambda file: file.stat().st_mtime)[:-MAX_CACHED]:
                file.unlink()


@contextmanager
def _turn(cache: Path | None, name: str) -> Iterator[None]:
    """Lets one of a machine's engines read a set of files, while the others wait for its digests."""
    with ExitStack() as stack:
        with suppress(OSError):
            if cache:
                cache.mkdir(0o700, parents=True, exist_ok=True)
                lock = stack.enter_context((cache / f"{name}.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield
