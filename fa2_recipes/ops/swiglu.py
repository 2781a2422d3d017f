"""SwiGLU on the merged output of the gate and up projections, `[tokens, 2 * width]`."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from fa2_recipes.ops.dispatch import by_device

_BLOCK = 1024


def forward_reference(gate_up: Tensor, out: Tensor) -> None:
    gate, up = gate_up.float().chunk(2, dim=1)
    out.copy_(silu(gate) * up)


def backward_reference(gate_up: Tensor, dy: Tensor) -> None:
    """In place: `gate_up` becomes its own gradient, and `dy` the forward pass's output, which LoRA's gradient needs."""
    (gate, up), slope = gate_up.float().chunk(2, dim=1), dy.float()
    sigmoid = gate.sigmoid()
    active = gate * sigmoid
    results = (slope * up * (sigmoid + active * (1 - sigmoid)), slope * active, active * up)
    for target, result in zip((*gate_up.chunk(2, dim=1), dy), results, strict=True):
        target.copy_(result)


def forward_kernel(gate_up: Tensor, out: Tensor) -> None:
    _launch(gate_up, out, backward=False)


def backward_kernel(gate_up: Tensor, dy: Tensor) -> None:
    _launch(gate_up, dy, backward=True)


def _launch(gate_up: Tensor, y: Tensor, backward: bool) -> None:
    _swiglu[(y.size(0) * -(-y.size(1) // _BLOCK),)](
        gate_up, gate_up.stride(0), y, y.stride(0), WIDTH=y.size(1), BLOCK=_BLOCK, BACKWARD=backward
    )


@triton.jit
def _swiglu(gate_up, stride, y, y_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr):  # type: ignore[no-untyped-def]
    per_row = (WIDTH + BLOCK - 1) // BLOCK
    row, column = (tl.program_id(0) // per_row).to(tl.int64), tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gates, outputs = gate_up + row * stride + column, y + row * y_stride + column
    gate = tl.load(gates, mask=inside, other=0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=inside, other=0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    active = gate * sigmoid
    if BACKWARD:
        slope = tl.load(outputs, mask=inside, other=0).to(tl.float32)
        tl.store(gates, slope * up * (sigmoid + active * (1 - sigmoid)), mask=inside)
        tl.store(gates + WIDTH, slope * active, mask=inside)
    tl.store(outputs, active * up, mask=inside)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)
