"""Turns FP8 products on, and shows on the user's own rows how far they lie from the usual ones."""

from dataclasses import replace

import torch
from torch.nn.functional import cosine_similarity

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.errors import first_line
from fa2_recipes.execution import exposing, route, selfcheck
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.workload import text_of
from fa2_recipes.system import hardware, processes
from fa2_recipes.system.hardware import dtype_name
from fa2_recipes.terminal import console

_TOKENS = 256
# Rounding leaves a cosine of about 0.9. A wrong kernel leaves about 0.
_LEAST_COSINE = 0.5


def settle(forward: Forward, rows: list[Row], has_reference: bool) -> dict[str, float]:
    """`forward` has passed the self-check without FP8, and is left with it. Returns the figures that it prints."""
    from fa2_recipes.ops.dispatch import KERNEL_ERRORS

    hardware.require_fp8(forward.dtype)
    if forward.route.path != "fused":
        raise route.no_fp8(forward.route.reason)
    beginnings = (text_of(row.sequences[0])[:_TOKENS] for row in rows)
    batch = MicroBatch([Row([TokenSequence.of(ids[:1], ids[1:])]) for ids in beginnings])
    try:
        # LoRA's products show only once a new adapter has values.
        with exposing.moved_adapter(forward.model):
            _, moved = _compare(forward, batch)
        gap, cosine = _compare(forward, batch)
    except KERNEL_ERRORS as error:
        raise route.no_fp8(f"they failed on this device: {first_line(error)}") from error
    for found in processes.gather(cosine) + processes.gather(moved):
        if not found >= _LEAST_COSINE:
            raise route.no_fp8(f"on your rows they leave the gradient a cosine of only {found:.2f} with the usual one")
    console.say(
        "fp8",
        f"on your rows, against {dtype_name(forward.dtype)} products: a token's {forward.head.word} differs "
        f"by {gap:.3f} on average, and the gradient has a cosine of {cosine:.3f}",
    )
    if has_reference:
        console.warn(
            "once the adapter moves, FP8 rounds the model and its reference differently, so the margins and KL that "
            "this run logs are noisy. Judge it with `eval`, which takes no FP8 products"
        )
    return {"score_gap": gap, "gradient_cosine": cosine}


def _compare(forward: Forward, batch: MicroBatch) -> tuple[float, float]:
    """The mean difference of the scores, and the cosine of the gradients."""
    scores, gradients = [], []
    for fp8 in (False, True):
        forward.route = replace(forward.route, fp8=fp8)
        forward.fuse()
        assert forward.fused is not None
        forward.fused.recomputed = len(forward.fused.layers)
        outcome = selfcheck.on_path(forward, batch)
        scores.append(outcome.pop(selfcheck.SCORES))
        gradients.append(torch.cat(list(outcome.values())))
    cosine = cosine_similarity(gradients[0], gradients[1], dim=0, eps=1e-30)
    return float((scores[0] - scores[1]).abs().mean()), float(cosine)
