"""Multiplies attention's output by the sigmoid of its gates. All tensors are `[tokens, heads, size]`.

The gates and their gradient may have other heads between their own. The rest are contiguous.
"""

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

_BLOCK = 1024


def forward_reference(x: Tensor, gates: Tensor, out: Tensor) -> None:
    out.copy_(x * gates.float().sigmoid())


def backward_reference(dy: Tensor, gates: Tensor, out: Tensor, d_gates: Tensor) -> None:
    """`out` is the forward pass's result. `dy` becomes the gradient of its input."""
    sigmoid = gates.float().sigmoid()
    d_gates.copy_(dy * (1 - sigmoid) * out)
    dy.copy_(dy * sigmoid)


def forward_kernel(x: Tensor, gates: Tensor, out: Tensor) -> None:
    _launch(x, gates, out, None)


def backward_kernel(dy: Tensor, gates: Tensor, out: Tensor, d_gates: Tensor) -> None:
    _launch(dy, gates, out, d_gates)


def _launch(x: Tensor, gates: Tensor, out: Tensor, d_gates: Tensor | None) -> None:
    (tokens, heads, size), d_strides = x.shape, (0, 0) if d_gates is None else d_gates.stride()[:2]
    _gate[(tokens, -(-heads * size // _BLOCK))](
        x, gates, *gates.stride()[:2], out, d_gates, *d_strides, WIDTH=heads * size, SIZE=size, BLOCK=_BLOCK
    )


@triton.jit
def _gate(  # type: ignore[no-untyped-def]
    x, gates, stride, head_stride, out, d_gates, d_stride, d_head_stride,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, head, lane, inside = token * WIDTH + column, column // SIZE, column % SIZE, column < WIDTH
    sigmoid = tl.sigmoid(tl.load(gates + token * stride + head * head_stride + lane, mask=inside).to(tl.float32))
    values = tl.load(x + place, mask=inside).to(tl.float32)
    if d_gates is None:
        tl.store(out + place, values * sigmoid, mask=inside)
    else:
        grad = values * (1 - sigmoid) * tl.load(out + place, mask=inside).to(tl.float32)
        tl.store(d_gates + token * d_stride + head * d_head_stride + lane, grad, mask=inside)
        tl.store(x + place, values * sigmoid, mask=inside)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)
