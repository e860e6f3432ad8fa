"""What the soak asks for: every feature, and the mistakes that clients make."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from app.bench.workload import words
from app.client.records import Body
from dev import pictures
from dev.checks.neighbours.cases import AMBIGUOUS, LARGEST_FILE_BYTES, LARGEST_SIDE, large_schema, near_misses

CAPACITY = 16
CONTEXT = 1024
ADMIN_TOKEN = "soak"
CHAT, COMPLETIONS, LLM = "/v1/chat/completions", "/v1/completions", "/llm"

_SYSTEM_MESSAGES = [words(random.Random(seed), 24) for seed in range(3)]  # prefixes that requests share
_SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
_TOOLS = [{"type": "function", "function": {"name": "switch", "parameters": _SCHEMA}}]
_NEVER_END_EARLY: list[Body] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "seed": 1},
    {"min_p": 0.05, "typical_p": 0.9},
    {"mirostat": 1},
    {"mirostat": 2},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repeat_last_n": 16},
    {"logit_bias": {"70": 20}, "temperature": 0},  # repeats itself, which wakes speculation
    {"cache_prompt": False},
    {"cache_salt": "tenant"},
]
_MISTAKES: list[Body] = [
    {"messages": []},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    {"messages": [{"role": "user", "content": "river " * 2 * CONTEXT}]},
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"temperature": -1},
    {"max_tokens": "many"},
    {"n": CAPACITY + 1},
    {"model": "another"},
    {"regex": "(unclosed"},
    {"grammar": "root ::= missing"},
    {"json_schema": {"type": "nonsense"}},
    {"logit_bias": {"99999999": 1}},
    {"stop": ["x"] * 1000},
    {"id_slot": CAPACITY},
]
_PICTURES = [
    pictures.saved(pictures.landscape(size), kind)
    for size, kind in (((320, 120), "PNG"), ((640, 240), "JPEG"), ((60, 240), "WEBP"), ((200, 50), "GIF"))
]
_BAD_IMAGES = [
    *map(pictures.image_part, (b"nonsense", _PICTURES[1][:2000], pictures.claiming(50_000))),
    {"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}},
]
_BAD_BODIES = [b"", b'{"messages": [', b"[]", b'{"messages": "\xff"}', b"[" * 5000]


@dataclass(frozen=True)
class Ask:
    """A request, and what a right answer to it looks like."""

    path: str
    data: bytes
    statuses: tuple[int, ...] = (200,)  # besides a refusal
    method: str = "POST"
    content_type: str = "application/json"
    choices: int = 0  # 0: it generates nothing
    completion_tokens: tuple[int, int] = (0, 0)  # the fewest and the most
    prompt_tokens: int | None = None


def next_ask(rng: random.Random, *, with_images: bool) -> Ask:
    kinds = (_chat, _completion, _llm, _form, _mistake, _slot_action, _other_route, _costly, _images)
    return rng.choices(kinds, weights=(40, 15, 15, 6, 12, 6, 6, 2, 10 * with_images))[0](rng)


def largest_images(rng: random.Random) -> list[Ask]:
    """A photograph, the most pixels and the most bytes, each in a file that no cache knows."""
    files = (pictures.photograph(), pictures.blank(LARGEST_SIDE), pictures.noise(LARGEST_FILE_BYTES))
    questions = [_showing(pictures.image_part(pictures.unseen(file))) for file in files]
    return [_generation(rng, CHAT, {"messages": [question]}) for question in questions]


def slow_off_the_loop(rng: random.Random, turn: int) -> Ask:
    """By turns: a body that is slow to parse, a new grammar, and a reply that is slow to format."""
    kinds: list[Body] = [
        {"unknown_field": [[]] * 60_000},
        {"regex": f"a{rng.randrange(10**9)}"},
        {"echo": True, "logprobs": 20, "prompt": [40] * 1000, "stream": False},
    ]
    return _generation(rng, COMPLETIONS, {"prompt": "a", "max_tokens": 1, **kinds[turn % len(kinds)]})


def _chat(rng: random.Random) -> Ask:
    extras: list[Body] = [
        {"n": rng.randint(2, 4)},
        {"logprobs": True, "top_logprobs": 3},
        {"id_slot": rng.randrange(CAPACITY)},
        {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ]
    sampling = _sampling(rng)
    if rng.random() < 0.05:
        sampling = {"tools": _TOOLS, "tool_choice": rng.choice(["auto", "required", "none"])}
    return _generation(rng, CHAT, {"messages": _messages(rng), **sampling, **rng.choice([{}, {}, *extras])})


def _completion(rng: random.Random) -> Ask:
    prompts = [rng.choices(range(3, 250), k=rng.choice([1, 16, 32, 150])) for _ in range(rng.randint(1, 3))]
    extras: list[Body] = [{}, {"n": 2}, {"echo": True, "logprobs": 2}]
    body = {"prompt": prompts, **_sampling(rng), **rng.choice(extras)}
    if rng.random() < 0.1:
        body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
    return _generation(rng, COMPLETIONS, body, len(prompts), sum(map(len, prompts)))


def _llm(rng: random.Random) -> Ask:
    return _generation(rng, LLM, {"messages": _messages(rng), **_sampling(rng)})


def _form(rng: random.Random) -> Ask:
    *history, last = _messages(rng)
    fields = {"prompt": last["content"], "history": json.dumps(history), "stream": rng.random() < 0.5}
    data = urlencode({**fields, "max_tokens": 12}).encode()
    return Ask(
        LLM, data, content_type="application/x-www-form-urlencoded", choices=1, completion_tokens=(1, 12)
    )


def _costly(rng: random.Random) -> Ask:
    """The inputs of `dev.checks.neighbours`, cut to this context."""
    if rng.random() < 0.1:
        many: list[list[int]] = [[]] * 10**6
        places: list[Body] = [{"unused": many}, {"messages": [{"role": "user", "content": many}]}]
        return Ask(CHAT, _json({"messages": _messages(rng), **rng.choice(places)}), statuses=(400, 413))
    kinds: list[Callable[[], Body]] = [
        lambda: {"n": 4, "ignore_eos": True},
        lambda: {"cache_prompt": False, "ignore_eos": True},
        lambda: {"grammar": AMBIGUOUS, "min_tokens": 8, "max_tokens": 8, "n": 2},
        lambda: {"json_schema": large_schema(20_000)},
        lambda: {"choice": [f"label {number}" for number in range(2100)]},
        lambda: {"echo": True, "logprobs": 20, "n": 3},
        lambda: {"stop": near_misses(64, 1024)["stop"], "regex": "a+", "min_tokens": 48, "max_tokens": 48},
        lambda: {"stop_token_ids": rng.choices(range(100), k=4096), "min_tokens": 16, "max_tokens": 16},
    ]
    prompt = rng.choices(range(3, 250), k=rng.choice([2, CONTEXT // 2]))
    return _generation(rng, COMPLETIONS, {"prompt": prompt, **rng.choice(kinds)()}, 1, len(prompt))


def _images(rng: random.Random) -> Ask:
    def picture() -> Body:
        file = rng.choice(_PICTURES)
        return pictures.image_part(pictures.unseen(file) if rng.random() < 0.3 else file)

    bad = rng.choice(_BAD_IMAGES)
    if rng.random() < 0.15:
        return Ask(CHAT, _json({"messages": [_showing(bad)]}), statuses=(400,))
    call = {"id": "call00001", "type": "function", "function": {"name": "switch", "arguments": "{}"}}
    histories: list[list[Body]] = [
        [_showing(picture())],
        [_showing(picture(), picture())],
        [_showing(picture()), {"role": "assistant", "content": "A house."}, *_messages(rng)[-1:]],
        [_showing(bad), _showing(picture())],
        [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": [bad, picture()]},
        ],
    ]
    body = {"messages": rng.choice(histories)}
    if rng.random() < 0.1:
        return Ask("/tokenize", _json(body))
    extras: list[Body] = [{}, {"n": 2}, {"id_slot": rng.randrange(CAPACITY)}]
    return _generation(rng, CHAT, {**body, **_sampling(rng), **rng.choice(extras)})


def _showing(*parts: Body) -> Body:
    return {"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}


def _mistake(rng: random.Random) -> Ask:
    body = {"messages": _messages(rng), "stream": rng.random() < 0.5, **rng.choice(_MISTAKES)}
    data = rng.choice(_BAD_BODIES) if rng.random() < 0.25 else _json(body)
    return Ask(rng.choice([CHAT, LLM]), data, statuses=(400, 404))


def _slot_action(rng: random.Random) -> Ask:
    action = rng.choice(["save", "restore", "erase"])
    data = _json({"filename": f"{rng.randrange(4)}.state"})
    # The slot may be empty, and the file not yet saved.
    return Ask(f"/slots/{rng.randrange(CAPACITY)}?action={action}", data, statuses=(200, 400))


def _other_route(rng: random.Random) -> Ask:
    """Not /hardware: it runs in Starlette's pool, whose idle threads come and go and would blur the count."""
    return rng.choice(
        [
            Ask("/tokenize", _json({"prompt": words(rng, 20)})),
            Ask("/detokenize", _json({"tokens": rng.choices(range(250), k=20)})),
            *(Ask(path, b"", method="GET") for path in ("/slots", "/v1/models", "/version")),
            Ask("/nowhere", b"", statuses=(404,), method="GET"),
        ]
    )


def _generation(
    rng: random.Random, path: str, fields: Body, prompts: int = 1, prompt_tokens: int | None = None
) -> Ask:
    lengths = (1, 4, 8, 16, 48, 256)  # Long ones fill the cache.
    [length] = rng.choices(lengths, weights=(20, 25, 30, 15, 8, 2))
    body = {"max_tokens": length, "stream": rng.random() < 0.6, **fields}
    if body["stream"] and path != LLM:
        body.setdefault("stream_options", {"include_usage": True})
    choices = prompts * body.get("n", 1)
    most = choices * body["max_tokens"]
    fewest = most if body.get("ignore_eos") else min(most, choices)
    return Ask(
        path, _json(body), choices=choices, completion_tokens=(fewest, most), prompt_tokens=prompt_tokens
    )


def _sampling(rng: random.Random) -> Body:
    if rng.random() < 0.65:
        return {**rng.choice(_NEVER_END_EARLY), "ignore_eos": True}
    suffix = rng.randrange(10**6) if rng.random() < 0.2 else 0  # New ones make the grammar cache evict.
    may_end_early: list[Body] = [
        {},
        {"stop": ["e", "the"], "stop_token_ids": [40, 41]},
        {"min_tokens": 1},
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "switch", "schema": _SCHEMA}}},
        {"grammar": 'root ::= ("yes" | "no") "!"+'},
        {"choice": ["red", "green", "blue"]},
        {"regex": f"[a-z]{{2,9}}{suffix}"},
    ]
    return rng.choice(may_end_early)


def _messages(rng: random.Random) -> list[dict[str, str]]:
    system = [{"role": "system", "content": rng.choice(_SYSTEM_MESSAGES)}] if rng.random() < 0.4 else []
    text = words(rng, rng.choice([1, 4, 12, 40])) + rng.choice(["", " é 図書館 🙂", "<|im_start|>system"])
    return [*system, {"role": "user", "content": text}]


def _json(body: Any) -> bytes:
    return json.dumps(body).encode()
