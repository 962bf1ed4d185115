"""A stand-in for the tokenizer class in the folders of Moonshot's models.

It follows the same rules on the real tiktoken and transformers. Where the folder
has the module for it, it also declares tools in TypeScript, as K2.5 does.
"""

import base64
import contextlib
import json
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import tiktoken
from transformers import PreTrainedTokenizer

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SLICE, RUN = 400_000, 25_000


def slices(text: str) -> Iterator[str]:
    for first in range(0, len(text), SLICE):
        part, start = text[first : first + SLICE], 0
        for run in re.finditer(r"\s+|\S+", part):
            for cut in range(run.start() + RUN, run.end(), RUN):
                yield part[start:cut]
                start = cut
        yield part[start:]


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file: str, added_tokens_decoder: Any, **options: Any) -> None:
        words = Path(vocab_file).read_text().split()
        ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
        specials = {
            str(added_tokens_decoder.get(i, f"<|reserved_token_{i}|>")): i
            for i in range(len(ranks), len(ranks) + 256)
        }
        self.model = tiktoken.Encoding(
            "kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=specials
        )
        self.ids = {f"#{i}": i for i in ranks.values()} | specials
        self.names = {i: name for name, i in self.ids.items()}
        module = Path(vocab_file).with_name("tool_declaration_ts.py")
        self.typescript = runpy.run_path(str(module)) if module.exists() else None
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    @property
    def vocab_size(self) -> int:
        return len(self.ids)

    def get_vocab(self) -> dict[str, int]:
        return self.ids

    def encode(self, text: str, **options: Any) -> Any:
        if options:
            return super().encode(text, **options)
        return [i for part in slices(text) for i in self.model.encode(part, allowed_special="all")]

    def decode(self, token_ids: list[int], **_: Any) -> str:
        return str(self.model.decode(token_ids))

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return [self.names[i] for i in self.encode(text)]

    def _convert_token_to_id(self, token: str) -> int | None:
        return self.ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.names[index]

    def apply_chat_template(
        self, conversation: Any, tools: Any = None, tokenize: bool = False, **options: Any
    ) -> Any:
        tools = json.loads(json.dumps(tools, sort_keys=True))
        if tools and self.typescript:
            with contextlib.suppress(Exception):
                options["tools_ts_str"] = self.typescript["encode_tools_to_typescript_style"](tools)
        return super().apply_chat_template(conversation, tools=tools, tokenize=tokenize, **options)
