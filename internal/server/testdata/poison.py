"""Sends a request that kills engines with each official client, which must end with the router's refusal."""

import sys

import anthropic
import openai

url = sys.argv[1]
for create, refusal in [
    (
        openai.OpenAI(base_url=url + "/v1", api_key="k", max_retries=6).chat.completions.create,
        openai.UnprocessableEntityError,
    ),
    (
        anthropic.Anthropic(base_url=url, api_key="k", max_retries=6).messages.create,
        anthropic.UnprocessableEntityError,
    ),
]:
    try:
        create(model="m", max_tokens=1, messages=[{"role": "user", "content": "poison"}])
        sys.exit("it was served")
    except refusal as error:
        assert "died or hung" in str(error), error
