"""Multiplies a few rows by frozen weights as they are stored, in 4 bits or dense, with no dense copy in between.

    out = x [W1; W2; ...]' + low b' + bias + residual

Each weight is rounded as `nf4.py` rounds it, and the whole sum is rounded once. Each further term may be None, and
`out` may be `residual`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from bitsandbytes.functional import dequantize_4bit
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

Stored = tuple[Tensor, Any]
"""A dense weight and None, or packed 4-bit weights and their quantization state."""

_SETTINGS = {"OUTPUTS": 64, "BLOCK": 64, "num_warps": 4, "num_stages": 4}
_SCALED = tl.constexpr(64)
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def suits(weights: Sequence[Stored], inputs: int) -> bool:
    """Whether one launch can take them: they are stored alike, and no block of 4-bit weights passes a row's end."""
    forms = {(state.blocksize, state.nested, state.quant_type) if state else w.dtype for w, state in weights}
    state = weights[0][1]
    return len(forms) == 1 and (state is None or inputs % state.blocksize == state.blocksize % _SCALED.value == 0)


def reference(
    x: Tensor, weights: Sequence[Stored], low: Any, b: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    dense = (dequantize_4bit(weight, state).view(state.shape) if state else weight for weight, state in weights)
    y = torch.cat([x.float() @ weight.to(x.dtype).float().T for weight in dense], dim=1)
    y = y if low is None else y.addmm_(low.float(), b.float().T)
    out.copy_(sum((term for term in (bias, residual) if term is not None), y))


def kernel(
    x: Tensor, weights: Sequence[Stored], low: Any, b: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    tensors, widths, first = [], [], weights[0][1]
    for weight, state in weights:
        outer = (state.state2.code, state.state2.absmax, state.offset) if state and state.nested else ()
        tensors.append((weight.view(-1).view(torch.uint8), state.code, state.absmax, *outer) if state else (weight,))
        widths.append(state.shape[0] if state else len(weight))
    starts = (0, *itertools.accumulate(-(-width // _SETTINGS["OUTPUTS"]) for width in widths))
    rows = 16 if len(x) <= 16 else 64
    matrices = (
        one for matrix in (x, low, b, residual, out) for one in (matrix, 0 if matrix is None else matrix.stride(0))
    )
    _product[(-(-len(x) // rows), starts[-1])](
        *(tuple(tensors), *matrices, bias, len(x), starts, (0, *itertools.accumulate(widths)), x.size(1), b.size(1)),
        PER_SCALE=first.blocksize if first else 0,
        PER_OUTER=first.state2.blocksize if first and first.nested else 0,
        ROWS=rows,
        **_SETTINGS,
    )


@triton.jit
def _looked_up(table, index):  # type: ignore[no-untyped-def]
    """`table[index]` in fp32. A usual load would be staged through shared memory, as if it were an operand."""
    if _COMPILED:
        values = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=r,l", [(table + index).to(tl.int64)], tl.float32, is_pure=True, pack=1
        )
    else:
        values = tl.load(table + index)
    return values


@triton.jit
def _weights(  # type: ignore[no-untyped-def]
    stored, output, start, INPUTS: tl.constexpr, PER_SCALE: tl.constexpr, PER_OUTER: tl.constexpr,
    OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`[OUTPUTS, BLOCK]` weights from the column `start` on. Those past a row's end are finite, and meet zeros."""
    if PER_SCALE:
        pair = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
        bits = tl.load(stored[0] + output * (INPUTS // 2) + pair, mask=pair < INPUTS // 2, other=0).to(tl.int32)
        column = tl.minimum(start + tl.arange(0, BLOCK // _SCALED)[None, :] * _SCALED, INPUTS - 1)
        block = output * (INPUTS // PER_SCALE) + column // PER_SCALE
        scale = tl.load(stored[2] + block)
        if PER_OUTER:
            scale = _looked_up(stored[3], scale.to(tl.int32)) * tl.load(stored[4] + block // PER_OUTER)
            scale += tl.load(stored[5])
        scale = tl.broadcast_to(scale[:, :, None], (OUTPUTS, BLOCK // _SCALED, _SCALED)).reshape(OUTPUTS, BLOCK)
        # In each byte the high half comes first.
        values = _looked_up(stored[1], tl.interleave(bits >> 4, bits & 15)) * scale
    else:
        column = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(stored[0] + output * INPUTS + column, mask=column < INPUTS, other=0)
    return values


@triton.jit(do_not_specialize=["rows"])
def _product(  # type: ignore[no-untyped-def]
    tensors, x, x_stride, low, low_stride, b, b_stride, residual, residual_stride, out, out_stride, bias, rows,
    STARTS: tl.constexpr, FIRSTS: tl.constexpr, INPUTS: tl.constexpr, SPARE: tl.constexpr, PER_SCALE: tl.constexpr,
    PER_OUTER: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # The product is transposed, so that the weights are the operand that tensor cores take from registers.
    row, program = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :], tl.program_id(1)
    for job in tl.static_range(len(tensors)):
        if (program >= STARTS[job]) & (program < STARTS[job + 1]):
            own = (program - STARTS[job]) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
            output, inside = FIRSTS[job] + own, own < FIRSTS[job + 1] - FIRSTS[job]
            total = tl.zeros((OUTPUTS, ROWS), tl.float32)
            for start in range(0, INPUTS, BLOCK):
                column = start + tl.arange(0, BLOCK)[:, None]
                values = tl.load(x + row * x_stride + column, mask=(row < rows) & (column < INPUTS), other=0)
                weights = _weights(
                    tensors[job], tl.where(inside, own, 0), start, INPUTS, PER_SCALE, PER_OUTER, OUTPUTS, BLOCK
                )
                total = tl.dot(weights.to(values.dtype), values, total)
            if low is not None:
                for start in range(0, SPARE, 64):
                    rank = start + tl.arange(0, 64)
                    images = tl.load(low + row * low_stride + rank[:, None], mask=row < rows, other=0)
                    total = tl.dot(tl.load(b + output * b_stride + rank[None, :], mask=inside, other=0), images, total)
            if bias is not None:
                total += tl.load(bias + output, mask=inside, other=0).to(tl.float32)
            if residual is not None:
                added = tl.load(residual + row * residual_stride + output, mask=inside & (row < rows), other=0)
                total += added.to(tl.float32)
            tl.store(out + row * out_stride + output, total, mask=inside & (row < rows))


multiply = by_device(kernel, reference)
