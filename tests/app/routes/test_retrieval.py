"""/v1/embeddings and /rerank, through OpenAI's client and in vLLM's shapes."""

import json

import openai
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from app.cli import cli
from tests.app.server import HELLO, metric, post_unread, serving
from tests.e2e.worker import wait_until
from tests.oracle import engine_held, runtime_of
from tests.retrieval import LIMIT, QUERY, TEXTS, own_embeddings, own_logits, save_embedder, save_reranker

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("models") / "bert")


@pytest.fixture(scope="module")
def embedder(bert):
    with serving(bert, capacity=2, auth_token="key", min_tokens_per_second=5) as server:
        server.http.headers.update(KEY)
        yield server
        server.wait_idle()


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with serving(save_reranker(tmp_path_factory.mktemp("models") / "cross")) as server:
        yield server


def test_openais_client_gets_the_same_vectors_in_either_encoding(embedder, bert):
    create = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="key").embeddings.create
    expected, counted = own_embeddings(bert, TEXTS), metric(embedder, "prompt_tokens_total")
    reply = create(model="bert", input=TEXTS)  # asks for base64
    assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    tokens = sum(len(text.encode()) + 2 for text in TEXTS)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("bert", tokens, tokens)
    assert metric(embedder, "prompt_tokens_total") == counted + tokens

    token_ids = embedder.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    for one in (TEXTS[0], token_ids, [token_ids]):
        (item,) = create(model="bert", input=one, encoding_format="float").data
        assert_allclose(item.embedding, expected[0], atol=1e-5)
    assert len(create(model="bert", input="a", dimensions=8).data[0].embedding) == 8


def test_2048_texts_take_one_place_and_give_it_up_when_their_client_leaves(embedder):
    body, llm = {"input": [str(number) for number in range(2048)]}, embedder.worker.llm
    with engine_held(llm):
        clients = [post_unread(embedder, "/v1/embeddings", body, "Authorization: Bearer key\r\n")]
        wait_until(lambda: runtime_of(llm).engine.active_requests, "its texts have arrived")
        assert embedder.http.get("/capacity").json()["free"] == 1
        assert embedder.http.get("/health").json() == {"status": "OK"}
        clients.append(post_unread(embedder, "/v1/embeddings", body, "Authorization: Bearer key\r\n"))
        embedder.wait_in_flight(2)
        assert embedder.http.post("/v1/embeddings", json={"input": "a"}).status_code == 503
        for client in clients:
            client.close()
        embedder.wait_in_flight(0)
        wait_until(lambda: not runtime_of(llm).engine.active_requests, "their texts are dropped")
    assert len(embedder.http.post("/v1/embeddings", json=body).json()["data"]) == 2048


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"input": "a" * LIMIT}, 400, "set truncate_prompt_tokens to -1"),
        ({"input": ["a"] * 2049}, 400, "MAX_INPUTS (2,048)"),
        ({"input": []}, 400, "input is empty"),
        ({"input": [True]}, 400, "must be a list of token ids"),
        ({"input": {"a": 1}}, 400, "input: "),
        ({}, 400, "input: Field required"),
        ({"input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
        ({"input": ["a"] * 2048, "instruction": "a" * 4000}, 400, "MAX_BODY_BYTES"),
        ({"input": "a", "model": "other"}, 404, "serves 'bert'"),
    ],
)
def test_a_bad_request_is_told_its_fault(embedder, body, status, message):
    reply = embedder.http.post("/v1/embeddings", json=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


def test_the_token_is_needed(embedder):
    for path in ("/v1/embeddings", "/rerank", "/v2/rerank"):
        reply = embedder.http.post(path, json={}, headers={"Authorization": "Bearer other"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(reranker, path):
    scores = own_logits(reranker.worker.settings.model_id, QUERY, TEXTS).sigmoid()
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    reply = reranker.http.post(path, json={"query": QUERY, "documents": documents, "top_n": 4}).json()
    assert reply.keys() == {"id", "model", "usage", "results"}
    assert reply["results"] == [
        {
            "index": index,
            "document": {"text": TEXTS[index]},
            "relevance_score": pytest.approx(score, abs=1e-5),
        }
        for score, index in zip(*(each.tolist() for each in scores.topk(4)), strict=True)
    ]


def test_a_route_that_the_model_cannot_serve_says_what_it_is_for(embedder, reranker, server):
    chat = {"messages": HELLO, "max_tokens": 4, "model": ""}
    generating = dict.fromkeys(["/llm", "/v1/chat/completions", "/v1/messages"], chat)
    generating |= {"/v1/completions": {"prompt": "a"}, "/v1/responses": {"input": "a"}}
    advice = "bert is an embedding model; call /v1/embeddings"
    asked = [(embedder, path, body, advice) for path, body in generating.items()]
    asked += [
        (embedder, "/rerank", {"query": "a", "documents": "b"}, "is an embedding model"),
        (reranker, "/v1/embeddings", {"input": "a"}, "cross is a reranker; call /v1/rerank"),
        (server, "/v1/embeddings", {"input": "a"}, "is for generating text"),
    ]
    for worker, path, body, message in asked:
        reply = worker.http.post(path, json=body)
        assert (reply.status_code, message in reply.text) == (400, True), reply.text


def test_the_worker_describes_its_model(embedder):
    (card,) = embedder.http.get("/v1/models").json()["data"]
    assert (card["tasks"], card["max_model_len"]) == (["embed"], LIMIT)
    assert embedder.http.get("/status").json()["engine"]["embedding_dimensions"] == 64
    assert metric(embedder, "cache_blocks") == 0


def test_a_request_that_outlasts_the_drain_is_told_to_come_again(bert):
    with serving(bert, max_num_seqs=3) as server, engine_held(server.worker.llm):
        client = post_unread(server, "/v1/embeddings", {"input": "a"})
        wait_until(lambda: server.worker.poolings, "it has been submitted")
        next(iter(server.worker.poolings)).get_loop().call_soon_threadsafe(server.worker.end_streams)
        with client, client.makefile("rb") as reply:
            assert b" 500 " in reply.readline()


def test_batch_embeds_plain_rows_and_openais(embedder, bert, tmp_path):
    rows = [
        TEXTS[0],
        {"id": "b", "text": TEXTS[1]},
        {"input": TEXTS[2]},
        {"custom_id": "d", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS[3]}},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    words = ["batch", str(source), str(output), "--url", embedder.url, "--auth-token", "key"]
    assert CliRunner().invoke(cli, words).exit_code == 0
    replies = [json.loads(line)["response"]["body"] for line in output.read_text().splitlines()]
    assert_allclose(
        [reply["data"][0]["embedding"] for reply in replies], own_embeddings(bert, TEXTS[:4]), atol=1e-5
    )
