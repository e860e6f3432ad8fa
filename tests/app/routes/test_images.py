"""Images through every route, with the real clients, against what transformers makes of them."""

import base64
import json
import logging
from io import BytesIO

import anthropic
import openai
import pytest
from PIL import Image
from typer.testing import CliRunner

from app.cli import cli
from tests.app.server import CHAT, connect, metric, serving
from tests.e2e.worker import wait_until
from tests.images import data_url, image_part, saved, text_part
from tests.oracle import TINY_TOKENS
from tests.seeing import SeeingOracle, noise, save_seeing_model, user

PICTURE, OTHER = noise(0), noise(1, (40, 72))
FILE = saved(PICTURE)
QUESTION = {"role": "user", "content": [image_part(FILE), text_part("What?")]}
TOKENS = 12
GREEDY = {"temperature": 0, "ignore_eos": True, "allowed_token_ids": list(range(TINY_TOKENS))}
MIB = 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture(scope="module")
def seeing_server(folder):
    with serving(
        folder, served_model_name="*", max_image_bytes="8MiB", max_held_image_bytes="8MiB"
    ) as server:
        yield server


@pytest.fixture
def seeing(seeing_server):
    yield seeing_server
    seeing_server.wait_idle()
    wait_until(lambda: metric(seeing_server, "held_image_bytes") == 0, "no image is held")


@pytest.fixture(scope="module")
def expected(folder):
    """transformers' reply to some messages, and their length in tokens."""
    oracle = SeeingOracle(folder)

    def reply(*messages):
        tokens, _ = oracle.generate(messages, TOKENS)
        text = oracle.tokenizer.decode(tokens, skip_special_tokens=True)
        return text.strip(), oracle.inputs(messages)["input_ids"].shape[1]

    return reply


@pytest.fixture
def gpt(seeing):
    return openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(seeing):
    return anthropic.Anthropic(base_url=seeing.url, api_key="none", max_retries=0)


def block(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def input_image(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def completed(gpt, *messages):
    reply = gpt.chat.completions.create(model="", messages=messages, max_tokens=TOKENS, extra_body=GREEDY)
    return reply.choices[0].message.content.strip(), reply.usage.prompt_tokens


def responded(gpt, *items):
    reply = gpt.responses.create(model="", input=items, max_output_tokens=TOKENS, extra_body=GREEDY)
    return reply.output_text.strip(), reply.usage.input_tokens


def messaged(claude, *messages):
    reply = claude.messages.create(model="", messages=messages, max_tokens=TOKENS, extra_body=GREEDY)
    counted = claude.messages.count_tokens(model="", messages=messages).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return reply.content[0].text.strip(), counted


def test_every_api_writes_what_generate_does_and_counts_the_images_tokens(seeing, gpt, claude, expected):
    wanted = expected(user(PICTURE, "What?", OTHER))
    assert wanted != expected(user(OTHER, "What?", PICTURE))
    other = saved(OTHER, "WEBP", lossless=True)
    question = {"role": "user", "content": [image_part(FILE), text_part("What?"), image_part(other)]}
    assert completed(gpt, question) == wanted
    parts = [input_image(FILE), {"type": "input_text", "text": "What?"}, input_image(other)]
    assert responded(gpt, {"role": "user", "content": parts}) == wanted
    assert (
        messaged(claude, {"role": "user", "content": [block(FILE), text_part("What?"), block(other)]})
        == wanted
    )
    reply = seeing.http.post("/llm", json={"messages": [question], "max_tokens": TOKENS, **GREEDY}).json()
    assert (reply["choices"][0]["message"]["content"].strip(), reply["usage"]["prompt_tokens"]) == wanted
    assert seeing.http.post("/tokenize", json={"messages": [question]}).json()["count"] == wanted[1]


def test_a_tools_image_is_seen_on_every_api_and_a_broken_one_ends_no_conversation(gpt, claude):
    def replies(*files):
        look = {"role": "user", "content": "Look."}
        call = {"name": "look", "arguments": "{}"}
        return {
            completed(
                gpt,
                look,
                {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
                {"role": "tool", "tool_call_id": "1", "content": list(map(image_part, files))},
            ),
            responded(
                gpt,
                look,
                {"type": "function_call", "call_id": "1", **call},
                {"type": "function_call_output", "call_id": "1", "output": list(map(input_image, files))},
            ),
            messaged(
                claude,
                look,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "1", "content": list(map(block, files))}
                    ],
                },
            ),
        }

    ((text, length),) = replies(FILE[:900], FILE)
    ((other_text, other_length),) = replies(FILE[:900], saved(noise(2)))
    assert (text != other_text, length) == (True, other_length)


def test_a_bad_image_in_the_question_is_a_400_that_says_why(gpt, claude):
    address = "https://example.invalid/cat.png"
    with pytest.raises(openai.BadRequestError, match="no URL is fetched"):
        completed(gpt, {"role": "user", "content": [image_part(address)]})
    with pytest.raises(openai.BadRequestError, match="nor any file opened"):
        responded(gpt, {"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]})
    with pytest.raises(anthropic.BadRequestError, match="no URL is fetched"):
        messaged(
            claude,
            {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": address}}]},
        )
    with pytest.raises(anthropic.BadRequestError, match="cut short"):
        messaged(claude, {"role": "user", "content": [block(FILE[:900])]})


def test_a_photograph_may_exceed_the_limit_for_text_but_not_its_own(seeing, gpt, claude, expected, caplog):
    caplog.set_level(logging.DEBUG, "app")
    caplog.set_level(logging.DEBUG, "runner")
    file = saved(noise(3, (1200, 1200)), compress_level=0)
    wanted = expected(user(Image.open(BytesIO(file))))
    assert len(file) > 4 * MIB
    assert completed(gpt, {"role": "user", "content": [image_part(file)]}) == wanted
    assert responded(gpt, {"role": "user", "content": [input_image(file)]}) == wanted
    assert messaged(claude, {"role": "user", "content": [block(file)]}) == wanted
    for content, limit in (([image_part(file)] * 3, "MAX_IMAGE_BYTES"), (data_url(file), "MAX_BODY_BYTES")):
        refusal = seeing.http.post(CHAT, json={"messages": [{"role": "user", "content": content}]})
        assert (refusal.status_code, limit in refusal.text) == (413, True)
    assert "iVBOR" not in caplog.text  # how every PNG begins


def test_large_uploads_share_a_budget_that_smaller_requests_do_not_need(seeing):
    large = {"messages": [{"role": "user", "content": [image_part(FILE + bytes(5 * MIB))]}], "max_tokens": 1}
    with connect(seeing) as slow:
        slow.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: t\r\nContent-Length: {12 * MIB}\r\n\r\n".encode())
        assert seeing.http.post(CHAT, json=large).status_code == 200  # To announce a body takes nothing.
        slow.sendall(b" " * 11 * MIB)
        wait_until(lambda: metric(seeing, "held_image_bytes") == 7 * MIB, "the upload is held")
        refusal = seeing.http.post(CHAT, json=large)
        assert (refusal.status_code, "MAX_HELD_IMAGE_BYTES" in refusal.text) == (503, True)
        assert seeing.http.post(CHAT, json={"messages": [QUESTION], "max_tokens": 1}).status_code == 200


def test_a_model_says_whether_it_sees_and_one_that_does_not_has_no_room_for_images(seeing, server):
    for worker, modalities in ((seeing, ["text", "image"]), (server, ["text"])):
        assert worker.http.get("/v1/models").json()["data"][0]["input_modalities"] == modalities
        assert worker.http.get("/status").json()["engine"]["vision"] == ("image" in modalities)
    large = {"messages": [{"role": "user", "content": [image_part(bytes(4 * MIB))]}]}
    assert server.http.post(CHAT, json=large).status_code == 413


def test_a_batch_file_may_hold_images(seeing, expected, tmp_path):
    broken = {"role": "user", "content": [image_part(b"nonsense")]}
    rows = [{"messages": [each], "max_tokens": TOKENS, **GREEDY} for each in (QUESTION, broken)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl")]
    CliRunner().invoke(cli, ["batch", *files, "--url", seeing.url])
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert good["text"].strip() == expected(user(PICTURE, "What?"))[0]
    assert "not a PNG" in bad["error"]["message"]
