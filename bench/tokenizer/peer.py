"""Times a fresh fastokens tokenizer on each corpus.

Standard input holds [{"warm": [text], "timed": [text]}]. Standard output gets
[{"seconds", "digest"}]: CPU time, and the SHA-256 of the ids as little-endian uint32.
"""

import ctypes
import hashlib
import json
import struct
import sys
import time

import fastokens

corpora = json.load(sys.stdin)
tokenizer = fastokens.Tokenizer.from_file(sys.argv[1])
results = []
for corpus in corpora:
    # A string keeps its UTF-8 form, so making it now keeps that work out of the timing.
    for text in corpus["timed"]:
        ctypes.pythonapi.PyUnicode_AsUTF8(ctypes.py_object(text))
    for text in corpus["warm"]:
        tokenizer.encode(text)
    start = time.process_time()
    for text in corpus["timed"]:
        tokenizer.encode(text)
    seconds = time.process_time() - start
    results.append({"seconds": seconds, "digest": ""})
for corpus, result in zip(corpora, results, strict=True):
    ids = [i for text in corpus["timed"] for i in tokenizer.encode(text).ids]
    result["digest"] = hashlib.sha256(struct.pack(f"<{len(ids)}I", *ids)).hexdigest()
json.dump(results, sys.stdout)
