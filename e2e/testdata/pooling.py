"""Calls the embedding, pooling, score and rerank routes at the engine and through the router.

Usage: pooling.py ROUTER_URL ENGINE_URL KEY
"""

import json
import sys

import openai


def everything(url):
    client = openai.OpenAI(base_url=url + "/v1", api_key=sys.argv[3], max_retries=0)
    model, texts = client.models.list().data[0].id, ["A cat sleeps.", "Stocks fell."]
    embedding = client.embeddings.create(model=model, input=texts[0]).data[0].embedding
    ranked = client.post(
        "/rerank", body={"model": model, "query": "Cats", "documents": texts}, cast_to=object
    )
    scored = client.post(
        "/score", body={"model": model, "queries": "Cats", "documents": texts}, cast_to=object
    )
    pooled = client.post(
        url + "/pooling", body={"model": model, "input": texts, "task": "embed"}, cast_to=object
    )
    cohere = client.post(url + "/v2/embed", body={"model": model, "texts": texts}, cast_to=object)
    got = {
        "pooling": [round(x, 3) for x in pooled["data"][1]["data"][:8]],
        "cohere": [round(x, 3) for x in cohere["embeddings"]["float"][1][:8]],
        "billed": cohere["meta"]["billed_units"]["input_tokens"],
        "embeddings": [round(x, 3) for x in embedding[:8]],
        "rerank": [result["index"] for result in ranked["results"]],
        "score": [round(result["score"], 3) for result in scored["data"]],
    }
    return {name: json.dumps(value) for name, value in got.items()}


print(json.dumps({"routed": everything(sys.argv[1]), "direct": everything(sys.argv[2])}))
