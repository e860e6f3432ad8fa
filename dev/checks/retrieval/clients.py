"""Runs beside LangChain and LiteLLM: calls a worker as docs/embeddings.md says, and prints the results."""

import json
import sys

from dev.checks.retrieval.texts import QUERY, TEXTS


def langchain(url: str, model: str) -> list[list[float]]:
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model=model,
        base_url=f"{url}/v1",
        api_key="unused",
        check_embedding_ctx_length=False,
        model_kwargs={"extra_body": {"truncate_prompt_tokens": -1}},
    )
    return [embeddings.embed_query(TEXTS[0]), *embeddings.embed_documents(TEXTS[1:])]


def litellm(url: str, model: str) -> list[list[float]]:
    from litellm import rerank

    reply = rerank(f"hosted_vllm/{model}", QUERY, TEXTS, api_base=url, truncate_prompt_tokens=-1)
    return [[result["relevance_score"]] for result in sorted(reply.results, key=lambda each: each["index"])]


if __name__ == "__main__":
    client, *arguments = sys.argv[1:]
    print(json.dumps({"LangChain": langchain, "LiteLLM": litellm}[client](*arguments)))
