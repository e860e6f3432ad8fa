"""vLLM's spelling of a command line, put into ours."""

import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches


@dataclass(frozen=True)
class Refused:
    instead: str


NEEDLESS = None  # done anyway, or it tunes something that we do not have
_IN_THE_CHECKPOINT = (
    *("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "auto-round", "moe_wna16"),
    *("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "gpt_oss_mxfp4", "gguf"),
)
_8_BIT_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla", "fp8_per_token_head", "int8_per_token_head")
_REPLICAS = Refused("run a worker for each GPU behind HAProxy")
_CORS = Refused("leave it out; --allowed-origins allows GET and POST with any header, and no cookies")
_PROXY = Refused("have a proxy in front of the worker do that")

# A key is a switch, a flag with one of its values, or a flag with any value (`*`).
FLAGS: dict[str, str | Refused | None] = {
    "--model *": "--model-id",
    "--api-key *": "--auth-token",
    "--download-dir *": "--model-dir",
    "--kv-cache-memory-bytes *": "--kv-cache-bytes",
    "--max-logprobs *": "--max-top-logprobs",
    "--shutdown-timeout *": "--drain-seconds",
    "--device-memory-utilization *": "--gpu-memory-utilization",
    "--spec-model *": "--draft-model",
    "--speculative-model *": "--draft-model",
    "-q *": "--quantization",
    "-tp *": "--tensor-parallel-size",
    "-pp *": "--pipeline-parallel-size",
    "--language-model-only": "--vision off",
    "--dtype float": "--dtype float32",
    "--quantization bitsandbytes": "--quantization nf4",
    **{f"--kv-cache-dtype {name}": "--kv-cache-dtype int8" for name in _8_BIT_CACHES},
    "--generation-config vllm": "--generation-config off",
    '--default-chat-template-kwargs {"enable_thinking":false}': "--reasoning-effort none",
    **dict.fromkeys(
        [
            *("--max-model-len -1", "--max-model-len auto", "--no-trust-remote-code"),
            *("--enable-prefix-caching", "--enable-chunked-prefill", "--async-scheduling"),
            *(
                "--enable-auto-tool-choice",
                "--tool-call-parser *",
                "--reasoning-parser *",
                "--enable-reasoning",
            ),
            *("--enable-prompt-tokens-details", "--enable-request-id-headers"),
            *("--enforce-eager", "--compilation-config *", "--attention-backend *", "--swap-space *"),
            *("--disable-custom-all-reduce", "--guided-decoding-backend *", "--limit-mm-per-prompt *"),
            *("--disable-log-requests", "--no-enable-log-requests", "--disable-log-stats"),
            *("--uvicorn-log-level *", "--seed *", "--chat-template-content-format *"),
            *("--spec-tokens *", "--num-speculative-tokens *", "--spec-method draft_model"),
            *("--data-parallel-size 1", "--cpu-offload-gb 0", "--calculate-kv-scales"),
            *("--distributed-executor-backend mp", "--task generate", "--runner generate"),
            *("--no-enable-lora", "--lora-dtype *", "--fully-sharded-loras", "--lora-extra-vocab-size *"),
            *("--task embed", "--task embedding", "--task score", "--runner pooling"),
            *(f"--quantization {name}" for name in _IN_THE_CHECKPOINT),
            *(f"--load-format {name}" for name in ("auto", "safetensors", "bitsandbytes", "gguf", "mistral")),
            *(f"--tokenizer-mode {name}" for name in ("auto", "hf", "mistral")),
        ],
        NEEDLESS,
    ),
    "--config *": Refused("put the settings in .env"),
    "--cpu-offload-gb *": Refused("layers that do not fit go to the CPU; --max-memory sets the budgets"),
    "--data-parallel-size *": _REPLICAS,
    "-dp *": _REPLICAS,
    "--default-chat-template-kwargs *": Refused("set --reasoning-effort, or send chat_template_kwargs"),
    "--hf-token *": Refused("set the variable HF_TOKEN"),
    "--no-enable-prefix-caching": Refused('send "cache_prompt": false, or a "cache_salt"'),
    "--speculative-config *": Refused("prompt lookup is on already; --draft-model names a draft model"),
    "--tokenizer *": Refused("put its files in the model's folder; a GGUF file has its own"),
    "--allowed-headers *": _CORS,
    "--allowed-methods *": _CORS,
    "--allow-credentials": _CORS,
    "--middleware *": _PROXY,
    "--ssl-ca-certs *": _PROXY,
    "--ssl-cert-reqs *": _PROXY,
    "--uds *": Refused("listen on loopback with --port, or run `uvicorn app.main:app --uds`"),
}
VARIABLES = {"auth_token": "VLLM_API_KEY"}
_SEVERAL = ("--served-model-name", "--api-key")  # vLLM takes the words that follow these too
_LISTS = ("--served-model-name", "--lora-modules")  # All their values, and those of repeats, make one list.


@dataclass
class Translation:
    words: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # without values, which may be secrets


def our_value(setting: str, value: object) -> object:
    """A setting's value, if vLLM spells it differently. None stands for the default."""
    key = f"--{setting.replace('_', '-')} {value}".lower()
    if not isinstance(value, str) or value == "*" or key not in FLAGS:
        return value
    ours = FLAGS[key]
    return ours.partition(" ")[2] if isinstance(ours, str) else None


def translate(words: list[str], own: Mapping[str, bool]) -> Translation:
    """`own` says of each of the command's flags whether it takes a value. Those keep their meaning."""
    result = Translation()
    rest = deque(words)
    lists: dict[str, list[str]] = {}
    has_model = any(word.partition("=")[0] == "--model" for word in words)
    while rest:
        word = rest.popleft()
        if word == "--":
            result.words += [word, *rest]
            break
        if not _is_flag(word):
            result.words.append(word)
            has_model = True
            continue
        flag, values = _read_flag(word, rest, own, has_model)
        has_model |= flag == "--model-id"
        if flag in _LISTS and flag in own and values:
            lists.setdefault(flag, []).extend(values)
        else:
            _translate_flag(flag, values, own, result)
    for flag, values in lists.items():
        value = values[0] if len(values) == 1 else json.dumps(values)
        result.words.insert(0, f"{flag}={value}")
    return result


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def _read_flag(
    word: str, rest: deque[str], own: Mapping[str, bool], has_model: bool
) -> tuple[str, list[str]]:
    """The flag in `word` and its values, which are taken from the front of `rest`."""
    name, equals, attached = word.partition("=")
    flag = name.replace("_", "-")
    values = [attached] if equals else []
    takes_value = own[flag] if flag in own else bool(_values_in_table(flag))
    has_next_value = bool(rest) and (flag in own or not rest[0].startswith("--"))
    if takes_value and not equals and has_next_value:
        values.append(rest.popleft())
    is_unknown = not (takes_value or flag in own or flag in FLAGS)
    takes_more = flag in _SEVERAL and has_model  # otherwise the next word is the model
    if is_unknown or takes_more:
        while rest and not rest[0].startswith("-"):
            values.append(rest.popleft())
    while flag == "--lora-modules" and rest and _is_adapter(rest[0]):
        values.append(rest.popleft())
    return flag, values


def _is_adapter(word: str) -> bool:
    """`name=path` or JSON, which a model or a file that follows them is not."""
    return not word.startswith("-") and ("=" in word or word.startswith("{"))


def _values_in_table(flag: str) -> list[str]:
    return [key.removeprefix(f"{flag} ") for key in FLAGS if key.startswith(f"{flag} ")]


def _table_key(flag: str, values: list[str], own: Mapping[str, bool]) -> str | None:
    """An entry for this very value comes first. One for any value never overrides a flag of our own."""
    exact = flag
    if values:
        exact += " " + "".join(values[0].lower().split())
    if exact in FLAGS:
        return exact
    if flag not in own and f"{flag} *" in FLAGS:
        return f"{flag} *"
    return None


def _translate_flag(flag: str, values: list[str], own: Mapping[str, bool], result: Translation) -> None:
    key = _table_key(flag, values, own)
    entry = FLAGS[key] if key else flag
    if entry is NEEDLESS:
        result.needless.append(str(key).removesuffix(" *"))
        return
    if isinstance(entry, Refused):
        result.refused.append(f"{flag}: {entry.instead}")
        return
    our_flag, *our_values = entry.split()
    if flag == "--api-key" and len(values) > 1:
        result.refused.append(f"{flag}: give one key")
    elif our_flag not in own:
        result.refused.append(f"{flag}: {_advice(flag, own)}")
    elif key:
        _translate_flag(our_flag, our_values or values, own, result)
    else:
        result.words.append("=".join([flag, *values]))


def _advice(flag: str, own: Mapping[str, bool]) -> str:
    """What to do about a flag, or a value of it, that the command does not have."""
    accepted = [value for value in _values_in_table(flag) if value != "*"]
    if accepted:
        return f"leave it out, or give {' or '.join(accepted)}"
    whole_flag = flag.partition(".")[0]  # vLLM sets one key of a JSON value as --flag.key
    if whole_flag in own:
        return f"give {whole_flag} one JSON object"
    close = get_close_matches(flag, own, 1, 0.85)
    if close:
        return f"did you mean {close[0]}?"
    return "there is no such setting; leave it out, or look for its like in --help"
