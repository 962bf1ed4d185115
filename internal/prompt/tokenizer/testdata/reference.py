"""Answers jobs on standard input with the ids that AutoTokenizer gives.

A job is a JSON line {"dir", "texts"}; its answer is a line {"plain", "special"}.
Only the first 20 texts are also encoded with special tokens.
"""

import base64
import gc
import json
import sys
from pathlib import Path

import tiktoken
from tokenization_kimi import TikTokenTokenizer
from transformers import AutoTokenizer


def tekken_ids(path: Path, texts: list[str]) -> list[list[int]]:
    """Encodes as mistral-common does: with tiktoken, after the ids of the special tokens."""
    file = json.loads(path.read_text())
    config = file["config"]
    first = config["default_num_special_tokens"]
    used = file["vocab"][: config["default_vocab_size"] - first]
    ranks = {base64.b64decode(token["token_bytes"]): token["rank"] for token in used}
    encoding = tiktoken.Encoding(
        "tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={}
    )
    return [[first + rank for rank in encoding.encode(text)] for text in texts]


gc.disable()  # Loading makes millions of objects, and no garbage worth finding.

for line in sys.stdin:
    job = json.loads(line)
    folder, texts = Path(job["dir"]), job["texts"]
    if (folder / "tekken.json").exists():
        plain = tekken_ids(folder / "tekken.json", texts)
        special = [[1, *ids] for ids in plain[:20]]
    else:
        loader = TikTokenTokenizer if (folder / "tiktoken.model").exists() else AutoTokenizer
        tokenizer = loader.from_pretrained(folder, local_files_only=True)
        plain = tokenizer(texts, add_special_tokens=False)["input_ids"]
        special = tokenizer(texts[:20], add_special_tokens=True)["input_ids"]
    print(json.dumps({"plain": plain, "special": special}), flush=True)
