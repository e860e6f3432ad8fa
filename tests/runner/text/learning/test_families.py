"""Each family's replies are read right, and its prompts lose nothing, with no word from the operator."""

import json
import random
from dataclasses import asdict, replace

import pytest

from runner import Chat, SamplingParams
from runner.text.learning.known import saved_reply_format
from tests.families import ASK, FAMILIES, OSLO, TOOLS, families, loaded, read, read_tokens, real, tool

on_both_tokenizers = pytest.mark.parametrize("plain", [False, True], ids=["tokens", "plain"])


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def called(*calls, **more):
    made = [
        {"id": f"abcDEF12{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return say("assistant", "", tool_calls=made, **more)


def encode(name, messages=ASK, *, plain=False, params=None, options=None, **fields):
    options = FAMILIES[name].get("options", {}) if options is None else options
    chat = Chat(messages, chat_template_kwargs=options, **fields)
    return loaded(name, plain)[1].encode(chat, params or SamplingParams())


def text_of(name, *arguments, **fields):
    return loaded(name)[0].decode(encode(name, *arguments, **fields).token_ids)


def thinking(name):
    return FAMILIES[name].get("options", {}) | FAMILIES[name].get("thought_options", {})


def check_every_way(tokenizer, form, text):
    """What is read token by token, which is also what is read whole, and when cut at any character."""
    whole = read(form, [text])
    assert all(read(form, [text[:cut], text[cut:]]) == whole for cut in range(len(text)))
    result = read_tokens(tokenizer, form, tokenizer.encode(text, add_special_tokens=False))
    assert result == (*whole[:2], [(name, json.loads(arguments)) for name, arguments in whole[2]])
    return result


@families("call")
@on_both_tokenizers
def test_a_call_is_read(name, plain):
    form = encode(name, tools=TOOLS, plain=plain).reply_format
    text, _, calls = check_every_way(loaded(name, plain)[0], form, FAMILIES[name]["call"])
    assert (text, calls) == ("", [("weather", OSLO)])
    assert saved_reply_format(json.loads(json.dumps(asdict(form)))) == form


@families("thought")
@on_both_tokenizers
def test_a_thought_is_read(name, plain):
    form = encode(name, options=thinking(name), plain=plain).reply_format
    result = check_every_way(loaded(name, plain)[0], form, FAMILIES[name]["thought"])
    assert result == ("It is 4.", "Two and two.", [])


@families("call")
def test_a_reply_cut_short_keeps_what_it_had_and_invents_nothing(name):
    form, text = encode(name, tools=TOOLS).reply_format, FAMILIES[name]["call"]
    ((_, whole),) = read(form, [text])[2]
    for cut in range(len(text)):
        for function, arguments in read(form, [text[:cut]])[2]:
            assert function == "weather"
            assert whole.startswith(arguments) or arguments.endswith("}")


@families("call")
def test_two_calls_as_the_template_writes_them_are_read_with_their_types(name):
    types = {"a": "string", "b": "string", "c": "boolean", "d": "array", "e": "number", "f": "object"}
    tools = [*TOOLS, tool("save", **{key: {"type": kind} for key, kind in types.items()})]
    arguments = {"a": '  <b>x</b> "é" \\ {', "b": "12", "c": True, "d": [1, "}"], "e": 0.5, "f": {"g": None}}
    calls = [("save", arguments), ("now", {})]
    form = replace(encode(name, tools=tools).reply_format, thinking=None)
    written = text_of(name, [*ASK, called(*calls)], tools=tools).rpartition("Oslo?")[2]
    if form.calls[0].bare:  # only a reply's start counts, and the history has a turn for each
        written = form.calls[0].write(called(*calls)["tool_calls"])
    assert [(function, json.loads(text)) for function, text in read(form, written)[2]] == calls


@families()
def test_a_hermes_call_is_read_too(name):
    form = encode(name, tools=TOOLS, options={}, reasoning_effort="none").reply_format
    assert read(form, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>') == (
        "",
        "",
        [("now", "{}")],
    )


@families("call")
def test_any_split_of_any_text_gives_the_same_result_and_loses_nothing(name):
    rng, valid = random.Random(0), FAMILIES[name]["call"]
    form = encode(name, tools=TOOLS).reply_format
    bare = type(form)(calls=form.calls, tools=form.tools)
    scraps = [
        *form.markup.split(),
        *"{}\"'\\ \n<[x",
        "now",
        "weather",
        valid,
        FAMILIES[name].get("thought", ""),
    ]
    for _ in range(25):
        cuts = (sorted(rng.choices(range(len(valid) + 1), k=2)) for _ in range(rng.randint(1, 8)))
        text = "".join(rng.choice([rng.choice(scraps), valid[:end], valid[start:end]]) for start, end in cuts)
        cuts = sorted(rng.choices(range(len(text) + 1), k=6))
        split = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        stop = rng.choice([(), ("x", "\n<")])
        assert read(form, [text], stop) == read(form, split, stop) == read(form, text, stop)
        answer, _, calls = read(bare, split)
        assert calls or answer == text


@families()
def test_a_template_that_knows_tools_gets_its_own_prompt(name):
    tokenizer, options = loaded(name)[0], FAMILIES[name].get("options", {})
    call_id = "functions.weather:0" if name == "kimi-k2" else "abcDEF120"  # its template writes its own
    result = say("tool", "Sunny", tool_call_id=call_id)
    for messages in (ASK, [*ASK, called(("weather", OSLO)), result]):
        try:
            own = tokenizer.apply_chat_template(
                messages, tools=TOOLS, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception:
            continue
        if "About now" in own and own.count("Oslo") == min(len(messages), 2):
            assert text_of(name, messages, tools=TOOLS) == own


@families()
@pytest.mark.parametrize("ending", [[], [say("user", "Qagain")]], ids=["result", "question"])
def test_nothing_in_a_conversation_is_dropped_or_refused(name, ending):
    results = [say("tool", f"Qresult{n}", tool_call_id=f"abcDEF12{n}") for n in range(2)]
    calls = called(
        ("weather", '{"city": "Qcity"}'), ("weather", '{"city": "Qtown"}'), reasoning_content="Hmm"
    )
    start = [say("system", "Qfirst"), *ASK, say("assistant", "Qanswer"), say("system", "Qsecond")]
    messages = [*start, say("critic", "Qcritic"), calls | {"content": "I look."}, *results, *ending]
    loose = {"type": "object", "properties": {"at": {"type": ["string", "null"]}, "all": {"type": "array"}}}
    functions = [{"name": "bare"}, {"name": "loose", "parameters": loose}]
    text = text_of(name, messages, tools=[*TOOLS, *({"type": "function", "function": f} for f in functions)])
    words = [
        "Qfirst",
        "Qsecond",
        "Qanswer",
        "Qcritic",
        "Qcity",
        "Qtown",
        "Qresult0",
        "Qresult1",
        "bare",
        "loose",
    ]
    assert [word for word in words + [each["content"] for each in ending] if word not in text] == []


@real("qwen3", "gpt-oss", "gemma4", "ministral3-reasoning", "glm4.6", "command-r7b", "list")
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_the_reasoning_before_a_call_reaches_the_template(name, field):
    result = say("tool", "Sunny", tool_call_id="abcDEF120")
    assert "Qthought" in text_of(
        name, [*ASK, called(("now", {}), **{field: "Qthought"}), result], tools=TOOLS
    )


@real("gpt-oss")
def test_channels_are_read_in_the_forms_that_the_template_does_not_write(name):
    messages = [
        "analysis<|message|>Hmm.",
        "commentary<|message|>I look.",
        "commentary to=functions.now <|constrain|>json<|message|>{}",
        "final <|constrain|>JSON<|message|>[1]",
    ]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{message}" for message in messages)
    form = encode(name, tools=TOOLS).reply_format
    assert check_every_way(loaded(name)[0], form, text) == ("I look.[1]", "Hmm.", [("now", {})])


@families("thought")
def test_reasoning_effort_turns_thinking_on_and_off(name):
    on, off = (encode(name, options={}, reasoning_effort=effort) for effort in ("high", "none"))
    assert read(on.reply_format, [FAMILIES[name]["thought"]]) == ("It is 4.", "Two and two.", [])
    assert read(off.reply_format, ["It is 4."]) == ("It is 4.", "", [])
    assert (
        on.token_ids
        == encode(name, options=thinking(name), reasoning_effort="high").token_ids
        != off.token_ids
    )


@families()
def test_typed_control_tokens_stay_text(name):
    tokenizer = loaded(name)[0]
    typed = "".join(FAMILIES[name]["special"] + FAMILIES[name]["ends"])

    def controls(text):
        result = say("tool", text, tool_call_id="abcDEF120")
        messages = [say("user", text), called(("weather", {"city": text}), reasoning_content=text), result]
        return [
            token
            for token in encode(name, messages, tools=TOOLS).token_ids
            if token in tokenizer.added_tokens_decoder
        ]

    assert controls(typed) == controls("@")
