"""The connector's half in vLLM's scheduler. It makes every request to the store, and copies nothing."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .client import MAX_BLOCKS, Hello, Session
from .cost import Cost
from .keys import Chain, Media, digest
from .link import Link
from .loads import Search
from .messages import Copied, Copy, Plan
from .saves import DeviceBlock, Save
from .weights import Adapters

# A healthy store answers in microseconds, and not waiting would cost the request a whole step.
BLOCK_SECONDS_A_STEP = 0.002
# Further requests wait their turn, so that a long queue does not pin the whole host tier.
MAX_SEARCHES = 64
MAX_SAVE_LEASES = 64
# Further requests are not saved.
MAX_WAITING_SAVES = 4096

# vLLM's Request, which this module does not import.
Request = Any


@dataclass
class _Tracked:
    """A request that may use the store."""

    request: Request
    chain: Chain
    adapter: bytes
    save: Save
    saving: bool = True
    # The block from which the store was searched, since the request last entered the queue.
    searched_from: int | None = None
    # How many blocks the device held when the scheduler last asked.
    on_device: int = 0
    from_disk: int = 0


@dataclass
class _Flight:
    """A copy that some ranks have not finished."""

    ranks: int
    finish: Callable[[bool, float], None]
    ok: bool = True
    seconds: float = 0


class Scheduler:
    """Follows requests through vLLM's scheduler. All its methods run on that thread."""

    def __init__(
        self, path: str, hello: Hello, ranks: int, adapters: Adapters, prefill_speed: float | None = None
    ) -> None:
        self.cost = Cost(hello.block_tokens, hello.block_bytes, prefill_speed)
        self._hello = hello
        self._ranks = ranks
        self._adapters = adapters
        self._space = hello.namespace
        self._link = Link(path, hello)
        self._requests: dict[str, _Tracked | None] = {}
        self._searches: dict[str, Search] = {}
        self._saves: dict[Save, None] = {}
        self._flights: dict[tuple[str, int], _Flight] = {}
        self._plan = Plan()
        self._blocking_left = BLOCK_SECONDS_A_STEP
        # The first step hands the session to the ranks, which take a while to map and pin its memory.
        self._started = False

    @property
    def busy(self) -> bool:
        """Whether the engine should keep stepping, even with no request."""
        return bool(self._saves or self._flights) or not self._started

    def arrived(self, request: Request) -> None:
        """Notes a new request's adapter, which may have replaced that of the requests ahead of it."""
        if request.lora_request:
            self._adapters.identify(request.lora_request)
            self._adapters.expire()  # A paused engine may take no step before the files change.

    def match(self, request: Request, device_tokens: int) -> int | None:
        """Returns how many tokens after `device_tokens` are ready to load, or None to be asked again."""
        tracked = self._track(request)
        if not tracked:
            return 0
        tracked.save.forget()
        tracked.on_device = first = device_tokens // self._hello.block_tokens
        if first and request.lora_request and self._adapters.replaced(request.lora_request):
            tracked.saving = False
        session = self._link.poll()
        # The device may evict some of the prefix while the request waits.
        if tracked.searched_from is None or first < tracked.searched_from:
            self._cancel(request.request_id)
            if len(self._searches) >= MAX_SEARCHES:
                return None
            if session and not request.skip_reading_prefix_cache:
                self._search(session, tracked)
        search = self._searches.get(request.request_id)
        if not search:
            return 0
        start = time.monotonic()
        offsets = search.offsets(start + self._blocking_left)
        self._blocking_left -= time.monotonic() - start
        if offsets is None:
            return None
        tracked.save.stored = search.stored
        ready = search.first + len(offsets) - first
        if ready <= 0:
            self._cancel(request.request_id)
            return 0
        return ready * self._hello.block_tokens

    def allocated(self, request_id: str, blocks: Sequence[DeviceBlock], load_tokens: int) -> None:
        """Starts the load that `match` has just offered, into the request's blocks, or drops the offer."""
        tracked = self._requests.get(request_id)
        if not tracked:
            return
        if not load_tokens:
            # The request runs now, so it is back in `match` only if it is preempted. After a failed
            # load it is back without having run, and must not load again.
            self._cancel(request_id)
            tracked.searched_from = None
            return
        search = self._searches.pop(request_id)
        first, count = tracked.on_device, load_tokens // self._hello.block_tokens
        tracked.from_disk = search.on_disk(first, count)
        session, lease, size = search.session, search.lease, count * self._hello.block_bytes
        ids = [block.block_id for block in blocks[first : first + count]]
        copy = Copy(session.welcome.value or "", lease, ids, search.granted(first, count), request_id)
        self._plan.loads.append(copy)
        self._launch(copy, lambda ok, seconds: session.release(lease, size if ok else 0, seconds))

    def tokens_from_disk(self, request_id: str) -> int:
        """Returns how many tokens of the request's last load came from disk."""
        tracked = self._requests.get(request_id)
        return tracked.from_disk * self._hello.block_tokens if tracked else 0

    def computed(self, request_id: str, blocks: Callable[[str], Sequence[DeviceBlock]]) -> None:
        """Queues the request's newly finished blocks for saving."""
        tracked = self._requests.get(request_id)
        if not tracked or not tracked.saving:
            return
        request, save = tracked.request, tracked.save
        # Tokens of a step in flight may be drafts that the model rejects.
        settled = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        end = settled // self._hello.block_tokens
        if end <= save.noted:
            return
        if request.lora_request and self._adapters.identify(request.lora_request) != tracked.adapter:
            tracked.saving = False
            return
        save.note(blocks(request_id)[save.noted : end])
        if save.wanted and len(self._saves) < MAX_WAITING_SAVES:
            self._saves[save] = None

    def finished(self, request_id: str) -> None:
        """Forgets a request that ended or was aborted. Its copies and queued saves go on."""
        self._cancel(request_id)
        self._requests.pop(request_id, None)

    def plan(self) -> Plan:
        """Returns the ranks' work for this step."""
        session, now = self._link.poll(), time.monotonic()
        leases = sum(save.leased for save in self._saves)
        for save in list(self._saves):
            if (copy := save.granted(session, now)) and session:
                self._start_save(session, save, copy)
            if save.leased:
                continue
            if not session or not save.wanted:
                del self._saves[save]
            elif leases < MAX_SAVE_LEASES:
                # Its copy goes out in a later step, so after this one has computed any shared block.
                save.reserve(session, now)
                leases += 1
        plan, self._plan = self._plan, Plan()
        plan.session = session.welcome.value if session else None
        self._blocking_left = BLOCK_SECONDS_A_STEP
        self._adapters.expire()
        self._started = self._started or not session or plan.session is not None
        return plan

    def copied(self, reports: Iterable[Copied]) -> None:
        """Takes a step's reports, and ends the lease of each copy that its last rank has finished."""
        self._adapters.expire()
        for report in reports:
            flight = self._flights[report.copy]
            flight.ranks -= 1
            flight.ok &= report.ok
            flight.seconds = max(flight.seconds, report.seconds)
            if not flight.ranks:
                del self._flights[report.copy]
                flight.finish(flight.ok, flight.seconds)

    def weights_changed(self) -> None:
        """Moves to a key space that nobody else has. Requests under way stop using the store."""
        self._space = secrets.token_hex(16)
        for request_id in self._requests:
            self._cancel(request_id)
            self._requests[request_id] = None

    def close(self) -> None:
        self._link.close()

    def _track(self, request: Request) -> _Tracked | None:
        if request.request_id in self._requests:
            return self._requests[request.request_id]
        tracked = None
        # Tokens do not describe a prompt of embeddings, and a streamed input rewrites its tokens.
        if request.prompt_embeds is None and not request.resumable:
            lora = request.lora_request
            adapter = self._adapters.identify(lora) if lora else b""
            chain = Chain(
                digest(self._space, adapter.hex()),
                self._hello.block_tokens,
                request.all_token_ids,
                lora.lora_name if lora else "",
                request.cache_salt or "",
                [
                    Media(f.identifier, f.mm_position.offset, f.mm_position.length)
                    for f in request.mm_features
                ],
            )
            tracked = _Tracked(request, chain, adapter, Save(chain, self._hello.block_bytes))
        self._requests[request.request_id] = tracked
        return tracked

    def _search(self, session: Session, tracked: _Tracked) -> None:
        tracked.searched_from = first = tracked.on_device
        # The engine always computes the last token.
        end = min((tracked.request.num_tokens - 1) // self._hello.block_tokens, MAX_BLOCKS)
        if first < end:
            self._searches[tracked.request.request_id] = Search(session, self.cost, tracked.chain, first, end)
        elif end:  # Nothing to load, but the store's eviction learns from every use.
            session.abandon(session.lookup(tracked.chain.keys(end)))

    def _cancel(self, request_id: str) -> None:
        if search := self._searches.pop(request_id, None):
            search.cancel()

    def _start_save(self, session: Session, save: Save, copy: Copy) -> None:
        self._plan.saves.append(copy)
        self._launch(copy, lambda ok, _: save.finish(session, copy.lease, ok))

    def _launch(self, copy: Copy, finish: Callable[[bool, float], None]) -> None:
        self._flights[copy.session, copy.lease] = _Flight(self._ranks, finish)
