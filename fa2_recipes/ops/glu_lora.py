"""A gated activation's backward pass, with the products of LoRA that would each read its wide results again.

The gate, up and down projections have one `rank`, of at most `RANK`. `gate_up` becomes its own gradient d, and `d_low`
becomes `scale * d @ b`. Returned in fp32 are the gradients of down's A, and of gate's and up's B.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops import fp8, fp8_align, glu
from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.fp8 import Rounded, scale_for
from fa2_recipes.ops.glu import activate
from fa2_recipes.ops.tiles import RANK, once

# A program takes a part of the tokens in a block of columns, in some steps of rows. These fit in the 99 KiB of shared
# memory that the smaller Ampere cards have.
_TILE = {"BLOCK": 128, "ROWS": 32, "num_warps": 4, "STAGES": 3}
_FP8_TILE = {"BLOCK": 64, "ROWS": 64, "num_warps": 4, "STAGES": 3}
_STEPS = 16


class Fp8(NamedTuple):
    """Between FP8 products, `gate_up` and `dy` still lack LoRA's terms. `gate_up` stays, and d is written to `out`."""

    a: Tensor
    """The down projection's."""
    factors: Tensor
    """Each column of d is multiplied by its own before it is rounded."""
    out: Rounded


def reference(
    gate_up: Tensor, dy: Tensor, dy_low: Tensor, x_low: Tensor, b: Tensor, rank: int, scale: float, d_low: Tensor,
    gelu: bool = False, between: Fp8 | None = None,
) -> list[Tensor]:  # fmt: skip
    """`b` is block-diagonal. It and the low-rank images have gate's columns first, then up's, then zeros."""
    active = dy.clone()
    if between:
        gate_up = gate_up.float().addmm(x_low.float(), b.float().T)
        active = dy.float().addmm(dy_low[:, :rank].float(), between.a.float())
    glu.backward_reference(gate_up, active, gelu)
    if between:
        fp8.reference(gate_up, between.factors, between.out, by_power=True)
    d_low.copy_(scale * torch.mm(gate_up.float(), b.float()))
    halves = zip(gate_up.chunk(2, dim=1), x_low[:, : 2 * rank].chunk(2, dim=1), strict=True)
    return [left.T.float() @ right.float() for left, right in ((dy_low[:, :rank], active), *halves)]


def kernel(
    gate_up: Tensor, dy: Tensor, dy_low: Tensor, x_low: Tensor, b: Tensor, rank: int, scale: float, d_low: Tensor,
    gelu: bool = False, between: Fp8 | None = None,
) -> list[Tensor]:  # fmt: skip
    (tokens, width), tile = dy.shape, _FP8_TILE if between else _TILE
    blocks = -(-width // tile["BLOCK"])
    part_rows = _rows_of_a_part(tokens, blocks, tile["ROWS"], dy.device)
    parts = -(-tokens // part_rows)
    # Each program writes sums of its own. Atomic additions would come in another order in each run.
    lows = dy.new_empty(blocks, tokens, 2 * rank, dtype=dy.dtype if between else torch.float32)
    sums = dy.new_empty(parts, 3, rank * width, dtype=torch.float32)
    matrices = (part for matrix in (gate_up, dy, dy_low, x_low, b) for part in (matrix, matrix.stride(0)))
    scales = fp8_align.new_scales(dy, blocks) if between else None
    rounding = (
        (between.a, between.a.stride(0), between.factors, between.out.values) if between else (None, 0, None, None)
    )
    _backward[(blocks, parts)](
        *matrices,
        *rounding,
        scales,
        lows,
        sums,
        tokens,
        part_rows,
        WIDTH=width,
        USED=rank,
        RANK=RANK,
        GELU=gelu,
        **tile,
    )
    if between and scales is not None:
        fp8_align.align(scales, tile["BLOCK"], width, between.out)
    torch.mul(lows.sum(0, dtype=torch.float32), scale, out=d_low.zero_()[:, : 2 * rank])
    da, db_gate, db_up = sums.sum(0)
    return [da.view(rank, width), db_gate.view(width, rank), db_up.view(width, rank)]


def _rows_of_a_part(tokens: int, blocks: int, rows: int, device: torch.device) -> int:
    """About `_STEPS` times `rows`, so that the programs fill whole waves. A few more would take a wave of their own."""
    at_once = _programs_at_once(device)
    waves = max(round(tokens / (_STEPS * rows) * blocks / at_once), 1)
    return rows * max(-(-tokens // (rows * max(waves * at_once // blocks, 1))), _STEPS // 2)


@functools.cache
def _programs_at_once(device: torch.device) -> int:
    """The registers of a multiprocessor hold two."""
    return 2 * (torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4)


@triton.jit(do_not_specialize=["tokens", "part_rows"])
def _backward(  # type: ignore[no-untyped-def]
    gate_up, stride, dys, dy_stride, dy_lows, dy_low_stride, x_lows, x_low_stride, b, b_stride,
    a, a_stride, factors, out, scales, lows, sums, tokens, part_rows,
    WIDTH: tl.constexpr, USED: tl.constexpr, RANK: tl.constexpr,
    GELU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    block, part, rank = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, RANK)[None, :]
    column = block * BLOCK + tl.arange(0, BLOCK)
    down, across = column[:, None], column[None, :]
    in_weights = (down < WIDTH) & (rank < USED)
    b_gate = tl.load(b + down * b_stride + rank, mask=in_weights, other=0)
    b_up = tl.load(b + (WIDTH + down) * b_stride + USED + rank, mask=in_weights, other=0)
    if out is not None:
        a_down = tl.load(a + rank * a_stride + down, mask=in_weights, other=0)
        gate_factors = tl.load(factors + across, mask=across < WIDTH, other=0)
        up_factors = tl.load(factors + WIDTH + across, mask=across < WIDTH, other=0)
    da = tl.zeros((BLOCK, RANK), tl.float32)
    db_gate, db_up = da, da
    lows += block.to(tl.int64) * tokens * 2 * USED
    for start in tl.range(0, part_rows, ROWS, num_stages=STAGES):
        row = part * part_rows + start + tl.arange(0, ROWS)[:, None]
        inside, in_lows = (row < tokens) & (across < WIDTH), (row < tokens) & (rank < USED)
        gates, x_low = gate_up + row * stride + across, x_lows + row * x_low_stride + rank
        gate = tl.load(gates, mask=inside, other=0).to(tl.float32)
        up = tl.load(gates + WIDTH, mask=inside, other=0).to(tl.float32)
        dy = tl.load(dys + row * dy_stride + across, mask=inside, other=0).to(tl.float32)
        dy_low = tl.load(dy_lows + row * dy_low_stride + rank, mask=in_lows, other=0)
        gate_low, up_low = tl.load(x_low, mask=in_lows, other=0), tl.load(x_low + USED, mask=in_lows, other=0)
        if out is not None:
            gate, up = tl.dot(gate_low, tl.trans(b_gate), gate), tl.dot(up_low, tl.trans(b_up), up)
            dy = tl.dot(dy_low, tl.trans(a_down), dy)
        activated, derivative = activate(gate, GELU)
        d_gate = once((dy * up * derivative).to(b_gate.dtype))
        d_up, active = once((dy * activated).to(b_gate.dtype)), once((activated * up).to(b_gate.dtype))
        if out is None:
            tl.store(gates, d_gate, mask=inside)
            tl.store(gates + WIDTH, d_up, mask=inside)
        else:
            left, right = d_gate.to(tl.float32) * gate_factors, d_up.to(tl.float32) * up_factors
            scale = scale_for(tl.max(tl.maximum(tl.abs(left), tl.abs(right)), 1, keep_dims=True), True)
            tl.store(scales + row * tl.num_programs(0) + block, scale, mask=row < tokens)
            places = out + row * 2 * WIDTH + across
            tl.store(places, (left * (1 / scale)).to(out.dtype.element_ty), mask=inside)
            tl.store(places + WIDTH, (right * (1 / scale)).to(out.dtype.element_ty), mask=inside)
        da = tl.dot(tl.trans(active), dy_low, da)
        db_gate, db_up = tl.dot(tl.trans(d_gate), gate_low, db_gate), tl.dot(tl.trans(d_up), up_low, db_up)
        tl.store(lows + row * 2 * USED + rank, tl.dot(d_gate, b_gate), mask=in_lows)
        tl.store(lows + row * 2 * USED + USED + rank, tl.dot(d_up, b_up), mask=in_lows)
    sums += part * 3 * USED * WIDTH
    tl.store(sums + rank * WIDTH + down, da, mask=in_weights)
    tl.store(sums + (WIDTH + down) * USED + rank, db_gate, mask=in_weights)
    tl.store(sums + (2 * WIDTH + down) * USED + rank, db_up, mask=in_weights)


backward = by_device(kernel, reference)
