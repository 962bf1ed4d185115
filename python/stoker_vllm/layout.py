"""Reads from vLLM what its blocks are and where they lie, and refuses what the connector cannot copy."""

import platform
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

import torch
import vllm
from huggingface_hub import try_to_load_from_cache
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config_or_none
from vllm.config import utils as config_utils
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.kv_cache_interface import KVCacheConfig

from . import groups
from .client import log
from .cuda import CudaPages
from .keys import digest
from .messages import Part
from .pages import HostPages, Layers, Pages, merge
from .weights import survey


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"Stoker: {problem}")


def check(config: VllmConfig, cache: KVCacheConfig) -> None:
    """Raises ValueError for an engine whose blocks the connector cannot keep."""
    groups.read(cache)
    parallel = config.parallel_config
    _require(config.kv_transfer_config.kv_role == "kv_both", 'set "kv_role": "kv_both" for StokerConnector')
    _require(config.cache_config.enable_prefix_caching, "the connector needs --enable-prefix-caching")
    _require(
        parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1,
        "context parallelism is not supported",
    )


def check_policy(config: VllmConfig) -> None:
    """Raises ValueError if a lost block would fail its request. Only a rank can tell.

    A child of MultiConnector is given a policy of its own, but vLLM obeys that of the whole engine.
    """
    engine = get_current_vllm_config_or_none() or config
    _require(
        engine.kv_transfer_config.kv_load_failure_policy == "recompute",
        'set "kv_load_failure_policy": "recompute" at the top level of --kv-transfer-config, '
        "or a lost block fails a request",
    )


def lookahead_tokens(config: VllmConfig) -> int:
    """Returns how many tokens after a block its bytes depend on, as those of an EAGLE or MTP drafter do."""
    draft = config.speculative_config
    drops = hasattr(draft, "use_eagle_block_drop") and draft.use_eagle_block_drop()  # Up to vLLM 0.34.
    return getattr(config, "num_hash_lookahead_tokens", 0) or int(drops)


def find_pages(
    config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, torch.Tensor]
) -> tuple[Pages, Part]:
    """Returns this rank's KV cache as bytes, and a description of them."""
    layers: dict[Layers, None] = {}  # Layers that share a cache appear once.
    storages, forms = {}, []
    for name, page, columns in _layers(config, cache):
        tensor = tensors[name]
        layer = locate(name, tensor, cache.num_blocks, page)
        layers |= {layer._replace(column=column): None for column in columns}
        storages[layer.storage] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
            tensor.untyped_storage()
        )
        forms += [(name, str(tensor.dtype), tensor.shape[1:], tensor.stride()[1:], page)] * len(columns)
    merged = merge(list(layers))
    runs = [
        storages[run.storage].as_strided(
            (cache.num_blocks, run.layers, run.page),
            (run.block_step, run.layer_step or run.page, 1),
            run.start,
        )
        for run in merged
    ]
    device, of_runs = runs[0].device.type, [run.column for run in merged]
    _require(device in ("cpu", "cuda"), f"a KV cache on {device} is not supported")
    pages: Pages = (
        CudaPages(runs, of_runs) if device == "cuda" else HostPages([run.numpy() for run in runs], of_runs)
    )
    backends = [backend.get_name() for backend in get_current_attn_backends(config)]
    # A CPU kernel orders a page to suit the instruction set.
    chip = torch.backends.cpu.get_cpu_capability() if device == "cpu" else torch.cuda.get_device_capability()
    form = digest(device, chip, backends, forms).hex()
    words = _name_chip(device), "+".join(backends)
    return pages, Part(pages.part_bytes, form, socket.gethostname(), cache.kv_tp_replicas, *words)


def _name_chip(device: str) -> str:
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        return f"{'ROCm' if torch.version.hip else 'CUDA'} {major}.{minor}"
    # torch's capability leaves out AMX, whose kernel has an order of its own.
    amx = " AMX" if torch.cpu._is_amx_tile_supported() else ""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"


def _layers(config: VllmConfig, cache: KVCacheConfig) -> list[tuple[str, int, range]]:
    """Lists each layer's name, its page's bytes, and the columns of a row that hold its blocks."""
    found = groups.read(cache)
    layers, column = [], 0
    for group in found:
        width = groups.stored_tokens(found) // group.block_tokens
        layers += [(name, page, range(column, column + width)) for name, page in group.pages.items()]
        column += width
    if len(found) > 1:  # The model's order is that of the one group there is with the hybrid manager off.
        order = {name: i for i, name in enumerate(config.compilation_config.static_forward_context)}
        layers.sort(key=lambda layer: order[layer[0]])
    return layers


def locate(name: str, tensor: torch.Tensor, blocks: int, page: int) -> Layers:
    """Finds a layer's pages, or raises ValueError unless each is one span of memory of its own."""
    problem = (
        f"the pages of {name} are not contiguous (shape {tuple(tensor.shape)}, strides {tensor.stride()})"
    )
    _require(tensor.shape[0] % blocks == 0, problem)
    # A kernel may cut each of the scheduler's blocks into several.
    grouped, item = tensor.unflatten(0, (blocks, -1)), tensor.element_size()
    span = 1 + sum(
        (size - 1) * step for size, step in zip(grouped.shape[1:], grouped.stride()[1:], strict=True)
    )
    _require(span * item <= page <= grouped.stride(0) * item, problem)
    storage = tensor.untyped_storage().data_ptr()
    return Layers(storage, tensor.storage_offset() * item, page, grouped.stride(0) * item)


def namespace(config: VllmConfig, parts: Sequence[Part], weights: str, engine_started: float) -> str:
    """Returns the namespace of versions 0.1 and 0.2, which holds paths and so is one machine's own."""
    _require(len({part.machine for part in parts}) == 1, "all the ranks of an engine must be on one machine")
    model, draft, lora = config.model_config, config.speculative_config, config.lora_config
    return digest(
        vllm.__version__,
        weights or identify_weights(config, engine_started),
        hash_model(model),
        repr(model.multimodal_config),
        str(config.load_config.load_format),
        config.cache_config.cache_dtype,
        draft and (draft.method, draft.model),
        lora and str(lora.lora_dtype),
        config.parallel_config.tensor_parallel_size,
        [part.layout for part in parts],
    )[:16].hex()


def hash_model(model: ModelConfig) -> str:
    """Returns vLLM's hash of the path, architecture, dtype, quantization, positions and context length."""
    return model.compute_hash() if hasattr(model, "compute_hash") else config_utils.hash_config(model)


def identify_weights(config: VllmConfig, engine_started: float) -> str:
    """Returns a name that changes when the model's weights do, or raises ValueError."""
    model = config.model_config
    if files := survey(model.model_weights or model.model):
        if files.changed < engine_started:
            return files.digest.hex()
        log.warning("Stoker: the model's files changed while the engine started; it shares no blocks")
        return secrets.token_hex(16)
    revision = getattr(model.revision, "resolved", model.revision)
    cached = not model.model_weights and try_to_load_from_cache(model.model, "config.json", revision=revision)
    _require(isinstance(cached, str), f'cannot tell which weights {model.model} has; name them in "weights"')
    return Path(str(cached)).parent.name  # The hub's cache names a snapshot for its commit.
