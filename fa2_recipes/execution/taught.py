"""The forward pass of a student in training, with a teacher's pass before each of its micro-batches."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.execution import route, tower_sizes
from fa2_recipes.execution.footprint import Footprint
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.planned import PlannedForward
from fa2_recipes.execution.two_heads import TwoHeads
from fa2_recipes.execution.workload import Workload
from fa2_recipes.fused import sizes
from fa2_recipes.inspection.architecture import base_of, replaced_forwards
from fa2_recipes.terminal import console

# The two towers run one after the other, so of these the larger counts.
_IN_TURN = ("running", "tokens_per_call", "mask")


def settings_of(config: Any) -> route.ForwardSettings:
    """Those of the teacher in a run with these flags. Each process holds it whole, whatever the strategy."""
    return route.ForwardSettings(fast=config.fast, attention=config.attention)


def with_teacher(
    student: Footprint, workload: Workload, teacher: nn.Module, weights: int, config: Any, dtype: torch.dtype
) -> Footprint:
    """The memory of training beside `teacher`, which may be on the meta device and holds `weights` bytes of its own."""
    text, unit = base_of(teacher).config.get_text_config(), dtype.itemsize
    tower = tower_sizes.measure(base_of(teacher), dtype, workload.largest_image)
    way = route.choose(teacher, replace(settings_of(config), images=bool(workload.largest_image)), dtype)
    units = sizes.Units(unit, unit, 1.0)
    if way.path == "fused":
        fused = route.fuse(teacher, way, dtype)
        layers, scratch = [layer.sizes(units) for layer in fused.layers], fused.buffer_bytes(0)
    else:
        # A weight is dense for a moment if it is stored in 4 bits.
        matrices = (one.weight.numel() for one in base_of(teacher).base_model.modules() if isinstance(one, nn.Linear))
        layers, scratch = [sizes.stock_layer(text, teacher, units)], unit * max(matrices, default=0)
    # The teacher's pass holds one layer's activations at a time, and its last hidden states stay for the heads.
    working, states = max(layer.kept + layer.working / 2 for layer in layers) + tower.per_token, unit * text.hidden_size

    def beside(own: Footprint) -> Footprint:
        return replace(
            own,
            parts=tuple(replace(part, working=max(part.working, working)) for part in own.parts),
            weights=own.weights + weights + tower.weights,
            tower=own.tower._replace(
                **{name: max(getattr(own.tower, name), getattr(tower, name)) for name in _IN_TURN}
            ),
            scratch=own.scratch + scratch,
            head=own.head + own.head // 2 + states,
            logits=2 * (unit * text.vocab_size // 4),
            tiled=own.tiled and beside(own.tiled),
        )

    return beside(student)


class TaughtForward(PlannedForward):
    """Call `learn_from` before `start`."""

    heads: TwoHeads

    def learn_from(self, teacher: nn.Module, beta: float, has_images: bool) -> None:
        self._teacher = _Teaching(teacher, self)
        if has_images:
            self._teacher.allow_images()
        with torch.no_grad():
            self._teacher.check()
        self.heads = TwoHeads(self, self._teacher, beta, self.settings.temperature)
        console.say("teacher", str(self._teacher.route))

    def divergence(self, model: nn.Module, batch: MicroBatch) -> dict[str, Tensor]:
        """What `TwoHeads.compare` gives for one micro-batch, inside `running`. `model` is ours in any wrappers."""
        theirs = self.heads.teacher_states(batch.rows)

        def head(states: list[Tensor]) -> dict[str, Tensor]:
            return self.heads.compare(batch.rows, torch.cat(states), theirs)

        if self.packed:
            with self.computing(packed := batch.packed):
                return self.from_hidden(model, packed, lambda hidden: head(packed.by_sequence(hidden)))

        def forward(**_: Any) -> dict[str, Tensor]:
            with self.autocast(always=True):
                states = self.base.base_model(**inputs).last_hidden_state
            return head([one[sequence.scored] for one, sequence in zip(states, batch.sequences, strict=True)])

        # The call still goes through the wrappers, whose hooks share gradients and gather shards.
        with self.unlabelled(batch) as inputs, replaced_forwards({self.base: forward}):
            return model(input_ids=inputs["input_ids"])

    def get_ready(self, rows: list[Row]) -> None:
        """A prompt cannot be packed before the student has answered it."""
        super().get_ready(rows if all(row.sequences[0].mask.any() for row in rows) else [])

    def release(self) -> None:
        super().release()
        self._teacher.release()

    def record(self) -> dict[str, Any]:
        return super().record() | {"teacher_path": self._teacher.route.path}

    def trial_loss(self, batch: MicroBatch) -> Tensor:
        return self.divergence(self.model, batch)["total"]


class _Teaching(Forward):
    """Takes as many tokens at a time as the student. Unlike the free memory, that is the same after a resume."""

    def __init__(self, model: nn.Module, student: PlannedForward) -> None:
        super().__init__(model, student.dtype, settings_of(student.config))
        self._student = student

    @property
    def capacity(self) -> int:
        return self._student.capacity if hasattr(self._student, "plan") else super().capacity
