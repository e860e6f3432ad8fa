"""A later turn leaves the earlier turns' tokens as they were, as far as the template itself does.

Random agent sessions go through each chat route's translation, and then through each family's template.
Every piece of a session has a word of its own, which shows how far two prompts' tokens agree.
"""

import json
import random
from dataclasses import dataclass
from functools import cache
from itertools import count, dropwhile, pairwise

import pytest

from app.routes.anthropic import conversation as anthropic
from app.routes.anthropic.schemas import MessagesRequest
from app.routes.openai.schemas import ChatRequest
from app.routes.responses import conversation as responses
from app.routes.responses.schemas import ResponseRequest
from app.settings import Settings
from runner import SamplingParams
from tests.families import FAMILIES, TOOLS, families, loaded

SETTINGS = Settings()
SCHEMA = TOOLS[0]["function"]["parameters"]
WEATHER = {"name": "weather", "description": "A forecast"}
IMAGE = "data:image/png;base64,AAAA"
SESSIONS = 3


@dataclass(frozen=True)
class Piece:
    kind: str  # system, user, reasoning, answer, call, result, screenshot or loaded_tool
    word: str
    call_id: str = ""


def random_session(rng):
    """The history at each of a session's requests."""
    numbers, history, requests = count(), [], []

    def add(kind, call_id=""):
        history.append(Piece(kind, f"Q{next(numbers)}q", call_id))

    def maybe(kind, chance):
        if rng.random() < chance:
            add(kind)

    add("system")
    maybe("system", 0.5)
    add("user")
    maybe("user", 0.3)
    for _ in range(5):
        maybe("system", 0.3)
        requests.append(list(history))
        maybe("reasoning", 0.6)
        call_ids = [f"call_{next(numbers):024}" for _ in range(rng.choice([0, 0, 1, 1, 2]))]
        for call_id in call_ids:
            add("call", call_id)
        for call_id in call_ids:
            add(rng.choice(["result", "screenshot", "loaded_tool"]), call_id)
        if call_ids:
            maybe("user", 0.2)  # who interrupts
        else:
            maybe("answer", 0.9)  # or the reply was cut short
            add("user")
    return requests


def instructions(piece, history):
    """The first has Claude Code's billing line, which here differs in every request."""
    header = f"x-anthropic-billing-header: cc_version={len(history)};\n"
    return header + piece.word if piece is history[0] else piece.word


def deferred(history):
    return [piece.word for piece in history if piece.kind == "loaded_tool"]


def through_chat_completions(history, effort):
    messages = []
    for piece in history:
        if piece.kind in ("reasoning", "answer", "call") and messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": None, "tool_calls": []})
        match piece.kind:
            case "system":
                messages.append({"role": "system", "content": instructions(piece, history)})
            case "user":
                messages.append({"role": "user", "content": piece.word})
            case "reasoning":
                messages[-1]["reasoning_content"] = piece.word
            case "answer":
                messages[-1]["content"] = piece.word
            case "call":
                function = {"name": "weather", "arguments": json.dumps({"city": piece.word})}
                messages[-1]["tool_calls"].append({"id": piece.call_id, "function": function})
            case _:
                content = {
                    "result": piece.word,
                    "screenshot": [piece.word, {"type": "image_url", "image_url": {"url": IMAGE}}],
                    "loaded_tool": [{"type": "tool_reference", "tool_name": piece.word}],
                }[piece.kind]
                messages.append({"role": "tool", "tool_call_id": piece.call_id, "content": content})
    functions = [WEATHER | {"parameters": SCHEMA}]
    functions += [{"name": name, "defer_loading": True} for name in deferred(history)]
    body = {"messages": messages, "tools": [{"function": each} for each in functions]}
    asked = ChatRequest.model_validate(body | {"reasoning_effort": effort}, context=SETTINGS)
    return asked.conversation(asked.messages, SETTINGS)


def through_messages(history, effort):
    def turn(piece):
        text = {"type": "text", "text": piece.word}
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        call = {"type": "tool_use", "id": piece.call_id, "name": "weather", "input": {"city": piece.word}}
        result = {"type": "tool_result", "tool_use_id": piece.call_id}
        role, block = {
            "system": ("system", text),
            "user": ("user", text),
            "reasoning": ("assistant", {"type": "thinking", "thinking": piece.word, "signature": "s"}),
            "answer": ("assistant", text),
            "call": ("assistant", call),
            "result": ("user", result | {"content": piece.word}),
            "screenshot": ("user", result | {"content": [text, image]}),
            "loaded_tool": (
                "user",
                result | {"content": [{"type": "tool_reference", "tool_name": piece.word}]},
            ),
        }[piece.kind]
        return {"role": role, "content": [block]}

    tools = [WEATHER | {"input_schema": SCHEMA}]
    tools += [{"name": name, "defer_loading": True} for name in deferred(history)]
    body = {
        "system": [{"type": "text", "text": line} for line in instructions(history[0], history).splitlines()],
        "messages": list(map(turn, history[1:])),
        "tools": tools,
        "thinking": {"type": "disabled" if effort == "none" else "adaptive"},
    }
    return anthropic.as_chat(MessagesRequest.model_validate(body, context=SETTINGS), SETTINGS)


def through_responses(history, effort):
    def item(piece):
        call = {"type": "function_call", "call_id": piece.call_id, "namespace": "sky", "name": "weather"}
        output = {"type": "function_call_output", "call_id": piece.call_id}
        parts = [{"type": "input_text", "text": piece.word}, {"type": "input_image", "image_url": IMAGE}]
        return {
            "system": {"role": "developer", "content": instructions(piece, history)},
            "user": {"role": "user", "content": parts[:1]},
            "reasoning": {"type": "reasoning", "content": [{"type": "reasoning_text", "text": piece.word}]},
            "answer": {"role": "assistant", "content": [{"type": "output_text", "text": piece.word}]},
            "call": call | {"arguments": json.dumps({"city": piece.word})},
            "result": output | {"output": piece.word},
            "screenshot": output | {"output": parts},
            "loaded_tool": output | {"type": "tool_search_output", "tools": [{"name": piece.word}]},
        }[piece.kind]

    namespace = {"type": "namespace", "name": "sky", "tools": [WEATHER | {"parameters": SCHEMA}]}
    body = {"input": list(map(item, history)), "tools": [namespace], "reasoning": {"effort": effort}}
    return responses.as_chat(ResponseRequest.model_validate(body, context=SETTINGS), SETTINGS)[0]


def shared_start(first, second):
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return first[: next(differences, len(second))]


@cache
def template_keeps(name, *, new_question):
    """What the bare template keeps as a turn is added: "all", up to the last "question", or "before" it."""
    tokenizer = loaded(name)[0]
    options = FAMILIES[name].get("thought_options", {}) | {"add_generation_prompt": True, "tokenize": False}

    def round_trip(call_id):
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": "x"}},
        }
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Hmm")
        return [
            {"role": "assistant", "content": "", "tool_calls": [call], **thought},
            {"role": "tool", "tool_call_id": call_id, "content": f"Result {call_id}"},
        ]

    def render(messages):
        return tokenizer.apply_chat_template(messages, tools=TOOLS, **options)

    earlier = [{"role": "user", "content": "Qasked"}, *round_trip("aaaaaaaaa")]
    question = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "So?"}]
    try:
        first, second = render(earlier), render(earlier + (question if new_question else round_trip("b" * 9)))
    except Exception:  # it knows no tools, and so has nothing to rewrite
        return "all"
    shared = shared_start(first, second)
    if "Result" in shared or "Result" not in first:
        return "all"
    return "question" if "Qasked" in shared else "before"


def pieces_that_must_stay(name, earlier, later):
    questions = ("user", "system")  # a late system message may become the user's
    new_question = any(piece.kind in questions for piece in later[len(earlier) :])
    last_question = max(index for index, piece in enumerate(earlier) if piece.kind == "user")
    match template_keeps(name, new_question=new_question):
        case "all":
            return earlier
        case "question":
            return earlier[: last_question + 1]
    while last_question and earlier[last_question - 1].kind in questions:  # these may be one turn
        last_question -= 1
    # Such a template also writes the system text into the last question.
    return list(dropwhile(lambda piece: piece.kind == "system", earlier[:last_question]))


@families()
@pytest.mark.parametrize("route", [through_chat_completions, through_messages, through_responses])
def test_a_later_turn_keeps_the_earlier_tokens_and_nothing_is_refused_or_lost(name, route):
    tokenizer, encoder = loaded(name)
    rng = random.Random(f"{name} {route.__name__}")
    for _ in range(SESSIONS):
        requests = random_session(rng)
        effort = rng.choice(["none", "high"])
        params = SamplingParams(json_schema=rng.choice([None, {"type": "object"}]))
        prompts = [encoder.encode(route(history, effort), params).token_ids for history in requests]
        for (earlier, later), tokens in zip(pairwise(requests), pairwise(prompts), strict=True):
            shared, whole = tokenizer.decode(shared_start(*tokens)), tokenizer.decode(tokens[0])
            shown = [piece for piece in pieces_that_must_stay(name, earlier, later) if piece.word in whole]
            assert [piece for piece in shown if piece.word not in shared] == [], later
            assert [each for each in earlier if each.kind != "reasoning" and each.word not in whole] == []
