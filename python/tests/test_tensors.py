"""What needs vLLM but no engine. `make e2e` runs it with each release."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

pytest.importorskip("vllm")

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from stoker_vllm import connector, groups, layout, traits
from stoker_vllm.client import Trait
from stoker_vllm.messages import Copy, Part, Plan

SHAPE = {"block_size": 16, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float16}


def group(kind: str, **params: Any) -> Any:
    """Makes a group of one layer from this release's own classes."""
    if hasattr(interface, "KVCacheGroupSpec"):
        return interface.KVCacheGroupSpec(["layer"], getattr(interface, f"{kind}Spec")(**SHAPE, **params))
    manager = getattr(managers, f"{kind}Manager")
    policy = interface.ManagerConfig(manager, manager.Params(**params))
    return interface.KVCacheGroup({"layer": interface.AttentionSpec(**SHAPE)}, policy, 16)


def config(**change: Any) -> SimpleNamespace:
    good = {
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "enable_prefix_caching": True,
        "decode_context_parallel_size": 1,
        "prefill_context_parallel_size": 1,
    }
    flat = SimpleNamespace(**good | change)
    return SimpleNamespace(kv_transfer_config=flat, parallel_config=flat, cache_config=flat)


@pytest.mark.parametrize(
    ("order", "start", "block_step"),
    [("LBNHC", 1200, 240), ("LBHNC", 1200, 240), ("BLNHC", 240, 480), ("BLHNC", 240, 480)],
)
def test_pages_are_found_in_any_order_that_keeps_them_whole(order: str, start: int, block_step: int) -> None:
    found = layout.locate("layer", second_layer(order), 5, 240)
    assert (found.start, found.page, found.block_step) == (start, 240, block_step)


def test_a_block_may_be_several_of_the_kernels() -> None:
    assert layout.locate("layer", torch.zeros(10, 30), 5, 240).block_step == 240


@pytest.mark.parametrize("order", ["BHLNC", "LHBNC"])
def test_scattered_pages_are_refused(order: str) -> None:
    with pytest.raises(ValueError, match="pages of layer are not contiguous"):
        layout.locate("layer", second_layer(order), 5, 240)


def second_layer(order: str) -> torch.Tensor:
    sizes = {"L": 2, "B": 5, "H": 3, "N": 4, "C": 10}
    cache = torch.zeros([sizes[axis] for axis in order], dtype=torch.float16)
    return cache.permute([order.index(axis) for axis in "LBHNC"])[1]


def test_windows_are_told_from_full_attention() -> None:
    kinds = [
        group("FullAttention"),
        group("SlidingWindow", sliding_window=64),
        group("ChunkedLocalAttention", attention_chunk_size=64),
    ]
    found = groups.read(SimpleNamespace(kv_cache_groups=kinds))
    assert found == [groups.Group({"layer": 1024}, 16, window) for window in (False, True, True)]


@pytest.mark.parametrize(
    ("change", "kinds", "problem"),
    [
        ({"kv_role": "kv_producer"}, ["FullAttention"], "kv_both"),
        ({"enable_prefix_caching": False}, ["FullAttention"], "--enable-prefix-caching"),
        ({"decode_context_parallel_size": 2}, ["FullAttention"], "context parallelism"),
        ({}, [], "no KV cache"),
        ({}, ["FullAttention", "CrossAttention"], "a cache of the kind CrossAttention"),
    ],
)
def test_what_cannot_be_kept_is_refused_at_start(
    change: dict[str, Any], kinds: list[str], problem: str
) -> None:
    with pytest.raises(ValueError, match=problem):
        layout.check(config(**change), SimpleNamespace(kv_cache_groups=list(map(group, kinds))))


def test_deepseek_v4_is_refused_by_name() -> None:
    latent, spec = group("FullAttention"), interface.MLAAttentionSpec(**SHAPE, model_version="deepseek_v4")
    if hasattr(latent, "kv_cache_spec"):
        latent.kv_cache_spec = spec
    else:
        latent.kv_cache_specs = {"layer": spec}
    with pytest.raises(ValueError, match="DeepSeek V4"):
        groups.read(SimpleNamespace(kv_cache_groups=[latent]))


def test_the_failure_policy_that_counts_is_the_whole_engines(monkeypatch: pytest.MonkeyPatch) -> None:
    failing = config(kv_load_failure_policy="fail")
    monkeypatch.setattr(layout, "get_current_vllm_config_or_none", config)
    layout.check_policy(failing)
    monkeypatch.setattr(layout, "get_current_vllm_config_or_none", lambda: failing)
    with pytest.raises(ValueError, match="recompute. at the top level"):
        layout.check_policy(config())


def test_a_drafters_lookahead_is_read_as_this_release_gives_it() -> None:
    from vllm.config import SpeculativeConfig, VllmConfig

    if "num_hash_lookahead_tokens" in VllmConfig.__dataclass_fields__:
        drafting = SimpleNamespace(speculative_config=object(), num_hash_lookahead_tokens=1)
    else:
        assert hasattr(SpeculativeConfig, "use_eagle_block_drop")
        drafting = SimpleNamespace(speculative_config=SimpleNamespace(use_eagle_block_drop=lambda: True))
    assert layout.lookahead_tokens(drafting) == 1
    assert layout.lookahead_tokens(SimpleNamespace(speculative_config=None)) == 0


def test_a_copy_waits_only_for_what_was_launched_before_its_step() -> None:
    launched, submitted = ["earlier"], []
    worker: Any = object.__new__(connector.StokerConnector)
    worker._pages = SimpleNamespace(mark=lambda: launched[-1])
    worker._rank = SimpleNamespace(submit=lambda plan, mark: submitted.append(mark))
    step = connector._Step(1, Plan(saves=[Copy("session", 1, [0], [0])]))
    worker.handle_preemptions(step)
    worker.bind_connector_metadata(step)
    launched.append("this step")
    worker.start_load_kv(None)
    assert submitted == ["earlier"]


def test_the_released_namespace(monkeypatch: pytest.MonkeyPatch) -> None:
    """Version 0.1 gave this value."""
    monkeypatch.setattr(layout.vllm, "__version__", "0.32.0")
    engine = SimpleNamespace(
        model_config=SimpleNamespace(compute_hash=lambda: "model", multimodal_config=None),
        speculative_config=SimpleNamespace(method="eagle", model="/drafter"),
        lora_config=SimpleNamespace(lora_dtype="auto"),
        load_config=SimpleNamespace(load_format="auto"),
        cache_config=SimpleNamespace(cache_dtype="fp8"),
        parallel_config=SimpleNamespace(tensor_parallel_size=2),
    )
    parts = [Part(8, "layout", "host")] * 2
    assert layout.namespace(engine, parts, "weights", 0) == "49d6cfab361fa5a09e3eb6f3c6415a88"


def test_traits_differ_only_where_blocks_may(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    from vllm.config import LoadConfig, LoRAConfig, ModelConfig, MultiModalConfig

    monkeypatch.setattr(traits, "digest_cache", lambda: tmp_path / "cache")
    for name in "one", "two", "other":
        shutil.copytree(Path(__file__).parents[2] / ".cache" / "models" / "qwen3", tmp_path / name)
    with (tmp_path / "other" / "model.safetensors").open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"other")
    part = Part(8, "layout", "host", 1, "CUDA 9.0", "FLASH_ATTN")

    def describe(
        folder: str = "two",
        part: Part = part,
        media: dict[str, Any] | None = None,
        lora: dict[str, Any] | None = None,
        load: dict[str, Any] | None = None,
        drafter: str = "two",
        named: str = "",
        **settings: Any,
    ) -> set[Trait]:
        settings = {"dtype": "float32", "max_model_len": 512, "skip_tokenizer_init": True} | settings
        model = ModelConfig(model=str(tmp_path / folder), **settings)
        model.multimodal_config = MultiModalConfig(**media or {})
        draft = SimpleNamespace(model=f"{tmp_path / drafter}/", model_weights="", trust_remote_code=False)
        engine = SimpleNamespace(
            model_config=model,
            speculative_config=SimpleNamespace(method="eagle", draft_model_config=draft),
            lora_config=LoRAConfig(**lora or {}),
            load_config=LoadConfig(**load or {}),
            cache_config=SimpleNamespace(cache_dtype="auto"),
            parallel_config=SimpleNamespace(tensor_parallel_size=1),
        )
        found = traits.identify(engine, named, time.time() + 1) + traits.describe(engine, [part], 16)
        assert len(found) <= 32 and all(len(t.value) <= 128 and "/" not in t.value for t in found)
        return set(found)

    first = describe("one", drafter="one")
    assert first == describe(
        part=part._replace(machine="elsewhere"),
        media={"mm_processor_cache_gb": 1},
        lora={"max_loras": 3},
        load={"download_dir": "/downloads"},
        served_model_name="another name",
        generation_config=str(tmp_path / "two"),
        seed=7,
        max_logprobs=3,
    )
    changes: list[tuple[dict[str, Any], set[str]]] = [
        ({"folder": "other"}, {"weights"}),
        ({"drafter": "other"}, {"drafter"}),
        ({"dtype": "bfloat16"}, {"dtype", "model configuration"}),
        ({"hf_overrides": {"rms_norm_eps": 0.5}}, {"model configuration"}),
        ({"media": {"mm_processor_kwargs": {"max_pixels": 9}}}, {"media settings"}),
        ({"lora": {"target_modules": ["o_proj"]}}, {"LoRA settings"}),
        ({"load": {"model_loader_extra_config": {"uri": "s3://weights"}}}, {"loader settings"}),
        ({"part": part._replace(chip="CUDA 8.0")}, {"chip", "cache layout"}),
    ]
    for change, names in changes:
        assert {trait.name for trait in describe(**change) - first} == names
    assert describe(named="v1") == describe(named="v1") != describe("other", named="v1")
