"""A small engine that drives the connector's two halves as vLLM does, and checks every byte it is given.

It has a prefix cache, chunked prefill, preemption, parallel ranks and sliding windows. A block's right bytes
are a hash of everything that they depend on, and a request checks all its blocks before each step.
"""

import hashlib
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from stoker_vllm.client import Hello, Kind
from stoker_vllm.groups import Group
from stoker_vllm.hybrid import Hybrid
from stoker_vllm.messages import Part
from stoker_vllm.pages import HostPages
from stoker_vllm.rank import Rank
from stoker_vllm.replicas import arrange
from stoker_vllm.scheduler import Scheduler
from stoker_vllm.weights import Adapters, Read, survey

SIZE, LAYERS, PAGE, CHUNK = 4, 2, 2048, 10
ids = itertools.count()


@dataclass(eq=False)
class Block:
    block_id: int
    block_hash: bytes | None = None
    ref_cnt: int = 0
    is_null: bool = False


NULL = Block(0, is_null=True)


@dataclass
class Lora:
    lora_name: str
    lora_path: str
    lora_int_id: int = 1
    load_inplace: bool = False

    def __post_init__(self) -> None:
        self.weights = (Path(self.lora_path) / "adapter_model.bin").read_text()


def image(identifier: str, offset: int, length: int) -> SimpleNamespace:
    return SimpleNamespace(identifier=identifier, mm_position=SimpleNamespace(offset=offset, length=length))


@dataclass(eq=False)
class Request:
    all_token_ids: list[int]
    to_generate: int = 0
    cache_salt: str | None = None
    lora_request: Lora | None = None
    mm_features: list[SimpleNamespace] = field(default_factory=list)
    prompt_embeds: object = None
    resumable: bool = False
    skip_reading_prefix_cache: bool = False
    kv_transfer_params: dict[str, bool] | None = None
    request_id: str = field(default_factory=lambda: str(next(ids)))
    num_computed_tokens: int = 0
    num_in_flight_tokens: int = 0
    blocks: list[Block] = field(default_factory=list)
    # The table of the layers that have a window.
    windows: list[Block] = field(default_factory=list)
    loaded: int = 0
    ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_tokens = self.num_tokens

    @property
    def num_tokens(self) -> int:
        return len(self.all_token_ids)

    def name(self, block: int, window: bool = False, by_path: bool = True) -> bytes:
        """The engine's own hash, which like vLLM's knows an adapter by name and path."""
        end = (block + 1) * SIZE
        lora = self.lora_request and (self.lora_request.lora_name, by_path and self.lora_request.lora_path)
        images = [item for item in self.mm_features if item.mm_position.offset < end]
        return repr((self.all_token_ids[:end], self.cache_salt, lora, images, window)).encode()


class Engine:
    def __init__(
        self,
        path: str,
        blocks: int = 64,
        ranks: int = 1,
        prefill_speed: float | None = None,
        window: int = 0,
        replicas: int = 1,
        share_replicas: bool = True,
        lookahead_tokens: int = 0,
        released: bool = False,
    ) -> None:
        """With a `window`, in blocks, half of the layers have one. Their blocks come from the same pool."""
        self.window, self.replicas = window, replicas
        groups = [Group({}, SIZE, False), Group({}, SIZE, True)][: 2 if window else 1]
        part = Part(len(groups) * LAYERS * PAGE, "", "", replicas if share_replicas else 1)
        first = Kind(f"{ranks:032x}", ranks * part.size)
        hello = Hello(f"e{next(ids)}", "", "model", 0, SIZE, first.block_bytes, first.namespace)
        parts = {(0, rank): part for rank in range(ranks)}
        self.hello, _ = arrange(replace(hello, namespace=f"3{ranks:031x}", earlier=(first,)), parts)
        hello, places = arrange(hello, parts)
        self.scheduler = Scheduler(
            path,
            hello if released else self.hello,
            ranks,
            Adapters(time.time()),
            prefill_speed,
            hybrid=Hybrid(groups, self) if window else None,
            lookahead_tokens=lookahead_tokens,
            shared=not released,
        )
        self.caches = [np.zeros((LAYERS, blocks, PAGE), np.uint8).swapaxes(0, 1) for _ in range(ranks)]
        self.pages = [HostPages([cache] * len(groups), range(len(groups))) for cache in self.caches]
        self.ranks = [Rank(path, pages, places[0, i]) for i, pages in enumerate(self.pages)]
        self.reads: list[Read] = []
        self.free = deque(Block(i) for i in range(blocks))
        self.cached: dict[bytes, Block] = {}
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.loading: dict[str, tuple[Request, list[bool]]] = {}
        self.counts: Counter[str] = Counter()
        self.checking = True

    def close(self) -> None:
        self.scheduler.close()
        for rank in self.ranks:
            rank.close()

    def run(self, request: Request) -> int:
        """Runs a request on an empty device cache, and returns how many blocks it loaded."""
        self.evict()
        self.waiting.append(request)
        self.drain()
        return request.loaded

    def evict(self) -> None:
        self.cached.clear()
        for block in self.free:
            block.block_hash = None

    def read_adapter(self, lora: Lora) -> None:
        """Reads an adapter's files between two steps. Every request with its id then runs with them."""
        files = survey(lora.lora_path)
        self.reads.append(Read(lora.lora_int_id, lora.lora_path, files.digest if files else None))
        for request in self.waiting + self.running:
            if request.lora_request and request.lora_request.lora_int_id == lora.lora_int_id:
                request.lora_request.weights = lora.weights

    def touch(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            if not block.ref_cnt:
                self.free.remove(block)
            block.ref_cnt += 1

    def free_blocks(self, ordered_blocks: Iterable[Block]) -> None:
        for block in ordered_blocks:
            if block is not NULL:
                block.ref_cnt -= 1
                assert block.ref_cnt >= 0
                if not block.ref_cnt:
                    self.free.insert(len(self.free) if block.block_hash else 0, block)

    def evict_blocks(self, block_ids: set[int]) -> None:
        for name, block in list(self.cached.items()):
            if block.block_id in block_ids:
                block.block_hash = None
                del self.cached[name]

    def drain(self) -> None:
        self.until(lambda: not (self.waiting or self.running or self.loading or self.scheduler.busy))

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine hangs"
            self.step()

    def abort(self, request: Request) -> None:
        request.ended = True
        self._computed(request, 0)
        self.scheduler.finished(request.request_id)
        for queue in self.waiting, self.running:
            if request in queue:
                queue.remove(request)
        if request.request_id not in self.loading:
            self._free(request)

    def step(self) -> None:
        work = self._schedule()
        for request, end in work.items():
            self._computed(request, end - request.num_computed_tokens)
        plan = self.scheduler.plan()
        for request, end in work.items():
            self._compute(request, end)
        for rank in self.ranks:
            rank.submit(plan)
        if not work:
            time.sleep(0.0005)
        reports = [report for rank in self.ranks for report in rank.take()]
        while self.reads:
            self.scheduler.adapter_read(self.reads.pop(0))
        self.scheduler.copied(reports)
        for report in reports:
            if report.request:
                self._loaded(report.request, report.ok)

    def _tables(self, request: Request) -> object:
        return (request.blocks, request.windows) if self.window else request.blocks

    def _computed(self, request: Request, scheduled_tokens: int) -> None:
        self.scheduler.computed(request.request_id, lambda _: self._tables(request), scheduled_tokens)

    def _schedule(self) -> dict[Request, int]:
        work: dict[Request, int] = {}
        for request in list(self.running):
            end = min(request.num_computed_tokens + CHUNK, request.num_tokens)
            while request in self.running and not self._allocate(request, end):
                if self.scheduler.withholding:
                    return work
                victim = self.running.pop()
                self._free(victim)
                self.waiting.insert(0, victim)
                self.counts["preempted"] += 1
            if request in self.running:
                work[request] = end
        for request in sorted(self.waiting, key=lambda request: not request.blocks):
            if not self._admit(request):
                break
        return work

    def _admit(self, request: Request) -> bool:
        load = 0
        if not request.num_computed_tokens:
            names = map(request.name, range((request.num_tokens - 1) // SIZE))
            hits = [self.cached[name] for name in itertools.takewhile(self.cached.__contains__, names)]
            while not all(request.name(i, True) in self.cached for i in self._reach(len(hits))):
                hits.pop()
            offer = self.scheduler.match(request, len(hits) * SIZE)
            if offer is None:
                return True
            holding = self.running + self.waiting + [other for other, _ in self.loading.values()]
            promised = sum(self._lacking(r) for r in holding if r.blocks or r in self.running)
            if self._lacking(request) + promised > len(self.free):
                return False
            windows = [self.cached[request.name(i, True)] for i in self._reach(len(hits))]
            self.touch(hits + windows)
            request.blocks, load = hits, offer
            request.windows = [NULL] * (len(hits) - len(windows)) + windows if self.window else []
            request.num_computed_tokens = len(hits) * SIZE + load
            assert self._allocate(request, request.num_computed_tokens)
        self.scheduler.allocated(request.request_id, self._tables(request), load)
        self.waiting.remove(request)
        if load:
            request.loaded += load // SIZE
            self.counts["disk"] += self.scheduler.tokens_from_disk(request.request_id) // SIZE
            self.loading[request.request_id] = request, []
        else:
            self.running.append(request)
        return True

    def _loaded(self, request_id: str, ok: bool) -> None:
        request, results = self.loading[request_id]
        results.append(ok)
        if len(results) < len(self.ranks):
            return
        del self.loading[request_id]
        self.counts["loads" if all(results) else "failed loads"] += 1
        if request.ended or not all(results):
            self._free(request)
            request.loaded = 0
        if not request.ended:
            self._register(request)
            self.waiting.append(request)

    def _compute(self, request: Request, end: int) -> None:
        first = request.num_computed_tokens // SIZE
        read = [(i, block, False) for i, block in enumerate(request.blocks)]
        read += [(i, block, True) for i, block in enumerate(request.windows) if block is not NULL]
        for i, block, window in (entry for entry in read if entry[0] < end // SIZE):
            for rank, cache in enumerate(self.caches):
                weights = request.lora_request and request.lora_request.weights
                causes = request.name(i, window, by_path=False), weights, rank // self.replicas
                right = hashlib.shake_128(repr(causes).encode()).digest(LAYERS * PAGE)
                if i >= first:
                    cache[block.block_id] = np.frombuffer(right, np.uint8).reshape(LAYERS, PAGE)
                assert not self.checking or cache[block.block_id].tobytes() == right, (
                    f"block {i}, rank {rank}"
                )
        request.num_computed_tokens = end
        self._register(request)
        if end == request.num_tokens:
            if not request.to_generate:
                return self.abort(request)
            request.to_generate -= 1
            request.all_token_ids.append(sum(request.all_token_ids) % 3)

    def _register(self, request: Request) -> None:
        """Like vLLM, it caches only the window at the end of a prompt."""
        done = request.num_computed_tokens // SIZE
        named = [(block, request.name(i)) for i, block in enumerate(request.blocks[:done])]
        last = self._reach((request.prompt_tokens - 1) // SIZE)
        named += [(request.windows[i], request.name(i, True)) for i in last if i < done]
        for block, name in named:
            if block is not NULL and not block.block_hash:
                block.block_hash = name
                self.cached[name] = block

    def _reach(self, blocks: int) -> range:
        """Returns the blocks that a window holds after so many."""
        return range(max(blocks - self.window, 0), blocks)

    def _lacking(self, request: Request) -> int:
        blocks = -(-request.num_tokens // SIZE)
        windows = min(blocks, self.window + CHUNK // SIZE + 1) if self.window else 0
        return blocks - len(request.blocks) + max(windows - sum(b is not NULL for b in request.windows), 0)

    def _allocate(self, request: Request, tokens: int) -> bool:
        if self.window:
            behind = self._reach(request.num_computed_tokens // SIZE).start
            self.free_blocks(request.windows[:behind])
            request.windows[:behind] = [NULL] * behind
        for table in [request.blocks, request.windows][: 2 if self.window else 1]:
            while len(table) * SIZE < tokens:
                if not self.free:
                    return False
                block = self.free.popleft()
                self.cached.pop(block.block_hash or b"", None)
                block.block_hash, block.ref_cnt = None, 1
                for cache in self.caches:
                    cache[block.block_id] = 0xEE
                table.append(block)
        return True

    def _free(self, request: Request) -> None:
        self.free_blocks(reversed(request.blocks + request.windows))
        request.blocks, request.windows, request.num_computed_tokens = [], [], 0


Start = Callable[..., Engine]


def prompt(blocks: int = 8, start: int = 0, **fields: Any) -> Request:
    return Request(list(range(start, start + blocks * SIZE + 1)), **fields)


class Gate:
    """Holds one rank's calls of a method until it is opened."""

    def __init__(self, engine: Engine, rank: int, method: str) -> None:
        self.reached, self.open = threading.Event(), threading.Event()
        self.passed = False
        copy = getattr(engine.pages[rank], method)

        def held(*arguments: object) -> None:
            self.reached.set()
            self.open.wait(60)
            self.passed = True
            copy(*arguments)

        setattr(engine.pages[rank], method, held)
