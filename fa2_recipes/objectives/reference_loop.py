"""Base classes that replace the second model of TRL's preference trainers."""

import itertools
from pathlib import Path
from typing import Any

from torch import nn

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import Step
from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import InputError
from fa2_recipes.execution import route
from fa2_recipes.objectives.reference import Reference
from fa2_recipes.terminal import console
from fa2_recipes.training.trl_loop import TrlLoop


class OneModel(TrlLoop):
    """A trainer that has no `ref_model`."""

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        # Pass a placeholder `ref_model`, so that TRL does not load a second model or copy the adapter.
        super().__init__(model, args, recipe=recipe, ref_model=nn.Identity(), **kwargs)

    @property
    def ref_model(self) -> None:
        return None

    @ref_model.setter
    def ref_model(self, _: Any) -> None:
        pass


class ReferenceLoop(OneModel):
    """A trainer whose reference is the model's own start. Its log-probabilities are kept in the checkpoints."""

    def start(self) -> None:
        if not self._is_started:
            super().start()
            self._reference = Reference(self.forward, route.keeps_start(self.recipe), getattr(self, "ld_alpha", None))
            self._is_precomputed = route.keeps_start(self.recipe)
            self.precompute_ref_logps = True

    def save_extras(self, folder: Path) -> None:
        self._reference.save(folder)

    def load_extras(self, folder: Path) -> None:
        """Runs while the model still has its first weights, so a run that was made longer gets its new rows too."""
        self._reference.load(folder)
        if not route.keeps_start(self.recipe):
            with self.forward.running():
                self._precompute(self.model_wrapped)

    def compared(self, rows: list[Row]) -> list[list[Row]]:
        """The groups of rows whose reference a step on `rows` needs."""
        return [rows]

    def require_reference(self, model: nn.Module, step: Step) -> None:
        """Computes the reference of `step`, unless it is known."""
        if not self._is_precomputed:
            self._precompute(model)
        if not self._reference.knows(step.rows):
            if self.state.global_step and not route.keeps_start(self.recipe):
                cause = "These rows have no reference, and the model has moved from its start."
                raise InputError(cause, "Give them to the trainer's constructor as eval_dataset.")
            self._reference.compute(model, step.batches)

    def _precompute(self, model: nn.Module) -> None:
        """Where the start is too large to keep: every row that the run will meet, before the first update."""
        self._is_precomputed = True
        steps = itertools.islice(self.get_train_dataloader(), self.args.max_steps if self.args.max_steps > 0 else None)
        held_out = self.get_eval_dataloader() if self.eval_dataset is not None else ()
        groups = (rows for inputs in itertools.chain(steps, held_out) for rows in self.compared(inputs["rows"]))
        training = self.model.training
        self.set_mode(model, training=True)
        for count, rows in enumerate(rows for rows in groups if not self._reference.knows(rows)):
            if count == 0:
                console.say("reference", "computing it for all rows first, so that no second model is needed")
            self._reference.compute(model, self.forward.step(rows).batches)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        self.set_mode(model, training)
