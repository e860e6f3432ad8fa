"""The kinds of value that settings take, read as people write them."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from runner import InvalidRequestError, SamplingParams

_BYTES = TypeAdapter(ByteSize)
_GENERATION_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "max_new_tokens"),
)
_TOKEN_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def unquoted(value: Any) -> Any:
    """`docker run --env-file` passes quotes and carriage returns on as part of the value."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if is_quoted else text


def _any_case(**synonyms: str) -> BeforeValidator:
    def read(value: Any) -> Any:
        return synonyms.get(value.lower(), value.lower()) if isinstance(value, str) else value

    return BeforeValidator(read)


def _size(value: Any) -> int:
    text = re.sub(r"(?i)(?<=[kmgt])i$", "iB", str(value))  # Kubernetes writes 24Gi
    text = re.sub(r"(?i)(?<=[kmgt])$", "B", text)
    # ByteSize ignores what follows a number, and would read 1,5GB as one byte.
    if re.fullmatch(r"[\d.]+ *[a-zA-Z]*", text):
        with suppress(ValidationError):
            size = int(_BYTES.validate_python(text))
            if size > 0:
                return size
    raise ValueError("should be a size above 0, such as 500MB or 24GiB")


def _memory_budget(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = re.sub(r"""[{}"'\s]""", "", value)  # JSON then reads as a plain list
    if not re.search("[,=:]", text):
        return _size(value)
    budget: dict[int | str, int] = {}
    for entry in text.split(","):
        found = re.fullmatch(r"(?:cuda:)?(cpu|\d+)[=:]([^=:]*)", entry, re.IGNORECASE)
        if not found:
            raise ValueError("should be one size, or a list such as 0=20GiB,1=20GiB,cpu=64GB")
        device, size = found.groups()
        budget[int(device) if device.isdecimal() else "cpu"] = _size(size)
    return budget


def _url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be an address that starts with http:// or https://")
    return value.rstrip("/")


def _root_path(value: str) -> str:
    if not re.fullmatch(r"[\w.~/-]*", value, re.ASCII):
        raise ValueError("should be a path, such as /models/qwen")
    return f"/{value.strip('/')}".rstrip("/")


def _tokens(value: Any) -> Any:
    """As vLLM reads it: 8k is 8,000, and 8K is 8,192."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value))
    if not found:
        return value
    number, suffix = found.groups()
    return round(float(number) * _TOKEN_SUFFIXES[suffix])


def _names(value: Any) -> Any:
    """A JSON list, or one name, which may hold commas and spaces."""
    if not isinstance(value, str):
        return value
    is_list = re.fullmatch(r'\[\s*".*"\s*\]', value, re.DOTALL)
    return json.loads(value) if is_list else [value]


def _lora_modules(value: Any) -> Any:
    """`a=path b=path`, or JSON: vLLM's object with a name and a path, a list of either, or paths by name."""
    if not isinstance(value, str):
        return value
    try:
        pairs = _named_paths(value)
    except (KeyError, TypeError, ValueError):
        raise ValueError('should be name=path, once for each adapter, or {"name": …, "path": …}') from None
    if len({name.casefold() for name, _ in pairs}) < len(pairs):
        raise ValueError("should give each adapter a name of its own")
    return dict(pairs)


def _named_paths(given: Any) -> list[tuple[str, str]]:
    if isinstance(given, list):
        return [pair for entry in given for pair in _named_paths(entry)]
    if isinstance(given, dict):
        paths = {given["name"]: given["path"]} if "name" in given else given
        return [_named_path(name, path) for name, path in paths.items()]
    if str(given).lstrip().startswith(("{", "[")):
        return _named_paths(json.loads(given))
    entries = re.split(r"\s*[\s,]\s*(?=[^\s,=]+=)", str(given).strip())  # A path may hold spaces.
    return [_named_path(*entry.split("=", 1)) for entry in entries]


def _named_path(name: Any, path: Any) -> tuple[str, str]:
    if not all(isinstance(text, str) and text.strip() for text in (name, path)):
        raise ValueError("an adapter lacks its name or its path")
    return name.strip(), path.strip()


def _json_object(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise ValueError("""should be a JSON object, in single quotes in a shell: '{"name": 1}'""")
    return value


def _generation_config(config: dict[str, Any]) -> dict[str, Any]:
    for name, value in config.items():
        if name not in _GENERATION_NAMES:
            raise ValueError(f"cannot set {name!r}, only {', '.join(_GENERATION_NAMES)}")
        try:
            SamplingParams(**{"max_tokens" if name == "max_new_tokens" else name: value})
        except InvalidRequestError as error:
            raise ValueError(str(error)) from None
    return config


def _origins(value: Any) -> Any:
    """Each as a browser writes it, from commas or a JSON list, whose quotes a shell may have eaten."""
    if not isinstance(value, str):
        return value
    unbracketed = re.sub(r"(?s)^\[(.*)\]$", r"\1", value.lower())
    origins = []
    for entry in re.findall(r"""[^\s,"']+""", unbracketed):
        if entry != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*?#@]+/?", entry):
            raise ValueError("should be * or a list of origins with no path, such as https://app.example")
        without_default_port = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", entry.rstrip("/"))
        origins.append(without_default_port)
    return origins


AnyCase = _any_case()
DType = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    _any_case(bf16="bfloat16", fp16="float16", half="float16", fp32="float32"),
]
Quantization = Annotated[Literal["none", "int8", "int4", "nf4"], _any_case(off="none")]
KVCacheDType = Annotated[Literal["auto", "int8"], AnyCase]
_ON = dict.fromkeys(("on", "true", "yes", "1"), "auto")
_OFF = dict.fromkeys(("false", "no", "0"), "off")
Switch = Annotated[Literal["auto", "off"], _any_case(**_ON, **_OFF)]
Vision = Annotated[Literal["auto", "on", "off"], _any_case(**dict.fromkeys(_ON, "on"), **_OFF)]
OverloadStatus = Annotated[
    Literal[503, 500], BeforeValidator(lambda value: int(value) if str(value).isdecimal() else value)
]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]
Size = Annotated[int, BeforeValidator(_size)]
MemoryBudget = Annotated[dict[int | str, int] | int | None, BeforeValidator(_memory_budget)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
File = Folder
Url = Annotated[str, AfterValidator(_url)]
RootPath = Annotated[str, AfterValidator(_root_path)]
Tokens = Annotated[int, Field(gt=0), BeforeValidator(_tokens)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
GenerationConfig = Annotated[JsonObject, AfterValidator(_generation_config)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
LoraModules = Annotated[dict[str, str], BeforeValidator(_lora_modules)]
Origins = Annotated[tuple[str, ...], BeforeValidator(_origins)]
