"""Prints what transformers makes of conversations, for each model folder given.

Reads a JSON list of keyword arguments for apply_chat_template. Writes one list
for each folder, of {"text", "ids"}, or null where the template fails.
"""

import json
import sys
from typing import Any

from transformers import AutoTokenizer


def apply(tokenizer: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    try:
        text = tokenizer.apply_chat_template(**arguments, tokenize=False)
    except Exception:
        return None
    return {"text": text, "ids": tokenizer.apply_chat_template(**arguments, return_dict=False)}


cases = json.load(sys.stdin)
tokenizers = (AutoTokenizer.from_pretrained(folder) for folder in sys.argv[1:])
json.dump([[apply(tokenizer, case) for case in cases] for tokenizer in tokenizers], sys.stdout)
