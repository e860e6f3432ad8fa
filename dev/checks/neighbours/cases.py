"""Costly requests, and the largest that each limit allows. Each can be made ten times as large."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from app.client.records import Body
from app.settings import Settings
from dev import pictures

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT = 8192
AMBIGUOUS = 'root ::= text "\\n"\ntext ::= text text | word\nword ::= [a-zA-Z ,.]'

_LIMITS = {name: field.default for name, field in Settings.model_fields.items()}
LARGEST_SIDE = math.isqrt(_LIMITS["max_image_pixels"])
LARGEST_FILE_BYTES = Settings.model_validate({}).max_image_bytes * 3 // 4  # before base64
_HELLO = [{"role": "user", "content": "Hello"}]
_serial = count()


@dataclass(frozen=True)
class Case:
    """`bodies(1)` are sent together, and `bodies(10)` are ten times the input."""

    name: str
    bodies: Callable[[int], list[Body]]
    path: str = COMPLETIONS
    leave_after: float | None = None  # seconds
    model: Literal["text", "padded", "seeing"] = "text"  # the kind that it is aimed at


def tokens(length: int) -> list[int]:
    """A prompt that nothing has cached, in ids that any vocabulary has."""
    return random.Random(next(_serial)).choices(range(3, 250), k=length)


def completion(prompt: int = 8, reply: int = 200, **fields: Any) -> Body:
    return {"prompt": tokens(prompt), "max_tokens": reply, "ignore_eos": True, **fields}


def chat(reply: int = 16, **fields: Any) -> Body:
    return {"messages": _HELLO, "max_tokens": reply, "ignore_eos": True, **fields}


def large_schema(size: int) -> Body:
    """Of about `size` bytes, and never the same twice."""
    salt = next(_serial)
    names = [f"field_{salt:06}_{number:06}" for number in range(size // 84)]
    properties = {name: {"type": "string", "maxLength": 40} for name in names}
    return {"type": "object", "properties": properties, "required": names}


def near_misses(strings: int, length: int) -> Body:
    """The reply is one letter again and again, and each stop string is that letter until its end."""
    stops = ["a" * (length - 4) + f"{number:04}" for number in range(strings)]
    return {"regex": "a+", "min_tokens": 1400, "stop": stops, "max_tokens": 1500, "prompt": tokens(8)}


def showing(files: Iterable[bytes]) -> Body:
    """A question about pictures that no cache has seen."""
    parts = [pictures.image_part(pictures.unseen(file)) for file in files]
    return chat(messages=[{"role": "user", "content": [*parts, "What is this?"]}])


def _image_case(name: str, bodies: Callable[[int], list[Body]], path: str = CHAT) -> Case:
    return Case(name, bodies, path, model="seeing")


def _square(scale: int) -> bytes:
    if scale == 1:
        return pictures.blank(LARGEST_SIDE)
    return pictures.claiming(math.isqrt(LARGEST_SIDE**2 * scale))


def _heavy_files(scale: int) -> Body:
    """Twice the limit is refused as ten times would be, and spares this process the memory."""
    return showing([pictures.noise(LARGEST_FILE_BYTES)] * min(scale, 2))


def _text_as_image(scale: int) -> Body:
    return chat(unused={"data": "a" * min(scale, 2) * LARGEST_FILE_BYTES})


def _nested(depth: int) -> Any:
    return [_nested(depth - 1)] if depth else 0


def _tools(number: int) -> list[Body]:
    return [{"type": "function", "function": {"name": f"t{next(_serial)}"}} for _ in range(number)]


def _listed(scale: int) -> range:
    return range(1000, 1000 + _LIMITS["max_listed_tokens"] * scale)


COSTLY = [
    Case("Padded model: 4,000 tokens, n=4", lambda x: [completion(4000 * x, 16, n=4)], model="padded"),
    Case("Ambiguous grammar", lambda x: [completion(8, 80 * x, grammar=AMBIGUOUS, min_tokens=80 * x)]),
    Case(
        "Ambiguous grammar, n=16",
        lambda x: [completion(8, 80 * x, grammar=AMBIGUOUS, min_tokens=80 * x, n=16)],
    ),
    Case(
        "30 schemas of 246 KB, each left",
        lambda x: [chat(json_schema=large_schema(246_000 * x)) for _ in range(30)],
        CHAT,
        leave_after=0.1,
    ),
    Case(
        "echo of 8,000 tokens, logprobs=20, n=30",
        lambda x: [completion(8000 * x, 1, echo=True, logprobs=20, stream=True, n=30)],
    ),
    Case(
        "A million text parts",
        lambda x: [chat(messages=[{"role": "user", "content": ["a"] * 10**6 * x}])],
        CHAT,
    ),
    Case("A million empty lists", lambda x: [chat(unused=[[]] * 10**6 * x)], CHAT),
    Case("64 stop strings, nearly matched", lambda x: [near_misses(64 * x, 1024)]),
    Case(
        "4,096 stop ids with min_tokens",
        lambda x: [completion(8, 800, stop_token_ids=list(_listed(x)), min_tokens=800)],
    ),
    Case("Four prompts of 3,000", lambda x: [completion(3000 * x, 1) for _ in range(4)]),
    Case(
        "Four with cache_prompt off", lambda x: [completion(500 * x, 8, cache_prompt=False) for _ in range(4)]
    ),
]
LARGEST = [
    Case("MAX_MODEL_LEN", lambda x: [completion((CONTEXT - 64) * x, 64, repetition_penalty=1.1)]),
    Case(
        "MAX_BODY_BYTES",
        lambda x: [chat(messages=[{"role": "user", "content": "ab " * 1_390_000 * x}])],
        CHAT,
    ),
    Case("MAX_TOKENIZE_BYTES", lambda x: [{"prompt": "ab " * 349_000 * x}], "/tokenize"),
    Case("MAX_JSON_DEPTH", lambda x: [chat(unused=_nested((_LIMITS["max_json_depth"] - 1) * x))], CHAT),
    Case("MAX_JSON_VALUES", lambda x: [chat(unused=[[]] * (_LIMITS["max_json_values"] // 2 - 50) * x)], CHAT),
    Case("MAX_MESSAGES", lambda x: [chat(messages=_HELLO * _LIMITS["max_messages"] * x)], CHAT),
    Case("MAX_TOOLS", lambda x: [chat(tools=_tools(_LIMITS["max_tools"] * x), tool_choice="required")], CHAT),
    Case("MAX_LISTED_TOKENS", lambda x: [completion(8, 800, logit_bias=dict.fromkeys(_listed(x), 1))]),
    Case("bad_words", lambda x: [completion(8, 800, bad_words=[" a" * (8 * n + 8) for n in range(64 * x)])]),
    Case("MAX_N", lambda x: [completion(8, 64, n=_LIMITS["max_n"] * x)]),
    Case("MAX_PROMPTS", lambda x: [completion(8, 64) | {"prompt": [tokens(64) for _ in range(128 * x)]}]),
    Case("MAX_TOP_LOGPROBS", lambda x: [chat(400, n=8, logprobs=True, top_logprobs=20 * x)], CHAT),
    Case("MAX_REPLY_LOGPROBS", lambda x: [completion(8000, 1, echo=True, logprobs=20, n=6 * x)]),
    Case("MAX_GRAMMAR_BYTES", lambda x: [chat(json_schema=large_schema(250_000 * x))], CHAT),
]
IMAGES = [
    _image_case("Images: a 12-megapixel photograph", lambda x: [showing([pictures.photograph()] * x)]),
    _image_case(
        "Images: 16 photographs at once", lambda x: [showing([pictures.photograph()]) for _ in range(16)]
    ),
    _image_case("Images: MAX_IMAGES", lambda x: [showing([pictures.blank(8)] * _LIMITS["max_images"] * x)]),
    _image_case("Images: MAX_IMAGE_PIXELS", lambda x: [showing([_square(x)])]),
    _image_case("Images: MAX_IMAGE_PIXELS, 8 at once", lambda x: [showing([_square(x)]) for _ in range(8)]),
    _image_case("Images: MAX_IMAGE_BYTES", lambda x: [_heavy_files(x)]),
    _image_case("Images: MAX_IMAGE_SECONDS", lambda x: [showing([pictures.endless_jpeg(10_000 * x)])]),
    _image_case("Images: text that looks like one", lambda x: [_text_as_image(x)]),
    _image_case(
        "Images: counting a photograph's tokens",
        lambda x: [showing([pictures.photograph()] * x)],
        "/tokenize",
    ),
]
