"""Uses a mock engine through the official OpenAI and Anthropic clients."""

import math
import sys

import anthropic
import openai
from openai.types.chat import ChatCompletionUserMessageParam

MODEL = "stoker-mock"
QUESTION = "Where does the water go? " * 20


def chat(client: openai.OpenAI) -> str:
    messages: list[ChatCompletionUserMessageParam] = [{"role": "user", "content": QUESTION}]
    whole = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=20, n=2)
    texts = [choice.message.content or "" for choice in whole.choices]
    assert texts[0] != texts[1]
    streamed = ["", ""]
    for chunk in client.chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=20,
        n=2,
        stream=True,
        stream_options={"include_usage": True},
    ):
        for choice in chunk.choices:
            streamed[choice.index] += choice.delta.content or ""
    assert streamed == texts
    assert chunk.usage and chunk.usage.completion_tokens == 40
    assert chunk.usage.prompt_tokens_details and chunk.usage.prompt_tokens_details.cached_tokens
    return texts[0]


def completions(client: openai.OpenAI) -> None:
    whole = client.completions.create(model=MODEL, prompt=QUESTION)
    chunks = client.completions.create(model=MODEL, prompt=QUESTION, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def responses(client: openai.OpenAI, answer: str) -> None:
    first = client.responses.create(model=MODEL, input=QUESTION, max_output_tokens=20)
    assert first.output_text == client.responses.retrieve(first.id).output_text == answer
    with client.responses.stream(model=MODEL, input="And then?", previous_response_id=first.id) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        second = stream.get_final_response()
    assert "".join(deltas) == second.output_text
    assert first.usage and second.usage
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def embeddings(client: openai.OpenAI) -> None:
    packed = client.embeddings.create(model=MODEL, input=["water", "stone"]).data
    plain = client.embeddings.create(model=MODEL, input="stone", encoding_format="float").data
    assert (
        math.dist(packed[1].embedding, plain[0].embedding)
        < 1e-6
        < math.dist(packed[0].embedding, plain[0].embedding)
    )


def messages(client: anthropic.Anthropic, answer: str) -> None:
    turns: list[anthropic.types.MessageParam] = [{"role": "user", "content": QUESTION}]
    count = client.messages.count_tokens(model=MODEL, messages=turns).input_tokens
    with client.messages.stream(model=MODEL, messages=turns, max_tokens=20) as stream:
        streamed = stream.get_final_message()
    for reply in streamed, client.messages.create(model=MODEL, messages=turns, max_tokens=20):
        assert reply.content[0].type == "text" and reply.content[0].text == answer
        assert reply.stop_reason == "max_tokens" and reply.usage.output_tokens == 20
        assert reply.usage.cache_read_input_tokens == count - reply.usage.input_tokens > 0


def main(url: str) -> None:
    client = openai.OpenAI(base_url=url + "/v1", api_key="key", max_retries=0)
    assert [model.id for model in client.models.list()] == [MODEL]
    answer = chat(client)
    completions(client)
    responses(client, answer)
    embeddings(client)
    messages(anthropic.Anthropic(base_url=url, auth_token="key", max_retries=0), answer)


if __name__ == "__main__":
    main(sys.argv[1])
