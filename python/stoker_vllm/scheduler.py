"""The connector's half in vLLM's scheduler. It makes every request to the store, and copies nothing."""

import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .client import MAX_BLOCKS, Hello, Session
from .cost import Cost
from .flights import Flights
from .hybrid import Hybrid, HybridSave
from .keys import Chain, Media, digest
from .link import Link
from .loads import Search
from .messages import Copied, Copy, Plan
from .saves import Save
from .weights import Adapters, Read

# A healthy store answers in microseconds, and not waiting would cost the request a whole step.
BLOCK_SECONDS_A_STEP = 0.002
# Further requests wait their turn, so that a long queue does not pin the whole host tier.
MAX_SEARCHES = 64
# So many more may wait for blocks from elsewhere.
MAX_AWAITS = 1024
MAX_SAVE_LEASES = 64
# Further requests are not saved.
MAX_WAITING_SAVES = 4096

# vLLM's Request, which this module does not import.
Request = Any
# A request's device blocks, or with a hybrid cache those of each group.
_Tables = Any


@dataclass(eq=False)
class _Tracked:
    """A request that may use the store."""

    request: Request
    chain: Chain
    # By the state of its files, as in the keys of earlier connectors.
    adapter: bytes
    save: Save
    saving: bool = True
    # The block from which the store was searched, since the request last entered the queue.
    searched_from: int | None = None
    # How many blocks the device held when the scheduler last asked.
    on_device: int = 0
    from_disk: int = 0


class Scheduler:
    """Follows requests through vLLM's scheduler. All its methods run on that thread."""

    def __init__(
        self,
        path: str,
        hello: Hello,
        ranks: int,
        adapters: Adapters,
        prefill_speed: float | None = None,
        *,
        hybrid: Hybrid | None = None,
        lookahead_tokens: int = 0,
        shared: bool = True,
    ) -> None:
        """`lookahead_tokens` is how many tokens after a block a drafter's part of it depends on.

        Unless `shared`, the namespace is that of an earlier connector, and so are the adapters' identities.
        """
        self._shared = shared
        self.cost = Cost(hello.block_tokens, hello.block_bytes, prefill_speed)
        self._hello = hello
        self._adapters = adapters
        self._hybrid = hybrid
        self._dropped = -(-lookahead_tokens // hello.block_tokens)
        self._space = hello.namespace
        self._link = Link(path, hello)
        self._flights = Flights(ranks)
        self._requests: dict[str, _Tracked | None] = {}
        self._searches: dict[str, Search] = {}
        # The searches that were `waiting` when they were last asked.
        self._awaits: set[str] = set()
        self._saves: dict[Save, _Tracked] = {}
        # The requests whose saves are `following`, and whether they run in this step.
        self._following: dict[_Tracked, bool] = {}
        # The step whose report each request with an unconfirmed adapter waits for.
        self._awaited: dict[str, int] = {}
        self._planned = self._reported = 0
        self._plan = Plan()
        self._blocking_left = BLOCK_SECONDS_A_STEP

    @property
    def busy(self) -> bool:
        """Whether the engine should keep stepping, even with no request."""
        return bool(self._saves or self._following or self._flights.busy or not self._planned)

    @property
    def withholding(self) -> bool:
        """Whether saves are about to free some blocks, so that vLLM need not preempt a request."""
        return any(tracked.save.withholding for tracked in (*self._saves.values(), *self._following))

    def arrived(self, request: Request) -> None:
        """Notes a new request's adapter, which may have replaced that of the requests ahead of it."""
        if request.lora_request:
            self._adapters.identify(request.lora_request)
            self._adapters.share(request.lora_request)  # It starts the hashing.
            self._adapters.expire()  # A paused engine may take no step before the files change.

    def match(self, request: Request, device_tokens: int) -> int | None:
        """Returns how many tokens after `device_tokens` are ready to load, or None to be asked again."""
        session = self._poll()
        if self._awaits_adapter(request):
            return None
        tracked = self._track(request)
        if not tracked:
            return 0
        tracked.save.forget()
        tracked.on_device = first = device_tokens // self._hello.block_tokens
        if first and request.lora_request and self._adapters.replaced(request.lora_request):
            tracked.saving = False
        # The device may evict some of the prefix while the request waits.
        if _may_load(request) and (tracked.searched_from is None or first < tracked.searched_from):
            self._cancel(request.request_id)
            ready = self._flights.ready(session)
            if ready is None or len(self._searches) - len(self._awaits) >= MAX_SEARCHES:
                return None
            if session and ready:
                self._search(session, tracked)
        search = self._searches.get(request.request_id)
        if not search:
            return 0
        start = time.monotonic()
        offsets = search.offsets(start + self._blocking_left)
        self._blocking_left -= time.monotonic() - start
        self._awaits.discard(request.request_id)
        if search.waiting and len(self._awaits) < MAX_AWAITS:
            self._awaits.add(request.request_id)
        if offsets is None:
            return None
        tracked.save.stored = search.stored
        blocks = search.first + len(offsets) - first
        if blocks <= 0:
            self._cancel(request.request_id)
            return 0
        return blocks * self._hello.block_tokens

    def allocated(self, request_id: str, blocks: _Tables, load_tokens: int) -> None:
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
        # vLLM may take fewer tokens than were offered, and stop inside a block.
        first, count = tracked.on_device, -(-load_tokens // self._hello.block_tokens)
        tracked.from_disk = search.on_disk(first, count)
        session, lease, size = search.session, search.lease, count * self._hello.block_bytes
        rows = self._hybrid.rows(blocks, first, first + count) if self._hybrid else blocks[first:][:count]
        ids, offsets = [row.block_id for row in rows], search.granted(first, count)
        unshared = search.kind is not None and search.kind.block_bytes != self._hello.block_bytes
        copy = Copy(session.welcome.value or "", lease, list(ids), offsets, request_id, unshared)
        self._plan.loads.append(copy)
        self._flights.launch(copy, lambda ok, seconds: session.release(lease, size if ok else 0, seconds))

    def tokens_from_disk(self, request_id: str) -> int:
        """Returns how many tokens of the request's last load came from disk."""
        tracked = self._requests.get(request_id)
        return tracked.from_disk * self._hello.block_tokens if tracked else 0

    def computed(self, request_id: str, blocks: Callable[[str], _Tables], scheduled_tokens: int = 0) -> None:
        """Queues the request's newly finished blocks for saving, as it is scheduled or ends."""
        if tracked := self._requests.get(request_id):
            self._follow(tracked, lambda: blocks(request_id), scheduled_tokens)

    def finished(self, request_id: str) -> None:
        """Forgets a request that ended or was aborted. Its copies and queued saves go on."""
        self._cancel(request_id)
        self._awaited.pop(request_id, None)
        if tracked := self._requests.pop(request_id, None):
            tracked.save.stop_following()
            self._following.pop(tracked, None)

    def plan(self) -> Plan:
        """Returns the ranks' work for this step."""
        session, now = self._poll(), time.monotonic()
        ready = self._flights.ready(session)
        for tracked, runs in list(self._following.items()):
            if not runs:  # It may never run again, as in a paused engine.
                self._follow(tracked, list, 0)
        self._following = {tracked: False for tracked in self._following if tracked.save.following}
        leases = sum(save.leased for save in self._saves)
        for save in list(self._saves):
            if (copy := save.granted(session, now)) and session:
                self._start_save(session, save, copy)
            if save.leased:
                continue
            if ready is False or not save.wanted:
                del self._saves[save]
                save.rest()
            elif session and ready and leases < MAX_SAVE_LEASES:
                # Its copy goes out in a later step, so after this one has computed any shared block.
                save.reserve(session, now)
                leases += 1
        plan, self._plan = self._plan, Plan()
        plan.session = session.welcome.value if session else None
        self._blocking_left = BLOCK_SECONDS_A_STEP
        self._adapters.expire()
        self._planned += 1
        return plan

    def copied(self, reports: Iterable[Copied]) -> None:
        """Takes a step's reports, and ends the lease of each copy that its last rank has finished."""
        self._reported += 1
        self._adapters.expire()
        for report in reports:
            self._flights.report(report)

    def adapter_read(self, read: Read) -> None:
        """Stops the saves of requests that run with other weights than they name. Call before `copied`."""
        self._adapters.expire()
        self._adapters.read(read)
        for tracked in self._savers():
            lora = tracked.request.lora_request
            if lora and lora.lora_int_id == read.adapter_id and not self._adapter_holds(tracked):
                self._discard(tracked)

    def distrust(self) -> None:
        """Saves nothing more of the requests under way, since some of their blocks may be wrong."""
        for tracked in self._savers():
            self._discard(tracked)

    def weights_changed(self) -> None:
        """Moves to a key space that nobody else has. Requests under way stop using the store."""
        self._move(secrets.token_hex(16))

    def share(self, hello: Hello) -> None:
        """Moves to the namespace that other machines have too. Any thread may call it."""
        self._link.rename(hello)

    def close(self) -> None:
        self._link.close()
        self._adapters.close()

    def _poll(self) -> Session | None:
        session = self._link.poll()
        if session and session.hello is not self._hello:
            private = self._space != self._hello.namespace
            self._hello, self._shared = session.hello, True
            self._move(self._space if private else session.hello.namespace)
        return session

    def _move(self, space: str) -> None:
        self.distrust()
        self._space = space
        for request_id in self._requests:
            self._cancel(request_id)
            self._requests[request_id] = None

    def _awaits_adapter(self, request: Request) -> bool:
        lora = request.lora_request
        if not lora or request.request_id in self._requests:
            return False
        # The ranks may have read the adapter since their last report, and the next will say.
        unsure = not self._adapters.confirmed(lora)
        if unsure and self._reported <= self._awaited.setdefault(request.request_id, self._planned):
            return True
        self._adapters.identify(lora)
        return self._shared and self._adapters.hashing(lora)

    def _adapter_holds(self, tracked: _Tracked) -> bool:
        lora = tracked.request.lora_request
        return not lora or (self._adapters.vouch(lora) and self._adapters.identify(lora) == tracked.adapter)

    def _track(self, request: Request) -> _Tracked | None:
        if request.request_id in self._requests:
            return self._requests[request.request_id]
        tracked, lora, size = None, request.lora_request, self._hello.block_bytes
        adapter = self._adapters.identify(lora) if lora else b""
        # Tokens do not describe a prompt of embeddings, and a streamed input rewrites its tokens.
        if (
            (not lora or self._adapters.vouch(lora))
            and request.prompt_embeds is None
            and not request.resumable
        ):
            shared = self._adapters.share(lora) if lora and self._shared else None
            chain = self._chain(self._space, shared or adapter, request)
            save = HybridSave(chain, size, self._hybrid) if self._hybrid else Save(chain, size)
            tracked = _Tracked(request, chain, adapter, save)
        self._requests[request.request_id] = tracked
        return tracked

    def _chain(self, space: str, adapter: bytes, request: Request) -> Chain:
        return Chain(
            digest(space, adapter.hex()),
            self._hello.block_tokens,
            request.all_token_ids,
            request.lora_request.lora_name if request.lora_request else "",
            request.cache_salt or "",
            [Media(f.identifier, f.mm_position.offset, f.mm_position.length) for f in request.mm_features],
        )

    def _search(self, session: Session, tracked: _Tracked) -> None:
        request, chain = tracked.request, tracked.chain
        tracked.searched_from = first = tracked.on_device
        # The engine always computes the last token.
        end = min((request.num_tokens - 1) // self._hello.block_tokens, MAX_BLOCKS)
        if first < end - self._dropped:
            kinds = session.earlier if self._space == self._hello.namespace else []
            earlier = [(kind, self._chain(kind.namespace, tracked.adapter, request)) for kind in kinds]
            search = Search(session, self.cost, chain, first, end, self._dropped, earlier)
            self._searches[request.request_id] = search
        elif end:  # Nothing to load, but the store's eviction learns from every use.
            session.abandon(session.lookup(chain.keys(end)))

    def _cancel(self, request_id: str) -> None:
        self._awaits.discard(request_id)
        if search := self._searches.pop(request_id, None):
            search.cancel()

    def _follow(self, tracked: _Tracked, tables: Callable[[], _Tables], scheduled_tokens: int) -> None:
        request, save, size = tracked.request, tracked.save, self._hello.block_tokens
        if not tracked.saving:
            return
        # Tokens of a step in flight may be drafts that the model rejects.
        settled = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens) // size
        if settled > save.noted and not self._adapter_holds(tracked):
            self._discard(tracked)
            return
        scheduled = (request.num_computed_tokens + scheduled_tokens) // size if scheduled_tokens else 0
        save.follow(tables, settled, scheduled)
        if not (scheduled_tokens or request.num_in_flight_tokens):
            save.stop_following()
        if save.following:
            self._following[tracked] = bool(scheduled_tokens)
        if save.wanted and len(self._saves) < MAX_WAITING_SAVES:
            self._saves[save] = tracked
        elif save not in self._saves:
            save.rest()

    def _savers(self) -> list[_Tracked]:
        return [*filter(None, self._requests.values()), *self._saves.values()]

    def _discard(self, tracked: _Tracked) -> None:
        tracked.saving = False
        tracked.save.discard()

    def _start_save(self, session: Session, save: Save, copy: Copy) -> None:
        self._plan.saves.append(copy)
        self._flights.launch(copy, lambda ok, _: save.finish(session, copy.lease, ok))


def _may_load(request: Request) -> bool:
    # Another connector is bringing the whole prompt, and vLLM would take a shorter offer in its place.
    remote = (getattr(request, "kv_transfer_params", None) or {}).get("do_remote_prefill")
    skips = "skip_reading_external_kv", "skip_reading_prefix_cache"  # From vLLM 0.34, and before.
    return not (remote or any(getattr(request, name, False) for name in skips))
