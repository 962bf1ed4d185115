"""Writes a tiny model with random weights for each kind of KV cache: make_models.py CACHE OUTPUT."""

import base64
import json
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode


class Family(NamedTuple):
    tokenizer: str
    template: str
    config: dict[str, Any]


# Weights this wide give probabilities that depend on the prompt, so a wrong KV block shows.
BASE = {
    "initializer_range": 0.2,
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 131072,
}
WINDOWED = {"head_dim": 64, "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 2}

FAMILIES = {
    "qwen3": Family("qwen3", "qwen3", {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 64}),
    "gemma3": Family(
        "gemma3", "gemma3", WINDOWED | {"model_type": "gemma3_text", "query_pre_attn_scalar": 64}
    ),
    "gptoss": Family(
        "gptoss",
        "gptoss",
        WINDOWED | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "qwen35": Family(
        "qwen3",
        "qwen3_5_nothink",
        {
            "model_type": "qwen3_5_text",
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "head_dim": 128,
            "num_key_value_heads": 2,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    ),
    "deepseek": Family(
        "deepseek",
        "deepseekv3_v5",
        {
            "model_type": "deepseek_v3",
            "num_hidden_layers": 2,
            "first_k_dense_replace": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "kv_lora_rank": 512,
            "q_lora_rank": 128,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "moe_intermediate_size": 128,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "topk_method": "noaux_tc",
        },
    ),
}


def write(family: Family, cache: Path, output: Path) -> None:
    shutil.copytree(cache / "tokenizers" / family.tokenizer, output, dirs_exist_ok=True)
    settings = json.loads((output / "tokenizer_config.json").read_text())
    settings["chat_template"] = (cache / "templates" / f"{family.template}.jinja").read_text()
    (output / "tokenizer_config.json").write_text(json.dumps(settings, ensure_ascii=False))

    tokenizer = Tokenizer.from_file(str(output / "tokenizer.json"))
    tokens: dict[str, Any] = {"vocab_size": -(-tokenizer.get_vocab_size() // 128) * 128}
    for name in "bos_token", "eos_token", "pad_token":
        token = settings.get(name)
        tokens[f"{name}_id"] = token and tokenizer.token_to_id(
            token if isinstance(token, str) else token["content"]
        )

    torch.manual_seed(0)
    config = AutoConfig.for_model(**BASE | tokens | family.config)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(output)


def write_harmony_vocabulary(folder: Path) -> None:
    """Harmony's library would download this file. It checks the digest, so this is the same one."""
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    ranks = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "harmony").mkdir()
    with open(folder / "harmony" / "o200k_base.tiktoken", "wb") as file:
        for token in sorted(ranks, key=ranks.get)[:199998]:
            file.write(b"%s %d\n" % (base64.b64encode(bytes(map(byte_of.__getitem__, token))), ranks[token]))


if __name__ == "__main__":
    for name, family in FAMILIES.items():
        write(family, Path(sys.argv[1]), Path(sys.argv[2], name))
    write_harmony_vocabulary(Path(sys.argv[2], "gptoss"))
