"""Answers jobs on standard input with the ids that AutoTokenizer gives.

A job is a JSON line {"dir", "texts"}; its answer is a line {"plain", "special"}.
"""

import json
import sys

from transformers import AutoTokenizer

for line in sys.stdin:
    job = json.loads(line)
    tokenizer = AutoTokenizer.from_pretrained(job["dir"], local_files_only=True)
    answer = {
        name: tokenizer(job["texts"], add_special_tokens=special)["input_ids"]
        for name, special in (("plain", False), ("special", True))
    }
    print(json.dumps(answer), flush=True)
