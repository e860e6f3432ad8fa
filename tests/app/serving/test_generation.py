import pytest

from tests.app.server import CHAT, HELLO, serving
from tests.tiny import save_tiny_model


@pytest.mark.parametrize(("generation_config", "top_k"), [("auto", 7), ("off", 0)])
def test_the_client_beats_the_override_which_beats_the_model_but_the_cap_holds(
    tmp_path, generation_config, top_k
):
    model = save_tiny_model(tmp_path)
    (model / "generation_config.json").write_text('{"top_k": 7, "temperature": 0.6}')
    override = '{"temperature": 0.25, "top_p": 0.5, "max_new_tokens": 3}'
    asked = {"messages": HELLO, "top_p": 0.75, "ignore_eos": True}
    settings = {"generation_config": generation_config, "override_generation_config": override}
    with serving(model, capacity=1, **settings) as server:
        for limit, written in ((2, 2), (9, 3), (None, 3)):
            reply = server.http.post(CHAT, json=asked | {"max_tokens": limit}).json()
            assert reply["usage"]["completion_tokens"] == written
        used = server.http.get("/slots").json()[0]["params"]
        assert (used["temperature"], used["top_p"], used["top_k"]) == (0.25, 0.75, top_k)
        message = server.http.post("/v1/messages", json=asked | {"max_tokens": 9}).json()
        assert message["stop_reason"] == "max_tokens"  # and not a full context, which agents would compact
