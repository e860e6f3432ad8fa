"""Every setting of the worker, defined once. Each is a flag of `llm-runner serve` and a variable."""

import dataclasses
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from app import setting_types as types
from app.env_file import read_env_file
from app.vllm_flags import VARIABLES, our_value
from runner import LoadOptions

ANY_MODEL_NAME = "*"  # among the SERVED_MODEL_NAMEs
_LIBRARY = LoadOptions()
_NEEDED_TO_REGISTER = ("orchestrator_url", "orchestrator_secret", "runner_url", "runner_price")


def _setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


class SettingsError(Exception):
    """The worker cannot start as configured. The message names each setting at fault."""


class ModelSettings(BaseSettings):
    """Model"""

    model_id: str = _setting("HuggingFaceTB/SmolLM2-360M-Instruct", "A hub id or a folder.")
    model_dir: types.Folder | None = _setting(None, "The Hugging Face cache to look in first.")
    revision: str | None = _setting(None, "A branch, tag or commit of the model.")
    served_model_name: types.Names = _setting((), "The name that clients see. Repeat it; * is any name.")
    trust_remote_code: bool = _setting(False, "Run Python code that comes with the model.")
    dtype: types.DType = _setting("auto", "auto, bfloat16, float16 or float32.")
    quantization: types.Quantization = _setting("none", "none, int8, int4 or nf4.")
    use_8bit: bool = _setting(False, "The same as QUANTIZATION=int8.")
    lora_modules: types.LoraModules | None = _setting(None, "Adapters to serve beside it: name=path …")
    chat_template: Path | None = _setting(None, "A Jinja file to use in place of the model's chat template.")
    reasoning_effort: str | None = _setting(None, "The default for requests: none turns thinking off.")
    generation_config: Annotated[Literal["auto", "off"], types.AnyCase] = _setting(
        "off", "auto: take sampling defaults from the model's generation_config.json."
    )
    override_generation_config: types.GenerationConfig | None = _setting(
        None, "Sampling defaults of your own, as JSON; max_new_tokens caps every reply."
    )
    hf_overrides: types.JsonObject | None = _setting(None, "Changes to the model's config.json, as JSON.")
    rope_scaling: types.JsonObject | None = _setting(
        None, "Its rope_scaling, as JSON: how YaRN is turned on."
    )


class EngineSettings(BaseSettings):
    """Memory and engine"""

    max_memory: types.MemoryBudget = _setting(None, "Each device's budget: 20GiB, or 0=20GiB,cpu=64GB.")
    gpu_memory_utilization: types.Share | None = _setting(None, "Share of a GPU to use; usually 0.85.")
    kv_cache_bytes: types.Size | None = _setting(None, "The KV cache's budget, such as 4GiB.")
    kv_cache_dtype: types.KVCacheDType = _setting("auto", "auto, or int8 for a KV cache in 8 bits.")
    max_model_len: types.Tokens | None = _setting(None, "The context, in tokens: 8192 or 8K.")
    max_num_seqs: PositiveInt = _setting(_LIBRARY.max_num_seqs, "Most sequences in a step.")
    max_num_batched_tokens: types.Tokens | None = _setting(None, "Most tokens in a step.")
    block_size: PositiveInt = _setting(_LIBRARY.block_size, "Tokens in a block of the cache.")
    threads: PositiveInt | None = _setting(None, "Compute threads, if not the container's CPU limit.")
    native_kernels: types.Switch = _setting("auto", "auto, or off for the torch reference.")
    speculation: types.Switch = _setting("auto", "Prompt-lookup decoding: auto or off.")
    vision: types.Vision = _setting("auto", "Load a vision tower: auto (if there is room), on or off.")
    draft_model: str | None = _setting(None, "A small model of the same vocabulary, to draft tokens.")
    enable_lora: bool = _setting(False, "Make room for adapters that are loaded while serving.")
    max_loras: PositiveInt | None = _setting(None, "Most adapters loaded at once.")
    max_cpu_loras: PositiveInt | None = _setting(None, "The same; the larger counts.")
    max_lora_rank: PositiveInt | None = _setting(None, "The largest rank of an adapter.")
    step_timeout_seconds: types.Positive = _setting(
        _LIBRARY.step_timeout_seconds, "A step this long means that the engine is dead."
    )
    tensor_parallel_size: PositiveInt = _setting(1, "Split each layer over this many GPUs, for speed.")
    pipeline_parallel_size: PositiveInt = _setting(1, "Split the layers over at least this many GPUs.")


class ServerSettings(BaseSettings):
    """Server"""

    host: str = _setting("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 for any free one.")
    root_path: types.RootPath = _setting("", "The prefix under which a proxy publishes the worker.")
    capacity: PositiveInt = _setting(32, "Most sequences admitted at once, running or waiting.")
    min_tokens_per_second: types.Positive | None = _setting(None, "The speed promised to each stream.")
    queue_seconds: types.NonNegative = _setting(0.0, "How long a request may wait for room; 0: not at all.")
    overload_status: types.OverloadStatus = _setting(503, "A refusal's status: 503 or 500.")
    auth_token: SecretStr | None = _setting(None, "The bearer token that clients must send.")
    admin_token: SecretStr | None = _setting(None, "The bearer token for id_slot, slots and adapters.")
    allowed_origins: types.Origins = _setting((), "Sites whose pages may call the worker; * for all.")
    ssl_certfile: types.File | None = _setting(None, "A PEM certificate, to serve HTTPS.")
    ssl_keyfile: types.File | None = _setting(None, "Its private key, if not in the same file.")
    slot_save_path: types.Folder | None = _setting(None, "The folder for saved slots; unset: no saving.")
    slot_save_max_bytes: types.Size = _setting("10GiB", "The most that this folder may hold.")
    drain_seconds: types.NonNegative = _setting(5.0, "How long streams may go on after SIGTERM.")
    keep_alive_seconds: PositiveInt = _setting(120, "How long an idle connection stays open.")
    log_format: Annotated[Literal["text", "json"], types.AnyCase] = _setting("text", "text or json.")
    verbose_logging: bool = _setting(False, "Log debugging detail and health polls too.")


class LimitSettings(BaseSettings):
    """Limits"""

    max_body_bytes: types.Size = _setting("4MiB", "A request's body, apart from its images.")
    max_json_depth: int = Field(64, ge=8, le=190, description="Nesting of a JSON body.")
    max_json_values: PositiveInt = _setting(131_072, "Values in a JSON body.")
    max_messages: PositiveInt = _setting(2048, "Messages in a conversation.")
    max_tools: PositiveInt = _setting(256, "Tools in a request.")
    max_image_bytes: types.Size = _setting("64MiB", "A body's images, as base64, on top of MAX_BODY_BYTES.")
    max_held_image_bytes: types.Size = _setting("512MiB", "The same, over all requests in progress.")
    max_images: PositiveInt = _setting(_LIBRARY.max_images, "Images in a request; older ones become notes.")
    max_image_pixels: PositiveInt = _setting(_LIBRARY.max_image_pixels, "Pixels in an image.")
    max_image_seconds: types.Positive = _setting(_LIBRARY.max_image_seconds, "Processor time to decode one.")
    max_stop_strings: PositiveInt = _setting(64, "Stop strings in a request.")
    max_stop_length: PositiveInt = _setting(1024, "Characters in a stop string.")
    max_listed_tokens: PositiveInt = _setting(4096, "Entries in logit_bias or stop_token_ids.")
    max_n: PositiveInt = _setting(128, "Completions of one prompt.")
    max_top_logprobs: PositiveInt = _setting(20, "Alternatives reported for each token.")
    max_reply_logprobs: PositiveInt = _setting(2**20, "Log-probabilities in a reply, alternatives included.")
    max_prompts: PositiveInt = _setting(128, "Prompts in a list.")
    max_inputs: PositiveInt = _setting(2048, "Texts to embed, or documents to rerank, in a request.")
    max_tokenize_bytes: types.Size = _setting("1MiB", "The body of /tokenize or /detokenize.")
    max_grammar_bytes: types.Size = _setting(_LIBRARY.max_grammar_bytes, "A schema, grammar or regex.")
    max_grammar_seconds: types.Positive = _setting(_LIBRARY.max_grammar_seconds, "Time to compile one.")
    receive_timeout_seconds: types.Positive = _setting(30.0, "Time to send the headers, and the body.")
    send_timeout_seconds: types.Positive = _setting(30.0, "How long a client may stop reading.")
    max_unread_chunks: PositiveInt = _setting(4096, "Chunks of a choice kept for a client that lags.")
    max_queued_requests: PositiveInt = _setting(4096, "Requests that wait for room.")
    max_queued_bytes: types.Size = _setting("512MiB", "The memory that their parsed bodies take.")


class LivepeerSettings(BaseSettings):
    """Livepeer"""

    pipeline: Annotated[Literal["llm"] | None, types.AnyCase] = _setting(None, "llm, when managed.")
    version: str = _setting(version("llm-runner"), "What /version reports.")
    orchestrator_url: types.Url | None = _setting(None, "The orchestrator to register with.")
    orchestrator_secret: SecretStr | None = _setting(None, "Its -orchSecret.")
    orchestrator_verify_tls: bool = _setting(True, "Check its certificate; false if it is self-signed.")
    runner_url: types.Url | None = _setting(None, "Where it can reach this worker.")
    runner_price: types.NonNegative | None = _setting(None, "The price in US dollars.")
    runner_price_unit: Annotated[Literal["hour", "fixed"], types.AnyCase] = _setting(
        "hour", "What the price buys: hour, or fixed for a request."
    )
    runner_label: str | None = _setting(None, "This worker's name at the orchestrator.")


class Settings(LivepeerSettings, LimitSettings, ServerSettings, EngineSettings, ModelSettings):
    """All of the above. Their docstrings are the headings of `llm-runner serve --help`."""

    model_config = SettingsConfigDict(
        extra="ignore", frozen=True, protected_namespaces=(), enable_decoding=False
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        values = {name: our_value(name, types.unquoted(value)) for name, value in given.items()}
        environment = _environment()
        for name, vllm_variable in VARIABLES.items():
            values[name] = values.get(name) or types.unquoted(environment.get(vllm_variable.lower()))
        return {name: value for name, value in values.items() if value not in ("", None)}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.use_8bit and self.quantization in ("int4", "nf4"):
            raise ValueError(f"USE_8BIT=true contradicts QUANTIZATION={self.quantization}; set only one")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("SSL_KEYFILE also needs SSL_CERTFILE")
        for name in self.lora_modules or ():
            if self.names_base_model(name):
                raise ValueError(f"LORA_MODULES: {name!r} stands for the base model; choose another name")
            if not name.isprintable():
                raise ValueError(f"LORA_MODULES: the name {name!r} cannot be printed; choose another")
        missing = [name.upper() for name in _NEEDED_TO_REGISTER if getattr(self, name) is None]
        if 0 < len(missing) < len(_NEEDED_TO_REGISTER):
            raise ValueError(f"registering as a live runner also needs {', '.join(missing)}")
        return self

    @property
    def listed_model_names(self) -> list[str]:
        return [name for name in self.served_model_name if name != ANY_MODEL_NAME]

    @property
    def model_name(self) -> str:
        """The model's public name. A folder's path is the operator's business, so only its end shows."""
        if self.listed_model_names:
            return self.listed_model_names[0]
        folder = Path(self.model_id).expanduser()
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.model_id) and not folder.is_dir()
        if is_hub_id:
            return self.model_id
        cached = re.search(r"models--([^/]+)/snapshots/", folder.as_posix())
        return cached[1].replace("--", "/") if cached else folder.absolute().name

    def names_base_model(self, name: str | None) -> bool:
        """In any case. So does no name at all."""
        known = ("", self.model_name, self.model_id, *self.served_model_name)
        return (name or "").strip().casefold() in map(str.casefold, known)

    @property
    def serves_gateway(self) -> bool:
        """Whether `/llm` is called for a Livepeer gateway, which misreads most errors and drops reasoning."""
        return self.pipeline is not None or self.overload_status == 500

    def load_options(self) -> dict[str, Any]:
        """The keyword arguments for `LLMPipeline`."""
        names = {field.name for field in dataclasses.fields(LoadOptions)} & Settings.model_fields.keys()
        options = {name: getattr(self, name) for name in names}
        if self.use_8bit:
            options["quantization"] = "int8"
        if self.rope_scaling:
            options["hf_overrides"] = (self.hf_overrides or {}) | {"rope_scaling": self.rope_scaling}
        # Without ADMIN_TOKEN nobody can load an adapter, so no memory is set aside for that.
        options["enable_lora"] = bool(self.admin_token and (self.enable_lora or self.lora_modules))
        options["max_loras"] = max(self.max_loras or 0, self.max_cpu_loras or 0) or None
        return options


def load_settings(**flags: Any) -> Settings:
    """Read flags, then variables, then `./.env`; the first to give a setting wins."""
    try:
        given: dict[str, Any] = {}
        environment = _environment()
        for name, value in read_env_file(Path(".env")).items():
            if name.lower() in Settings.model_fields:
                given[name.lower()] = value
            elif not os.environ.get(name):
                os.environ[name] = value  # so that HF_TOKEN and the like reach their libraries
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number GPUs as nvidia-smi does
        given |= {name: value for name, value in environment.items() if name in Settings.model_fields}
        given |= {name: value for name, value in flags.items() if _is_set(value)}
        return Settings(**given)
    except ValidationError as error:
        raise SettingsError("\n".join(map(_describe, error.errors()))) from None
    except (OSError, ValueError) as error:
        raise SettingsError(str(error)) from None


def _environment() -> dict[str, str]:
    """The variables that are set, in lower case. `docker run --env-file` can leave a BOM on a name."""
    return {name.lstrip("\ufeff").lower(): value for name, value in os.environ.items() if _is_set(value)}


def _is_set(value: Any) -> bool:
    return types.unquoted(value) not in ("", None)


def _describe(error: Any) -> str:
    reason: str = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{error['loc'][0].upper()}={error['input']}: {reason}" if error["loc"] else reason
