"""The class that vLLM loads. It only translates vLLM's calls for `Scheduler` and `Rank`."""

import time
from collections import deque
from dataclasses import dataclass

import psutil
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from . import layout
from .client import Hello
from .messages import Copied, Part, Plan
from .rank import Rank
from .scheduler import Scheduler
from .settings import Settings
from .weights import Adapters

# More than any pipeline has in flight.
MAX_STEPS = 64


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):
    part: Part


@dataclass
class _Step(base.KVConnectorMetadata):
    number: int
    plan: Plan
    # Where each rank's part starts in a block, by pipeline and tensor rank.
    part_offsets: dict[tuple[int, int], int]


@dataclass
class _Report(base.KVConnectorWorkerMetadata):
    step: int
    copied: list[Copied]

    def aggregate(self, other: "_Report") -> "_Report":
        return _Report(self.step, self.copied + other.copied)


class StokerConnector(base.KVConnectorBase_V1):
    """Keeps KV blocks in `stoker store`. vLLM makes one for its scheduler and one for each rank."""

    def __init__(self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig):
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        layout.check(vllm_config, kv_cache_config)
        self._half: Scheduler | Rank | None = None
        self._step = 0
        self._launched: deque[tuple[int, float, int]] = deque(maxlen=MAX_STEPS)
        self._last_end = 0.0
        self._copied: list[Copied] = []

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if self._half:
            self._half.close()

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], _Handshake]) -> None:
        config, settings = self._vllm_config, self._settings
        self._part_offsets, block_bytes = {}, 0
        for rank in sorted(metadata):
            self._part_offsets[rank] = block_bytes
            block_bytes += metadata[rank].part.size
        parts = [metadata[rank].part for rank in sorted(metadata)]
        started = psutil.Process().create_time()
        hello = Hello(
            worker=settings.worker or self._kv_transfer_config.engine_id,
            url=settings.url,
            model=config.model_config.served_model_name,
            rank=config.parallel_config.data_parallel_index,
            block_tokens=self._kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size,
            block_bytes=block_bytes,
            namespace=layout.namespace(config, parts, settings.weights, started),
        )
        speed = settings.prefill_tokens_per_second
        self._half = self._scheduler = Scheduler(settings.socket, hello, len(parts), Adapters(started), speed)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrived(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request.request_id, blocks.blocks[0], num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        disk = self._scheduler.tokens_from_disk(request.request_id)
        sources = {CacheHitSource.HOST: num_external_tokens - disk, CacheHitSource.DISK: disk}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _Step:
        scheduled = scheduler_output.num_scheduled_tokens
        for request_id in scheduled:
            self._scheduler.computed(request_id, self._blocks)
        self._step += 1
        drafts = sum(map(len, scheduler_output.scheduled_spec_decode_tokens.values()))
        prefill = scheduler_output.total_num_scheduled_tokens - len(scheduled) - drafts
        self._launched.append((self._step, time.monotonic(), prefill))
        return _Step(self._step, self._scheduler.plan(), self._part_offsets)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta
        if not report:
            return
        self._scheduler.copied(report.copied)
        now = time.monotonic()
        while self._launched and self._launched[0][0] <= report.step:
            step, launched, prefill = self._launched.popleft()
            if step == report.step:  # With steps in flight, one starts when the one before it ends.
                self._scheduler.cost.observe(prefill, now - max(launched, self._last_end))
        self._last_end = now

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.computed(request.request_id, self._blocks)
        self._scheduler.finished(request.request_id)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    def reset_cache(self) -> bool:
        self._scheduler.weights_changed()
        return True

    def _blocks(self, request_id: str) -> list[KVCacheBlock]:
        return self._kv_cache_manager.get_blocks(request_id).blocks[0]

    # A rank's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._pages, self._part = layout.find_pages(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> _Handshake:
        return _Handshake(self._part)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        step = self._get_connector_metadata()
        if not isinstance(self._half, Rank):
            offset = step.part_offsets[get_pp_group().rank_in_group, get_tp_group().rank_in_group]
            self._half = Rank(self._settings.socket, self._pages, offset)
        self._step = step.number
        self._half.submit(step.plan)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: object
    ) -> None:
        """Blocks are saved whole, after the step."""

    def wait_for_save(self) -> None:
        """Saves start with the loads, and the engine never waits for one."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        copied = self._half.take() if isinstance(self._half, Rank) else []
        self._copied += copied
        return base.KVConnectorTransferResults(
            finished_recving={report.request for report in copied if report.request is not None},
            failed_recving={
                report.request for report in copied if report.request is not None and not report.ok
            },
        )

    def build_connector_worker_meta(self) -> _Report:
        copied, self._copied = self._copied, []
        return _Report(self._step, copied)
