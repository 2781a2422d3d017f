"""Compares a fast path with the plain modules on real tokens, before any training relies on it."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fa2_recipes import console, hardware, processes
from fa2_recipes.batching.rows import IGNORED, Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.errors import first_line

if TYPE_CHECKING:
    from fa2_recipes.execution.engine import Engine

_TOKENS = 48


def settle(engine: "Engine", rows: list[Row]) -> None:
    """Leaves `engine` on the fastest path that agrees with the plain modules."""
    engine.model.eval()
    while engine.packed:
        fault = _anywhere(_fault(engine, _probes(rows), engine.config.attention))
        if fault and engine.fused and any(processes.gather(engine.fused.attend.own_backward)):
            engine.fused.remove()
            engine.fused = None
            if not _anywhere(_fault(engine, _probes(rows), engine.attention.backend)):
                console.warn(f"attention's backward pass in Triton failed its self-check, as {fault}; it is left out")
                return
        if fault is None:
            return
        reason = f"the {engine.route.path} path failed its self-check, as {fault}"
        if engine.route.path == "fused":
            console.warn(reason)
        engine.step_down(reason)


def _anywhere(fault: str | None) -> str | None:
    return next(filter(None, processes.gather(fault)), None)


def _probes(rows: list[Row]) -> list[Row]:
    """Three short rows from the ends of real ones. Two begin alike, so that one borrows keys."""
    first, second = (np.resize(row.sequences[0].ids[-_TOKENS:], _TOKENS).tolist() for row in (rows[0], rows[-1]))
    prompt = _TOKENS // 4
    texts = (first, first[:prompt] + second[prompt:-5], second[3:])
    return [Row({"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]}) for ids in texts]


def _fault(engine: "Engine", rows: list[Row], attention: str) -> str | None:
    fused = engine.route.path == "fused"
    errors: tuple[type[Exception], ...] = (NotImplementedError,)
    if fused:
        from fa2_recipes.fused import attending
        from fa2_recipes.fused.decoder import FusedModel
        from fa2_recipes.ops.dispatch import KERNEL_ERRORS

        errors = KERNEL_ERRORS
        attend = attending.choose(attention, engine.attention.backend, engine.base)
        engine.fused = FusedModel(engine.base, engine.dtype, attend)
    # The packed path's gradients come from autograd. Only the fused path has a backward pass of its own.
    with torch.set_grad_enabled(fused):
        plain = _outcome(engine, _plain(engine, rows))
        try:
            fast = _outcome(engine, _fast(engine, rows))
            passes = [fast[0]]
            if engine.objective.needs_reference and engine.fused and engine.fused.adapter_is_blank():
                # The reference of a new adapter has a pass of its own.
                with torch.no_grad(), engine.fused.without_adapter():
                    passes.append(_fast(engine, rows))
        except errors as error:
            return first_line(error)
    exact = engine.dtype == torch.float32
    # A row that sees another moves log-probabilities by about their spread. Rounding moves them by far less.
    gap = float((torch.stack(passes) - plain[0]).square().mean(1).max().sqrt() / plain[0].std().clamp(min=0.5))
    if not gap <= (1e-3 if exact else 0.2):
        return f"its log-probabilities are off by {gap:.1%} of their spread" if plain[0].isfinite().all() else None
    gap = float((fast[1] - plain[1]).norm() / plain[1].norm().clamp(min=1e-30)) if fused else 0.0
    return None if gap <= (1e-2 if exact else 0.3) else f"its gradients are off by {gap:.1%}"


def _fast(engine: "Engine", rows: list[Row]) -> Tensor:
    with engine.running(), engine.autocast():
        scores = engine.scores(engine.model, MicroBatch(rows))
    return scores["log_probs"][scores["label_mask"]]


def _plain(engine: "Engine", rows: list[Row]) -> Tensor:
    """Each row alone, with no mask to get wrong."""
    log_probs = []
    for row in rows:
        ids, labels = (torch.tensor([row.fields[name]], device=hardware.device()) for name in ("input_ids", "labels"))
        with engine.autocast():
            outputs = engine.model(input_ids=ids, labels=labels, fused_lm_head=True)
        log_probs.append(outputs.log_probs[outputs.label_mask])
    return torch.cat(log_probs)


def _outcome(engine: "Engine", log_probs: Tensor) -> tuple[Tensor, Tensor]:
    gradients = [log_probs.new_zeros(1)]
    if log_probs.requires_grad:
        weights = [weight for weight in engine.model.parameters() if weight.requires_grad]
        gradients = [gradient.flatten() for gradient in torch.autograd.grad(log_probs.mean(), weights)]
    return log_probs.detach(), torch.cat(gradients).float()
