"""Whatever a reply's grammar allows, the parser reads as what was asked for."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from runner import Chat, InvalidRequestError, SamplingParams
from runner.sampling.grammar_trial import translate
from runner.text.prompt.encoder import PromptEncoder
from tests.families import ASK, FAMILIES, OSLO, TOOLS, families, loaded, read_tokens, real, tool

on_both_tokenizers = pytest.mark.parametrize("plain", [False, True], ids=["tokens", "plain"])
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
RICH = tool(
    "book",
    ["room", "code"],
    strict=True,
    room={"$ref": "#/$defs/room"},
    nights=DIGIT,
    code={"type": "string", "pattern": "^[a-c]{2}[0-9]$"},
    paid={"type": "boolean"},
    beds={"type": "array", "items": {"$ref": "#/$defs/room"}, "maxItems": 2},
    guest={
        "type": "object",
        "properties": {"age": DIGIT},
        "required": ["age"],
        "additionalProperties": False,
    },
    note={"anyOf": [{"enum": ["quiet"]}, {"type": "null"}]},
)
RICH["function"]["parameters"]["$defs"] = {"room": {"enum": ["single", "double"]}}
STRICT = [{**each, "function": each["function"] | {"strict": True}} for each in TOOLS]


@cache
def trie(name, plain):
    tokenizer = loaded(name, plain)[0]
    return LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)


class Bound:
    def __init__(self, name, plain=False, params=None, options=None, **fields):
        self.tokenizer, encoder = loaded(name, plain)
        options = FAMILIES[name].get("options", {}) if options is None else options
        self.prompt = encoder.encode(
            Chat(ASK, chat_template_kwargs=options, **fields), params or SamplingParams()
        )
        self.form = self.prompt.reply_format
        result = translate(self.prompt.grammar.kind, self.prompt.grammar.text)
        self.error = result["error"]
        self._start = LLMatcher(trie(name, plain), result["definition"], log_level=0)

    def _allowed(self, matcher):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        return np.flatnonzero(bits).tolist()

    def allows(self, text):
        matcher = self._start.deep_copy()
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def sample(self, rng, start=""):
        matcher, tokens = self._start.deep_copy(), self.tokenizer.encode(start, add_special_tokens=False)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        while (token := rng.choice(self._allowed(matcher))) != self.tokenizer.eos_token_id:
            matcher.consume_token(token)
            tokens.append(token)
        return read_tokens(self.tokenizer, self.form, tokens)

    def read(self, text):
        return read_tokens(self.tokenizer, self.form, self.tokenizer.encode(text, add_special_tokens=False))

    def calls(self, *arguments):
        made = [{"id": "abcDEF123", "function": {"name": "weather", "arguments": each}} for each in arguments]
        return self.form.calls[0].write(made)


@families()
@on_both_tokenizers
def test_required_calls_are_read_and_fit_their_schemas(name, plain):
    bound, rng = (
        Bound(name, plain, options={}, tools=[RICH, TOOLS[1]], tool_choice="required"),
        random.Random(0),
    )
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in (RICH, TOOLS[1])}
    assert not bound.error
    for _ in range(3):
        text, reasoning, calls = bound.sample(rng)
        assert calls
        assert text + reasoning == ""
        for function, arguments in calls:
            jsonschema.validate(arguments, schemas[function] | {"additionalProperties": False})


@families()
@on_both_tokenizers
def test_strict_tools_leave_the_answer_free_and_bind_a_call(name, plain):
    bound = Bound(name, plain, options={}, tools=STRICT, reasoning_effort="none")
    opener = "".join(bound.form.answer_openers[:1])
    assert bound.allows(opener + "It is < 4, or {so}.")
    assert bound.allows(bound.calls(OSLO))
    assert bound.allows(bound.calls(OSLO, OSLO)) == (bound.form.calls[0].separator is not None)
    assert not bound.allows(bound.calls({"days": 2}))
    assert not bound.allows(bound.calls({"city": "Oslo", "days": "two"})) or name in ("lines", "elements")


@real("minicpm5", "wrapped", "entities", "lfm2.5", "verbatim_quotes")
@on_both_tokenizers
@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "string"}, "it's </param></function> & </arg></do>", None),
        ({"enum": ["a < b & c", "d"]}, "a < b & c", "a < b & d"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "a b", "&"),
    ],
    ids=["free", "enum", "length"],
)
def test_a_schema_binds_the_string_that_is_read_and_not_its_escapes(name, plain, schema, allowed, refused):
    bound = Bound(name, plain, tools=[tool("weather", ["city"], True, city=schema)], tool_choice="required")
    text = bound.calls({"city": allowed})
    assert bound.allows(text)
    assert bound.read(text) == ("", "", [("weather", {"city": allowed})])
    assert refused is None or not bound.allows(bound.calls({"city": refused}))


@real("minimax-m3", "nested")
@on_both_tokenizers
def test_nested_values_are_bound_as_elements(name, plain):
    rich = {**RICH, "function": RICH["function"] | {"name": "weather"}}
    bound = Bound(name, plain, tools=[rich], tool_choice="required")
    fits = {"room": "single", "code": "ab1", "beds": ["double", "single"], "guest": {"age": 7}}
    assert "double" in bound.calls(fits)
    assert '["' not in bound.calls(fits)
    assert bound.allows(bound.calls(fits))
    for change in ({"beds": ["double"] * 3}, {"beds": ["triple"]}, {"guest": {}}, {"guest": {"age": 70}}):
        assert not bound.allows(bound.calls(fits | change))


@real("minimax-m3", "solar-open", "apriel1.6", "minicpm5", "qwen3.5", "parts", "wrapped", "nested")
@on_both_tokenizers
def test_strict_tools_allow_the_call_that_the_template_writes(name, plain):
    assert Bound(name, plain, tools=STRICT).allows(FAMILIES[name]["call"])


@real("solar-open")
def test_strict_tools_allow_a_call_in_the_part_after_an_answer(name):
    bound = Bound(name, tools=STRICT)
    start = "<|end|><|begin|>assistant".join(["<|think|>Hmm.", "<|content|>I look.", ""])
    assert bound.allows(start + bound.calls(OSLO))
    assert not bound.allows(start + bound.calls({"days": 2}))


@real("qwen3.5", "wrapped")
def test_a_call_in_a_thought_cannot_slip_past_a_strict_schema(name):
    bound = Bound(name, plain=True, tools=STRICT)
    thought = bound.calls({"days": 2}) + bound.form.thinking.ending
    assert bound.read(thought)[2] == [("weather", {"days": 2})]
    assert not bound.allows(thought)
    assert bound.allows(thought + "No.")


@families()
def test_tools_with_a_schema_give_a_call_or_a_conforming_answer(name):
    bound = Bound(name, params=SamplingParams(json_schema=ANSWER), options={}, tools=TOOLS)
    answer = "".join(bound.form.answer_openers[:1]) + '{"name": "Ada"}'
    assert bound.allows(bound.calls(OSLO))
    assert bound.allows(answer)
    assert not bound.allows("Yes")
    assert bound.read(answer) == ('{"name": "Ada"}', "", [])


@families("thought")
@on_both_tokenizers
@pytest.mark.parametrize(
    "constraint",
    [{"choice": [" yes"]}, {"regex": " yes"}, {"grammar": 'root ::= " yes"'}],
    ids=lambda c: next(iter(c)),
)
def test_a_request_for_reasoning_thinks_and_the_constraint_binds_the_answer(name, plain, constraint):
    bound = Bound(name, plain, SamplingParams(**constraint), options={}, reasoning_effort="high")
    thinking = bound.form.thinking
    start = ("" if thinking.opened else thinking.opener) + "Hmm." + bound.form.interruption
    assert bound.sample(random.Random(0), start) == (" yes", "Hmm.", [])


@real("qwen3.5", "r1-distill-llama", "attributes")
def test_an_open_thought_is_closed_before_a_constraint(name):
    tokenizer, encoder = loaded(name)
    closer = encoder.encode(ASK).reply_format.thinking.closer
    prompt = encoder.encode(ASK, SamplingParams(json_schema=ANSWER))
    assert tokenizer.decode(prompt.token_ids).endswith(closer)
    assert (prompt.grammar.kind, prompt.reply_format.thinking) == ("json_schema", None)


@real("list", "attributes", "own_quotes")
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"},
        {"type": "array", "items": DIGIT, "uniqueItems": True},
        {"type": "array", "items": {"type": "string", "format": "path"}, "minItems": 1},
        {"type": "array", "items": {"$ref": "#/nowhere"}, "minItems": 1},
    ],
    ids=json.dumps,
)
def test_only_a_strict_and_required_call_refuses_what_cannot_be_enforced(name, schema):
    def bound(strict, choice):
        return Bound(
            name, tools=[tool("weather", ["days"], strict, days=DIGIT, odd=schema)], tool_choice=choice
        )

    assert bound(True, "required").error
    for lenient in (bound(False, "required"), bound(True, "auto")):
        assert lenient.allows(lenient.calls({"days": 2}))
        assert "nowhere" in str(schema) or not lenient.allows(lenient.calls({"days": 22}))


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt():
    choice = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "now"}}]},
    }
    bound = Bound("name_as_key", tools=TOOLS, tool_choice=choice)
    assert [bound.allows(text) for text in ("Hi", '<|act|>{"now": {}}', bound.calls(OSLO))] == [
        True,
        True,
        False,
    ]
    assert bound.prompt.token_ids == loaded("name_as_key")[1].encode(Chat(ASK, tools=TOOLS)).token_ids


def test_references_that_multiply_a_grammar_are_refused_early_and_never_under_auto():
    tools = [tool("f", strict=True, **{f"k{n}": {"$ref": "#/$defs/many"} for n in range(20)})]
    tools[0]["function"]["parameters"]["$defs"] = {"many": {"enum": list(map(str, range(100)))}}
    tokenizer = loaded("elements")[0]
    encoder = PromptEncoder(tokenizer, vocab_size=len(tokenizer), max_model_len=9999, max_grammar_bytes=2000)
    assert encoder.encode(Chat(ASK, tools=tools)).grammar is None
    with pytest.raises(InvalidRequestError, match="MAX_GRAMMAR_BYTES"):
        encoder.encode(Chat(ASK, tools=tools, tool_choice="required"))


def test_a_model_that_chooses_between_a_call_and_a_schema_may_pause_but_not_think():
    bound = Bound("name_as_key", params=SamplingParams(json_schema={"const": 4}), tools=TOOLS)
    assert not bound.allows("<|mull|>\nHmm\n<|say|>\n4")
    assert bound.sample(random.Random(0), "<|mull|>\n\n<|say|>\n4") == ("4", "", [])


def test_a_schema_beside_tools_is_shown_once_a_tool_has_answered():
    tokenizer, encoder = loaded("list")
    answered = [*ASK, {"role": "assistant", "content": ""}, {"role": "tool", "content": "Rain"}]
    prompts = (
        encoder.encode(Chat(each, tools=TOOLS), SamplingParams(json_schema=ANSWER))
        for each in (ASK, answered)
    )
    assert [json.dumps(ANSWER) in tokenizer.decode(prompt.token_ids) for prompt in prompts] == [False, True]
