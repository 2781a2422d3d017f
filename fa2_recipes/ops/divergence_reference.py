"""The divergence between a student's and a teacher's next token, in PyTorch. It also serves where Triton is missing.

With q for the student, p for the teacher and m = (1 - beta) q + beta p, as in TRL:

    beta = 0    KL(p, q)                                 gradient  q - p
    beta = 1    KL(q, p)                                           q (log q/p - KL(q, p))
    between     beta KL(p, m) + (1 - beta) KL(q, m)                (1 - beta) q (log q/m - KL(q, m))
"""

import math

import torch
from torch import Tensor

FIELDS = ("divergence", "entropy", "agrees", "log_probs")
"""The last three are the student's entropy, whether both have the same likeliest token, and the student's
log-probability of the target."""
# The gradient is stored times this, so that small probabilities do not underflow in fp16.
GRADIENT_SCALE = 256.0

Transform = tuple[float, float | None]
"""Logits are multiplied by the first, and squashed to `cap * tanh(logits / cap)` if the second is a cap."""


def transformed(raw: Tensor, transform: Transform) -> Tensor:
    scale, cap = transform
    logits = raw.float() * scale
    return cap * (logits / cap).tanh() if cap else logits


def reference(
    student: Tensor,
    teacher: Tensor,
    targets: Tensor,
    out: Tensor,
    gradient: bool,
    beta: float,
    transforms: tuple[Transform, Transform],
) -> None:
    """Fills `out`, fp32 `[rows, 4]`, with `FIELDS`. With `gradient`, overwrites the `student`'s logits with theirs."""
    logits = transformed(student, transforms[0])
    log_q, log_p = logits.log_softmax(1), transformed(teacher, transforms[1]).log_softmax(1)
    q, p = log_q.exp(), log_p.exp()
    if beta == 0:
        divergence, grad = torch.linalg.vecdot(p, log_p - log_q), q - p
    else:
        log_m = log_p if beta == 1 else torch.logaddexp(log_q + math.log1p(-beta), log_p + math.log(beta))
        ratio = log_q - log_m
        divergence = torch.linalg.vecdot(q, ratio)
        grad = ratio.sub_(divergence[:, None]).mul_(q)
        if beta < 1:
            divergence = beta * torch.linalg.vecdot(p, log_p - log_m) + (1 - beta) * divergence
            grad *= 1 - beta
    agrees = ((log_q == log_q.amax(1, keepdim=True)) & (log_p == log_p.amax(1, keepdim=True))).any(1)
    target = log_q.gather(1, targets[:, None])[:, 0]
    out.copy_(torch.stack([divergence, -torch.linalg.vecdot(q, log_q), agrees, target], dim=1))
    if gradient:
        scale, cap = transforms[0]
        grad *= GRADIENT_SCALE * scale
        student.copy_(grad * (1 - (logits / cap).square()) if cap else grad)
