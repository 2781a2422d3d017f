"""A gated delta net's convolution and scan for generating: from each request's stored state, which they advance.

A request's tokens are the rows from `offsets[request]` to the next offset. Its state lies at `seats[request]`, and a
request whose seat is -1 is passed over. `tails` is `[seats, width - 1, channels]`: the convolution's last inputs.
`states` is fp32 `[seats, value heads, value size, key size]`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus

from fa2_recipes.ops.dispatch import by_device
from fa2_recipes.ops.movable import Movable, pointer

_CHANNELS = 256
# With one warp, a program's sums need no shared memory.
_SCAN = {"BLOCK": 8, "num_warps": 1}


def reference(
    qkv: Tensor, others: Sequence[Tensor], offsets: Tensor, seats: Tensor, tails: Movable, states: Movable
) -> Tensor:
    """`others` are `b`, `a`, the filters, `A_log` and `dt_bias`. Returns `[tokens, value heads, value size]`."""
    (b, a, filters, a_log, dt_bias), (_, heads, value_size, key_size) = others, states.tensor.shape
    decay, beta = (-a_log.float().exp() * softplus(a.float() + dt_bias)).exp(), b.float().sigmoid()
    out, lengths = qkv.new_zeros(len(qkv), heads, value_size), offsets.diff()
    for length in lengths[seats >= 0].unique().tolist():
        alike = (lengths == length) & (seats >= 0)
        seat, tokens = seats[alike], offsets[:-1][alike, None] + torch.arange(length, device=qkv.device)
        inputs = torch.cat([tails.tensor[seat], qkv[tokens]], 1)
        tails.tensor[seat] = inputs[:, length:]
        mixed = silu(conv1d(inputs.mT.float(), filters.float(), groups=len(filters))).mT.to(qkv.dtype).float()
        both, v = mixed.tensor_split([-heads * value_size], dim=2)
        both = both.unflatten(2, (2, -1, key_size))
        both = both * (both.square().sum(4, keepdim=True) + 1e-6).rsqrt()
        q, k = both.repeat_interleave(heads // both.size(3), dim=3)[..., None].unbind(2)
        state, v = states.tensor[seat], v.unflatten(2, (heads, value_size, 1))
        for at, token in enumerate(tokens.T):
            state *= decay[token, :, None, None]
            state.addcmul_((v[:, at] - state @ k[:, at]) * beta[token, :, None, None], k[:, at].mT)
            out[token] = ((state @ q[:, at])[..., 0] * key_size**-0.5).to(out.dtype)
        states.tensor[seat] = state
    return out


def kernel(
    qkv: Tensor, others: Sequence[Tensor], offsets: Tensor, seats: Tensor, tails: Movable, states: Movable
) -> Tensor:
    (b, a, filters, a_log, dt_bias), (_, heads, value_size, key_size) = others, states.tensor.shape
    channels, width = qkv.size(1), filters.size(2)
    mixed, out = qkv.new_empty(qkv.shape), qkv.new_empty(len(qkv), heads, value_size)
    tile: dict[str, Any] = {"TOKENS": 1 if len(qkv) == len(seats) else 16, "TAPS": triton.next_power_of_2(width)}
    _convolve[(len(seats), -(-channels // _CHANNELS))](
        qkv, qkv.stride(0), filters, offsets, seats, tails.address, mixed, channels, width, _CHANNELS, **tile
    )
    shape = (channels - heads * value_size) // (2 * key_size), heads, key_size, value_size
    _scan[(len(seats), heads, -(-value_size // _SCAN["BLOCK"]))](
        *(mixed, b, b.stride(0), a, a.stride(0), a_log, dt_bias, offsets, seats, states.address, out, key_size**-0.5),
        *(*shape, triton.next_power_of_2(key_size)),
        **_SCAN,
    )
    return out


@triton.jit
def _convolve(  # type: ignore[no-untyped-def]
    qkv, stride, filters, offsets, seats, tails_address, mixed, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, TOKENS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    seat, first = tl.load(seats + tl.program_id(0)), tl.load(offsets + tl.program_id(0))
    if seat >= 0:
        length = (tl.load(offsets + tl.program_id(0) + 1) - first).to(tl.int32)
        channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        # Token -1 is the last one before this call.
        tail = pointer(tails_address, qkv.dtype.element_ty) + (seat + 1) * (WIDTH - 1) * CHANNELS + channel
        new = qkv + first * stride + channel
        for start in range(0, length, TOKENS):
            token = start + tl.arange(0, TOKENS)[:, None].to(tl.int64)
            inside, total = (token < length) & (channel < CHANNELS), tl.zeros((TOKENS, BLOCK), tl.float32)
            for back in tl.static_range(WIDTH):
                weight = tl.load(filters + channel * WIDTH + WIDTH - 1 - back, mask=channel < CHANNELS, other=0)
                total += weight.to(tl.float32) * _input(new, stride, tail, token - back, inside, CHANNELS)
            tl.store(mixed + (first + token) * CHANNELS + channel, total * tl.sigmoid(total), mask=inside)
        place = tl.arange(0, TAPS)[:, None].to(tl.int64) - (WIDTH - 1)
        kept = (place < 0) & (channel < CHANNELS)
        last = _input(new, stride, tail, length + place, kept, CHANNELS)
        tl.debug_barrier()
        tl.store(tail + place * CHANNELS, last, mask=kept)


@triton.jit
def _input(new, stride, tail, token, inside, CHANNELS: tl.constexpr):  # type: ignore[no-untyped-def]
    earlier = tl.load(tail + token * CHANNELS, mask=inside & (token < 0), other=0).to(tl.float32)
    return earlier + tl.load(new + token * stride, mask=inside & (token >= 0), other=0).to(tl.float32)


@triton.jit
def _scan(  # type: ignore[no-untyped-def]
    mixed, b, b_stride, a, a_stride, a_log, dt_bias, offsets, seats, states_address, out, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    seat, head = tl.load(seats + tl.program_id(0)), tl.program_id(1)
    first, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    key, value = tl.arange(0, WIDE), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    if seat >= 0:
        cells = pointer(states_address, tl.float32) + ((seat * HEADS + head) * VALUES + value[:, None]) * KEYS + key
        inside = (key < KEYS)[None, :] & (value < VALUES)[:, None]
        state = tl.load(cells, mask=inside, other=0)
        rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
        own = head // (HEADS // KEY_HEADS) * KEYS + key
        for token in range(first, end):
            row = mixed + token * (2 * KEY_HEADS * KEYS + HEADS * VALUES)
            q = tl.load(row + own, mask=key < KEYS, other=0).to(tl.float32)
            k = tl.load(row + KEY_HEADS * KEYS + own, mask=key < KEYS, other=0).to(tl.float32)
            v = tl.load(row + 2 * KEY_HEADS * KEYS + head * VALUES + value, mask=value < VALUES, other=0)
            raw = tl.load(a + token * a_stride + head).to(tl.float32) + bias
            beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
            q, k = q * (scale * tl.rsqrt(tl.sum(q * q) + 1e-6)), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
            state *= tl.exp(-rate * (tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))))
            state += ((v.to(tl.float32) - tl.sum(state * k[None, :], 1)) * beta)[:, None] * k[None, :]
            tl.store(out + (token * HEADS + head) * VALUES + value, tl.sum(state * q[None, :], 1), mask=value < VALUES)
        tl.store(cells, state, mask=inside)
    else:
        for token in range(first, end):
            tl.store(out + (token * HEADS + head) * VALUES + value, 0.0, mask=value < VALUES)


advance = by_device(kernel, reference)
