"""The gated activation of an expert's row, times the weight that the router gave that row.

`gate_up` is `[rows, 2 * width]`, and `weights` has one fp32 number for each row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.glu import activate


class Gate(NamedTuple):
    gelu: bool = False
    """The tanh form of GELU, and else SiLU."""
    clamp: tuple[float, float] | None = None
    """gpt-oss's limit and sharpness. Gate and up are then interleaved and clamped, and 1 is added to up."""


def forward_reference(gate_up: Tensor, weights: Tensor, gate: Gate, out: Tensor) -> None:
    out.copy_(_gated(gate_up.float(), gate) * weights[:, None])


def backward_reference(gate_up: Tensor, weights: Tensor, gate: Gate, dy: Tensor, d_gate_up: Tensor) -> Tensor:
    """Fills `d_gate_up` and returns the gradient of `weights`. `dy` becomes the forward pass's output."""
    with torch.enable_grad():
        inputs = [values.detach().to(torch.float32, copy=True).requires_grad_() for values in (gate_up, weights)]
        out = _gated(inputs[0], gate) * inputs[1][:, None]
    grads = torch.autograd.grad(out, inputs, dy.float())
    d_gate_up.copy_(grads[0])
    dy.copy_(out.detach())
    return grads[1]


def _gated(gate_up: Tensor, kind: Gate) -> Tensor:
    if kind.clamp:
        limit, sharpness = kind.clamp
        gate, up = gate_up[:, 0::2].clamp(max=limit), gate_up[:, 1::2].clamp(-limit, limit)
        return gate * (sharpness * gate).sigmoid() * (up + 1)
    gate, up = gate_up.chunk(2, dim=1)
    return (functional.gelu(gate, approximate="tanh") if kind.gelu else functional.silu(gate)) * up


def forward_kernel(gate_up: Tensor, weights: Tensor, gate: Gate, out: Tensor) -> None:
    _launch(gate_up, weights, gate, out, None, None)


def backward_kernel(gate_up: Tensor, weights: Tensor, gate: Gate, dy: Tensor, d_gate_up: Tensor) -> Tensor:
    d_weights = torch.empty_like(weights)
    _launch(gate_up, weights, gate, dy, d_gate_up, d_weights)
    return d_weights


def _launch(
    gate_up: Tensor, weights: Tensor, gate: Gate, y: Tensor, d_gate_up: Tensor | None, d_weights: Tensor | None
) -> None:
    d_stride = 0 if d_gate_up is None else d_gate_up.stride(0)
    limit, sharpness = gate.clamp or (None, None)
    _routed[(len(y),)](
        *(gate_up, gate_up.stride(0), weights, y, y.stride(0), d_gate_up, d_stride, d_weights),
        WIDTH=y.size(1),
        BLOCK=min(triton.next_power_of_2(y.size(1)), 1024),
        GELU=gate.gelu,
        LIMIT=limit,
        SHARPNESS=sharpness,
    )


@triton.jit
def _routed(  # type: ignore[no-untyped-def]
    gate_up, stride, weights, y, y_stride, d_gate_up, d_stride, d_weights, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    GELU: tl.constexpr, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weight, d_weight = tl.load(weights + row), tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        column, both = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
        inside, outputs = column < WIDTH, y + row * y_stride + column
        if LIMIT is not None:
            pairs = tl.load(gate_up + row * stride + both, mask=both < 2 * WIDTH, other=0).to(tl.float32)
            gate, raw_up = tl.split(tl.reshape(pairs, (BLOCK, 2)))
            # Not `minimum`, which would turn a NaN into the limit.
            active, derivative = activate(SHARPNESS * tl.where(gate > LIMIT, LIMIT, gate), False)
            active, derivative = active / SHARPNESS, tl.where(gate > LIMIT, 0.0, derivative)
            up = 1 + tl.where(raw_up > LIMIT, LIMIT, tl.where(raw_up < -LIMIT, -LIMIT, raw_up))
        else:
            gate = tl.load(gate_up + row * stride + column, mask=inside, other=0).to(tl.float32)
            up = tl.load(gate_up + row * stride + WIDTH + column, mask=inside, other=0).to(tl.float32)
            active, derivative = activate(gate, GELU)
        if d_gate_up is not None:
            grad = tl.load(outputs, mask=inside, other=0).to(tl.float32)
            d_weight += grad * active * up
            d_gate, d_up = grad * weight * up * derivative, grad * weight * active
            if LIMIT is not None:
                d_pairs = tl.join(d_gate, tl.where(tl.abs(raw_up) > LIMIT, 0.0, d_up))
                tl.store(d_gate_up + row * d_stride + both, tl.reshape(d_pairs, (2 * BLOCK,)), mask=both < 2 * WIDTH)
            else:
                tl.store(d_gate_up + row * d_stride + column, d_gate, mask=inside)
                tl.store(d_gate_up + row * d_stride + WIDTH + column, d_up, mask=inside)
        tl.store(outputs, active * up * weight, mask=inside)
    if d_gate_up is not None:
        tl.store(d_weights + row, tl.sum(d_weight))


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)
