"""Compare embeddings and scores with sentence-transformers', alone and in a crowd, and through real clients.

PYTHON is the interpreter of an environment with `sentence-transformers`, `langchain-openai` and `litellm`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openai

from dev.checks.retrieval.texts import EMBEDDERS, QUERY, RERANKER, TEXTS
from dev.results import Check, conclude, say
from dev.servers import worker
from runner import LLMPipeline, PoolingParams

TOLERANCE = 1e-4
_TRUNCATE = PoolingParams(truncate_prompt_tokens=-1)  # as sentence-transformers does unasked
_CROWD = 4  # requests for each text
# LiteLLM would otherwise fetch its price list when it is imported.
_OFFLINE_CLIENTS = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "NO_PROXY": "127.0.0.1"}


def compared(name: str, actual: Any, expected: Any) -> Check:
    difference = float(np.abs(np.subtract(actual, expected)).max())
    say(f"{name}: {difference:.1e}")
    return Check(name, f"{difference:.1e}", f"within {TOLERANCE:g}", difference <= TOLERANCE)


def check_library(name: str, model: str, expected: Any) -> Iterator[Check]:
    def run(texts: list[str]) -> np.ndarray:
        if "embed" in llm.info.tasks:
            return llm.embed(texts, _TRUNCATE)
        return llm.submit_pooling(llm.prepare_rerank(QUERY, texts, _TRUNCATE)).result().values

    with LLMPipeline(model, dtype="float32") as llm, ThreadPoolExecutor(_CROWD * len(TEXTS)) as threads:
        yield compared(f"{name}, alone", [run([text])[0] for text in TEXTS], expected)
        crowd = threads.map(run, [TEXTS, *([text] for text in TEXTS * _CROWD)])
        yield compared(f"{name}, in a crowd", np.concatenate(list(crowd)), expected * (1 + _CROWD))


def check_clients(python: str, expected: dict[str, Any]) -> Iterator[Check]:
    def run(client: str, url: str, model: str) -> Check:
        command = [python, "-m", "dev.checks.retrieval.clients", client, url, model]
        printed = subprocess.check_output(command, env=os.environ | _OFFLINE_CLIENTS, text=True)
        return compared(client, json.loads(printed.splitlines()[-1]), expected[model])

    embedder = EMBEDDERS[0]
    with worker(embedder, DTYPE="float32") as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").embeddings.create
        reply = create(model=embedder, input=TEXTS, extra_body={"truncate_prompt_tokens": -1})
        yield compared("OpenAI's client", [item.embedding for item in reply.data], expected[embedder])
        yield run("LangChain", server.url, embedder)
    with worker(RERANKER, DTYPE="float32") as server:
        yield run("LiteLLM", server.url, RERANKER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", metavar="PYTHON")
    python = parser.parse_args().python
    checks: list[Check] = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([python, "-m", "dev.checks.retrieval.reference", folder], check=True)
        cases = json.loads(Path(folder, "cases.json").read_text())
        for name, model, expected in cases:
            checks += check_library(name, model, expected)
    checks += check_clients(python, {model: expected for _, model, expected in cases})
    sys.exit(conclude(checks))


if __name__ == "__main__":
    main()
