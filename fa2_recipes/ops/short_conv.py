"""What comes before a delta net's scan: a short causal convolution, SiLU, and queries and keys of length 1.

`x` is `[tokens, channels]`, with the queries' channels, then the keys' and the values'. `weight` is `[channels, width]`
and contiguous. `windows` has, for each token, itself and then the tokens before it in its sequence, or -1. `parts` are
the queries, keys and values as contiguous `[tokens, heads, size]`, or their gradients.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad, silu

from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.glu import activate

# What transformers adds to the squared length of a query or a key.
_EPS = tl.constexpr(1e-6)
_ROWS = 16


def forward_reference(x: Tensor, weight: Tensor, windows: Tensor, parts: Sequence[Tensor]) -> None:
    for part, values in zip(parts, _finished(_sums(x, weight, windows), parts), strict=True):
        part.copy_(values)


def backward_reference(
    x: Tensor, weight: Tensor, windows: Tensor, parts: Sequence[Tensor], d_sums: Tensor, trains: bool
) -> Tensor | None:
    """Fills the gradient of the convolution's output, which is contiguous. Returns that of a weight that `trains`."""
    with torch.enable_grad():
        weight = weight.detach().float().requires_grad_()
        sums = _sums(x.detach(), weight, windows)
        found, d_weight = torch.autograd.grad(_finished(sums, parts), (sums, weight), [one.float() for one in parts])
    d_sums.copy_(found)
    return d_weight if trains else None


def _sums(x: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    # Index -1 finds a row of zeros.
    return (pad(x.float(), (0, 0, 0, 1))[windows] * weight.flip(1).T).sum(1)


def _finished(sums: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    pieces = silu(sums).split([part[0].numel() for part in parts], dim=1)
    *normed, value = (piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True))
    return [*(one * (one.square().sum(2, keepdim=True) + _EPS.value).rsqrt() for one in normed), value]


def forward_kernel(x: Tensor, weight: Tensor, windows: Tensor, parts: Sequence[Tensor]) -> None:
    _launch(x, weight, windows, parts, None, None)


def backward_kernel(
    x: Tensor, weight: Tensor, windows: Tensor, parts: Sequence[Tensor], d_sums: Tensor, trains: bool
) -> Tensor | None:
    shares = x.new_empty(-(-len(x) // _ROWS), *weight.shape, dtype=torch.float32) if trains else None
    _launch(x, weight, windows, parts, d_sums, shares)
    return None if shares is None else shares.sum(0)


def _launch(
    x: Tensor, weight: Tensor, windows: Tensor, parts: Sequence[Tensor], d_sums: Tensor | None, shares: Tensor | None
) -> None:
    (tokens, heads, size), (channels, width) = parts[0].shape, weight.shape
    _convolve[(-(-channels // size), -(-tokens // _ROWS))](
        *(x, x.stride(0), weight, windows, *parts, d_sums, shares, tokens),
        CHANNELS=channels,
        KEYS=heads * size,
        SIZE=size,
        WIDTH=width,
        ROWS=_ROWS,
        BLOCK=triton.next_power_of_2(size),
        num_warps=2,
    )


@triton.jit(do_not_specialize=["tokens"])
def _convolve(  # type: ignore[no-untyped-def]
    x, stride, weight, windows, query, key, value, d_sums, shares, tokens,
    CHANNELS: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    first, lane, block = tl.program_id(0) * SIZE, tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    token, channel = block * ROWS + tl.arange(0, ROWS), first + lane
    is_token, is_channel = token < tokens, (lane < SIZE) & (channel < CHANNELS)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for back in tl.static_range(WIDTH):
        factors = tl.load(weight + channel * WIDTH + WIDTH - 1 - back, mask=is_channel, other=0).to(tl.float32)
        sums += _earlier(x + channel, stride, windows + token * WIDTH + back, is_token, is_channel) * factors[None, :]
    out, derivative = activate(sums, False)
    row, column, inside = token[:, None], channel[None, :], is_token[:, None] & is_channel[None, :]
    scale = tl.where(column < 2 * KEYS, tl.rsqrt(tl.sum(out * out, axis=1)[:, None] + _EPS), 1.0)
    out *= scale
    if first < KEYS:
        places = query + row * KEYS + column
    elif first < 2 * KEYS:
        places = key + row * KEYS + (column - KEYS)
    else:
        places = value + row * (CHANNELS - 2 * KEYS) + (column - 2 * KEYS)
    if d_sums is None:
        tl.store(places, out, mask=inside)
    else:
        grad = tl.load(places, mask=inside, other=0).to(tl.float32)
        along = tl.where(column < 2 * KEYS, tl.sum(grad * out, axis=1)[:, None], 0.0)
        grad = (grad - out * along) * scale * derivative
        tl.store(d_sums + row * CHANNELS + column, grad, mask=inside)
        if shares is not None:
            for back in tl.static_range(WIDTH):
                read = _earlier(x + channel, stride, windows + token * WIDTH + back, is_token, is_channel)
                share = tl.sum(grad * read, axis=0)
                tl.store(shares + (block * CHANNELS + channel) * WIDTH + WIDTH - 1 - back, share, mask=is_channel)


@triton.jit
def _earlier(columns, stride, window, is_token, is_channel):  # type: ignore[no-untyped-def]
    row = tl.load(window, mask=is_token, other=-1).to(tl.int64)[:, None]
    return tl.load(columns[None, :] + row * stride, mask=(row >= 0) & is_channel[None, :], other=0).to(tl.float32)


forward = by_device(forward_kernel, forward_reference)
backward = by_device(backward_kernel, backward_reference)
