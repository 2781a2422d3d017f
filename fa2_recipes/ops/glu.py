"""A gated activation, `activation(gate) * up`, on the merged output `[tokens, 2 * width]` of those two projections.

The activation is SiLU, or with `gelu` the tanh form of GELU. Both are `gate` times the sigmoid of a polynomial in it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from fa2_recipes.ops.dispatch import by_device

_BLOCK = 1024
# GELU's polynomial is 2 * sqrt(2 / pi) * (x + 0.044715 * x**3).
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


def forward_reference(gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
    out.copy_(_gated(gate_up.float(), gelu))


def backward_reference(gate_up: Tensor, dy: Tensor, gelu: bool = False) -> None:
    """In place: `gate_up` becomes its own gradient, and `dy` the forward pass's output, which weight gradients need."""
    with torch.enable_grad():
        inputs = gate_up.detach().to(torch.float32, copy=True).requires_grad_()
        out = _gated(inputs, gelu)
    gate_up.copy_(torch.autograd.grad(out, inputs, dy.float())[0])
    dy.copy_(out.detach())


def _gated(gate_up: Tensor, gelu: bool) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up


def forward_kernel(gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
    _launch(gate_up, out, gelu, backward=False)


def backward_kernel(gate_up: Tensor, dy: Tensor, gelu: bool = False) -> None:
    _launch(gate_up, dy, gelu, backward=True)


def _launch(gate_up: Tensor, y: Tensor, gelu: bool, backward: bool) -> None:
    _glu[(y.size(0) * -(-y.size(1) // _BLOCK),)](
        gate_up, gate_up.stride(0), y, y.stride(0), WIDTH=y.size(1), BLOCK=_BLOCK, GELU=gelu, BACKWARD=backward
    )


@triton.jit
def activate(gate, GELU: tl.constexpr):  # type: ignore[no-untyped-def]
    """The activation of an fp32 tile, and its derivative."""
    if GELU:
        sigmoid = tl.sigmoid(gate * (_LINEAR + _CUBIC * gate * gate))
        active = gate * sigmoid
        derivative = sigmoid + active * (1 - sigmoid) * (_LINEAR + 3 * _CUBIC * gate * gate)
    else:
        sigmoid = tl.sigmoid(gate)
        active = gate * sigmoid
        derivative = sigmoid + active * (1 - sigmoid)
    return active, derivative


@triton.jit
def _glu(  # type: ignore[no-untyped-def]
    gate_up, stride, y, y_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    per_row = (WIDTH + BLOCK - 1) // BLOCK
    row, column = (tl.program_id(0) // per_row).to(tl.int64), tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gates, outputs = gate_up + row * stride + column, y + row * y_stride + column
    up = tl.load(gates + WIDTH, mask=inside, other=0).to(tl.float32)
    active, derivative = activate(tl.load(gates, mask=inside, other=0).to(tl.float32), GELU)
    if BACKWARD:
        grad = tl.load(outputs, mask=inside, other=0).to(tl.float32)
        tl.store(gates, grad * up * derivative, mask=inside)
        tl.store(gates + WIDTH, grad * active, mask=inside)
    tl.store(outputs, active * up, mask=inside)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)
