"""Answers jobs on standard input with the ids that AutoTokenizer gives.

A job is a JSON line {"dir", "texts"}; its answer is a line {"plain", "special"}.
Only the first 20 texts are also encoded with special tokens.
"""

import gc
import json
import sys

from transformers import AutoTokenizer

gc.disable()  # Loading makes millions of objects, and no garbage worth finding.

for line in sys.stdin:
    job = json.loads(line)
    tokenizer = AutoTokenizer.from_pretrained(job["dir"], local_files_only=True)
    answer = {
        "plain": tokenizer(job["texts"], add_special_tokens=False)["input_ids"],
        "special": tokenizer(job["texts"][:20], add_special_tokens=True)["input_ids"],
    }
    print(json.dumps(answer), flush=True)
