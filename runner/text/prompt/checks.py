"""Checks of the JSON values in a conversation. `where` is a value's path, such as `messages[2].content`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runner.errors import InvalidRequestError
from runner.text.records import Record


def invalid(where: str, reason: str) -> InvalidRequestError:
    field = re.split(r"[.\[]", where)[0]
    return InvalidRequestError(f"{where} {reason}", field)


def objects(value: Any, where: str) -> list[Record]:
    """Copies of the objects in a list, without their nulls."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise invalid(where, "must be a list")
    for index, item in enumerate(value):
        if not isinstance(item, Mapping):
            raise invalid(f"{where}[{index}]", "must be an object")
    return [without_nulls(item) for item in value]


def without_nulls(record: Mapping[str, Any]) -> Record:
    return {key: value for key, value in record.items() if value is not None}
