"""The divergence between two rows of logits, and in place of the student's its gradient.

`divergence_reference.py` has the formulas and the PyTorch form.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from fa2_recipes.ops.divergence_reference import GRADIENT_SCALE, Transform


def kernel(
    student: Tensor,
    teacher: Tensor,
    targets: Tensor,
    out: Tensor,
    gradient: bool,
    beta: float,
    transforms: tuple[Transform, Transform],
) -> None:
    block, is_mixed = min(triton.next_power_of_2(student.size(1)), 4096), 0 < beta < 1
    (scale, cap), (their_scale, their_cap) = transforms
    mixture = (float(beta), math.log(beta), math.log1p(-beta)) if is_mixed else (0.0, 0.0, 0.0)
    _divergence[(len(student),)](
        *(student, student.stride(0), teacher, teacher.stride(0), targets, out, GRADIENT_SCALE),
        *(float(scale), cap, float(their_scale), their_cap, *mixture),
        WIDTH=student.size(1),
        BLOCK=block,
        GRADIENT=gradient,
        FORWARD=beta == 0,
        MIXED=is_mixed,
        num_warps=max(block // 256, 1),
    )


@triton.jit
def _logits(place, inside, scale, cap):  # type: ignore[no-untyped-def]
    x = tl.load(place, mask=inside, other=0).to(tl.float32) * scale
    if cap is not None:
        x = cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)
    return x


@triton.jit
def _log_mixture(log_q, log_p, log_beta, log_rest, MIXED: tl.constexpr):  # type: ignore[no-untyped-def]
    log_m = log_p
    if MIXED:
        a, b = log_q + log_rest, log_p + log_beta
        log_m = tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))
    return log_m


@triton.jit
def _divergence(  # type: ignore[no-untyped-def]
    student, stride, teacher, their_stride, targets, out, gradient_scale,
    scale, cap, their_scale, their_cap, beta, log_beta, log_rest,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GRADIENT: tl.constexpr, FORWARD: tl.constexpr, MIXED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    student += row * stride
    teacher += row * their_stride
    target = tl.load(targets + row)
    chosen = _logits(student + target, target < WIDTH, scale, cap)

    # Sums of exp(x - top) are kept for each lane, and rescaled whenever the top rises.
    top, their_top = chosen, _logits(teacher + target, target < WIDTH, their_scale, their_cap)
    mass, their_mass = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < WIDTH
        x = tl.where(inside, _logits(student + column, inside, scale, cap), -float("inf"))
        y = tl.where(inside, _logits(teacher + column, inside, their_scale, their_cap), -float("inf"))
        higher, their_higher = tl.maximum(top, tl.max(x)), tl.maximum(their_top, tl.max(y))
        mass = mass * tl.exp(top - higher) + tl.exp(x - higher)
        their_mass = their_mass * tl.exp(their_top - their_higher) + tl.exp(y - their_higher)
        top, their_top = higher, their_higher
    log_mass, their_log_mass = tl.log(tl.sum(mass)), tl.log(tl.sum(their_mass))

    of_student, of_teacher = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    entropy, agrees = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < WIDTH
        x = _logits(student + column, inside, scale, cap)
        y = _logits(teacher + column, inside, their_scale, their_cap)
        log_q, log_p = x - top - log_mass, y - their_top - their_log_mass
        q, p = tl.exp(tl.where(inside, log_q, -float("inf"))), tl.exp(tl.where(inside, log_p, -float("inf")))
        entropy -= q * log_q
        agrees = tl.where(inside & (x >= top) & (y >= their_top), 1.0, agrees)
        if FORWARD:
            of_teacher += p * (log_p - log_q)
        else:
            log_m = _log_mixture(log_q, log_p, log_beta, log_rest, MIXED)
            of_student += q * (log_q - log_m)
            if MIXED:
                of_teacher += p * (log_p - log_m)
    kl_student, kl_teacher = tl.sum(of_student), tl.sum(of_teacher)
    if MIXED:
        tl.store(out + row * 4, beta * kl_teacher + (1 - beta) * kl_student)
    else:
        tl.store(out + row * 4, kl_teacher + kl_student)
    tl.store(out + row * 4 + 1, tl.sum(entropy))
    tl.store(out + row * 4 + 2, tl.max(agrees))
    tl.store(out + row * 4 + 3, chosen - top - log_mass)

    if GRADIENT:
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)
            inside = column < WIDTH
            x = _logits(student + column, inside, scale, cap)
            y = _logits(teacher + column, inside, their_scale, their_cap)
            log_q, log_p = x - top - log_mass, y - their_top - their_log_mass
            q = tl.exp(tl.where(inside, log_q, -float("inf")))
            if FORWARD:
                grad = q - tl.exp(tl.where(inside, log_p, -float("inf")))
            else:
                grad = (1 - beta) * q * (log_q - _log_mixture(log_q, log_p, log_beta, log_rest, MIXED) - kl_student)
            if cap is not None:
                grad *= 1 - x * x * (1 / (cap * cap))
            tl.store(student + column, grad * (gradient_scale * scale), mask=inside)
