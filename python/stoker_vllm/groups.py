"""Reads vLLM's KV cache groups, and refuses those whose blocks the connector cannot keep.

Up to 0.34 the class of a layer's spec says how its blocks are managed. Later the group names its manager.
Classes are matched by their exact names: a subclass keeps state outside its pages, or drops blocks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_FULL = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
_WINDOWS = {
    "SlidingWindowSpec",
    "ChunkedLocalAttentionSpec",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
}
_PAGES = {"AttentionSpec", *_FULL, *_WINDOWS}


class Group(NamedTuple):
    """Layers that share a block table."""

    # The bytes of a page of each layer that this rank has.
    pages: dict[str, int]
    block_tokens: int
    # Whether vLLM frees a running request's blocks once attention has moved past them.
    window: bool


def read(cache: Any) -> list[Group]:
    """Describes the groups of a KVCacheConfig, or raises ValueError."""
    groups = [_read(group) for group in cache.kv_cache_groups]
    if not groups:
        raise ValueError("Stoker: this model has no KV cache")
    return groups


def stored_tokens(groups: Sequence[Group]) -> int:
    """Returns the tokens of a stored block, which is a whole number of blocks of every group."""
    return math.lcm(*(group.block_tokens for group in groups))


def _read(group: Any) -> Group:
    if hasattr(group, "manager_cls"):
        specs, kinds, common = group.kv_cache_specs, {group.manager_cls.__name__}, group
    else:
        common = group.kv_cache_spec
        each = getattr(common, "kv_cache_specs", None)
        specs = each or dict.fromkeys(group.layer_names, common)
        kinds = {type(spec).__name__ for spec in (each.values() if each else [common])}
    names = kinds | {type(spec).__name__ for spec in specs.values()}
    layer = next(iter(specs), "on another rank")
    if any("Mamba" in name for name in names):
        _refuse("linear-attention (Mamba) layers", layer)
    versions = {getattr(spec, "model_version", None) for spec in specs.values()}
    if "deepseek_v4" in versions or (kinds & _WINDOWS and "MLAAttentionSpec" in names):
        _refuse("compressed or windowed latent attention, as in DeepSeek V4", layer)
    if unknown := names - _PAGES:
        _refuse(f"a cache of the kind {min(unknown)}", layer)
    if group.host_resident or not (group.enable_kv_transfer and common.prefix_cacheable):
        _refuse("a cache that vLLM keeps out of prefix caching or off the device", layer)
    pages = {name: spec.page_size_bytes for name, spec in specs.items()}
    return Group(pages, common.block_size, bool(kinds & _WINDOWS))


def _refuse(what: str, layer: str) -> None:
    raise ValueError(f"Stoker: the connector cannot store {what} (layer {layer}); run this model without it")
