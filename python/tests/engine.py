"""A small engine that drives the connector's two halves as vLLM does, and checks every byte it is given.

It has a prefix cache, chunked prefill, preemption and parallel ranks. A block's right bytes are a hash of
everything that they depend on, and a request checks all its blocks before each step.
"""

import hashlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from stoker_vllm.client import Hello
from stoker_vllm.pages import HostPages
from stoker_vllm.rank import Rank
from stoker_vllm.scheduler import Scheduler
from stoker_vllm.weights import Adapters

SIZE, LAYERS, PAGE, CHUNK = 4, 2, 2048, 10
ids = itertools.count()


@dataclass(eq=False)
class Block:
    block_id: int
    block_hash: bytes | None = None
    users: int = 0


@dataclass
class Lora:
    lora_name: str
    lora_path: str
    lora_int_id: int = 1
    load_inplace: bool = False

    def __post_init__(self) -> None:
        self.weights = (Path(self.lora_path) / "weights").read_text()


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
    request_id: str = field(default_factory=lambda: str(next(ids)))
    num_computed_tokens: int = 0
    num_in_flight_tokens: int = 0
    blocks: list[Block] = field(default_factory=list)
    loaded: int = 0
    ended: bool = False

    @property
    def num_tokens(self) -> int:
        return len(self.all_token_ids)

    def name(self, block: int) -> bytes:
        """The engine's own hash, which like vLLM's knows an adapter by name and path."""
        end = (block + 1) * SIZE
        lora = self.lora_request and (self.lora_request.lora_name, self.lora_request.lora_path)
        images = [item for item in self.mm_features if item.mm_position.offset < end]
        return repr((self.all_token_ids[:end], self.cache_salt, lora, images)).encode()


class Engine:
    def __init__(
        self, path: str, blocks: int = 64, ranks: int = 1, prefill_speed: float | None = None
    ) -> None:
        hello = Hello(f"e{next(ids)}", "", "model", 0, SIZE, ranks * LAYERS * PAGE, f"{ranks:032x}")
        self.scheduler = Scheduler(path, hello, ranks, Adapters(time.time()), prefill_speed)
        self.caches = [np.zeros((LAYERS, blocks, PAGE), np.uint8).swapaxes(0, 1) for _ in range(ranks)]
        self.pages = [HostPages([cache]) for cache in self.caches]
        self.ranks = [Rank(path, pages, i * LAYERS * PAGE) for i, pages in enumerate(self.pages)]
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

    def drain(self) -> None:
        self.until(lambda: not (self.waiting or self.running or self.loading or self.scheduler.busy))

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine hangs"
            self.step()

    def abort(self, request: Request) -> None:
        request.ended = True
        self.scheduler.computed(request.request_id, lambda _: request.blocks)
        self.scheduler.finished(request.request_id)
        for queue in self.waiting, self.running:
            if request in queue:
                queue.remove(request)
        if request.request_id not in self.loading:
            self._free(request)

    def step(self) -> None:
        work = self._schedule()
        for request in work:
            self.scheduler.computed(request.request_id, lambda _: request.blocks)  # noqa: B023
        plan = self.scheduler.plan()
        for request, end in work.items():
            self._compute(request, end)
        for rank in self.ranks:
            rank.submit(plan)
        if not work:
            time.sleep(0.0005)
        reports = [report for rank in self.ranks for report in rank.take()]
        self.scheduler.copied(reports)
        for report in reports:
            if report.request:
                self._loaded(report.request, report.ok)

    def _schedule(self) -> dict[Request, int]:
        work: dict[Request, int] = {}
        for request in list(self.running):
            end = min(request.num_computed_tokens + CHUNK, request.num_tokens)
            while request in self.running and not self._allocate(request, end):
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
            offer = self.scheduler.match(request, len(hits) * SIZE)
            if offer is None:
                return True
            holding = self.running + self.waiting + [other for other, _ in self.loading.values()]
            promised = sum(self._blocks(r) - len(r.blocks) for r in holding if r.blocks or r in self.running)
            if self._blocks(request) + promised > len(self.free):
                return False
            for block in hits:
                if not block.users:
                    self.free.remove(block)
                block.users += 1
            request.blocks, load = hits, offer
            request.num_computed_tokens = len(hits) * SIZE + load
            assert self._allocate(request, request.num_computed_tokens)
        self.scheduler.allocated(request.request_id, request.blocks, load)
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
        for i, block in enumerate(request.blocks[: end // SIZE]):
            for rank, cache in enumerate(self.caches):
                weights = request.lora_request and request.lora_request.weights
                right = hashlib.shake_128(repr((request.name(i), weights, rank)).encode()).digest(
                    LAYERS * PAGE
                )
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
        for i, block in enumerate(request.blocks[: request.num_computed_tokens // SIZE]):
            if not block.block_hash:
                block.block_hash = request.name(i)
                self.cached[block.block_hash] = block

    def _blocks(self, request: Request) -> int:
        return -(-request.num_tokens // SIZE)

    def _allocate(self, request: Request, tokens: int) -> bool:
        while len(request.blocks) * SIZE < tokens:
            if not self.free:
                return False
            block = self.free.popleft()
            self.cached.pop(block.block_hash or b"", None)
            block.block_hash, block.users = None, 1
            for cache in self.caches:
                cache[block.block_id] = 0xEE
            request.blocks.append(block)
        return True

    def _free(self, request: Request) -> None:
        for block in reversed(request.blocks):
            block.users -= 1
            if not block.users:
                self.free.append(block)
        request.blocks, request.num_computed_tokens = [], 0
