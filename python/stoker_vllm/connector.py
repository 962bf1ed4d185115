"""The class that vLLM loads. It only translates vLLM's calls for `Scheduler` and `Rank`."""

import vllm

from . import releases

releases.require(vllm.__version__)  # First, since another release may lack what is imported below.

# ruff: noqa: E402
import secrets
import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from . import groups, layout, traits
from .client import Hello, Kind, Trait, log
from .contents import in_background
from .hybrid import Hybrid
from .messages import Copied, Part, Place, Plan, Position
from .rank import Rank
from .replicas import arrange
from .scheduler import Scheduler
from .settings import Settings
from .weights import Adapters, Read, watch_reads

# More than any pipeline has in flight.
MAX_STEPS = 64
# The engine's start waits so long for its weights to be hashed, and then the hashing goes on beside it.
START_SECONDS = 10


@dataclass
class _Step(base.KVConnectorMetadata):
    """Its number is 0 until the scheduler knows the ranks' parts."""

    number: int = 0
    plan: Plan = field(default_factory=Plan)
    places: dict[Position, Place] = field(default_factory=dict)


@dataclass
class _Report(base.KVConnectorWorkerMetadata):
    step: int
    copied: list[Copied]
    reads: list[Read]
    parts: dict[Position, Part]

    def aggregate(self, other: "_Report") -> "_Report":
        return _Report(
            self.step, self.copied + other.copied, self.reads + other.reads, self.parts | other.parts
        )


class StokerConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Keeps KV blocks in `stoker store`. vLLM makes one for its scheduler and one for each rank."""

    def __init__(self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig):
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        layout.check(vllm_config, kv_cache_config)
        self._scheduler: Scheduler | None = None
        self._rank: Rank | None = None
        self._step = 0
        self._launched: deque[tuple[int, float, int]] = deque(maxlen=MAX_STEPS)
        self._last_end = 0.0
        self._mark: object = None
        self._copied: list[Copied] = []
        # Only the last read of an id before a step counts.
        self._reads: dict[int, Read] = {}
        if role == base.KVConnectorRole.SCHEDULER:
            self._started = psutil.Process().create_time()
            self._weights = self._settings.weights or layout.identify_weights(vllm_config, self._started)
            self._adapters = Adapters(self._started, traits.digest_cache())
            self._contents = in_background(self._identify)
            if wait([self._contents], START_SECONDS).not_done:
                log.info("Stoker: until the weights are hashed, no blocks are shared with other machines")
        else:
            layout.check_policy(vllm_config)
            if vllm_config.lora_config:
                from vllm.lora.worker_manager import WorkerLoRAManager

                watch_reads(WorkerLoRAManager, lambda read: self._reads.update({read.adapter_id: read}))

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if half := self._scheduler or self._rank:
            half.close()

    def get_handshake_metadata(self) -> None:
        """Up to vLLM 0.34, MultiConnector's children share one handshake. So the first step carries ours."""

    def set_xfer_handshake_metadata_pp_aware(self, metadata: object) -> None:
        """Any handshake is another connector's."""

    # The scheduler's side.

    def on_new_request(self, request: Request) -> None:
        if self._scheduler:
            self._scheduler.arrived(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens) if self._scheduler else None
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._scheduler:
            self._scheduler.allocated(request.request_id, self._tables(blocks), num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        disk = self._scheduler.tokens_from_disk(request.request_id) if self._scheduler else 0
        disk = min(disk, num_external_tokens)
        sources = {CacheHitSource.HOST: num_external_tokens - disk, CacheHitSource.DISK: disk}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _Step:
        if not self._scheduler:
            return _Step()
        scheduled = scheduler_output.num_scheduled_tokens
        for request_id, tokens in scheduled.items():
            self._scheduler.computed(request_id, self._blocks, tokens)
        self._step += 1
        drafts = sum(map(len, scheduler_output.scheduled_spec_decode_tokens.values()))
        prefill = scheduler_output.total_num_scheduled_tokens - len(scheduled) - drafts
        self._launched.append((self._step, time.monotonic(), prefill))
        return _Step(self._step, self._scheduler.plan(), self._places)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta
        if not report:
            return
        scheduler = self._scheduler = self._scheduler or self._open(report.parts)
        if connector_output.invalid_block_ids:  # Another connector's load failed after its request ran.
            scheduler.distrust()
        for read in dict.fromkeys(report.reads):
            scheduler.adapter_read(read)
        if not report.step:
            return
        scheduler.copied(report.copied)
        now = time.monotonic()
        while self._launched and self._launched[0][0] <= report.step:
            step, launched, prefill = self._launched.popleft()
            if step == report.step:  # With steps in flight, one starts when the one before it ends.
                scheduler.cost.observe(prefill, now - max(launched, self._last_end))
        self._last_end = now

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, None]:
        if self._scheduler:
            self._scheduler.computed(request.request_id, self._blocks)
            self._scheduler.finished(request.request_id)
        return False, None

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return not self._scheduler or self._scheduler.busy

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler and self._scheduler.withholding)

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.weights_changed()
        else:
            self._weights = secrets.token_hex(16)
            self._contents = Future()
            self._contents.set_result(None)
        return True

    def _identify(self) -> list[Trait] | None:
        began = time.monotonic()
        try:
            found = traits.identify(self._vllm_config, self._settings.weights, self._started)
        except Exception as error:  # The engine can do without.
            log.warning("Stoker: this engine shares no blocks with other machines: %s", error)
            return None
        log.info("Stoker: identified the weights in %.1f s: %s", time.monotonic() - began, found[0].value)
        return found

    def _open(self, parts: dict[Position, Part]) -> Scheduler:
        config, settings, found = self._vllm_config, self._settings, groups.read(self._kv_cache_config)
        parallel, ordered = config.parallel_config, [parts[rank] for rank in sorted(parts)]
        if len(parts) != parallel.pipeline_parallel_size * parallel.tensor_parallel_size:
            raise ValueError("Stoker: this executor does not pass on the reports of all its ranks")
        hello = Hello(
            worker=settings.worker or self._kv_transfer_config.engine_id,
            url=settings.url,
            model=config.model_config.served_model_name,
            rank=parallel.data_parallel_index,
            block_tokens=groups.stored_tokens(found),
            block_bytes=sum(part.size for part in ordered),
            namespace=layout.namespace(config, ordered, self._weights, self._started),
        )
        described = traits.describe(config, ordered, hello.block_tokens)
        hello = replace(hello, earlier=(Kind(hello.namespace, hello.block_bytes),))

        def shared(weights: list[Trait]) -> Hello:
            named = (*weights, *described)
            return arrange(replace(hello, namespace=traits.namespace(named), traits=named), parts)[0]

        def hashed(contents: Future[list[Trait] | None]) -> None:
            if weights := contents.result():
                scheduler.share(shared(weights))

        unhashed = Trait("weights", f"not hashed, and known only on its machine as {hello.namespace[:8]}")
        local, self._places = arrange(replace(hello, traits=(unhashed, *described)), parts)
        weights = self._contents.result() if self._contents.done() else None
        plain = len(found) == 1 and not found[0].window
        self._hybrid = None if plain else Hybrid(found, self._kv_cache_manager.block_pool)
        scheduler = Scheduler(
            settings.socket,
            shared(weights) if weights else local,
            len(parts),
            self._adapters,
            settings.prefill_tokens_per_second,
            hybrid=self._hybrid,
            lookahead_tokens=layout.lookahead_tokens(config),
            shared=bool(weights),
        )
        if not weights:
            self._contents.add_done_callback(hashed)
        return scheduler

    def _blocks(self, request_id: str) -> Any:
        return self._tables(self._kv_cache_manager.get_blocks(request_id))

    def _tables(self, blocks: KVCacheBlocks) -> Any:
        return blocks.blocks if self._hybrid else blocks.blocks[0]

    # A rank's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._pages, self._part = layout.find_pages(self._vllm_config, self._kv_cache_config, kv_caches)
        self._position = get_pp_group().rank_in_group, get_tp_group().rank_in_group

    def handle_preemptions(self, kv_connector_metadata: _Step) -> None:
        """This is the one call that comes before the step is launched."""
        plan = kv_connector_metadata.plan
        self._mark = self._pages.mark() if plan.loads or plan.saves else None

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        step, mark, self._mark = self._get_connector_metadata(), self._mark, None
        self._step = step.number
        if step.number:
            self._rank = self._rank or Rank(self._settings.socket, self._pages, step.places[self._position])
            self._rank.submit(step.plan, mark)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: object
    ) -> None:
        """Blocks are saved whole, after the step."""

    def wait_for_save(self) -> None:
        """Saves start with the loads, and the engine never waits for one."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        copied = self._rank.take() if self._rank else []
        self._copied += copied
        return base.KVConnectorTransferResults(
            finished_recving={report.request for report in copied if report.request is not None},
            failed_recving={
                report.request for report in copied if report.request is not None and not report.ok
            },
        )

    def build_connector_worker_meta(self) -> _Report:
        parts = {} if self._step else {self._position: self._part}
        report = _Report(self._step, self._copied, list(self._reads.values()), parts)
        self._copied, self._reads = [], {}
        return report
