"""Families of models, each a chat template with its control tokens and replies in its manner.

Those in `INVENTED` are no real model's. The makers' own are read from the folder that CHAT_TEMPLATES names,
which holds `families.json` in the same shape and a `NAME.jinja` for each, and more templates in `newer`.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken

from runner import Chunk, Reply
from runner.text.prompt.encoder import PromptEncoder
from runner.text.reply.decoder import Decoder
from runner.text.reply.parser import ReplyParser
from tests.newer_families import NEWER
from tests.tiny import tiny_tokenizer

ASK = [{"role": "user", "content": "Rain in Oslo?"}]
OSLO = {"city": "Oslo", "days": 2}


def tool(name, required=(), strict=None, **properties):
    properties = {key: schema | {"description": key} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"About {name}", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


TOOLS = [tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"}), tool("now")]


def _family(calls, call, thought=("", ""), prompt="", answer="{{ m.content }}", **more):
    """In `calls`, EACH loops over the calls `c`, and PAIRS over one's keys `k` and values `v`, until END."""
    calls = calls.replace("EACH", "{% for c in cs %}{% set f = c.function %}").replace("END", "{% endfor %}")
    calls = calls.replace("PAIRS", "{% for k, v in f.arguments.items() %}").replace("NAME", "{{ f.name }}")
    calls = calls.replace("VALUE", "{{ v if v is string else v | tojson }}")
    calls = calls.replace("JSON", "{{ f.arguments | tojson }}").replace(
        "COMMA", "{{ ', ' if not loop.last else '' }}"
    )
    thinking = (
        f"{{% if m.reasoning_content %}}{thought[0]}{{{{ m.reasoning_content }}}}{thought[1]}{{% endif %}}"
    )
    template = (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + ':' }}"
        + (thinking if thought[1] else "")
        + answer
        + "{% if m.tool_calls %}{% set cs = m.tool_calls %}"
        + calls
        + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:" + prompt + "{% endif %}"
    )
    family = {"template": template, "ends": ["<|im_end|>"], "special": [], "call": call}
    return family | ({"thought": "Two and two.".join(thought) + "It is 4."} if thought[1] else {}) | more


INVENTED = {
    "list": _family(
        '⟦do⟧[EACH{"input": JSON, "tool": "NAME"}COMMAEND]⟦done⟧',
        '⟦do⟧[{"input": {"city": "Oslo", "days": 2}, "tool": "weather"}]⟦done⟧',
        thought=("((hmm))", "((so))"),
    ),
    "name_as_key": _family(
        'EACH<|act|>{"NAME": JSON}END',
        '<|act|>{"weather": {"city": "Oslo", "days": 2}}',
        thought=("<|mull|>\n", "\n<|say|>\n"),
        special=["<|act|>", "<|mull|>", "<|say|>"],
    ),
    "bare": _family(
        'EACH{"name": "NAME", "args": JSON}END', '{"name": "weather", "args": {"city": "Oslo", "days": 2}}'
    ),
    "numbered": _family(
        "EACH[RUN]{{ loop.index }}. NAME#{{ c.id }} JSON[/RUN]END",
        '[RUN]1. weather#a1b2c3d4e {"city": "Oslo", "days": 2}[/RUN]',
        added=["[RUN]", "[/RUN]"],
    ),
    "attributes": _family(
        '<calls>EACH<invoke name="NAME">PAIRS<arg key="{{ k }}" text="{{ (v is string) | tojson }}">'
        "VALUE</arg>END</invoke>END</calls>",
        '<calls><invoke name="weather"><arg key="city" text="true">Oslo</arg>'
        '<arg key="days" text="false">2</arg></invoke></calls>',
        thought=("<ponder>", "</ponder>"),
        prompt="<ponder>{% if no_think %}</ponder>{% endif %}",
        added=["<calls>", "</calls>", "<ponder>", "</ponder>"],
        options={"no_think": True},
        thought_options={"no_think": False},
    )
    | {"thought": "Two and two.</ponder>It is 4."},
    "elements": _family(
        "EACH<use:NAME>PAIRS<{{ k }}>VALUE</{{ k }}>END</use:NAME>END",
        "<use:weather><city>Oslo</city><days>2</days></use:weather>",
    ),
    "lines": _family(
        "EACH@@call NAME{{ '\\n' }}PAIRS- {{ k }}: VALUE{{ '\\n' }}END@@end{{ '\\n' }}END",
        "@@call weather\n- city: Oslo\n- days: 2\n@@end\n",
    ),
    "python": _family(
        "<|go|>[EACHNAME(PAIRS{{ k }}={{ v | tojson }}COMMAEND)COMMAEND]<|stop|>",
        "<|go|>[weather(city='Oslo', days=2)]<|stop|>",
        special=["<|go|>", "<|stop|>"],
    ),
    "own_quotes": _family(
        "EACH<|f|>NAME{{ '{' }}PAIRS{{ k }}:"
        "{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}COMMAEND}<|/f|>END",
        "<|f|>weather{city:<|q|>Oslo<|q|>, days:2}<|/f|>",
        special=["<|f|>", "<|/f|>", "<|q|>"],
    ),
    "verbatim_quotes": _family(
        "<|go|>[EACHNAME(PAIRS{{ k }}={% if v is string %}'{{ v }}'{% else %}{{ v }}{% endif %}"
        "COMMAEND)COMMAEND]<|stop|>",
        "<|go|>[weather(city='Oslo', days=2)]<|stop|>",
        special=["<|go|>", "<|stop|>"],
    ),
    "wrapped": _family(
        "EACH<do NAME>PAIRS<arg {{ k }}>"
        "{% if v is string and '&' in v %}[RAW]{{ v }}[/RAW]{% else %}VALUE{% endif %}</arg>END</do>END",
        "\nSo, my answer:\n<do weather><arg city>Oslo</arg><arg days>2</arg></do>",
        thought=("", "\nSo, my answer:\n"),
        prompt="Let me think.\n",
        special=["[RAW]", "[/RAW]"],
    ),
    "entities": _family(
        "EACH<do NAME>PAIRS<arg {{ k }}>{{ v | e if v is string else v | tojson }}</arg>END</do>END",
        "<do weather><arg city>Oslo</arg><arg days>2</arg></do>",
    ),
    "nested": _family(
        "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}<{{ k }}>{{ xml(x) }}</{{ k }}>END"
        "{% elif v is iterable and v is not string %}{% for x in v %}<li>{{ xml(x) }}</li>END"
        "{% else %}VALUE{% endif %}{% endmacro %}EACH<use:NAME>{{ xml(f.arguments) }}</use:NAME>END",
        "<use:weather><city>Oslo</city><days>2</days></use:weather>",
    ),
    "parts": _family(
        "<|calls|>EACH<|call|>NAME JSONEND",
        '<|calls|><|call|>weather {"city": "Oslo", "days": 2}',
        thought=("<|aside|>", "<|over|><|im_start|>assistant:"),
        answer="{% if m.role == 'assistant' and not m.tool_calls %}<|aloud|>{% endif %}{{ m.content }}",
        special=["<|aside|>", "<|over|>", "<|aloud|>", "<|calls|>", "<|call|>"],
    )
    | {"thought": "<|aside|>Two and two.<|over|><|im_start|>assistant:<|aloud|>It is 4."},
}


def _real():
    folder = Path(os.environ.get("CHAT_TEMPLATES") or "/nowhere")
    if not folder.is_dir():
        return {}
    older = json.loads((folder / "families.json").read_text())
    return _with_templates(older, folder) | _with_templates(NEWER, folder / "newer")


def _with_templates(table, folder):
    return {name: each | {"template": (folder / f"{name}.jinja").read_text()} for name, each in table.items()}


FAMILIES = INVENTED | _real()
_ABSENT = pytest.mark.skip(reason="CHAT_TEMPLATES names no folder of the makers' templates")


def families(key="template"):
    """Run a test for each family that has `key`."""
    names = [name for name, family in FAMILIES.items() if key in family]
    return pytest.mark.parametrize(
        "name", names + [pytest.param("real", marks=_ABSENT)] * (FAMILIES == INVENTED)
    )


def real(*names):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=() if n in FAMILIES else _ABSENT) for n in names]
    )


def tokenizer_for(family, *, plain=False):
    """A token for each byte and each control token. If `plain`, only those that end a reply are tokens."""
    tokenizer = tiny_tokenizer()
    special = family["ends"] + ([] if plain else family["special"])
    tokenizer.add_tokens(
        [AddedToken(text, special=True, normalized=False) for text in special], special_tokens=True
    )
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False) for text in family.get("added", []) if not plain]
    )
    tokenizer.bos_token, tokenizer.eos_token = family.get("bos", ""), family["ends"][0]
    tokenizer.chat_template = family["template"]
    if "default_template" in family:
        tokenizer.chat_template = {"default": family["default_template"], "tool_use": family["template"]}
    return tokenizer


def encoder_for(tokenizer, ends=()):
    ids = tokenizer.convert_tokens_to_ids(list(ends))
    return PromptEncoder(tokenizer, vocab_size=len(tokenizer), max_model_len=20_000, eos_token_ids=ids)


@cache
def loaded(name, plain=False):
    tokenizer = tokenizer_for(FAMILIES[name], plain=plain)
    return tokenizer, encoder_for(tokenizer, FAMILIES[name]["ends"])


def read(reply_format, pieces, stop=()):
    """The answer, the reasoning and the calls, as (name, arguments), of a reply that arrives in `pieces`."""
    parser = ReplyParser(reply_format, stop)
    parts = [*map(parser.feed, pieces), parser.feed("", last=True)]
    reply = Reply.from_chunks(
        Chunk(text=p.text, reasoning=p.reasoning, tool_calls=p.tool_calls) for p in parts
    )
    calls = reply.tool_calls
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    return reply.text, reply.reasoning, [(call.name, call.arguments) for call in calls]


def read_tokens(tokenizer, reply_format, tokens):
    """Like `read`, with the arguments decoded."""
    decoder = Decoder(tokenizer, context=(), markup=reply_format.markup)
    text, reasoning, calls = read(reply_format, [*map(decoder.push, tokens), decoder.flush()])
    return text, reasoning, [(name, json.loads(arguments)) for name, arguments in calls]
