"""Names everything but the request that decides a block's bytes, and nothing that is one machine's own."""

import copy
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.config import utils as config_utils

from . import layout
from .client import Trait
from .keys import digest
from .messages import Part
from .weights import read_model, survey

# What the next three leave out cannot change a block. Any other field counts, and so does a new one.
_IDLE_MODEL_FIELDS = (
    *("model", "model_weights", "revision"),  # The weights stand for these.
    *("generation_config", "override_generation_config", "max_logprobs", "renderer_num_workers"),
    *("enable_sleep_mode", "sleep_mode_backend", "sleep_mode_offload_cudagraph", "enable_cumem_allocator"),
)
_IDLE_HF_KEYS = "_name_or_path", "name_or_path", "_commit_hash", "transformers_version"
_IDLE_MEDIA_FIELDS = (
    *("mm_processor_cache_gb", "mm_processor_cache_type", "mm_shm_cache_max_object_size_mb"),
    *("mm_shm_cache_buffer_name", "mm_tensor_ipc", "mm_ipc_gpu_memory_gb", "skip_mm_profiling"),
)
# The rest of vLLM's LoRA settings only say how many adapters fit.
_LORA_FIELDS = (
    *("lora_dtype", "target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
    *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
)


def namespace(traits: Sequence[Trait]) -> str:
    """So two namespaces differ exactly if a trait does."""
    return _brief([(trait.name, trait.value) for trait in traits])


def digest_cache() -> Path:
    return Path(vllm.envs.VLLM_CACHE_ROOT) / "stoker"


def identify(config: VllmConfig, named: str, engine_started: float) -> list[Trait]:
    """Names the weights of the model and its drafter. It may read them all, and may raise OSError."""
    model, draft = config.model_config, config.speculative_config
    if named:  # Two models may each have a "v1".
        weights = f"named {_brief(named, model.model, model.model_weights, str(model.revision))}"
    else:
        weights = _read(model, engine_started) or f"commit {layout.identify_weights(config, engine_started)}"
    drafter, own = draft.method if draft else "none", draft and draft.draft_model_config
    if own and own.model != model.model:
        drafter += " " + (_read(own, engine_started) or _brief(own.model, str(own.revision)))
    return [Trait("weights", weights), Trait("drafter", drafter)]


def describe(config: VllmConfig, parts: Sequence[Part], block_tokens: int) -> list[Trait]:
    """Returns the traits that `identify` does not."""
    model, load, lora = config.model_config, config.load_config, config.lora_config
    tensor = config.parallel_config.tensor_parallel_size
    media, extra = model.multimodal_config, load.model_loader_extra_config
    values = {
        "vLLM version": vllm.__version__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "cache dtype": config.cache_config.cache_dtype,
        "quantization": model.quantization or "none",
        "context length": model.max_model_len,
        "block size": block_tokens,
        "parallelism": f"tensor {tensor}, pipeline {len(parts) // tensor}",
        "chip": ", ".join(dict.fromkeys(part.chip for part in parts)),
        "attention back end": ", ".join(dict.fromkeys(part.backend for part in parts)),
        "load format": load.load_format,
        # They may name another source of weights than the folder.
        "loader settings": _brief(repr(extra)) if extra else "none",
        "LoRA settings": _brief([repr(getattr(lora, f, None)) for f in _LORA_FIELDS]) if lora else "none",
        "media settings": _hash_media(media) if media else "none",
        "model configuration": _hash_model(model),
        "cache layout": _brief([(part.layout, part.replicas, part.chip) for part in parts]),
    }
    return [Trait(name, str(value)) for name, value in values.items()]


def _brief(*parts: object) -> str:
    return digest(*parts)[:16].hex()


def _read(model: ModelConfig, engine_started: float) -> str | None:
    path = model.model_weights or model.model
    if not survey(path):
        return None
    return f"files {read_model(path, engine_started, digest_cache(), model.trust_remote_code)[:16].hex()}"


def _hash_media(media: Any) -> str:
    names = [field.name for field in dataclasses.fields(media) if field.name not in _IDLE_MEDIA_FIELDS]
    return _brief({name: repr(getattr(media, name)) for name in names})


def _hash_model(model: ModelConfig) -> str:
    """Returns vLLM's own hash of the architecture, positions and so on, less the paths in it."""
    bare = copy.copy(model)
    vars(bare).update(dict.fromkeys(_IDLE_MODEL_FIELDS))
    for name in "hf_config", "hf_text_config":
        text = config_utils.normalize_value(getattr(model, name))
        if isinstance(text, str):
            vars(bare)[name] = json.loads(text, object_hook=_without_idle_keys)
    return _brief(layout.hash_model(bare))


def _without_idle_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in _IDLE_HF_KEYS}
