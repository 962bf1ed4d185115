"""Uses the official clients on every route, streamed and not, with and without tools.

Each call goes to the engine and through the router. What the client makes of the two is printed.

Usage: clients.py ROUTER_URL ENGINE_URL KEY
"""

import json
import sys

import anthropic
import openai

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
FUNCTION = {"name": "weather", "description": "Gives a city's weather.", "parameters": SCHEMA, "strict": True}


def chat(client, model, stream, tools):
    args = {"model": model, "messages": ASK, "temperature": 0, "max_tokens": 100 if tools else 6}
    if tools:
        args["tools"] = [{"type": "function", "function": FUNCTION}]
        args["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    if stream:
        with client.chat.completions.stream(**args) as events:
            events.until_done()
            message = events.current_completion_snapshot.choices[0].message
    else:
        message = client.chat.completions.create(**args).choices[0].message
    return (
        [call.function.name + call.function.arguments for call in message.tool_calls]
        if tools
        else message.content
    )


def responses(client, model, stream, tools):
    args = {
        "model": model,
        "input": ASK,
        "temperature": 0,
        "max_output_tokens": 100 if tools else 6,
        "stream": stream,
    }
    if tools:
        args |= {
            "tools": [{"type": "function"} | FUNCTION],
            "tool_choice": {"type": "function", "name": "weather"},
        }
    reply = client.responses.create(**args)
    if stream:
        reply = list(reply)[-1].response
    calls = [item.name + item.arguments for item in reply.output if item.type == "function_call"]
    return calls if tools else reply.output_text


def messages(claude, model, stream, tools):
    args = {
        "model": model,
        "messages": ASK,
        "max_tokens": 100 if tools else 6,
        "extra_body": {"temperature": 0},
    }
    if tools:
        args |= {
            "tools": [{"name": "weather", "input_schema": SCHEMA, "strict": True}],
            "tool_choice": {"type": "tool", "name": "weather"},
        }
    if stream:
        with claude.messages.stream(**args) as events:
            reply = events.get_final_message()
    else:
        reply = claude.messages.create(**args)
    if tools:
        return [block.name + json.dumps(block.input) for block in reply.content if block.type == "tool_use"]
    return reply.content[0].text


def everything(url):
    client = openai.OpenAI(base_url=url + "/v1", api_key=sys.argv[3], max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key=sys.argv[3], max_retries=0)
    model = client.models.list().data[0].id
    got = {"models": model}
    for stream in False, True:
        for tools in False, True:
            for send, through in (chat, client), (responses, client), (messages, claude):
                got[f"{send.__name__} stream={stream} tools={tools}"] = send(through, model, stream, tools)
        reply = client.completions.create(
            model=model, prompt="One, two,", temperature=0, max_tokens=6, stream=stream
        )
        got[f"completions stream={stream}"] = "".join(
            chunk.choices[0].text for chunk in (reply if stream else [reply])
        )
    got["count_tokens"] = claude.messages.count_tokens(model=model, messages=ASK).input_tokens
    stored = client.responses.create(model=model, input=ASK, temperature=0, max_output_tokens=6)
    got["stored response"] = client.responses.retrieve(stored.id).output_text
    background = client.responses.create(model=model, input=ASK, max_output_tokens=2000, background=True)
    got["cancelled response"] = client.responses.cancel(background.id).status
    raw = openai.OpenAI(base_url=url, api_key=sys.argv[3], max_retries=0)
    got["tokenize"] = raw.post("/tokenize", body={"model": model, "prompt": "One, two"}, cast_to=object)[
        "tokens"
    ]
    got["detokenize"] = raw.post("/detokenize", body={"tokens": got["tokenize"]}, cast_to=object)["prompt"]
    return {name: json.dumps(value) for name, value in got.items()}


print(json.dumps({"routed": everything(sys.argv[1]), "direct": everything(sys.argv[2])}))
