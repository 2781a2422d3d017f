"""What the kernels with small matrix products inside have in common."""

import torch
import triton
import triton.language as tl
from torch import Tensor

RANK = 16
"""The highest rank of LoRA that they take. Its sums already fill the registers."""

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    """They are made for the half-precision tensor cores of Ampere and later. A CPU runs their references."""
    if device.type != "cuda":
        return True
    return dtype != torch.float32 and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that stays in fp32 after its sum."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


@triton.jit
def once(tile):  # type: ignore[no-untyped-def]
    """`tile`, in half precision. The compiler would compute it anew for each product that reads it, and spill."""
    if _COMPILED:
        tl.static_assert(tile.dtype.primitive_bitwidth == 16)
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)
    return tile
