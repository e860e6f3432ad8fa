"""Rearranges on a card what the CPU's kernels hold in panels, so that the card's kernels can multiply it."""

import torch
import triton
from torch import Tensor

from runner.kernels.codes import low_bits
from runner.kernels.cpu.matrix import PLAIN_TYPES, Format, PackedMatrix
from runner.kernels.cuda.launch import on_card_of
from runner.kernels.cuda.matrix import TritonMatrix
from runner.kernels.cuda.panel_programs import panels_to_rows

_BLOCK_INPUTS, _STEP_INPUTS = 16, 4  # as in native/codes.h
_WORD_BYTES = 4
_WORD_CODES = 32  # A row of the narrowest plane must be whole words.
_TILE_ROWS, _TILE_COLUMNS = 32, 32
_ALIGNMENT = 256  # bytes


def can_rearrange(source: PackedMatrix) -> bool:
    return source.format in PLAIN_TYPES or source.inputs % _WORD_CODES == 0


class PanelCopy(TritonMatrix):
    """A card's matrix of the same shape and kind as `like`. It has no memory until `place` lends it some."""

    def __init__(self, like: PackedMatrix, dtype: torch.dtype) -> None:
        super().__init__([like.outline], torch.device("meta"), dtype)
        self.count = like.count
        self._layout, self._lanes = like.layout, like.library.lanes
        for name, one_expert in list(self.named_buffers()):
            if name != "levels":  # which all experts share
                setattr(
                    self, name, one_expert.new_empty((self.count * len(one_expert), *one_expert.shape[1:]))
                )

    @property
    def size(self) -> int:
        return sum(_aligned(buffer.nbytes) for buffer in self.buffers())

    def place(self, memory: Tensor) -> None:
        """`memory` is at least `size` bytes of a card."""
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, memory[: buffer.nbytes].view(buffer.dtype).view(buffer.shape))
            memory = memory[_aligned(buffer.nbytes) :]

    def fill(self, first: int, packed: Tensor) -> None:
        """Write the experts from `first` on. `packed` is a copy of their `PackedMatrix` memory."""
        matrices = packed.view(-1, self._layout.size)  # [experts, bytes]

        def own(name: str) -> Tensor:
            """These experts' part of a buffer: [experts, outputs, ...]."""
            by_expert = torch.unflatten(self.get_buffer(name), 0, (self.count, -1))
            return by_expert[first : first + len(matrices)]

        def part(name: str, dtype: torch.dtype) -> Tensor:
            return matrices[:, self._layout.parts[name]].view(dtype)

        for name in {"bias", "factors"} & self._layout.parts.keys():
            own(name).copy_(part(name, torch.float32)[:, : self.outputs])
        if self.order is not None:
            self.order[first : first + len(matrices)] = part("order", torch.int32)
        if self.levels is not None:
            self.levels.copy_(part("levels", torch.float32)[0])
        if self.scales is None:
            values = part("panels", PLAIN_TYPES[self._layout.format])
            _copy_rows(own("values"), self._plain_panels(values))
            return

        halves = part("panels", torch.float16)
        _copy_rows(own("scales"), self._header_panels(halves, 0))
        if self.offsets is not None:
            _copy_rows(own("offsets"), self._header_panels(halves, 1))
        low = low_bits(self.bits)
        self._write_plane(packed, own("values"), bits=low, bits_before=0)
        if self.high is not None:
            self._write_plane(packed, own("high"), bits=self.bits - low, bits_before=low)

    def _plain_panels(self, values: Tensor) -> Tensor:
        """From [experts, values] to [experts, panels, 2, lanes, inputs]."""
        if self._layout.format is Format.BFLOAT16:  # A panel's two vectors are interleaved.
            return values.view(len(values), -1, self.inputs, self._lanes, 2).permute(0, 1, 4, 3, 2)
        return values.view(len(values), -1, self.inputs, 2, self._lanes).permute(0, 1, 3, 4, 2)

    def _header_panels(self, halves: Tensor, field: int) -> Tensor:
        """The scales (field 0) or the offsets that head each group: [experts, panels, 2, lanes, groups]."""
        panel_rows = 2 * self._lanes
        group_words = self._header_words + self._layout.group // _BLOCK_INPUTS * self._block_words
        by_panel = halves.view(len(halves), -1, self._layout.panel_bytes // 2)
        by_group = by_panel[:, :, field * panel_rows :].unfold(2, panel_rows, 2 * group_words)
        groups = triton.cdiv(self.inputs, self._layout.group)
        return torch.unflatten(by_group[:, :, :groups].mT, 2, (2, self._lanes))

    def _write_plane(self, packed: Tensor, rows: Tensor, *, bits: int, bits_before: int) -> None:
        words = rows.flatten(0, 1).view(torch.int32)
        count, width = words.shape
        layout = self._layout
        with on_card_of(packed, words):
            panels_to_rows[triton.cdiv(count, _TILE_ROWS), triton.cdiv(width, _TILE_COLUMNS)](
                packed.view(torch.int32), words, count, self.outputs, width,
                layout.size // _WORD_BYTES, layout.panel_bytes // _WORD_BYTES, layout.group // _STEP_INPUTS,
                self._header_words, self._block_words, bits_before * self._lanes,
                BITS=bits, LANES=self._lanes, ROWS=_TILE_ROWS, COLUMNS=_TILE_COLUMNS,
            )  # fmt: skip

    @property
    def _header_words(self) -> int:
        """A float16 for each of a panel's rows, or two."""
        return self._lanes if self.offsets is None else 2 * self._lanes

    @property
    def _block_words(self) -> int:
        return max(self.bits, low_bits(self.bits)) * self._lanes


def _copy_rows(rows: Tensor, panels: Tensor) -> None:
    """To [experts, outputs, width] from [experts, panels, 2, lanes, width]. The last panel may be padded."""
    panel_rows = 2 * panels.shape[3]
    whole, rest = divmod(rows.shape[1], panel_rows)
    rows[:, : whole * panel_rows].view_as(panels[:, :whole]).copy_(panels[:, :whole])
    if rest:
        rows[:, -rest:] = panels[:, whole].flatten(1, 2)[:, :rest]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
