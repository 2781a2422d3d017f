"""Saves and restores a trainer's state at the moments and in the places that a run chooses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer
from typing_extensions import override

from fa2_recipes.errors import DivergedError
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.models.adapter_names import fit_weights
from fa2_recipes.parallel.files import read_weights as read_weights
from fa2_recipes.precision.updates import trained_tensors
from fa2_recipes.system import processes
from fa2_recipes.terminal import console
from fa2_recipes.training import model_files
from fa2_recipes.training.loop import StepLoop

SCHEDULER = "scheduler.pt"


class Checkpoints(StepLoop):
    staged_checkpoint: Callable[[int], AbstractContextManager[Path]] | None = None
    """Given a step, yields a folder to write `checkpoint-STEP` in, and publishes it once that is whole."""
    kept_step: int | None = None
    """A step whose checkpoint is never deleted, such as the best one."""
    saved_step: int | None = None
    """The step of the last checkpoint that was written or restored."""
    _staging: Path | None = None

    def save_checkpoint(self) -> None:
        """Writes a checkpoint now, between two steps. Every process must call it."""
        self._save_checkpoint(self.model_wrapped, None)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    @contextmanager
    def losing_no_step(self, *errors: type[Exception]) -> Iterator[None]:
        """Saves a checkpoint if one of `errors` is raised inside. Every process must meet the same error."""
        try:
            yield
        except errors:
            if self.state.global_step and self.staged_checkpoint:
                self.save_checkpoint()
                console.say("run", f"saved step {self.state.global_step:,}, from which the same command goes on")
            raise

    def load_weights(self, checkpoint: Path) -> None:
        """Takes the trainable weights from a checkpoint, and nothing else. Every process must call it."""
        self.strategy.restore_weights(checkpoint, self.model, fit_weights)

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes plain PEFT or transformers files, in fp32. Every process must call it."""
        folder = Path(output_dir or self.args.output_dir)
        self._check_finite()
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(self.model, PeftModel):
            model_files.save_adapter(self.model, self.strategy, folder)
        elif self._staging is None:
            model_files.save_whole(self.model, self.strategy, folder)
        else:
            # In a checkpoint, the strategy's files hold all weights already.
            return
        if processes.rank() == 0:
            self.processing_class.save_pretrained(folder)

    def _check_finite(self) -> None:
        # A sum is finite only if all its terms are, and needs no tensor of their size.
        own = [part.name for part in trained_tensors(self.model, self.optimizer) if not part.value().sum().isfinite()]
        if spoilt := [name for names in processes.gather(own) for name in names]:
            fix = "Start again with a lower --learning_rate. Earlier checkpoints are kept."
            raise DivergedError(
                f"{spoilt[0]} is not finite after step {self.state.global_step}; it was not saved.", fix
            )

    def save_extras(self, folder: Path) -> None:
        """For a subclass's own state. Runs on the first process."""

    def load_extras(self, folder: Path) -> None:
        """Reads what `save_extras` wrote. Runs on every process, before the weights are restored."""

    @override
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        step, staged = self.state.global_step, self.staged_checkpoint
        if staged and self.saved_step == step:
            return
        place = staged(step) if staged else nullcontext(Path(self.args.output_dir))
        with place as parent, overridden((self, "_staging", parent)):
            if self.strategy.shards_weights:
                # The fused blocks' dense layer makes room for what is gathered.
                self.forward.release()
            # Past TRL's override, which would put its own model card in the run folder.
            Trainer._save_checkpoint(self, model, trial)
        self.saved_step = step

    @override
    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or self.args.output_dir)

    @override
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.staged_checkpoint is not None:
            # The Trainer has just named the staging folder here, and would delete other checkpoints in its favour.
            self.state.best_model_checkpoint = None
        self.strategy.save(Path(output_dir), self.model, self.optimizer)
        if processes.rank() == 0:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER))
            self.save_extras(Path(output_dir))

    @override
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights are restored later, together with the optimizer's state."""

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.saved_step = self.state.global_step
        # First, while the model is still at its start: a DPO run that was made longer needs more of its reference.
        self.load_extras(Path(checkpoint))
        self.strategy.restore(Path(checkpoint), self.model, self.optimizer, fit_weights)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER)))
        rates = self.lr_scheduler.get_last_lr()
        if isinstance(schedule := self.lr_scheduler, LambdaLR):
            # Computed anew, because the run may have been made longer.
            curves = zip(schedule.base_lrs, schedule.lr_lambdas, strict=True)
            rates = [peak * curve(schedule.last_epoch) for peak, curve in curves]
            schedule.load_state_dict(schedule.state_dict() | {"_last_lr": rates})
        # Making the scheduler has set the first step's rate again.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
