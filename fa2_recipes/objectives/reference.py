"""The reference is the model as it was at the start. Its log-probabilities of stored rows are computed once."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from fa2_recipes import parallel
from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.execution.heads import Scores
from fa2_recipes.execution.planned import PlannedForward
from fa2_recipes.system import processes

_FILE = "reference.json"


class Start:
    """Keeps the first values of what trains. It must be made before the first update, and before a resume."""

    def __init__(self, forward: PlannedForward) -> None:
        self._in_place = parallel.named(forward.config.strategy).shards_state
        is_blank = forward.fused and not self._in_place and forward.fused.adapter_is_blank()
        self._fused, self._has_moved = forward.fused if is_blank else None, False
        trainable = (weight for weight in forward.model.parameters() if weight.requires_grad and not is_blank)
        self._values = {weight: processes.local(weight).clone() for weight in trainable}

    def weights(self) -> AbstractContextManager[None]:
        """Inside, the model is as it was at the start. For passes without a gradient."""
        if self._fused is None:
            return self._swapped()
        # A new adapter starts at zero, so the reference skips LoRA's products. That rounds differently from the
        # policy's pass, so it begins only once the adapter has moved.
        self._has_moved = self._has_moved or not self._fused.adapter_is_blank()
        return self._fused.without_adapter() if self._has_moved else nullcontext()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for weight, other in self._values.items():
            if self._in_place:
                # FSDP and DeepSpeed hold views of a weight's memory, so the values must move.
                self._values[weight] = processes.local(weight).clone()
                processes.local(weight).copy_(other)
            else:
                self._values[weight], weight.data = weight.data, other


class Reference:
    """With `keeps_start`, a row can be computed at any step. Without, all must be before the first update."""

    def __init__(self, forward: PlannedForward, keeps_start: bool, ld_alpha: float | None) -> None:
        self._forward = forward
        self._ld_alpha = ld_alpha
        self._known: dict[str, list[float]] = {}
        self._queued: list[tuple[MicroBatch, Scores]] = []
        self._at_start = Start(forward).weights if keeps_start else nullcontext

    def knows(self, rows: list[Row]) -> bool:
        self._collect()
        return all(row.key in self._known for row in rows if row.weight)

    def compute(self, model: nn.Module, batches: list[MicroBatch]) -> None:
        """Runs the very micro-batches that the policy will, so that the two are equal to the bit at the start."""
        self._collect()
        with torch.no_grad(), self._at_start():
            self._queued = [(batch, self._forward.scores(model, batch)) for batch in batches]

    def sums(self, rows: list[Row]) -> Tensor:
        """The log-probability of each answer, as `[answers of a row, rows]`."""
        self._collect()
        return torch.tensor([self._known[row.key] for row in rows]).T

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self._known))

    def load(self, folder: Path) -> None:
        self._known = json.loads((folder / _FILE).read_text())

    def _collect(self) -> None:
        """Waits for what `compute` queued, on all processes. Until it is needed, the policy's pass can queue behind."""
        if not self._queued:
            return
        found = {
            row.key: sums
            for batch, scores in self._queued
            for row, sums in zip(batch.rows, self._sums(scores).view(-1, len(batch.rows)).T.tolist(), strict=True)
            if batch.weight or not batch.rows[0].weight
        }
        self._queued = []
        for some in processes.gather(found):
            for key, sums in some.items():
                self._known.setdefault(key, sums)

    def _sums(self, scores: Scores) -> Tensor:
        # On the host, where the loss adds up the policy's. A GPU adds in another order.
        log_probs, mask = scores["log_probs"].cpu(), scores["label_mask"].cpu()
        if self._ld_alpha is None:
            return log_probs.sum(1)
        # LD-DPO weighs down what one answer has beyond the length of the other.
        beyond = mask.cumsum(1) > mask.sum(1).view(2, -1).amin(0).repeat(2)[:, None]
        return (log_probs * ~beyond).sum(1) + self._ld_alpha * (log_probs * beyond).sum(1)
