"""JSON from a client, measured before it is parsed: a few megabytes of it can make millions of objects."""

from itertools import accumulate
from typing import Any

from pydantic_core import from_json

from app.http.errors import ApiError
from app.settings import Settings

_IDS_IN_A_VALUE = 8  # a token id costs far less than a list or a string, and long prompts come as ids
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, +1 and -1
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def parse_json(text: str, what: str, settings: Settings, *, token_ids: bool = False) -> Any:
    """Unlike the standard parser, this refuses NaN and lone surrogates, and cannot overflow the stack."""
    data = text.encode()
    _check_shape(data, what, settings, token_ids)
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"{what} is not valid JSON: {error}") from None


def _check_shape(data: bytes, what: str, settings: Settings, token_ids: bool) -> None:
    """Each line is one pass in C, and none makes more objects than the limit allows."""
    limit = settings.max_json_values
    too_many = ApiError(400, f"{what} holds more values than MAX_JSON_VALUES ({limit:,}); send fewer")
    unescaped = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")  # every quote left bounds a string
    strings = unescaped.count(b'"') // 2
    if strings > 2 * limit:  # each value may have a key
        raise too_many

    outside_strings = b"".join(unescaped.split(b'"')[::2])
    depth_steps = outside_strings.translate(_DEPTH_STEPS, _NOT_BRACKETS)
    depths = accumulate(memoryview(depth_steps[: 2 * limit]).cast("b"))
    if max(depths, default=0) > settings.max_json_depth:
        raise ApiError(400, f"{what} is nested deeper than MAX_JSON_DEPTH ({settings.max_json_depth})")

    containers = depth_steps.count(1)
    values = containers + outside_strings.count(b",")
    if token_ids:
        values = max(values // _IDS_IN_A_VALUE, containers + strings)
    if values > limit:
        raise too_many
