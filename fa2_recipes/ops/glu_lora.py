"""A gated activation's backward pass, with the products of LoRA that would each read its wide results again.

The gate, up and down projections have one `rank`, of at most `RANK`. `gate_up` becomes its own gradient d, and `d_low`
becomes `scale * d @ b`. Returned in fp32 are the gradients of down's A, and of gate's and up's B.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import glu
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.glu import activate
from fa2_recipes.ops.tiles import RANK, once

# A program takes a part of the tokens in a block of columns, some rows at a time. These fit in the 99 KiB of shared
# memory that the smaller Ampere cards have.
_TILE = {"PART": 512, "BLOCK": 128, "ROWS": 32}


def reference(
    gate_up: Tensor, dy: Tensor, dy_low: Tensor, x_low: Tensor, b: Tensor, rank: int, scale: float, d_low: Tensor,
    gelu: bool = False,
) -> list[Tensor]:  # fmt: skip
    """`b` is block-diagonal. It and the low-rank images have gate's columns first, then up's, then zeros."""
    active = dy.clone()
    glu.backward_reference(gate_up, active, gelu)
    d_low.copy_(scale * torch.mm(gate_up.float(), b.float()))
    halves = zip(gate_up.chunk(2, dim=1), x_low[:, : 2 * rank].chunk(2, dim=1), strict=True)
    return [left.T.float() @ right.float() for left, right in ((dy_low[:, :rank], active), *halves)]


def kernel(
    gate_up: Tensor, dy: Tensor, dy_low: Tensor, x_low: Tensor, b: Tensor, rank: int, scale: float, d_low: Tensor,
    gelu: bool = False,
) -> list[Tensor]:  # fmt: skip
    tokens, width = dy.shape
    blocks, parts = -(-width // _TILE["BLOCK"]), -(-tokens // _TILE["PART"])
    # Each program writes sums of its own. Atomic additions would come in another order in each run.
    lows = dy.new_empty(blocks, tokens, 2 * rank, dtype=torch.float32)
    sums = dy.new_empty(parts, 3, rank * width, dtype=torch.float32)
    matrices = (part for matrix in (gate_up, dy, dy_low, x_low, b) for part in (matrix, matrix.stride(0)))
    _backward[(blocks, parts)](*matrices, lows, sums, tokens, WIDTH=width, USED=rank, RANK=RANK, GELU=gelu, **_TILE)
    torch.mul(lows.sum(0), scale, out=d_low.zero_()[:, : 2 * rank])
    da, db_gate, db_up = sums.sum(0)
    return [da.view(rank, width), db_gate.view(width, rank), db_up.view(width, rank)]


@triton.jit(do_not_specialize=["tokens"])
def _backward(  # type: ignore[no-untyped-def]
    gate_up, stride, dys, dy_stride, dy_lows, dy_low_stride, x_lows, x_low_stride, b, b_stride,
    lows, sums, tokens, WIDTH: tl.constexpr, USED: tl.constexpr, RANK: tl.constexpr,
    GELU: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, part, rank = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, RANK)[None, :]
    column = block * BLOCK + tl.arange(0, BLOCK)
    down, across = column[:, None], column[None, :]
    in_weights = (down < WIDTH) & (rank < USED)
    b_gate = tl.load(b + down * b_stride + rank, mask=in_weights, other=0)
    b_up = tl.load(b + (WIDTH + down) * b_stride + USED + rank, mask=in_weights, other=0)
    da = tl.zeros((BLOCK, RANK), tl.float32)
    db_gate, db_up = da, da
    lows += block.to(tl.int64) * tokens * 2 * USED
    for start in tl.range(0, PART, ROWS, num_stages=3):
        row = part * PART + start + tl.arange(0, ROWS)[:, None]
        inside, in_lows = (row < tokens) & (across < WIDTH), (row < tokens) & (rank < USED)
        gates, x_low = gate_up + row * stride + across, x_lows + row * x_low_stride + rank
        gate = tl.load(gates, mask=inside, other=0).to(tl.float32)
        up = tl.load(gates + WIDTH, mask=inside, other=0).to(tl.float32)
        dy = tl.load(dys + row * dy_stride + across, mask=inside, other=0).to(tl.float32)
        dy_low = tl.load(dy_lows + row * dy_low_stride + rank, mask=in_lows, other=0)
        gate_low, up_low = tl.load(x_low, mask=in_lows, other=0), tl.load(x_low + USED, mask=in_lows, other=0)
        activated, derivative = activate(gate, GELU)
        d_gate = once((dy * up * derivative).to(b_gate.dtype))
        d_up, active = once((dy * activated).to(b_gate.dtype)), once((activated * up).to(b_gate.dtype))
        tl.store(gates, d_gate, mask=inside)
        tl.store(gates + WIDTH, d_up, mask=inside)
        da = tl.dot(tl.trans(active), dy_low, da)
        db_gate, db_up = tl.dot(tl.trans(d_gate), gate_low, db_gate), tl.dot(tl.trans(d_up), up_low, db_up)
        tl.store(lows + row * 2 * USED + rank, tl.dot(d_gate, b_gate), mask=in_lows)
        tl.store(lows + row * 2 * USED + USED + rank, tl.dot(d_up, b_up), mask=in_lows)
    sums += part * 3 * USED * WIDTH
    tl.store(sums + rank * WIDTH + down, da, mask=in_weights)
    tl.store(sums + (WIDTH + down) * USED + rank, db_gate, mask=in_weights)
    tl.store(sums + (2 * WIDTH + down) * USED + rank, db_up, mask=in_weights)


backward = by_device(kernel, reference)
