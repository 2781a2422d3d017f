"""Puts a TRL trainer on our step loop. Its losses and metrics stay TRL's own."""

import copy
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from typing_extensions import override

from fa2_recipes import parallel
from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.config import TrainConfig
from fa2_recipes.errors import InputError
from fa2_recipes.execution.heads import Scores
from fa2_recipes.inspection import architecture
from fa2_recipes.models import vision_tower
from fa2_recipes.terminal import console
from fa2_recipes.training.checkpoints import Checkpoints

_NEED_LOGITS = ("compute_metrics", "preprocess_logits_for_metrics")
# Qwen's and Mixtral's configs weigh the routers' balancing loss by 0.02 at most, and gpt-oss's by 0.9.
_MOST_BALANCING, _USUAL_BALANCING = 0.1, 0.001


class TrlLoop(Checkpoints):
    """The base of our trainers. It comes before TRL's trainer among a class's parents."""

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        """Takes the arguments of TRL's trainer, the recipe's flags, and rows that `data.prepare` made."""
        if kwargs.get("formatting_func") is not None:
            cause = "formatting_func cannot be applied, because data.prepare has rendered the rows."
            raise InputError(cause, "Format the rows before data.prepare, or give --chat_template.")
        if kwargs.get("data_collator") is not None and recipe.fast:
            console.say("collator", "the recipe's data_collator needs padded rows, so this runs as with --fast false")
            recipe = copy.copy(recipe)
            recipe.fast = False
        if kwargs.get("data_collator") is not None:
            self.collate = lambda batch: Trainer._prepare_inputs(self, self.collated(batch.rows))
        for name in _NEED_LOGITS:
            if kwargs.get(name) is not None:
                console.warn(f"{name} has no effect, because the trainers never hold whole logits")
        if recipe.has_own_objective:
            self.objective = recipe.recipe_objective.under(recipe)
        self.recipe, self.strategy = recipe, parallel.named(recipe.strategy)
        # With several GPUs in sight, one process would wrap the model in DataParallel, which TRL refuses.
        args._n_gpu = min(args.n_gpu, 1)
        base = architecture.base_of(model)
        if args.ddp_find_unused_parameters is None:
            # An expert that no token chose gets no gradient, nor does a tower in a micro-batch without images.
            has_experts = hasattr(base.config.get_text_config(), "num_experts_per_tok")
            args.ddp_find_unused_parameters = has_experts or vision_tower.trains(base)
        try:
            super().__init__(model=model, args=args, **kwargs)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"TRL refuses these settings: {error}", "Change the flag or --trainer_args.") from error
        if getattr(self, "aux_loss_enabled", False):
            self._weigh_balancing()
        if getattr(args, "disable_dropout", False):
            # TRL turns off nn.Dropout modules. Many models keep a rate as a number, and would get a noisy reference.
            for module in model.modules():
                for name, value in list(vars(module).items()):
                    if isinstance(value, float) and name.endswith(("dropout", "pdrop", "layerdrop")):
                        setattr(module, name, 0.0)

    def _weigh_balancing(self) -> None:
        """TRL takes the weight in the model's config, though that can make this term larger than the objective."""
        weight: float = self.router_aux_loss_coef
        is_asked = self.args.router_aux_loss_coef is not None
        reason = "asked" if is_asked else "the model's config says"
        if weight > _MOST_BALANCING and not (is_asked or self.recipe.takes_library_defaults):
            weight, reason = _USUAL_BALANCING, f"the {weight:g} in the model's config would outweigh the objective"
        self.router_aux_loss_coef: float = weight
        term = f"{weight:g} times their balancing loss"
        console.say("routers", f"the loss includes {term}, as {reason}; --router_aux_loss_coef 0 leaves it out")

    @override
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    @override
    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset

    @override
    def _compute_kl_logps(self, model: Any, batch: dict[str, Tensor]) -> Tensor | None:
        # KTO's pass over the mismatched rows has run already, for the whole step.
        return batch.get("KL_logps")

    def report(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        self._metrics["train"]["num_tokens"] = [metrics["num_tokens"]]

    def trl_loss(self, scores: Scores, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, float]]:
        """TRL's loss and metrics for this process's rows alone. The forward pass has run, and gave `scores`."""
        # TRL gathers its metrics, which needs equally many rows on each process. The loop combines them instead.
        alone = _OneProcess(self.accelerator, next(iter(scores.values())).device)
        metrics: dict[str, list[float]] = defaultdict(list)
        logged = dict.fromkeys(("train", "eval"), metrics)
        with architecture.overridden((self, "accelerator", alone), (self, "_metrics", logged)):
            loss = self.compute_loss(lambda **_: SimpleNamespace(**scores), inputs)
        return loss, {name: values[-1] for name, values in metrics.items() if name != "num_tokens"}

    def collated(self, rows: list[Row]) -> dict[str, Tensor]:
        """The `input_ids`, `attention_mask` and `labels` that a recipe's own `data_collator` makes of `rows`."""
        raise InputError(f"{type(self).__name__} takes no data_collator.", "Leave it out.")

    def scores(self, model: nn.Module, batch: MicroBatch) -> Scores:
        """Runs the model. `log_probs` and `label_mask` have a line for each sequence. A score head gives `logits`."""
        scores = self.forward.scores(model, batch)
        if torch.is_grad_enabled():
            self.get_ready()
        return scores


class _OneProcess:
    num_processes = 1

    def __init__(self, accelerator: Any, device: torch.device) -> None:
        self._accelerator, self.device = accelerator, device

    def gather(self, tensor: Tensor, **_: Any) -> Tensor:
        return tensor

    gather_for_metrics = reduce = gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)
