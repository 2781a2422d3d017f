"""Compares a fast path with the stock modules on real tokens, before any training relies on it.

Two passes of the stock modules whose inputs differ by one rounding show how much of a difference is only rounding.
The fast path may differ by a few times that, in its scores and in the gradient of each kind of weight.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fa2_recipes import console, hardware, processes
from fa2_recipes.architecture import replaced_forwards
from fa2_recipes.batching.rows import IGNORED, Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.errors import first_line
from fa2_recipes.execution import exposing, route
from fa2_recipes.execution.runner import Runner

_TOKENS, _WINDOW = 48, 16
_TIMES_ROUNDING = 4
# A gradient that a few large values dominate can show little noise by chance, so rounding is measured up to so often.
_ROUNDINGS = 4
# What is allowed on top of that, in fp32 and in half precision.
_FLOOR = {4: 2e-3, 2: 2e-2}
# A weight's gradient is folded to this many sums. It is a prime, so that each sum mixes rows and columns.
_SUMS = 4093
SCORES = "scores"

Outcome = dict[str, Tensor]
"""The scores, and the folded gradients of each kind of weight."""


def settle(runner: Runner, rows: list[Row]) -> None:
    """Leaves `runner` on the fastest path that agrees with the stock modules."""
    runner.model.eval()
    probes = _probes(rows)
    if runner.packed and runner.delta.modules:
        runner.delta.obstacle = _anywhere(runner.delta.kernel_obstacle(runner.dtype))
    while runner.packed and (fault := _fault(runner, probes)):
        kernels = runner.fused.attention_kernels().values() if runner.fused else ()
        if any(processes.gather(any(one.own_backward for one in kernels))):
            runner.own_attention = False
            if not _fault(runner, probes):
                console.warn(f"attention in Triton failed its self-check, as {fault}; it is left out")
                break
        if runner.delta.obstacle is None:
            runner.delta.obstacle = f"the kernels failed their self-check, as {fault}"
            if not _fault(runner, probes):
                break
            runner.delta.obstacle = None
        reason = f"the {runner.route.path} path failed its self-check, as {fault}"
        if runner.route.path == "fused":
            console.warn(reason)
        runner.step_down(reason)
    # The blocks that were checked have the short windows.
    runner.fuse()


def on_path(runner: Runner, batch: MicroBatch) -> Outcome:
    return _outcome(runner, lambda: _fast(runner, batch), runner.running)


def _anywhere(fault: str | None) -> str | None:
    return next(filter(None, processes.gather(fault)), None)


def _probes(rows: list[Row]) -> list[Row]:
    """Three short rows from the first token and the end of real ones. Two begin alike, so that one borrows keys."""
    first, second = (
        [int(ids[0]), *np.resize(ids[1 - _TOKENS :], _TOKENS - 1).tolist()]
        for ids in (rows[0].sequences[0].ids, rows[-1].sequences[0].ids)
    )
    prompt = _TOKENS // 4
    texts = (first, first[:prompt] + second[prompt:-5], second[:1] + second[4:])
    return [Row({"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]}) for ids in texts]


def _fault(runner: Runner, rows: list[Row]) -> str | None:
    """What is wrong with the runner's path on any process. Only the fused path has a backward pass of its own."""
    batch, is_fused = MicroBatch(rows), runner.route.path == "fused"
    errors: tuple[type[Exception], ...] = (NotImplementedError,)
    fault = None
    with ExitStack() as stack:
        if is_fused:
            from fa2_recipes.ops.dispatch import KERNEL_ERRORS

            # A description that does not fit the stock layer shows as any of the last three.
            errors = (*KERNEL_ERRORS, AttributeError, KeyError, TypeError)
            stack.enter_context(exposing.short_windows(runner.base, _WINDOW))
        stack.enter_context(torch.set_grad_enabled(is_fused))
        try:
            runner.fuse()
            blank = _without_adapter(runner, batch)
            if runner.fused:
                stack.enter_context(exposing.moved_adapter(runner.model))
                stack.enter_context(exposing.same_dropout(runner.fused, batch.packed))
            found = on_path(runner, batch)
        except errors as error:
            runner.model.zero_grad()
            fault = first_line(error)
        if fault := _anywhere(fault):
            return fault
        stack.enter_context(runner.delta.stock_in_pytorch())
        # The stock modules need room for dense weights of their own.
        runner.release()
        wanted = _outcome(runner, lambda: _stock(runner, rows))
        if not all(processes.gather(all(values.isfinite().all() for values in wanted.values()))):
            # The model or the rows are at fault, which the guards will say.
            return None
        gaps = [*_gaps(found, wanted).items(), *(_gaps(*blank).items() if blank else ())]
        rounding = dict.fromkeys(wanted, 0.0)
        fault = _anywhere(_excess(gaps, rounding, runner.dtype))
        for _ in range(0 if runner.dtype == torch.float32 else _ROUNDINGS):
            if not fault:
                break
            with exposing.rounded_again(runner.base.get_input_embeddings(), runner.dtype):
                again = _gaps(_outcome(runner, lambda: _stock(runner, rows)), wanted)
            rounding = {name: max(gap, again[name]) for name, gap in rounding.items()}
            fault = _anywhere(_excess(gaps, rounding, runner.dtype))
    return fault


def _excess(gaps: list[tuple[str, float]], rounding: dict[str, float], dtype: torch.dtype) -> str | None:
    """The first gap that rounding does not explain, in words."""
    for name, gap in gaps:
        if not gap <= _FLOOR[dtype.itemsize] + _TIMES_ROUNDING * rounding[name]:
            what = "its scores are" if name == SCORES else f"its gradients of {name} are"
            return f"{what} off by {gap:.1%}, where rounding explains {rounding[name]:.1%}"
    return None


def _gaps(found: Outcome, wanted: Outcome) -> dict[str, float]:
    """Scores against their spread, and gradients against their size."""
    sizes = {name: float(values.norm()) for name, values in wanted.items() if name != SCORES}
    # Some gradients are zero but for rounding, as that of a key's bias.
    least = 1e-3 * max(sizes.values(), default=0) + 1e-30
    sizes[SCORES] = float(wanted[SCORES].std().clamp(min=0.5)) * len(wanted[SCORES]) ** 0.5
    return {name: float((found[name] - wanted[name]).norm()) / max(sizes[name], least) for name in wanted}


def _without_adapter(runner: Runner, batch: MicroBatch) -> tuple[Outcome, Outcome] | None:
    """A new adapter's reference has a pass of its own. Gives its scores, and those of the usual pass."""
    has_pass = runner.objective.needs_reference and route.keeps_start(runner.config)
    if not (has_pass and runner.fused and runner.fused.adapter_is_blank()):
        return None
    with torch.no_grad(), runner.running():
        usual = _fast(runner, batch)
        with runner.fused.without_adapter():
            return {SCORES: _fast(runner, batch)}, {SCORES: usual}


def _fast(runner: Runner, batch: MicroBatch) -> Tensor:
    with runner.autocast():
        scores = runner.scores(runner.model, batch)
    return scores["log_probs" if runner.objective.head == "tokens" else "logits"][scores["label_mask"]]


def _stock(runner: Runner, rows: list[Row]) -> Tensor:
    """Padded on the right, which a causal model needs no mask for."""
    ids, labels = (
        torch.tensor([(row.fields[name] + [fill] * _TOKENS)[:_TOKENS] for row in rows], device=hardware.device())
        for name, fill in (("input_ids", 0), ("labels", IGNORED))
    )
    base = runner.base

    def score_each_token(**_: object) -> Tensor:
        with torch.autocast(ids.device.type, runner.dtype, enabled=runner.dtype != torch.float32):
            return base.score(base.base_model(input_ids=ids, use_cache=False).last_hidden_state)

    if runner.objective.head == "score":
        with replaced_forwards({base: score_each_token}):
            return runner.model(input_ids=ids)[:, :-1, 0][labels[:, 1:] != IGNORED]
    with runner.autocast():
        outputs = runner.model(input_ids=ids, labels=labels, fused_lm_head=True)
    return outputs.log_probs[outputs.label_mask]


def _outcome(runner: Runner, forward: Callable[[], Tensor], around: Callable[[], Any] = nullcontext) -> Outcome:
    with around():
        scores = forward().float()
        if not scores.requires_grad:
            return {SCORES: scores}
        scores.mean().backward()
    folded = defaultdict(list)
    for name, weight in runner.model.named_parameters():
        if weight.requires_grad:
            grad = exposing.local(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
            kind = re.sub(r"^.*\.\d+\.|^base_model\.model\.|\.default", "", name)
            folded[kind].append(_folded(grad))
            weight.grad = None
    return {SCORES: scores.detach()} | {kind: torch.cat(parts) for kind, parts in folded.items()}


def _folded(values: Tensor) -> Tensor:
    """Every value counts. A sample would miss the few rows of an embedding table that have a gradient."""
    whole, rest = values.tensor_split([len(values) // _SUMS * _SUMS])
    return whole.view(-1, _SUMS).sum(0, dtype=torch.float32) + pad(rest, (0, _SUMS - len(rest)))
