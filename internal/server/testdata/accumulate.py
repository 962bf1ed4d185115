"""Compares what the official SDKs make of saved streams: accumulate.py FOLDER [--join].

FOLDER has a folder for each request, whose extension names its API: chat, completions, messages or
responses. That holds the undisturbed stream, called "calm", and others. The result for each stream has:

- Error: the error that the stream announced, if it did;
- Said: the reasoning, the text and the calls, as their deltas came;
- Faults: what is malformed, or differs from the calm stream. One with an error may only say less.

An SDK takes up to a millisecond for an event. With --join, it gets each run of deltas that differ only
in their text as one delta, and streams that are then alike only once.
"""

import functools
import json
import os
import re
import sys
import warnings
from pathlib import Path

import anthropic
import httpx2
import openai

warnings.simplefilter("ignore")
body = b""
http = httpx2.Client(
    transport=httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers={"Content-Type": "text/event-stream"}, content=body)
    )
)
options = {"base_url": "http://127.0.0.1", "api_key": "none", "max_retries": 0, "http_client": http}
gpt, claude = openai.OpenAI(**options), anthropic.Anthropic(**options)


class Announced(Exception):
    """The Responses SDK passes on an error event as it does any other."""


def without(value, *names):
    """Drops the named fields and the empty ones, at every depth."""
    if isinstance(value, list):
        return [without(item, *names) for item in value]
    if isinstance(value, dict):
        return {k: without(v, *names) for k, v in value.items() if k not in names and v not in (None, [], "")}
    return value


def openai_usage(usage):
    """Leaves out the cache's share, and what vLLM adds to OpenAI's fields about its own tools."""
    extras = "tool_output_tokens", "tool_output_tokens_per_turn", "output_tokens_per_turn"
    return usage and without(usage.model_dump(), "prompt_tokens_details", "input_tokens_details", *extras)


def completions(said, faults):
    final = {"finish": [], "usage": None}
    for chunk in gpt.completions.create(model="m", prompt="", stream=True):
        final["usage"] = openai_usage(chunk.usage) or final["usage"]
        for choice in chunk.choices:
            said["text"] += choice.text
            final["finish"] += filter(None, [choice.finish_reason])
    return final


def chat(said, faults):
    finishes = []
    with gpt.chat.completions.stream(model="m", messages=[]) as stream:
        for event in stream:
            for choice in event.chunk.choices if event.type == "chunk" else []:
                delta = choice.delta.to_dict()
                said["reasoning"] += delta.get("reasoning") or delta.get("reasoning_content") or ""
                said["text"] += delta.get("content") or ""
                for call in choice.delta.tool_calls or []:
                    said["calls"] += (call.function.name or "") + (call.function.arguments or "")
                finishes += filter(None, [choice.finish_reason])
        final = stream.current_completion_snapshot
    message = final.choices[0].message
    check_ids([call.id for call in message.tool_calls or []], faults)
    return {
        "message": without(message.model_dump(), "id"),
        "finish": finishes,
        "usage": openai_usage(final.usage),
    }


def messages(said, faults):
    kinds = {"thinking": "reasoning", "text": "text", "partial_json": "calls"}
    frame = []
    with claude.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
        for event in stream:
            if event.type == "content_block_delta":
                if frame[-1:] != [f"content_block_start {event.index}"]:
                    faults.append(f"block {event.index} has a delta after {frame[-1:]}")
                for field, kind in kinds.items():
                    said[kind] += getattr(event.delta, field, "")
            elif event.type.startswith(("message_", "content_block_")):
                frame.append(f"{event.type} {getattr(event, 'index', '')}")
                if event.type == "content_block_start":
                    said["calls"] += getattr(event.content_block, "name", "")
        final = stream.get_final_message()
    check_ids([block.id for block in final.content if block.type == "tool_use"], faults)
    usage = final.usage
    prompt = (
        usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    )
    return {
        "content": without([block.model_dump() for block in final.content], "id", "signature"),
        "finish": [final.stop_reason, final.stop_sequence],
        "frame": frame,
        "usage": [prompt, usage.output_tokens],
    }


def responses(said, faults):
    kinds = {"response.reasoning_text.delta": "reasoning", "response.output_text.delta": "text"}
    frame, added, done, final = [], [], [], None
    with gpt.responses.stream(model="m", input="") as stream:
        for event in stream:
            if event.type in ("error", "response.failed"):
                raise Announced(event.to_json(indent=None) if event.type == "error" else event.response.error)
            if event.type == "response.output_item.added":
                added.append(event.item.id)
                said["calls"] += getattr(event.item, "name", "")
            if event.type == "response.output_item.done":
                done.append(event.item.model_dump())
            if event.type == "response.incomplete":
                final = event.response
            if hasattr(event, "output_index"):
                item = event.item_id if hasattr(event, "item_id") else event.item.id
                if (event.output_index, item) != (len(added) - 1, added[-1]):
                    faults.append(f"{event.type} names {item} at {event.output_index}, after {added}")
            if event.type.endswith(".delta"):
                said[kinds.get(event.type, "calls")] += event.delta
            else:
                texts = [getattr(event, name, None) for name in ("text", "arguments", "input")]
                texts.append(getattr(getattr(event, "part", None), "text", None))
                frame.append(" ".join([event.type, *filter(None, texts)]))
        final = final or stream.get_final_response()
    output = [item.model_dump() for item in final.output]
    check_ids([item["call_id"] for item in output if "call_id" in item], faults)
    check_ids(added, faults)
    for item in output:
        if item["type"] == "reasoning":  # For gpt-oss, vLLM gives it no status.
            item["status"] = item["status"] or "completed"
    return {
        "output": without(output, "id", "call_id"),
        # For gpt-oss, vLLM puts two of the event's fields in the item too.
        "done": without(done, "id", "call_id", "output_index", "sequence_number"),
        "ids agree": [
            [(i["id"], i.get("call_id")) for i in output] == [(i["id"], i.get("call_id")) for i in done]
        ],
        "finish": [final.status, final.incomplete_details and final.incomplete_details.reason],
        "frame": frame,
        "usage": openai_usage(final.usage),
    }


def check_ids(ids, faults):
    if not all(ids) or len(set(ids)) < len(ids):
        faults.append(f"the ids are {ids}")


def accumulate(api, stream):
    global body
    body = stream.encode()
    said, faults, error, final = {"reasoning": "", "text": "", "calls": ""}, [], "", {}
    try:
        final = globals()[api](said, faults)
    except (openai.APIError, anthropic.APIError, Announced) as announced:
        error = str(announced) or "an error with no message"
    except Exception as crash:
        faults.append(f"the SDK raises {crash!r}")
    final = {key: json.dumps(value, sort_keys=True, ensure_ascii=False) for key, value in final.items()}
    return {"Error": error, "Faults": faults, "Said": said, "Final": final}


NUMBER = re.compile(r'"sequence_number": ?(\d+)')
FIELDS = "delta|content|reasoning|reasoning_content|text|thinking|arguments|partial_json"
TEXT = re.compile(rf'("(?:{FIELDS})": ?")((?:[^"\\]|\\.)+)"')


@functools.cache
def read(event):
    """Returns an event's sequence number, the id of its reply, and the event as before, text and after."""
    data = json.loads(event[event.index("data:") + 5 :]) if "{" in event else {}
    reply = data.get("response") or data.get("message")
    reply_id = (reply if isinstance(reply, dict) else data).get("id")
    event = NUMBER.sub('"sequence_number":0', event)
    texts = list(TEXT.finditer(event))
    is_delta = data.get("type", "delta").endswith("delta") and '"name":"' not in event
    if len(texts) != 1 or not is_delta or '"finish_reason":"' in event:
        return data.get("sequence_number"), reply_id, (event, None, None)
    start, end = texts[0].span(2)
    return data.get("sequence_number"), reply_id, (event[:start], event[start:end], event[end:])


def join(parts):
    joined = []
    for before, text, after in parts:
        if text and joined and joined[-1][0] == before and joined[-1][2] == after:
            joined[-1][1] += text
        else:
            joined.append([before, text or "", after])
    return "".join(f"{before}{text}{after or ''}\n\n" for before, text, after in joined)


def judge(path, accumulate):
    stream = path.read_text()
    try:
        events = [read(event) for event in stream.split("\n\n") if event]
    except ValueError as error:
        return {"Error": "", "Faults": [f"an event is not JSON: {error}"], "Said": {}, "Final": {}}
    faults = []
    numbers = [number for number, _, _ in events if number is not None]
    if numbers != list(range(len(numbers))):
        faults.append(f"the sequence numbers are {numbers}")
    if len(ids := {reply_id for _, reply_id, _ in events if reply_id}) > 1:
        faults.append(f"the reply has the ids {sorted(ids)}")
    api = path.parent.suffix[1:]
    result = accumulate(api, join(parts for _, _, parts in events) if "--join" in sys.argv else stream)
    if (
        api in ("chat", "completions")
        and not result["Error"]
        and stream.find("data: [DONE]\n\n") != len(stream) - 14
    ):
        faults.append("[DONE] is not the last event")
    return result | {"Faults": faults + result["Faults"]}


def differences(got, want):
    pairs = [(kind, text, want["Said"][kind]) for kind, text in got["Said"].items()]
    if got["Error"]:
        pairs = [(kind, text, whole[: len(text)]) for kind, text, whole in pairs]
    pairs += [(field, value, want["Final"][field]) for field, value in got["Final"].items()]
    for name, ours, theirs in pairs:
        if name == "usage" and want["Said"]["reasoning"] and '"reasoning_tokens": 0' in theirs:
            ours = re.sub(r'(?<="reasoning_tokens": )\d+', "0", ours)  # The engine's parser counts none.
        if ours != theirs:
            start = max(len(os.path.commonprefix([ours, theirs])) - 50, 0)
            yield f"{name}: got {ours[start : start + 130]!r}, want {theirs[start : start + 130]!r}"


once, results = functools.cache(accumulate), {}
for folder in Path(sys.argv[1]).iterdir():
    calm = judge(folder / "calm", once)
    if calm["Error"] or calm["Faults"] or not calm["Said"]["text"]:
        sys.exit(f"the calm stream of {folder.name} is unsound: {calm}")
    for path in folder.iterdir():
        result = judge(path, once)
        faults = [*result["Faults"], *differences(result, calm)]
        results[f"{folder.name}/{path.name}"] = {
            "Error": result["Error"],
            "Said": result["Said"],
            "Faults": faults,
        }
print(json.dumps(results))
