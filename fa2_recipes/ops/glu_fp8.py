"""A gated activation between two FP8 products, in one pass over the first one's result.

`gate_up` still lacks LoRA's term `x_low @ b.T`, which is added here. The activation is written in FP8 alone, and `low`
becomes `scale * activation @ a.T`. The operands are laid out as in `glu_lora`, which is the backward pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import fp8, fp8_align, glu
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.fp8 import Rounded, scale_for
from fa2_recipes.ops.glu import activate
from fa2_recipes.ops.tiles import RANK

# A program takes some rows in a span of columns, a block at a time.
_TILE = {"SPAN": 2048, "BLOCK": 64, "ROWS": 64, "num_warps": 4, "STAGES": 3}


def reference(
    gate_up: Tensor, x_low: Tensor, b: Tensor, a: Tensor, scale: float, gelu: bool, out: Rounded, low: Tensor
) -> None:
    active = gate_up.new_empty(out.values.shape)
    glu.forward_reference(gate_up.float().addmm(x_low.float(), b.float().T), active, gelu)
    low.zero_()[:, : len(a)] = scale * active.float() @ a.float().T
    fp8.reference(active, None, out, by_power=True)


def kernel(
    gate_up: Tensor, x_low: Tensor, b: Tensor, a: Tensor, scale: float, gelu: bool, out: Rounded, low: Tensor
) -> None:
    tokens, (rank, width) = len(gate_up), a.shape
    spans, scales = -(-width // _TILE["SPAN"]), fp8_align.new_scales(gate_up, -(-width // _TILE["BLOCK"]))
    lows = scales.new_empty(spans, tokens, rank)
    matrices = (part for matrix in (gate_up, x_low, b, a) for part in (matrix, matrix.stride(0)))
    _forward[(spans * -(-tokens // _TILE["ROWS"]),)](
        *matrices, out.values, scales, lows, tokens, WIDTH=width, USED=rank, RANK=RANK, GELU=gelu, **_TILE
    )
    fp8_align.align(scales, _TILE["BLOCK"], width, out)
    torch.mul(lows.sum(0), scale, out=low.zero_()[:, :rank])


@triton.jit(do_not_specialize=["tokens"])
def _forward(  # type: ignore[no-untyped-def]
    gate_up, stride, x_lows, x_low_stride, b, b_stride, a, a_stride, out, scales, lows, tokens,
    WIDTH: tl.constexpr, USED: tl.constexpr, RANK: tl.constexpr, GELU: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    spans, blocks = (WIDTH + SPAN - 1) // SPAN, (WIDTH + BLOCK - 1) // BLOCK
    span, rank = tl.program_id(0) % spans, tl.arange(0, RANK)[None, :]
    row = (tl.program_id(0) // spans).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x_low, in_lows = x_lows + row * x_low_stride + rank, (row < tokens) & (rank < USED)
    gate_low, up_low = tl.load(x_low, mask=in_lows, other=0), tl.load(x_low + USED, mask=in_lows, other=0)
    image, largest = tl.zeros((ROWS, RANK), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for offset in tl.range(0, SPAN, BLOCK, num_stages=STAGES):
        start = span * SPAN + offset
        column = start + tl.arange(0, BLOCK)
        down, across = column[:, None], column[None, :]
        inside, in_weights = (row < tokens) & (across < WIDTH), (down < WIDTH) & (rank < USED)
        b_gate = tl.load(b + down * b_stride + rank, mask=in_weights, other=0)
        b_up = tl.load(b + (WIDTH + down) * b_stride + USED + rank, mask=in_weights, other=0)
        gates = gate_up + row * stride + across
        gate = tl.dot(gate_low, tl.trans(b_gate), tl.load(gates, mask=inside, other=0).to(tl.float32))
        up = tl.dot(up_low, tl.trans(b_up), tl.load(gates + WIDTH, mask=inside, other=0).to(tl.float32))
        active = (activate(gate, GELU)[0] * up).to(b_up.dtype)
        image = tl.dot(active, tl.load(a + rank * a_stride + down, mask=in_weights, other=0), image)
        active = active.to(tl.float32)
        # The largest value so far, so that most blocks have their row's scale already.
        largest = tl.maximum(largest, tl.max(tl.abs(active), 1, keep_dims=True))
        scale = scale_for(largest, True)
        block = tl.full((ROWS, 1), start // BLOCK, tl.int32)
        tl.store(scales + row * blocks + block, scale, mask=(row < tokens) & (block < blocks))
        tl.store(out + row * WIDTH + across, (active * (1 / scale)).to(out.dtype.element_ty), mask=inside)
    tl.store(lows + (span.to(tl.int64) * tokens + row) * USED + rank, image, mask=in_lows)


forward = by_device(kernel, reference)
