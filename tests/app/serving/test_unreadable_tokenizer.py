"""A tokenizer that llguidance cannot read costs the model only its constraints."""

import json

import pytest

from tests.app.server import CHAT, HELLO, serving
from tests.families import tool
from tests.tiny import save_tiny_model

SENTENCEPIECE = {
    "type": "Sequence",
    "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}],
}


@pytest.mark.parametrize(
    ("decoder", "piece", "reason"),
    [({"type": "Fuse"}, "~", "decoder type"), (SENTENCEPIECE, "<0xZZ>", "ParseIntError")],
    ids=["raises", "panics"],
)
def test_it_serves_and_refuses_only_constraints(tmp_path, decoder, piece, reason):
    file = save_tiny_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["decoder"] = decoder
    tokenizer["model"]["vocab"][piece] = tokenizer["model"]["vocab"].pop("~")
    file.write_text(json.dumps(tokenizer))
    with serving(tmp_path) as server:

        def ask(**fields):
            return server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 4} | fields)

        assert [ask().status_code, ask(tools=[tool("now")]).status_code] == [200, 200]
        for refusal in (ask(regex="a+"), ask(tools=[tool("now")], tool_choice="required")):
            assert refusal.status_code == 400
            assert "cannot read this model's tokenizer" in refusal.text
            assert reason in refusal.text
