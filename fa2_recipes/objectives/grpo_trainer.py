"""Group relative policy optimization: TRL's losses on sampled answers, each measured against its prompt's others."""

import re
from typing import Any

import torch
import trl
from torch import Tensor, nn

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.batching.splitting import MicroBatch, Step
from fa2_recipes.config import TrainConfig, recipes, trl_fields
from fa2_recipes.config.model import require
from fa2_recipes.config.trl_fields import SAMPLER_GAP
from fa2_recipes.errors import InputError
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.objectives import advantages
from fa2_recipes.objectives.reference import Start
from fa2_recipes.objectives.rollouts import AnsweredRow, Rewards, Rollout, RolloutLoop, require_room
from fa2_recipes.objectives.weighting import counted
from fa2_recipes.training.loop import WEIGHT, is_extreme

# These losses are means over the step's tokens. The others are means over its answers.
_OVER_TOKENS = ("bnpo", "dapo", "cispo", "vespo")
# A larger advantage may overflow the square of the gradient's norm in fp32.
_LARGEST_ADVANTAGE = 1e12
# The run's own figures, which a reward's `log_metric` must not replace.
_OWN_METRICS = re.compile(
    rf"(rewards|completions|sampling|clip_ratio|logps|vespo)/.*|(eval_|frac_|{WEIGHT}).*|(\w+_)?loss|\w*per_second"
    "|step|epoch|seconds|runtime|reward|reward_std|kl|entropy|grad_norm|learning_rate|num_tokens|cispo_clip_ratio"
)


class GRPOTrainer(RolloutLoop, trl.GRPOTrainer):
    """TRL's GRPOTrainer with each group's prompt computed once. Its `reward_funcs` come from `Run.rewards`."""

    objective = recipes.GRPO

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        _check(model, args, recipe, kwargs)
        self.objective, self.rewards = self.objective.under(args), kwargs["reward_funcs"]
        args.use_vllm = False  # A copied recipe may set it, and TRL's constructor would start vLLM.
        args.num_generations_eval = args.num_generations_eval or 1
        args.scale_rewards = {"true": "group", "false": "none"}.get(args.scale_rewards, args.scale_rewards)
        # The run prints the samples. TRL would make a folder and a table for its own.
        self.prints_samples, args.log_completions = args.log_completions, False
        placeholders = [self.rewards.score] * len(self.rewards.names)
        # With a beta, TRL's constructor would load a second model or copy the adapter.
        with overridden((args, "beta", 0.0)):
            super().__init__(model, args, recipe=recipe, **kwargs | {"reward_funcs": placeholders})
        self.beta = args.beta
        self.current_gradient_accumulation_steps = 1

    def start(self) -> None:
        if not self._is_started:
            super().start()
            self._start = Start(self.forward) if self.beta else None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.held_out_rewards: list[float] = []
        """The mean reward of each prompt in this evaluation, the same on every process. NaN if it has none."""
        output = super().evaluation_loop(*args, **kwargs)
        # If no answer was scored, whatever ranks the evaluations must still find the name.
        output.metrics.setdefault(f"{kwargs.get('metric_key_prefix', 'eval')}_reward", torch.nan)
        return output

    def answered(self, rows: list[Row]) -> tuple[list[Row], dict[str, float]]:
        with self.losing_no_step(InputError):
            groups = self.groups(rows)
            values = [[[torch.nan if v is None else v for v in one.scores] for one in some] for some in groups]
            scores, weights = torch.tensor(values, dtype=torch.float64), self.reward_weights.double()
            totals, relative = advantages.of(scores, weights, self.args)
            self._check_size(rows, scores, relative)
        # A group whose answers tie adds nothing to the gradient, so it is not computed. One always is.
        skips = self.model.training and not (self.beta or self.aux_loss_enabled)
        teaches = [not skips or bool(some.any()) for some in relative]
        teaches[0] |= not any(teaches)
        answered: list[Row] = [
            AnsweredRow(
                [TokenSequence.of(prompt.ids, one.answer.drawn, prompt.media, sampled=one.answer.log_probs)],
                *(row.weight * teaches[at], row.origin, {"reward": reward, "advantage": advantage}, at),
                rollout=one,
            )
            for at, (row, group) in enumerate(zip(rows, groups, strict=True))
            for prompt in row.sequences
            for one, reward, advantage in zip(group, totals[at].tolist(), relative[at].tolist(), strict=True)
        ]
        rollouts = [one for group in groups for one in group]
        if not self.model.training:
            self.held_out_rewards += totals.nanmean(1).tolist()
        metrics = advantages.metrics(scores, totals, self.rewards.names)
        return answered, metrics | _lengths(rollouts) | _logged(rollouts)

    def _check_size(self, rows: list[Row], scores: Tensor, relative: Tensor) -> None:
        """Names a reward that is too large to train on. Left to overflow, it would look like a high learning rate."""
        if bool((relative.abs() < _LARGEST_ADVANTAGE).all()):
            return
        group = int(relative.abs().amax(1).argmax())
        sizes = (scores[group] * self.reward_weights).abs().nan_to_num(0)
        answer, at = divmod(int(sizes.argmax()), sizes.size(1))
        value = f"{float(scores[group, answer, at]):.3g}, with the weight {float(self.reward_weights[at]):.3g},"
        cause = f"The reward {self.rewards.names[at]} gave {value} for {self.rewards.where(rows[group])}."
        fix = "Clip or rescale that reward, or start anew with --scale_rewards group."
        raise InputError(f"{cause} The gradient would overflow, so the step was not trained.", fix)

    def prepare_step(self, model: nn.Module, step: Step) -> None:
        self._tokens = max(sum(len(row.sequences[0].scored) for row in step.rows if self._counts(row)), 1)
        self._reference: dict[int, Tensor] = {}
        if self._start:
            with torch.no_grad(), self._start.weights():
                self._reference = {id(batch): self.scores(model, batch)["log_probs"] for batch in step.batches}

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        # On the host: the GPU would stand idle for TRL's many tiny operations, and for each metric's copy.
        scores = {name: values.cpu() for name, values in self.scores(model, batch).items()}
        written = scores["label_mask"]
        mask = written.long() * torch.tensor([self._counts(row) for row in batch.rows])[:, None]
        drawn = batch.values("sampled", written)[written]
        # TRL reads only the shapes of the ids, since the forward pass has run.
        inputs = dict.fromkeys(("prompt_ids", "prompt_mask"), mask[:, :0])
        inputs |= dict.fromkeys(("completion_ids", "completion_mask"), mask)
        inputs["advantages"] = torch.tensor([row.values["advantage"] for row in batch.rows])
        inputs["num_items_in_batch"] = mask.sum()
        if self._start:
            inputs["ref_per_token_logps"] = self._reference[id(batch)].cpu()
        loss, metrics = self.trl_loss(scores, inputs)
        of_tokens = int(mask.sum()) / self._tokens
        gaps = (scores["log_probs"].detach()[written] - drawn).abs().nan_to_num(0)
        shares: dict[str, float] = {}
        for name, value in metrics.items():
            # TRL gives NaN for the extremes of a micro-batch whose answers are all masked.
            if value == value and of_tokens:
                shares |= {name: value} if is_extreme(name) else counted(name, value, of_tokens)
        shares |= counted(f"{SAMPLER_GAP}/mean", float(gaps.mean()), len(gaps))
        shares[f"{SAMPLER_GAP}/max"] = float(gaps.max())
        share = of_tokens if self.loss_type in _OVER_TOKENS else step.row_share(batch)
        return loss * share, shares

    def _counts(self, row: Any) -> bool:
        """Whether an answer is under the loss."""
        return row.rollout.answer.ended or not self.mask_truncated_completions


def _lengths(rollouts: list[Rollout]) -> dict[str, float]:
    lengths = [len(one.answer.drawn) for one in rollouts]
    return {
        "completions/mean_length": sum(lengths) / len(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": sum(not one.answer.ended for one in rollouts) / len(rollouts),
    }


def _logged(rollouts: list[Rollout]) -> dict[str, float]:
    """The mean of what the rewards gave to `log_metric` under each name."""
    values: dict[str, list[float]] = {}
    for one in rollouts:
        for name, some in one.metrics.items():
            values.setdefault(f"logged/{name}" if _OWN_METRICS.fullmatch(name) else name, []).extend(some)
    shares = (counted(name, sum(some) / len(some), len(some) / len(rollouts)) for name, some in values.items())
    return {name: value for share in shares for name, value in share.items()}


def _check(model: nn.Module, args: Any, recipe: TrainConfig, kwargs: dict[str, Any]) -> None:
    """Refuses what a copied recipe may ask of TRL's trainer, and this one would not do."""
    cause = "The trainer's reward_funcs must come from the run, which knows the text behind each row."
    fix = "Write reward_funcs=run.rewards([my_function, ...])."
    require(isinstance(kwargs.get("reward_funcs"), Rewards), cause, fix)
    for name in ("tools", "rollout_func", "environment_factory", "reward_processing_classes"):
        require(not kwargs.get(name), f"The trainer does not take {name}.", "Use trl.GRPOTrainer for that.")
    values = {name: str(getattr(args, name)) for name in trl_fields.GRPO_UNSUPPORTED}
    del values["generation_batch_size"]  # TRL's config derives it, and steps_per_generation from it.
    for name, text in values.items():
        require(trl_fields.is_harmless(name, text), f"{name} is refused.", trl_fields.GRPO_UNSUPPORTED[name])
    cause = f"--batch_size is {recipe.batch_size}, and a step holds whole groups of {args.num_generations} answers."
    require(recipe.batch_size % args.num_generations == 0, cause, "Give a multiple of num_generations.")
    datasets = (kwargs.get("train_dataset"), kwargs.get("eval_dataset"))
    require_room(model, [rows for rows in datasets if rows is not None], args.max_completion_length)
