import json

import openai
import pytest

from runner import SamplingParams
from tests.app.server import CHAT, HELLO, LETTERS, events, serving
from tests.chat_formats import sentencepiece_tokenizer
from tests.tiny import save_tiny_model, tiny_tokenizer

TEXT = "/v1/completions"


def chat(server, **fields):
    return server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 8} | fields)


def complete(server, **fields):
    return server.http.post(TEXT, json={"temperature": 0} | fields).json()


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({"top_k": 5, "top_p": 0.9, "min_p": 0.01}, None),
        ({"typical_p": 0.5, "temperature": 2}, None),
        ({"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5}, None),
        ({"presence_penalty": -2, "frequency_penalty": -2, "min_tokens": 4}, None),
        ({"repeat_penalty": 0.05, "repeat_last_n": 8}, {"repetition_penalty": 0.05, "repeat_last_n": 8}),
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
        ({"guided_choice": ["yes", "no"]}, {"choice": ["yes", "no"]}),
        ({"grammar": 'root ::= "abENDcd"', "stop": "END"}, None),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
    ],
)
def test_sampling_fields_mean_what_they_do_in_the_library(server, fields, params):
    expected = server.worker.llm.generate(HELLO, SamplingParams(max_tokens=8, seed=7, **params or fields))
    assert chat(server, seed=7, **fields).json()["choices"][0]["message"]["content"] == expected.text


def test_unknown_fields_and_nulls_are_ignored(server):
    extras = {"user": "u", "store": False, "best_of": 1, "stop": None, "tools": None, "seed": -1, "n": None}
    assert chat(server, **extras).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 3}, "best_of"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"n": 5}, "n"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"regex": "(", "stream": True}, "regex"),
        ({"top_p": 2}, "top_p"),
        (
            {
                "messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 2049}],
                "truncate_prompt_tokens": 5,
            },
            "messages",
        ),
    ],
)
def test_field_that_cannot_be_honoured_is_a_400_in_openais_shape(server, fields, param):
    response = chat(server, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)


def test_usage_comes_last_or_in_every_chunk_as_asked(server):
    def usages(**options):
        return [
            e.get("usage") for e in events(chat(server, stream=True, stream_options=options, **LETTERS).text)
        ]

    assert not any(usages())
    *during, last = usages(include_usage=True)
    assert (any(during), last["completion_tokens"]) == (False, 8)
    counts = [usage["completion_tokens"] for usage in usages(include_usage=True, continuous_usage_stats=True)]
    assert counts == [*range(1, 9), 8]


def test_cached_tokens_follow_cache_prompt_and_cache_salt(server):
    def cached(**fields):
        usage = complete(server, prompt="c" * 100, max_tokens=1, **fields)["usage"]
        assert usage["prompt_tokens"] == 100
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_prompt=False)] == [0, 96, 0]
    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [0, 0, 96]


def test_each_prompt_of_a_list_gets_n_choices_in_order(server):
    ids = server.http.post("/tokenize", json={"prompt": "two"}).json()["tokens"]
    alone = [complete(server, prompt=p, echo=True, **LETTERS)["choices"][0]["text"] for p in ("first", "two")]
    body = {"prompt": ["first", ids], "n": 2, "echo": True, "temperature": 0, **LETTERS}
    reply = complete(server, **body)
    assert alone[0].startswith("first")
    assert [choice["text"] for choice in reply["choices"]] == [alone[0], alone[0], alone[1], alone[1]]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (8, 64)

    streamed = [""] * 4
    for event in events(server.http.post(TEXT, json=body | {"stream": True}).text):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert streamed == [choice["text"] for choice in reply["choices"]]


def test_echo_scores_a_text_as_generating_it_did(server):
    made = complete(server, prompt="né", max_tokens=4, logprobs=2, **LETTERS)["choices"][0]
    scored = complete(server, prompt="né" + made["text"], max_tokens=0, logprobs=2, echo=True)["choices"][0]
    logprobs = scored["logprobs"]
    assert scored["text"] == "né" + made["text"]
    assert logprobs["tokens"] == ["n", "bytes:\\xc3", "bytes:\\xa9", *made["text"]]
    assert logprobs["text_offset"] == [0, 1, 1, 2, 3, 4, 5]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["token_logprobs"][3:] == pytest.approx(made["logprobs"]["token_logprobs"], abs=1e-4)


@pytest.mark.parametrize("prompt", [[], [[]], [1, "a"], [1.5], [True], [-1], [10**9], {"a": 1}, None])
def test_bad_prompt_is_a_400(server, prompt):
    assert complete(server, prompt=prompt)["error"]["param"] == "prompt"


def test_tokenize_and_detokenize_undo_each_other(server):
    text = "Zoë 😀 <|im_end|>"
    tokens = server.http.post("/tokenize", json={"content": text}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {
        "prompt": text,
        "content": text,
    }
    assert server.http.post("/tokenize", json={"prompt": ""}).json()["tokens"] == []
    assert server.http.post("/tokenize", json={}).status_code == 400
    assert server.http.post("/detokenize", json={"tokens": [10**9]}).status_code == 400


def test_folder_model_is_named_without_its_path(server, long_model):
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "tiny"
    replies = [chat(server, model=name) for name in ("TINY", str(long_model), "other")]
    assert [reply.status_code for reply in replies] == [200, 200, 404]
    replies += map(server.http.get, ("/v1/models", "/version", "/status", "/hardware/info", "/metrics"))
    assert str(long_model.parent) not in json.dumps([reply.text for reply in replies])


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
        ({"structured_outputs": {"json": '{"const": 12}', "disable_any_whitespace": True}}, "12"),
        ({"regex": "abENDcd", "stop": "END", "include_stop_str_in_output": True}, "abEND"),
        ({"regex": "yes|no", "bad_words": ["y"], "messages": [{"role": "critic", "content": "Hm"}]}, "no"),
    ],
)
def test_vllms_fields_are_honoured(server, fields, text):
    assert chat(server, **fields).json()["choices"][0]["message"]["content"] == text


def test_a_prompt_that_is_too_long_has_the_code_that_agents_know_unless_it_is_truncated(server):
    long = {"messages": [{"role": "user", "content": "a" * 40_000}]}
    error = chat(server, **long).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length" in error["message"]
    assert chat(server, **long, truncate_prompt_tokens=9).json()["usage"]["prompt_tokens"] == 9


@pytest.mark.parametrize("fields", [{"continue_final_message": True}, {"add_generation_prompt": False}])
def test_chat_and_tokenize_end_a_prompt_alike(server, fields):
    messages = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}
    usual, count = (server.http.post("/tokenize", json=messages | f).json()["count"] for f in ({}, fields))
    assert chat(server, **messages, **fields).json()["usage"]["prompt_tokens"] == count < usual


def test_prompt_logprobs_are_those_of_echo_in_vllms_shape(server):
    ids = server.worker.llm.tokenize(HELLO)
    (echoed,) = complete(server, prompt=ids, echo=True, logprobs=0, prompt_logprobs=2, max_tokens=0)[
        "choices"
    ]
    for first, *rest in (
        echoed["prompt_logprobs"],
        chat(server, prompt_logprobs=2).json()["prompt_logprobs"],
    ):
        own = [position[str(token)]["logprob"] for token, position in zip(ids[1:], rest, strict=True)]
        assert [first, *own] == pytest.approx(echoed["logprobs"]["token_logprobs"], abs=1e-4)
        assert all({1, 2} <= {entry["rank"] for entry in position.values()} for position in rest)
    assert chat(server, prompt_logprobs=2, stream=True).json()["error"]["param"] == "prompt_logprobs"


def test_openais_client_gathers_each_choices_logprobs_once(server):
    fields = {"model": "", "messages": HELLO, "n": 2, "logprobs": True, "extra_body": {"regex": "abc"}}
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
        client.chat.completions.stream(**fields) as stream,
    ):
        choices = stream.get_final_completion().choices
    assert ["".join(entry.token for entry in each.logprobs.content[:3]) for each in choices] == ["abc"] * 2


@pytest.fixture(scope="module")
def advised(tmp_path_factory):
    """A model whose tokenizer adds a BOS and a space, and whose files advise on sampling."""
    folder = save_tiny_model(tmp_path_factory.mktemp("advised"), vocab_size=320)
    sentencepiece_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.6, "top_p": "high"}')
    with serving(folder, generation_config="auto") as server:
        yield server


def test_text_offsets_index_the_text_though_the_tokens_have_a_bos(advised):
    (choice,) = complete(advised, prompt="Pa is", echo=True, logprobs=0, regex="xy")["choices"]
    assert choice["logprobs"]["tokens"][:6] == ["<s>", " P", "a", " is", "x", "y"]
    assert (choice["text"], choice["logprobs"]["text_offset"][:6]) == ("Pa isxy", [0, 0, 1, 2, 5, 6])


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_come_back_where_vllm_puts_them(server, stream):
    tokenize = server.worker.llm.tokenize
    fields = {"return_token_ids": True, "regex": "é", "stream": stream}  # its first token is not text yet
    expected = [*tokenize("é"), 2]

    def parts(response):
        return events(response.text) if stream else [response.json()]

    chatted = parts(chat(server, **fields))
    assert [part["prompt_token_ids"] for part in chatted if "prompt_token_ids" in part] == [tokenize(HELLO)]
    assert [token for part in chatted for token in part["choices"][0]["token_ids"]] == expected

    completed = parts(server.http.post(TEXT, json=fields | {"prompt": ["a", "bc"]}))
    second = [choice for part in completed for choice in part["choices"] if choice["index"] == 1]
    assert second[0]["prompt_token_ids"] == tokenize("bc")
    assert [token for choice in second for token in choice["token_ids"]] == expected
    assert "token_ids" not in chat(server, stream=stream).text


def test_a_suffix_is_filled_in_only_by_a_model_with_the_tokens_for_it(server, tmp_path):
    assert "fill-in-the-middle" in complete(server, prompt="a", suffix="b")["error"]["message"]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save_pretrained(save_tiny_model(tmp_path))
    with serving(tmp_path) as coder:
        ending = {"logit_bias": {tokenizer.convert_tokens_to_ids("<|endoftext|>"): 100}}
        (choice,) = complete(coder, prompt="f({", suffix="})", return_token_ids=True, **ending)["choices"]
        assert (
            tokenizer.decode(choice["prompt_token_ids"]) == "<|fim_prefix|>f({<|fim_suffix|>})<|fim_middle|>"
        )
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")
        for fields in ({"prompt": [5]}, {"prompt": "a", "echo": True}):
            assert complete(coder, suffix="b", **fields)["error"]["param"] == "suffix"
