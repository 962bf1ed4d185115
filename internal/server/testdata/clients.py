"""Drives the router at argv[1] with the official OpenAI and Anthropic clients."""

import sys

import anthropic
import openai

model = "stoker-mock"
messages = [{"role": "user", "content": "Say something."}]
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none", max_retries=0)
assert [m.id for m in client.models.list()] == [model]

whole = client.chat.completions.create(model=model, messages=messages, max_tokens=8)
chunks = client.chat.completions.create(model=model, messages=messages, max_tokens=8, stream=True)
assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.choices[0].message.content != ""

assert client.completions.create(model=model, prompt=[5, 6, 7], max_tokens=3).usage.prompt_tokens == 3
assert client.embeddings.create(model=model, input="hello").data[0].embedding

first = client.responses.create(model=model, input="hello", max_output_tokens=4)
assert client.responses.retrieve(first.id).output_text == first.output_text
events = list(
    client.responses.create(
        model=model, input="more", previous_response_id=first.id, max_output_tokens=4, stream=True
    )
)
assert events[-1].response.usage.input_tokens > first.usage.input_tokens

try:
    client.chat.completions.create(model="absent", messages=messages)
    raise AssertionError("an unknown model was served")
except openai.NotFoundError as error:
    assert error.code == "model_not_found"

claude = anthropic.Anthropic(base_url=sys.argv[1], api_key="none", max_retries=0)
reply = claude.messages.create(model=model, messages=messages, max_tokens=8)
with claude.messages.stream(model=model, messages=messages, max_tokens=8) as stream:
    assert stream.get_final_text() == reply.content[0].text
assert claude.messages.count_tokens(model=model, messages=messages).input_tokens > 0
try:
    claude.messages.create(model="absent", messages=messages, max_tokens=8)
    raise AssertionError("an unknown model was served")
except anthropic.NotFoundError as error:
    assert error.body["error"]["type"] == "not_found_error"
