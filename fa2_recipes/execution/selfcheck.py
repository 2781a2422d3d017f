"""Compares a fast path with the stock modules on real tokens, before any training relies on it.

Two passes of the stock modules whose inputs differ by one rounding show how much of a difference is only rounding.
The fast path may differ by a few times that, in its scores and in the gradient of each kind of weight.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fa2_recipes.batching.image_tokens import ImageTokens
from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.errors import first_line
from fa2_recipes.execution import exposing
from fa2_recipes.execution.workload import text_of
from fa2_recipes.system import hardware, processes
from fa2_recipes.terminal import console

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


def settle(forward: Any, rows: list[Row], compares_blank: bool) -> None:
    """Leaves `forward` on the fastest path that agrees with the stock modules. Gradients count if they are on."""
    forward.model.eval()
    probes = _probes(rows)
    if forward.settings.images and forward.packed:
        probes = _with_image(probes, forward.base.config)
    fault_of = partial(_fault, forward, probes, compares_blank)
    if forward.packed and forward.delta.modules:
        forward.delta.obstacle = _anywhere(forward, forward.delta.kernel_obstacle(forward.dtype))
    while forward.packed and (fault := fault_of()):
        kernels = forward.fused.attention_kernels().values() if forward.fused else ()
        if any(forward.everywhere(any(one.own_backward for one in kernels))):
            forward.own_attention = False
            if not fault_of():
                console.warn(f"attention in Triton failed its self-check, as {fault}; it is left out")
                break
        if forward.delta.obstacle is None:
            forward.delta.obstacle = f"the kernels failed their self-check, as {fault}"
            if not fault_of():
                break
            forward.delta.obstacle = None
        reason = f"the {forward.route.path} path failed its self-check, as {fault}"
        if forward.route.path == "fused":
            console.warn(reason)
        forward.step_down(reason)
    # The blocks that were checked have the short windows.
    forward.fuse()


def on_path(forward: Any, batch: MicroBatch) -> Outcome:
    return _outcome(forward, lambda: _fast(forward, batch), forward.running)


def _anywhere(forward: Any, fault: str | None) -> str | None:
    return next(filter(None, forward.everywhere(fault)), None)


def _probes(rows: list[Row]) -> list[Row]:
    """Three short rows from the first token and the end of real ones. Two begin alike, so that one borrows keys."""
    first, second = (
        [int(ids[0]), *np.resize(ids[1 - _TOKENS :], _TOKENS - 1).tolist()]
        for ids in (text_of(rows[0].sequences[0]), text_of(rows[-1].sequences[0]))
    )
    prompt = _TOKENS // 4
    texts = (first, first[:prompt] + second[prompt:-5], second[:1] + second[4:])
    return [Row([TokenSequence.of(ids[:prompt], ids[prompt:])]) for ids in texts]


def _with_image(probes: list[Row], config: Any) -> list[Row]:
    """The two probes that begin alike get a small image of 2 by 3 tokens. `exposing` makes up its features."""
    tokens = ImageTokens.of(config)
    assert tokens is not None
    side = tokens.merge_size or 1
    content: Any = SimpleNamespace(grid=(1, 2 * side, 3 * side))
    image = Media(3, 6, "probe", content)

    def shown(text: TokenSequence) -> Row:
        ids = text.ids.copy()
        ids[image.start : image.stop] = tokens.token
        return Row([replace(text, ids=ids, media=(image,))])

    return [shown(row.sequences[0]) for row in probes[:2]] + probes[2:]


def _fault(forward: Any, rows: list[Row], compares_blank: bool) -> str | None:
    """What is wrong with the forward's path on any process. Only the fused path has a backward pass of its own."""
    batch, is_fused = MicroBatch(rows), forward.route.path == "fused"
    errors: tuple[type[Exception], ...] = (NotImplementedError,)
    fault = None
    with ExitStack() as stack:
        if forward.settings.images:
            stack.enter_context(exposing.made_up_features(forward.images, forward.base.config, forward.dtype))
        if is_fused:
            from fa2_recipes.ops.dispatch import KERNEL_ERRORS

            # A description that does not fit the stock layer shows as any of the last three.
            errors = (*KERNEL_ERRORS, AttributeError, KeyError, TypeError)
            stack.enter_context(exposing.short_windows(forward.base, _WINDOW))
        stack.enter_context(torch.set_grad_enabled(is_fused and torch.is_grad_enabled()))
        try:
            if is_fused and hardware.device().type == "cuda":
                _compile(forward, batch)
            forward.fuse()
            blank = _without_adapter(forward, batch) if compares_blank else None
            if forward.fused:
                stack.enter_context(exposing.moved_adapter(forward.model))
                stack.enter_context(exposing.same_dropout(forward.fused, batch.packed))
            found = on_path(forward, batch)
        except errors as error:
            forward.model.zero_grad()
            fault = first_line(error)
        if fault := _anywhere(forward, fault):
            return fault
        stack.enter_context(forward.delta.stock_in_pytorch())
        # The stock modules need room for dense weights of their own.
        forward.release()
        wanted = _outcome(forward, lambda: _stock(forward, rows))
        if not all(forward.everywhere(all(values.isfinite().all() for values in wanted.values()))):
            # The model or the rows are at fault, which the guards will say.
            return None
        gaps = [*_gaps(found, wanted).items(), *(_gaps(*blank).items() if blank else ())]
        rounding = dict.fromkeys(wanted, 0.0)
        fault = _anywhere(forward, _excess(gaps, rounding, forward.dtype))
        for _ in range(0 if forward.dtype == torch.float32 else _ROUNDINGS):
            if not fault:
                break
            with exposing.rounded_again(forward.base.get_input_embeddings(), forward.dtype):
                again = _gaps(_outcome(forward, lambda: _stock(forward, rows)), wanted)
            rounding = {name: max(gap, again[name]) for name, gap in rounding.items()}
            fault = _anywhere(forward, _excess(gaps, rounding, forward.dtype))
    return fault


def _compile(forward: Any, batch: MicroBatch) -> None:
    """Leaves garbage in the blocks' buffers, so they must be made anew."""
    from fa2_recipes.ops.compiling import compile_for

    forward.fuse()
    with exposing.same_dropout(forward.fused, batch.packed):
        compile_for(lambda: on_path(forward, batch))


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


def _without_adapter(forward: Any, batch: MicroBatch) -> tuple[Outcome, Outcome] | None:
    """A new adapter's reference has a pass of its own. Gives its scores, and those of the usual pass."""
    if not (forward.fused and forward.fused.adapter_is_blank()):
        return None
    with torch.no_grad(), forward.running():
        usual = _fast(forward, batch)
        with forward.fused.without_adapter():
            return {SCORES: _fast(forward, batch)}, {SCORES: usual}


def _fast(forward: Any, batch: MicroBatch) -> Tensor:
    scores = forward.scores(forward.model, batch)
    return scores[forward.head.field][scores["label_mask"]]


def _stock(forward: Any, rows: list[Row]) -> Tensor:
    """Padded on the right, which a causal model needs no mask for."""
    ids, labels = np.zeros((len(rows), _TOKENS), np.int64), np.full((len(rows), _TOKENS), IGNORED)
    for at, (sequence,) in enumerate(row.sequences for row in rows):
        ids[at, : len(sequence.ids)], labels[at, : len(sequence.ids)] = sequence.ids, sequence.labels
    inputs = {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
    with forward.autocast():
        on_device = {name: values.to(hardware.device()) for name, values in inputs.items()}
        with forward.images.padded([row.sequences[0] for row in rows], on_device["input_ids"]) as of_images:
            return forward.head.stock_values(forward, **on_device | of_images, use_cache=False)


def _outcome(forward: Any, compute: Callable[[], Tensor], around: Callable[[], Any] = nullcontext) -> Outcome:
    with around():
        scores = compute().float()
        if not scores.requires_grad:
            return {SCORES: scores}
        scores.mean().backward()
    folded = defaultdict(list)
    for name, weight in forward.model.named_parameters():
        if weight.requires_grad:
            grad = processes.local(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
            kind = re.sub(r"^.*\.\d+\.|^base_model\.model\.|\.default", "", name)
            folded[kind].append(_folded(grad))
            weight.grad = None
    return {SCORES: scores.detach()} | {kind: torch.cat(parts) for kind, parts in folded.items()}


def _folded(values: Tensor) -> Tensor:
    """Every value counts. A sample would miss the few rows of an embedding table that have a gradient."""
    whole, rest = values.tensor_split([len(values) // _SUMS * _SUMS])
    return whole.view(-1, _SUMS).sum(0, dtype=torch.float32) + pad(rest, (0, _SUMS - len(rest)))
