"""The reference is the model as it was at the start. Its log-probabilities are computed once for each row."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fa2_recipes import processes
from fa2_recipes.batching.rows import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.execution.engine import Engine
from fa2_recipes.execution.runner import Scores

if TYPE_CHECKING:
    from fa2_recipes.fused.model import FusedModel

_FILE = "reference.json"


class Reference:
    """With `keeps_start`, a row can be computed at any step. Without, all must be before the first update."""

    def __init__(self, engine: Engine, keeps_start: bool, ld_alpha: float | None) -> None:
        self._engine = engine
        self._ld_alpha = ld_alpha
        self._known: dict[str, list[float]] = {}
        self._queued: list[tuple[MicroBatch, Scores]] = []
        self._has_moved = False
        self._at_start: Callable[[], AbstractContextManager[None]] = nullcontext
        if keeps_start and engine.fused and engine.fused.adapter_is_blank():
            self._at_start = partial(self._without_adapter, engine.fused)
        elif keeps_start:
            trainable = (weight for weight in engine.model.parameters() if weight.requires_grad)
            self._at_start = partial(_holding, {weight: weight.detach().clone() for weight in trainable})

    def knows(self, rows: list[Row]) -> bool:
        self._collect()
        return all(row.key in self._known for row in rows)

    def compute(self, model: nn.Module, batches: list[MicroBatch]) -> None:
        """Runs the very micro-batches that the policy will, so that the two are equal to the bit at the start."""
        self._collect()
        with torch.no_grad(), self._at_start(), self._engine.autocast():
            self._queued = [(batch, self._engine.scores(model, batch)) for batch in batches]

    def sums(self, rows: list[Row]) -> Tensor:
        """The log-probability of each answer, as `[answers of a row, rows]`."""
        self._collect()
        return torch.tensor([self._known[row.key] for row in rows]).T

    def inputs(self, rows: list[Row]) -> dict[str, Tensor]:
        """The two fields in which TRL's DPO loss takes a precomputed reference."""
        chosen, rejected = self.sums(rows)
        return {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self._known))

    def load(self, folder: Path) -> None:
        self._known = json.loads((folder / _FILE).read_text())

    def _without_adapter(self, fused: "FusedModel") -> AbstractContextManager[None]:
        """A new adapter starts at zero, so the reference skips LoRA's products.

        That rounds differently from the policy's pass, so it begins only once the adapter has moved.
        """
        self._has_moved = self._has_moved or not fused.adapter_is_blank()
        return fused.without_adapter() if self._has_moved else nullcontext()

    def _collect(self) -> None:
        """Waits for what `compute` queued, on all processes. Until it is needed, the policy's pass can queue behind."""
        if not self._queued:
            return
        found = {
            row.key: sums
            for batch, scores in self._queued
            for row, sums in zip(batch.rows, self._sums(scores).view(-1, len(batch.rows)).T.tolist(), strict=True)
            if not batch.filler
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


@contextmanager
def _holding(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    now = {weight: weight.data for weight in values}
    try:
        for weight, value in values.items():
            weight.data = value
        yield
    finally:
        for weight, value in now.items():
            weight.data = value
