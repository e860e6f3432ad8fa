"""Adapters over HTTP and in batch files: `model` chooses one, and an admin changes the set."""

import json

import pytest
from typer.testing import CliRunner

from app.cli import cli
from tests.app.server import CHAT, HELLO, serving

ADMIN = {"Authorization": "Bearer admin"}
ASKED = {"max_tokens": 12, "temperature": 0, "regex": "[a-z]{12}"}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
# Each route's own fields, and where its reply has the text.
ROUTES = {
    CHAT: ({"messages": HELLO}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/responses": ({"input": HELLO}, lambda reply: reply["output"][0]["content"][0]["text"]),
    "/v1/messages": ({"messages": HELLO}, lambda reply: reply["content"][0]["text"]),
    "/llm": ({"messages": HELLO}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/completions": (
        {"prompt": "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"},
        lambda reply: reply["choices"][0]["text"],
    ),
}


@pytest.fixture(scope="module")
def modules(tiny_model, tmp_path_factory):
    from tests.adapters import save_four

    return save_four(tmp_path_factory.mktemp("adapters"), tiny_model)[0]


@pytest.fixture(scope="module")
def server(tiny_model, modules):
    named = f"sql={modules['all']} team/Legal={modules['query']}"
    with serving(tiny_model, served_model_name="base", lora_modules=named, admin_token="admin") as server:
        yield server


@pytest.fixture(scope="module")
def texts(server):
    """What the library writes with each."""
    from runner import SamplingParams

    replies = server.worker.llm.generate_batch(
        [HELLO] * 3, SamplingParams(**ASKED), adapter=[None, "sql", "team/Legal"]
    )
    assert len({reply.text for reply in replies}) == 3
    return dict(zip(("base", "sql", "team/Legal"), (reply.text for reply in replies), strict=True))


def ask(server, model, path=CHAT):
    return server.http.post(path, json={"model": model, **ROUTES[path][0], **ASKED})


def listed(server):
    return {card["id"]: card["parent"] for card in server.http.get("/v1/models").json()["data"]}


@pytest.mark.parametrize("path", ROUTES)
def test_model_chooses_the_adapter_on_every_route(server, texts, path):
    for name, text in texts.items():
        reply = ask(server, name.upper(), path).json()
        assert (reply["model"], ROUTES[path][1](reply)) == (name, text)
    refusal = ask(server, "sq", path)
    assert (refusal.status_code, "/v1/models lists" in refusal.text) == (400 if path == "/llm" else 404, True)


def test_the_form_chooses_by_model_id(server, texts):
    form = {"prompt": "Hello", "model_id": "sql", **ASKED}
    assert server.http.post("/llm", data=form).json()["response"] == texts["sql"]


def test_adapters_are_listed_after_their_base_and_only_generate(server):
    assert list(listed(server).items()) == [("base", None), ("sql", "base"), ("team/Legal", "base")]
    assert server.http.get("/v1/models/team/legal").json()["id"] == "team/Legal"
    refusal = server.http.post("/v1/embeddings", json={"model": "sql", "input": "a"})
    assert (refusal.status_code, "only generates text" in refusal.text) == (400, True)


def test_an_admin_loads_replaces_and_unloads(server, modules, texts):
    def post(path, headers=ADMIN, **body):
        return server.http.post(path, json={name: str(it) for name, it in body.items()}, headers=headers)

    def written():
        return ROUTES[CHAT][1](ask(server, "new").json())

    new = {"lora_name": "new", "lora_path": modules["all"]}
    assert [post(path, {}, **new).status_code for path in (LOAD, UNLOAD)] == [401, 401]
    assert post(LOAD, **new).text == "Success: LoRA adapter 'new' added successfully."
    assert (listed(server)["new"], written()) == ("base", texts["sql"])

    refusals = {
        "one of that name is loaded": new | {"lora_name": "NEW"},
        "stands for the base model": new | {"lora_name": "Base"},
        "printable": new | {"lora_name": "a\nb"},
        "over MAX_LORA_RANK (16)": {"lora_name": "wide", "lora_path": modules["wide"]},
        "neither a folder nor a hub id": {"lora_name": "lost", "lora_path": "/no/such\0folder"},
        "lora_path": {"lora_name": "lost"},
    }
    for reason, body in refusals.items():
        refusal = post(LOAD, **body)
        assert (refusal.status_code, reason in refusal.json()["error"]["message"]) == (400, True), reason

    assert post(LOAD, lora_name="new", lora_path=modules["query"], load_inplace=True).status_code == 200
    assert written() == texts["team/Legal"]
    assert [post(UNLOAD, lora_name="new").status_code for _ in range(2)] == [200, 404]
    assert ("new" in listed(server), ask(server, "new").status_code) == (False, 404)


@pytest.mark.parametrize("starts_the_model", [False, True])
def test_each_row_of_a_batch_file_chooses(server, tiny_model, modules, texts, tmp_path, starts_the_model):
    rows = [
        {"messages": HELLO, **ASKED},
        {"messages": HELLO, "model": "sql", **ASKED},
        {"custom_id": "c", "body": {"messages": HELLO, "model": "team/Legal", **ASKED}},
        {"messages": HELLO, "model": "misspelt"},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, rows)))
    words = ["--url", server.url]
    if starts_the_model:
        named = [f"sql={modules['all']}", f"team/Legal={modules['query']}"]
        words = ["--model", str(tiny_model), "--lora-modules", *named]
    CliRunner().invoke(cli, ["batch", *words, str(source), str(output)], catch_exceptions=False)
    results = [json.loads(line) for line in output.read_text().splitlines()]
    assert [result["text"] for result in results] == [*texts.values(), None]
    assert results[-1]["error"]["code"] == "http_404"
