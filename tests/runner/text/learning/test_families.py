"""Each family's replies are read right, and its prompts lose nothing, with no word from the operator."""

import json
import random
from dataclasses import asdict, replace

import pytest

from runner import Chat, SamplingParams
from runner.text.learning.known import saved_reply_format
from tests.families import ASK, FAMILIES, OSLO, TOOLS, families, loaded, read, read_tokens, real, tool

on_both_tokenizers = pytest.mark.parametrize("plain", [False, True], ids=["tokens", "plain"])
CITY = {"city": "Oslo"}
LINE = {"type": "object", "properties": {"at": {"type": "integer"}, "to": {"type": "string"}}}
LINES = {"type": "array", "items": LINE}
AWKWARD = ["a < b && c", "it's here", 'say "hi"', r"C:\new\it's", "one\ntwo", "f(a='x', b='y')", "'1'", ""]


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


def template_writes(name, calls, tools):
    """The format of a reply with no thought, and `calls` as the template renders them."""
    form = replace(encode(name, tools=tools).reply_format, thinking=None)
    if form.calls[0].bare or not loaded(name)[1].template.with_tools.abilities.calls:
        # Only a reply's start counts, and the history has a turn for each.
        return form, form.calls[0].write(called(*calls)["tool_calls"])
    return form, text_of(name, [*ASK, called(*calls)], tools=tools).rpartition("Oslo?")[2]


def read_calls(form, pieces):
    return [(function, json.loads(text)) for function, text in read(form, pieces)[2]]


def check_every_cut(form, text):
    """A call that is cut short is the start of the whole one, so it is JSON only if nothing is missing."""
    whole = read(form, [text])[2]
    kept = []
    for cut in range(len(text) + 1):
        answer, reasoning, calls = read(form, [text[:cut]])
        assert reasoning in text[:cut]
        assert calls or answer in text[:cut]
        assert [function for function, _ in calls] == [function for function, _ in whole[: len(calls)]]
        for (_, arguments), (_, all_arguments) in zip(calls, whole, strict=False):
            assert all_arguments.startswith(arguments), text[:cut]
        kept.append(calls)
    return kept


@families("call")
def test_a_reply_cut_short_keeps_what_it_had_and_invents_nothing(name):
    form, text = encode(name, tools=TOOLS).reply_format, FAMILIES[name]["call"]
    kept = check_every_cut(form, text)
    has_city_and_name = max(text.index("days") + len('days": 2'), text.index("weather") + len('weather"}'))
    assert all("Oslo" in calls[0][1] for calls in kept[has_city_and_name:])


@families("call")
def test_nested_and_awkward_values_that_are_cut_short_invent_nothing(name):
    tools = [tool("save", text={"type": "string"}, lines=LINES, count={"type": "integer"})]
    arguments = {"text": "a < b & f('c')", "lines": [{"at": 12, "to": "x"}, {"at": 3}], "count": 10}
    form, written = template_writes(name, [("save", arguments)], tools)
    assert read_calls(form, [written]) == [("save", arguments)]
    check_every_cut(form, written)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("attributes", '<calls><invoke name="weather"><arg key="city" text="true">Oslo</arg></invoke>', CITY),
        ("entities", "<do weather><arg city>Oslo</arg><arg days>2</arg>", OSLO),
        ("python", "<|go|>[weather(city='Oslo')", CITY),
        ("verbatim_quotes", "<|go|>[weather(city='Oslo')]", CITY),
    ],
)
def test_a_call_without_its_last_tags_is_whole_if_no_argument_can_follow(name, text, arguments):
    form = replace(encode(name, tools=TOOLS).reply_format, thinking=None)
    assert read_calls(form, text) == [("weather", arguments)]


@families("call")
def test_two_calls_as_the_template_writes_them_are_read_with_their_types(name):
    types = {"a": "string", "b": "string", "c": "boolean", "d": "array", "e": "number", "f": "object"}
    tools = [*TOOLS, tool("save", **{key: {"type": kind} for key, kind in types.items()})]
    arguments = {"a": '  <b>x</b> "é" \\ {', "b": "12", "c": True, "d": [1, "}"], "e": 0.5, "f": {"g": None}}
    if FAMILIES[name].get("drops_nulls"):
        arguments["f"] = {}
    calls = [("save", arguments), ("now", {})]
    form, written = template_writes(name, calls, tools)
    assert read_calls(form, written) == calls


@families("call")
def test_any_string_is_read_back_as_the_template_was_given_it(name):
    tools = [tool("note", title={"type": "string"}, count={"type": "integer"})]
    for title in AWKWARD:
        calls = [("note", {"title": title, "count": 2}), ("note", {"count": 2, "title": title})]
        form, written = template_writes(name, calls, tools)
        assert read_calls(form, [written]) == read_calls(form, written) == calls


@real("minicpm5", "wrapped", "entities")
def test_an_escaped_string_may_hold_the_markup_that_would_end_it(name):
    tools = [tool("note", title={"type": "string"})]
    calls = [("note", {"title": "</param></function> </arg></do> ]]> <![CDATA[ &lt;"})]
    form, written = template_writes(name, calls, tools)
    assert read_calls(form, [written]) == read_calls(form, written) == calls


@real("minimax-m3", "nested")
def test_nested_elements_get_their_types_from_the_schema(name):
    tree = {"type": "object", "properties": {"id": {"type": "string"}, "tree": {"$ref": "#/properties/tree"}}}
    names = {"type": "object", "additionalProperties": {"type": "string"}}
    grid = {"type": "array", "items": {"type": "array", "items": {"type": "string"}}}
    tools = [tool("save", tree=tree, names=names, grid=grid, lines=LINES, item={})]
    arguments = {
        "tree": {"tree": {"tree": {}, "id": "2"}, "id": "true"},
        "names": {"item": "1", "li": "2"},
        "grid": [["1", ""], []],
        "lines": [{"at": 1, "to": "2"}],
        "item": [[1], {"a": False}],
    }
    form, written = template_writes(name, [("save", arguments)], tools)
    assert read_calls(form, [written]) == read_calls(form, written) == [("save", arguments)]


@real("qwen3.5", "qwen3", "glm4.7-flash", "apriel1.6", "minimax-m3", "attributes", "list", "parts")
def test_a_call_that_ends_a_thought_is_made_and_one_that_is_mentioned_is_not(name):
    tokenizer, form = loaded(name)[0], encode(name, options=thinking(name), tools=TOOLS).reply_format
    opener, ending = "" if form.thinking.opened else form.thinking.opener, form.thinking.ending
    call, other = (
        form.calls[0].write(called(each)["tool_calls"]) for each in (("weather", OSLO), ("now", {}))
    )
    half = call[: call.index("Oslo")]
    made = [("weather", OSLO)]
    cases = {
        f"I should read it.\n{call}": ("", "I should read it.", made),
        f"I should read it.\n{call}{form.thinking.closer}": ("", "I should read it.", made),
        f"Not {other} but:{call}\n": ("", f"Not {other} but:", made),
        f"Both.{call}\n{other}": ("", "Both.", [*made, ("now", {})]),
        f"Not {other}{ending}{call}": ("", f"Not {other}", made),
        f"I could {call}{ending}It is 4.": ("It is 4.", f"I could {call}", []),
        f"I could {half}{ending}It is 4.": ("It is 4.", f"I could {half}".rstrip(), []),
        f"I could {call} or": ("", f"I could {call} or", []),
        f"I could {half}": ("", f"I could {half}".rstrip(), []),
    }
    for text, expected in cases.items():
        assert check_every_way(tokenizer, form, opener + text) == expected


@families("thought")
def test_a_closing_mark_alone_declines_the_thought(name):
    form = encode(name, options=thinking(name)).reply_format
    answer = "".join(form.answer_openers[:1]) + "It is 4."
    assert check_every_way(loaded(name)[0], form, form.thinking.ending + answer) == ("It is 4.", "", [])


@real("solar-open")
def test_a_header_between_any_two_parts_is_passed_over(name):
    parts = ["<|think|>Hmm.", "<|content|>I look.", FAMILIES[name]["call"]]
    form = encode(name, tools=TOOLS).reply_format
    result = check_every_way(loaded(name)[0], form, "<|end|><|begin|>assistant".join(parts))
    assert result == ("I look.", "Hmm.", [("weather", OSLO)])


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
