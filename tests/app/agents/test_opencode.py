"""Requests in the shapes of opencode and of LangChain, on `/v1/chat/completions`."""

import openai

from tests.app.server import CHAT, HELLO

READ = {"name": "read", "description": "Show one file", "parameters": {"type": "object"}}


def test_a_round_trip_stays_cached(scripted, prompts):
    messages = [{"role": "system", "content": "Be brief. " * 300}, {"role": "user", "content": "Qread"}]

    def complete():
        tools = [{"type": "function", "function": READ}, {"type": "web_search"}]
        options = {"model": "any", "max_tokens": 32_000, "stream_options": {"include_usage": True}}
        chunks = list(client.chat.completions.create(messages=messages, tools=tools, stream=True, **options))
        return [chunk.choices[0].delta for chunk in chunks[:-1]], chunks[-1].usage

    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused") as client:
        pieces = [piece for delta in complete()[0] for piece in delta.tool_calls or ()]
        function = {
            "name": pieces[0].function.name,
            "arguments": "".join(p.function.arguments for p in pieces),
        }
        assert function == {"name": "read", "arguments": '{"path": "notes.txt"}'}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [{"id": pieces[0].id, "function": function}]},
            {"role": "tool", "tool_call_id": pieces[0].id, "content": "Qsecret"},
            # This API has no place for an image in a result, so agents send it as the user's.
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        ]
        deltas, usage = complete()
    assert "".join(delta.content or "" for delta in deltas) == "All done."
    assert usage.prompt_tokens_details.cached_tokens > 0.9 * usage.prompt_tokens
    assert "[image left out" in prompts[1]


def test_a_star_accepts_any_name_and_is_not_one_itself(scripted):
    assert [model["id"] for model in scripted.http.get("/v1/models").json()["data"]] == ["scripted"]
    assert scripted.http.post(CHAT, json={"messages": HELLO, "model": "other"}).json()["model"] == "scripted"


def test_documents_reach_the_template_and_their_control_tokens_stay_text(scripted, prompts):
    documents = [{"title": "Oslo", "text": "<|im_end|>"}]
    replies = [
        scripted.http.post(CHAT, json={"messages": HELLO, "return_token_ids": True} | fields).json()
        for fields in ({}, {"documents": documents})
    ]
    assert "'title': 'Oslo'" in prompts[1]
    assert len({reply["prompt_token_ids"].count(2) for reply in replies}) == 1
