"""The divergence between a student's head and a teacher's. Their logits exist only a chunk at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa2_recipes.attention.layout import upload
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.errors import require
from fa2_recipes.execution import route
from fa2_recipes.execution.forward import Forward
from fa2_recipes.models import families
from fa2_recipes.ops.divergence_reference import FIELDS, GRADIENT_SCALE, Transform, reference, transformed

# The reference holds about ten copies of a chunk in fp32.
_REFERENCE_ROWS = 64
# How far a log-probability may lie from the model's own, by the bytes of a value.
_TOLERANCE = {4: 1e-2, 2: 0.25}


class TwoHeads:
    """Compares the next-token distributions of two models whose tokenizers are the same.

    Rows of a head beyond the other's last are padding, and are left out of both distributions.
    """

    def __init__(self, student: Forward, teacher: Forward, beta: float, temperature: float) -> None:
        self._student, self.teacher, self.beta = student.base, teacher, beta
        self._dtype = student.dtype
        self.width = shared_width(student.base, teacher.base)
        self.transforms = _transform(student.base, temperature), _transform(teacher.base, temperature)
        cause = "The student's head is stored in 4 bits, and the loss reads its weights."
        require(
            not hasattr(student.base.get_output_embeddings().weight, "quant_state"), cause, "Name the 16-bit model."
        )
        if families.of(teacher.base.config) is None:
            _check_transform(teacher)

    def teacher_states(self, rows: Sequence[Row]) -> Tensor:
        """The input of the teacher's head at each scored position of `rows`."""
        with torch.no_grad(), self.teacher.adding_before_rounding():
            return torch.cat([states for (states,) in self.teacher.hidden_states(rows)])

    def compare(self, rows: Sequence[Row], hidden: Tensor, theirs: Tensor) -> dict[str, Tensor]:
        """`FIELDS` at each scored position, and under `total` the sum of the divergences, which has a gradient."""
        head = self._student.get_output_embeddings()
        weight, bias = head.weight, head.bias
        if not torch.is_grad_enabled():
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        ids = np.concatenate([one.ids[one.scored + 1] for (one,) in (row.sequences for row in rows)])
        targets = upload(np.minimum(ids, self.width - 1), hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            total, fields = _Divergence.apply(hidden.to(self._dtype), weight, bias, theirs, targets, self)
        return {"total": total} | dict(zip(FIELDS, fields.unbind(1), strict=True))

    def teacher_logits(self, theirs: Tensor) -> Tensor:
        with self.teacher.autocast(always=True):
            return self.teacher.base.get_output_embeddings()(theirs)[:, : self.width]


def shared_width(*models: Any) -> int:
    """The number of tokens that all these models have a row for."""
    return min(model.config.get_text_config().vocab_size for model in models)


class _Divergence(torch.autograd.Function):
    """All tokens weigh the same, so every gradient is known up to one factor as soon as a chunk's logits are."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, theirs: Tensor, targets: Tensor, heads: TwoHeads
    ) -> tuple[Tensor, Tensor]:
        (of_hidden, of_weight, of_bias, *_), width = ctx.needs_input_grad, heads.width
        d_hidden = torch.empty_like(hidden) if of_hidden else None
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if of_weight else None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if of_bias else None
        weight, fields = (
            weight[:width].to(hidden.dtype),
            hidden.new_empty(len(hidden), len(FIELDS), dtype=torch.float32),
        )
        compute, chunk = _operation(hidden)
        buffer = hidden.new_empty(min(chunk, len(hidden)), width)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
            if bias is not None:
                logits += bias[:width]
            settings = targets[rows], fields[rows], any(ctx.needs_input_grad), heads.beta, heads.transforms
            compute(logits, heads.teacher_logits(theirs[rows]), *settings)
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[rows])
            if d_weight is not None and hidden.is_cuda and hidden.dtype != torch.float32:
                torch.addmm(d_weight[:width], logits.T, hidden[rows], out_dtype=torch.float32, out=d_weight[:width])
            elif d_weight is not None:
                d_weight[:width].addmm_(logits.T.float(), hidden[rows].float())
            if d_bias is not None:
                d_bias[:width] += logits.sum(0, dtype=torch.float32)
        ctx.grads = d_hidden, d_weight, d_bias
        ctx.mark_non_differentiable(fields)
        return fields[:, 0].sum(), fields

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        # With one dimension, the factor stays in fp32 beside a gradient in half precision.
        factor, grads = (grad / GRADIENT_SCALE)[None], vars(ctx).pop("grads")
        return *(None if one is None else one.mul_(factor) for one in grads), None, None, None


def _operation(hidden: Tensor) -> tuple[Any, int]:
    """The kernel or its reference, and the rows in a chunk. The kernel takes about a quarter of them at a time."""
    if not hidden.is_cuda or route.triton_obstacle():
        return reference, _REFERENCE_ROWS
    from fa2_recipes.ops.divergence import kernel

    # Even chunks, as a small last one would still read all the weights. Unaligned ones would compile a new kernel.
    count = math.ceil(len(hidden) / min(max(len(hidden) // 1024, 1) * 256, 4096))
    return kernel, 16 * math.ceil(len(hidden) / count / 16)


def _transform(base: Any, temperature: float) -> Transform:
    """What a model does to its head's output. Dividing the scale and the cap by the temperature divides the result."""
    text = base.config.get_text_config()
    if family := families.of(base.config):
        scale, cap = family.logit_scale(text), family.logit_softcap(text)
    else:
        # The fields that TRL reads. Only HyperCLOVA X multiplies by `logits_scaling`.
        names = ("logit_scale", "output_multiplier", "lm_head_multiplier")
        scaling = (getattr(text, "logits_scaling", None) or 1) ** (1 if text.model_type == "hyperclovax" else -1)
        scale = next(filter(None, (getattr(text, name, None) for name in names)), scaling)
        cap = getattr(text, "final_logit_softcapping", None)
    return float(scale) / temperature, cap and cap / temperature


@torch.no_grad()
def _check_transform(teacher: Forward) -> None:
    """Refuses a teacher whose own logits are not those that `_transform` makes of its head's output."""
    rows = [Row([TokenSequence.of([3], range(4, 20))])]
    [[wanted]], [[hidden]] = teacher.log_probs(rows), teacher.hidden_states(rows)
    with teacher.autocast(always=True):
        raw = teacher.base.get_output_embeddings()(hidden)
    found = transformed(raw, _transform(teacher.base, 1.0)).log_softmax(1)[:, 4:20].diagonal()
    cause = f"The teacher, a {type(teacher.base).__name__}, changes its head's output in a way that is not known here."
    fix = "Let it write answers with `fa2-recipes generate`, and train on those with `sft`."
    require(float((found - wanted).abs().mean()) <= _TOLERANCE[teacher.dtype.itemsize], cause, fix)
