"""What agents carry along in a conversation, and how it reaches the template."""

import logging
import re

import pytest

from runner import Chat, Infill, InvalidRequestError
from tests.families import ASK, TOOLS, encoder_for, families, loaded, real, tool
from tests.tiny import CHATML, tiny_tokenizer

TINY = tiny_tokenizer()
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA"}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def round_trip(*names, result="Done"):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": "{}"}} for name in names]
    results = [say("tool", result, tool_call_id=call["id"]) for call in reversed(calls)]
    return [say("assistant", "", tool_calls=calls), *results]


def rendered(prompt, tokenizer=TINY):
    return tokenizer.decode(encoder_for(tokenizer).encode(prompt).token_ids)


def rendered_by(name, prompt):
    tokenizer, encoder = loaded(name)
    return tokenizer.decode(encoder.encode(prompt).token_ids)


def with_template(source):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = source
    return tokenizer


@real("kimi-k2")
def test_a_result_has_the_id_that_the_template_writes_for_its_call(name):
    text = rendered_by(name, Chat([*ASK, *round_trip("weather", "now"), *round_trip("now")], tools=TOOLS))
    calls = re.findall(r"<\|tool_call_begin\|>(.*?)<", text)
    assert calls == ["functions.weather:0", "functions.now:1", "functions.now:0"]
    assert re.findall(r"Return of ([\w.:]+)", text) == [calls[1], calls[0], calls[2]]


@real("qwen3.5", "deepseek-v3.1", "gemma3", "mistral-small-3.2")
def test_only_the_leading_system_messages_are_merged(name):
    def conversation(leading, role):
        return [*leading, *ASK, say("assistant", "No."), say(role, "Be kind."), say("user", "Sure?")]

    given = conversation([say("system", "One."), say("developer", "Two.")], "developer")
    assert rendered_by(name, given) == rendered_by(
        name, conversation([say("system", "One.\n\nTwo.")], "user")
    )


@families()
@pytest.mark.parametrize(
    "between",
    [[], [say("assistant", "")], round_trip("now")[:1], [say("assistant", "I look."), *round_trip("now")]],
    ids=["no reply", "an empty reply", "a call with no result", "text and a call apart"],
)
def test_an_interrupted_turn_does_not_end_the_conversation(name, between):
    text = rendered_by(name, Chat([*ASK, *between, say("user", "Qagain")], tools=TOOLS))
    assert text.index("Oslo?") < text.index("Qagain")


@pytest.mark.parametrize(
    ("system", "kept"),
    [
        ([{"text": "x-anthropic-billing-header: cc_version=1;"}, {"text": "Hi"}], [say("system", "Hi")]),
        ("x-anthropic-billing-header: cc_version=2; cch=a;\r\nHi", [say("system", "Hi")]),
        ("x-anthropic-billing-header: cc_version=3;", []),
    ],
)
def test_a_billing_header_is_dropped(system, kept):
    assert rendered([say("system", system), *ASK]) == rendered([*kept, *ASK])


def test_an_unreadable_part_is_refused_only_in_the_open_question_and_logged_once(caplog):
    question = say("user", [AUDIO])
    for refused in ([question], [question, say("system", "Hi")]):
        with pytest.raises(InvalidRequestError, match="input_audio"):
            rendered(refused)
    with pytest.raises(InvalidRequestError, match="input_audio"):
        rendered(Chat([question, say("assistant", "It")], continue_final_message=True))
    with caplog.at_level(logging.INFO, "runner"):
        for carried in (
            [question, *ASK],
            [question, *round_trip("now")],
            [*ASK, *round_trip("now", result=[AUDIO])],
        ):
            assert "[audio left out: this model reads only text]" in rendered(carried)
    assert caplog.text.count("'audio'") == 1


def test_a_deferred_tool_is_defined_once_where_it_is_loaded_or_else_if_it_is_forced():
    deferred = tool("alarm")
    deferred["function"]["defer_loading"] = True
    references = [{"type": "tool_reference", "tool_name": name} for name in ("alarm", "alarm", "now")]
    history = [*ASK, *round_trip("now", result=references)]
    before, after = (rendered(Chat(messages, tools=[*TOOLS, deferred])) for messages in (ASK, history))
    assert (before.count("About alarm"), after.count("About alarm"), after.count("About now")) == (0, 1, 1)
    assert after.startswith(before)
    forced = Chat(ASK, tools=[*TOOLS, deferred], tool_choice={"function": {"name": "alarm"}})
    assert "About alarm" in rendered(forced)
    required = encoder_for(TINY).encode(Chat(ASK, tools=[*TOOLS, deferred], tool_choice="required"))
    assert list(required.reply_format.tools) == ["weather", "now"]


@pytest.mark.parametrize(
    ("accepted", "efforts"),
    [
        (
            ["low", "medium", "xhigh"],
            {"none": "low", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"},
        ),
        (["none", "high"], {"none": "none", "minimal": "high", "max": "high"}),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(accepted, efforts):
    check = (
        f"{{% if reasoning_effort and reasoning_effort not in {accepted} %}}{{{{ raise_exception('No') }}}}"
    )
    tokenizer = with_template(check + "{% endif %}{{ reasoning_effort }}:" + CHATML)
    given = {effort: rendered(Chat(ASK, reasoning_effort=effort), tokenizer) for effort in efforts}
    assert {effort: text.partition(":")[0] for effort, text in given.items()} == efforts


@real("granite3.3", "command-r7b")
def test_documents_give_the_templates_own_prompt(name):
    documents = [{"doc_id": "1", "text": "It rains."}]
    own = loaded(name)[0].apply_chat_template(
        ASK, tools=[], documents=documents, add_generation_prompt=True, tokenize=False
    )
    assert rendered_by(name, Chat(ASK, documents=documents)) == own
    assert "It rains." in own


def test_documents_that_the_template_does_not_read_are_logged(caplog):
    with caplog.at_level(logging.INFO, "runner"):
        assert rendered(Chat(ASK, documents=[{"text": "It rains."}])) == rendered(ASK)
    assert "does not read `documents`" in caplog.text


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "<fim_prefix>a<fim_suffix>z<fim_middle>"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "[SUFFIX]z[PREFIX]a"),
    ],
)
def test_an_infill_is_written_in_the_models_own_order(tokens, expected):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(tokens)
    assert rendered(Infill("a", "z"), tokenizer) == expected
