"""All that TRL reads off a row of logits, and in its place the gradient of the target's log-probability.

The logits are first multiplied by `scale`, and then squashed to `softcap * tanh(logits / softcap)` if a cap is given.
With `shares`, `[rows, 2]`, it is the gradient of the first times the log-probability plus the second times
the entropy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.dispatch import by_device

FIELDS = ("log_probs", "entropy", "mean_logits", "log_sum_sq_probs", "is_top1")
# The gradient is stored times this, so that small probabilities do not underflow in fp16.
GRADIENT_SCALE = 256.0


def reference(
    raw: Tensor,
    targets: Tensor,
    out: Tensor,
    gradient: bool,
    scale: float = 1.0,
    softcap: float | None = None,
    shares: Tensor | None = None,
) -> None:
    """Fills `out`, fp32 `[rows, 5]`, with `FIELDS`. With `gradient`, overwrites `raw`."""
    logits = raw.float() * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    log_probs = logits.log_softmax(1, dtype=torch.float32)
    probs = log_probs.exp()
    target = log_probs.gather(1, targets[:, None])[:, 0]
    entropy = -torch.linalg.vecdot(probs, log_probs)
    squares = 2 * probs.norm(dim=1).log()
    top = target >= log_probs.amax(1)
    out.copy_(torch.stack([target, entropy, logits.mean(1, dtype=torch.float32), squares, top], dim=1))
    if gradient:
        spread = None if shares is None else log_probs.add_(entropy[:, None]).mul_(probs).mul_(shares[:, 1:])
        grad = probs.scatter_(1, targets[:, None], target.expm1()[:, None])
        if shares is not None and spread is not None:
            grad.mul_(shares[:, :1]).add_(spread)
        grad.mul_(-GRADIENT_SCALE * scale)
        raw.copy_(grad * (1 - (logits / softcap).square()) if softcap else grad)


def kernel(
    logits: Tensor,
    targets: Tensor,
    out: Tensor,
    gradient: bool,
    scale: float = 1.0,
    softcap: float | None = None,
    shares: Tensor | None = None,
) -> None:
    block = min(triton.next_power_of_2(logits.size(1)), 8192)
    _log_softmax[(len(logits),)](
        *(logits, logits.stride(0), targets, out, GRADIENT_SCALE, None if scale == 1 else scale, softcap, shares),
        WIDTH=logits.size(1),
        BLOCK=block,
        GRADIENT=gradient,
        num_warps=max(block // 512, 1),
    )


@triton.jit
def _logits(raw, scale, softcap):  # type: ignore[no-untyped-def]
    x = raw.to(tl.float32)
    if scale is not None:
        x *= scale
    if softcap is not None:
        x = softcap * (2 * tl.sigmoid(x * (2 / softcap)) - 1)
    return x


@triton.jit
def _log_softmax(  # type: ignore[no-untyped-def]
    logits, stride, targets, out, gradient_scale, scale, softcap, shares,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GRADIENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    target = tl.load(targets + row)
    chosen = _logits(tl.load(logits + target), scale, softcap)
    # Sums of exp(x - top) are kept for each lane, and rescaled whenever the top rises.
    top = chosen
    others, weighted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    squares, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = _logits(tl.load(logits + column, mask=column < WIDTH, other=0), scale, softcap)
        counts = (column < WIDTH) & (column != target)
        higher = tl.maximum(top, tl.max(tl.where(counts, x, top)))
        shrink, e = tl.exp(top - higher), tl.exp(tl.where(counts, x - higher, -float("inf")))
        others = others * shrink + e
        weighted = weighted * shrink + e * x
        squares = squares * shrink * shrink + e * e
        total += x
        top = higher
    # The target is kept apart, so that 1 - p stays exact where p is nearly 1.
    rest, own = tl.sum(others), tl.exp(chosen - top)
    mass = rest + own
    log_mass = tl.log(mass)
    mean = (tl.sum(weighted) + own * chosen) / mass
    tl.store(out + row * 5, chosen - top - log_mass)
    tl.store(out + row * 5 + 1, top + log_mass - mean)
    tl.store(out + row * 5 + 2, tl.sum(total) / WIDTH)
    tl.store(out + row * 5 + 3, tl.log(tl.sum(squares) + own * own) - 2 * log_mass)
    tl.store(out + row * 5 + 4, (chosen >= top).to(tl.float32))
    if GRADIENT:
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)
            x = _logits(tl.load(logits + column, mask=column < WIDTH, other=0), scale, softcap)
            e = tl.exp(x - top)
            grad = tl.where(column == target, rest, -e)
            if shares is not None:
                grad = grad * tl.load(shares + row * 2) + e * (mean - x) * tl.load(shares + row * 2 + 1)
            grad *= gradient_scale / mass
            if scale is not None:
                grad *= scale
            if softcap is not None:
                grad *= 1 - x * x * (1 / (softcap * softcap))
            tl.store(logits + column, grad, mask=column < WIDTH)


score = by_device(kernel, reference)
