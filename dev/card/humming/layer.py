"""What Humming accepts as a layer: its types, and its tensors' shapes before and after it repacks them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields

import torch
from torch import Tensor

Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]

_CODE_BITS = {f"uint{bits}": bits for bits in range(1, 9)} | {"float4e2m1": 4, "float8e4m3": 8}
_TORCH_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float8e8m0": torch.float8_e8m0fnu}


@dataclass(frozen=True)
class Layer:
    """The fields of Humming's `LayerConfig` that 16-bit inputs use. `shape_n` and `shape_k` are padded."""

    sm_version: int
    shape_n: int
    shape_k: int
    pad_shape_n: int
    pad_shape_k: int
    num_experts: int
    a_dtype: str
    b_dtype: str
    bs_dtype: str
    weight_scale_group_size: int
    has_zero_point: bool
    is_fp_zero_point: bool
    has_bias: bool

    def to_str(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_str(cls, text: str) -> "Layer":
        values = json.loads(text)
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    @property
    def outputs(self) -> int:
        return self.shape_n - self.pad_shape_n

    @property
    def inputs(self) -> int:
        return self.shape_k - self.pad_shape_k

    @property
    def bits(self) -> int:
        return _CODE_BITS[self.b_dtype]

    @property
    def dtype(self) -> torch.dtype:
        return _TORCH_TYPES[self.a_dtype]

    @property
    def stored_shape(self) -> tuple[int, int]:
        """Of the codes, which are padded less than the scales."""
        return round_up(self.outputs, 64), round_up(self.inputs, 32)

    @property
    def zero_point_bits(self) -> int:
        """Of an integer one, once it is repacked."""
        return 4 if self.bits <= 4 else 8

    def check(self) -> None:
        """What Humming asserts before it compiles a kernel."""
        group = self.weight_scale_group_size
        require(self.sm_version >= (80 if self.a_dtype == "bfloat16" else 75), "a newer card")
        require(self.bs_dtype in (self.a_dtype, "float8e8m0"), "16-bit scales in the type of the inputs")
        require(self.outputs % 8 == 0 and self.inputs % 8 == 0, "rows of whole 16-byte vectors")
        require(self.shape_n % 64 == 0 and self.shape_k % 32 == 0, "a shape that is padded to whole tiles")
        require(group == 0 or (group >= 16 and group.bit_count() == 1), "a group of 16, 32, 64 and so on")
        require(self.b_dtype.startswith("uint") or not self.has_zero_point, "integer codes for zero points")

    def given_specs(self) -> Specs:
        """The tensors that `transform_humming_tensors` takes."""
        groups = self.inputs // (self.weight_scale_group_size or self.inputs)
        specs: Specs = {
            "weight": ((self.outputs, self.inputs * self.bits // 32), torch.int32),
            "weight_scale": ((self.outputs, groups), _TORCH_TYPES[self.bs_dtype]),
        }
        if self.is_fp_zero_point:
            specs["zero_point"] = (self.outputs, groups), self.dtype
        elif self.has_zero_point:
            specs["zero_point"] = (self.outputs * self.bits // 32, groups), torch.int32
        if self.has_bias:
            specs["bias"] = (self.outputs,), self.dtype
        return self._stacked(specs)

    def repacked_specs(self) -> Specs:
        """The tensors that it returns, and that a launch takes."""
        groups = -(-self.shape_k // (self.weight_scale_group_size or self.shape_k))
        rows, columns = self.stored_shape
        specs: Specs = {
            "weight": ((columns // 16, rows * 16 * self.bits // 32), torch.int32),
            "weight_scale": ((groups, self.shape_n), _TORCH_TYPES[self.bs_dtype]),
        }
        if self.is_fp_zero_point:
            specs["zero_point"] = (groups, self.shape_n), self.dtype
        elif self.has_zero_point:
            specs["zero_point"] = (groups, self.shape_n * self.zero_point_bits // 32), torch.int32
        if self.has_bias:
            specs["bias"] = (self.shape_n,), self.dtype
        return self._stacked(specs)

    def _stacked(self, specs: Specs) -> Specs:
        experts = (self.num_experts,) if self.num_experts else ()
        return {name: ((*experts, *shape), dtype) for name, (shape, dtype) in specs.items()}


def check_tensors(tensors: Mapping[str, Tensor | None], specs: Specs) -> None:
    for name, (shape, dtype) in specs.items():
        tensor = tensors.get(name)
        found = None if tensor is None else (tuple(tensor.shape), tensor.dtype)
        require(found == (shape, dtype), f"`{name}` to be {shape} of {dtype}, not {found}")


def require(condition: bool, what: str) -> None:
    if not condition:
        raise RuntimeError(f"Humming needs {what}")


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
