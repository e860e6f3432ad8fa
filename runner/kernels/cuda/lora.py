"""Adapters' products on a card: two launches, whatever the adapters, with no wait for the host."""

import torch
import triton
from torch import Tensor

from runner.kernels.cuda.launch import on_card_of
from runner.kernels.cuda.lora_programs import lora_expand, lora_shrink
from runner.kernels.cuda.routing import pair_blocks
from runner.kernels.lora import LoraStack
from runner.kernels.matrix import Routes

_ROWS = _RANKS = 16  # the least that a tensor core multiplies
_DEPTH = 64  # inputs that a program reads at a time; more would not fit the registers on Turing
_COLUMNS = 128  # outputs for each program
# So few tokens make few blocks. To fill the card, each block's inputs are then split among programs.
_FEW_TOKENS, _SPLITS = 256, 8


class TritonLora:
    name = "Triton"

    def add(self, x: Tensor, out: Tensor, stack: LoraStack, routes: Routes) -> None:
        stack.require_fit(x, out, routes)
        tokens, parts = len(x), len(stack.widths)
        blocks = pair_blocks(routes, _ROWS)
        splits = _SPLITS if tokens <= _FEW_TOKENS else 1
        # Each split has its own sums: adding them atomically would make the result depend on their order.
        low_rank = x.new_empty((parts, tokens, splits, stack.max_rank), dtype=torch.float32)
        rank_tiles = triton.cdiv(stack.max_rank, _RANKS)
        column_tiles = triton.cdiv(max(stack.widths), _COLUMNS)
        with on_card_of(x, out, stack.up, blocks.pairs):
            lora_shrink[len(blocks.experts), rank_tiles * splits, parts](
                x, stack.down, low_rank, stack.ranks, *blocks,
                tokens, stack.count, stack.max_rank, stack.inputs,
                ROWS=_ROWS, RANKS=_RANKS, DEPTH=_DEPTH, SPLITS=splits,
            )  # fmt: skip
            lora_expand[len(blocks.experts), column_tiles, parts](
                low_rank, stack.up, out, stack.ranks, stack.starts, *blocks,
                tokens, stack.count, stack.max_rank, stack.outputs,
                ROWS=_ROWS, RANKS=_RANKS, COLUMNS=_COLUMNS, SPLITS=splits,
                ALIGNED=all(width % 8 == 0 for width in stack.widths),
            )  # fmt: skip
