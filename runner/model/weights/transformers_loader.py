"""Calls transformers' loader, and hooks into it. The private names that this needs are all here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from runner.checkpoint.pretrained import BUILD_LOCK

_METHOD = "llm_runner"


class LoadingHooks(Protocol):
    """What the loader calls while it fills a model."""

    def prepare(self, model: Any) -> None:
        """The model has been built, and has no weights yet."""

    def needs(self, rule: Any) -> bool:
        """Whether to apply one of the model's rules for renaming and converting tensors."""

    def takes(self, name: str) -> bool:
        """Whether that parameter goes through `convert`."""

    def convert(self, tensors: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        """The last operation on parameters, by name. The model gets what it returns."""


@dataclass(frozen=True)
class UnreadTensor:
    """For a `state_dict`: the loader calls `entry[...].to(device=..., dtype=...)` when its turn comes."""

    to: Callable[..., Any]

    def __getitem__(self, index: object) -> "UnreadTensor":
        return self


def from_pretrained(
    skeleton: Any, folder: str | None, hooks: LoadingHooks | None = None, **settings: Any
) -> tuple[Any, list[str]]:
    """A model like `skeleton`, and the names of parameters that were missing or of another shape."""
    if hooks:
        settings["quantization_config"] = _Settings(hooks)
    model_class = type(skeleton)
    with BUILD_LOCK:
        model, report = _without_warmup(model_class).from_pretrained(
            folder,
            config=skeleton.config,
            use_kernels=False,  # which would be fetched from the hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **settings,
        )
    model.__class__ = model_class
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    return model, sorted({*report["missing_keys"], *misshapen})


def has_loaded_adapter(model: Any) -> bool:
    """Where PEFT is installed, the loader applies an adapter that it finds in the model's folder."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def modules_kept_in_float32(model: Any) -> set[str]:
    """Their last names, such as "wo"."""
    return set(model._keep_in_fp32_modules or ())


def _without_warmup(model_class: Any) -> Any:
    """A subclass that passes for `model_class`, and whose loader does not warm up the GPU's allocator.

    The warm-up reserves one block for all of a GPU's weights, of which no part can be given back. Merging
    projections would then leave gigabytes of holes in it. It is sized by `expected_keys`.
    """
    load = partial(model_class._load_pretrained_model, expected_keys=[])
    members = {"__module__": model_class.__module__, "_load_pretrained_model": staticmethod(load)}
    return type(model_class.__name__, (model_class,), members)


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, hooks: LoadingHooks) -> None:
        self.quant_method = _METHOD
        self.hooks = hooks


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """transformers' seam for changing weights as they load. With one, it reads a tensor at a time."""

    is_trainable = False

    def __init__(self, quantization_config: _Settings, **settings: Any) -> None:
        super().__init__(quantization_config, **settings)
        self._hooks = quantization_config.hooks
        del quantization_config.hooks  # or they would be copied with the model's configuration

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._hooks.prepare(model)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return [rule for rule in weight_conversions if self._hooks.needs(rule)]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._hooks.takes(param_name)

    def get_quantize_ops(self) -> LoadingHooks:
        return self._hooks

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.remove_quantization_config(model)

    def is_serializable(self) -> bool:
        return False
