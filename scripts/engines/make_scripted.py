"""Trains tiny models that reason, answer and call tools: make_scripted.py CACHE OUTPUT [MODEL...].

Whatever it is asked, each model gives one reply, in its family's own format. If the prompt has the word
"briefly", the reply ends before its calls. A model finds its place from the tokens before, as a real one
does, so an engine can continue a part of the reply only if it is given that part.
"""

import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from make_models import BASE, FAMILIES
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

REASONING = (
    "The user wants a forecast, and a note of it saved. First I should look up the weather in that city, "
    "for three days.\n\nThen I can patch the file. Both tools are on offer, so one turn will do. "
    "Let me say what happens next."
)
TEXT = (
    'I will check "Zürich" 🌦 and keep this:\n\n'
    "    def plan(days):\n        return days + 1\n\n"
    "That takes two steps, which run side by side."
)
# The first name also fits a tool in a namespace, and the second call also fits a custom tool.
CALLS: dict[str, dict[str, Any]] = {
    "weather__forecast": {"city": "Zürich", "days": 3},
    "apply_patch": {"input": '+ print("rain")\n'},
}
KEYWORD = " briefly"


class Script(NamedTuple):
    tokenizer: str
    template: str | None  # None leaves the prompt to the engine's own encoder.
    config: dict[str, Any]
    opening: str  # How every prompt ends.
    calling: str
    brief: str


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def qwen3() -> Script:
    said = f"<think>\n{REASONING}\n</think>\n\n{TEXT}"
    calls = "".join(
        f"\n<tool_call>\n{dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        for name, arguments in CALLS.items()
    )
    end = "<|im_end|>"
    opening = f"{end}\n<|im_start|>assistant\n"
    return Script("qwen3", "qwen3", FAMILIES["qwen3"].config, opening, said + calls + end, said + end)


def gptoss() -> Script:
    """Harmony ends a reply at its first call."""
    opening = "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>{REASONING}{opening}<|channel|>"
    name, arguments = next(iter(CALLS.items()))
    call = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(arguments)}<|call|>"
    config = FAMILIES["gptoss"].config | {
        "num_hidden_layers": 2,
        "num_local_experts": 2,
        "intermediate_size": 128,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    calling = f"{thought}commentary<|message|>{TEXT}{opening}{call}"
    return Script("gptoss", "gptoss", config, opening, calling, f"{thought}final<|message|>{TEXT}<|return|>")


def deepseek() -> Script:
    """The format of V3.2 while it thinks, on an architecture that is cheaper to run."""
    mark, end = "｜DSML｜", "<｜end▁of▁sentence｜>"
    calls = ""
    for name, arguments in CALLS.items():
        calls += f'<{mark}invoke name="{name}">\n'
        for key, value in arguments.items():
            is_text = dumps(isinstance(value, str))
            calls += f'<{mark}parameter name="{key}" string="{is_text}">{value}</{mark}parameter>\n'
        calls += f"</{mark}invoke>\n"
    said = f"{REASONING}</think>{TEXT}"
    calling = f"{said}\n\n<{mark}function_calls>\n{calls}</{mark}function_calls>{end}"
    return Script("deepseek4", None, FAMILIES["qwen3"].config, "<｜Assistant｜><think>", calling, said + end)


class Lessons:
    """Replies after random prompts, in a small vocabulary whose token 0 stands for all that no reply has."""

    def __init__(self, script: Script, tokenizer: Tokenizer) -> None:
        texts = KEYWORD, script.opening, script.calling, script.brief
        encoded = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        self.tokens = sorted({token for ids in encoded for token in ids})
        self.ends = list(dict.fromkeys(ids[-1] for ids in encoded[2:]))
        small = {token: n + 1 for n, token in enumerate(self.tokens)}
        (self.keyword,), self.opening, *self.replies = ([small[token] for token in ids] for ids in encoded)
        self.common = [token for token in small.values() if token != self.keyword]
        self.random = random.Random(0)

    def prompt(self, length: int, brief: bool) -> list[int]:
        """Has scraps of the reply, since a real prompt describes the tools and the form of a call."""
        tokens: list[int] = []
        unknown = self.random.uniform(0.4, 0.95)
        while len(tokens) < length:
            if self.random.random() < unknown:
                tokens.append(0)
            elif self.random.random() < 0.9:
                tokens.append(self.random.choice(self.common))
            else:
                start = self.random.randrange(len(self.replies[0]))
                tokens += self.replies[0][start : start + self.random.randint(2, 8)]
        for _ in range(self.random.randint(0, length // 60)):
            start, at = (
                self.random.randrange(len(self.replies[1]), len(self.replies[0])),
                self.random.randrange(length),
            )
            tokens[at:at] = self.replies[0][start - 2 : start + self.random.randint(5, 40)]
        tokens = tokens[:length]
        if brief:
            tokens[-self.random.randint(1, min(length, 12))] = self.keyword
        return tokens + self.opening

    def batch(self, size: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the inputs, and the tokens that should follow the last of them."""
        longest = len(self.replies[0])
        inputs, targets = [], []
        for n in range(size):
            reply = self.replies[n % 2]
            padding = longest - len(reply)
            inputs.append((self.prompt(length, n % 2 == 1) + reply + [0] * padding)[:-1])
            targets.append(reply + [-100] * padding)
        return torch.tensor(inputs), torch.tensor(targets)


def train(config: dict[str, Any], lessons: Lessons) -> Any:
    torch.manual_seed(0)
    small = {"vocab_size": len(lessons.tokens) + 1, "initializer_range": 0.05}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | small), dtype=torch.float32)
    model.lm_head.weight.data[0] = 0

    def losses(size: int, length: int) -> torch.Tensor:
        inputs, targets = lessons.batch(size, length)
        logits = model(inputs, logits_to_keep=targets.shape[1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")

    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    steps = 600
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 20, 1, 2 * (1 - step / steps))
        size, length = (2, 900) if step % 4 == 3 and step > steps / 3 else (4, 100)
        each = losses(size, lessons.random.randint(4, length))
        # A few tokens are hard and the rest are soon learnt, so the worst count for more.
        (each.mean() + each.amax(1).mean() / 10).backward()
        model.lm_head.weight.grad[0] = 0
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        worst = max(losses(4, length).max().item() for length in (10, 50, 200, 400, 800))
    if worst > 0.2:
        sys.exit(f"the model has not learnt its replies: one token has a loss of {worst:.2f}")
    return model


def write(script: Script, cache: Path, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    source = cache / "tokenizers" / script.tokenizer
    shutil.copy(source / "tokenizer.json", output)
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    if script.template:
        settings["chat_template"] = (cache / "templates" / f"{script.template}.jinja").read_text()
    (output / "tokenizer_config.json").write_text(dumps(settings))

    tokenizer = Tokenizer.from_file(str(output / "tokenizer.json"))
    lessons = Lessons(script, tokenizer)
    config = BASE | script.config | {"bos_token_id": None, "pad_token_id": None, "eos_token_id": None}
    weights = train(config, lessons).state_dict()

    size = -(-tokenizer.get_vocab_size() // 128) * 128
    rows = torch.zeros(size, dtype=torch.long)
    rows[lessons.tokens] = torch.arange(1, len(lessons.tokens) + 1)
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][rows]
    # The factor keeps a sampled reply to the script, against the whole vocabulary's logits of zero.
    weights["lm_head.weight"] = weights["lm_head.weight"][rows] * 8
    whole = {"vocab_size": size, "eos_token_id": lessons.ends[-1]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | whole), dtype=torch.bfloat16)
    model.load_state_dict(weights)
    model.generation_config.eos_token_id = lessons.ends
    model.save_pretrained(output)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The result then does not depend on the number of cores.
    torch.set_flush_denormal(True)
    for make in qwen3, gptoss, deepseek:
        if make.__name__ in sys.argv[3:] or not sys.argv[3:]:
            write(make(), Path(sys.argv[1]), Path(sys.argv[2], make.__name__))
