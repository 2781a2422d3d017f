"""Group relative policy optimization: TRL's losses on sampled answers, each measured against its prompt's others."""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor, nn

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step
from fa2_recipes.config import TrainConfig, recipes, trl_fields
from fa2_recipes.config.group_flags import GroupFlags
from fa2_recipes.config.trl_fields import SAMPLER_GAP
from fa2_recipes.errors import InputError, require
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.objectives import advantages, rounds
from fa2_recipes.objectives.exploration import Exploration
from fa2_recipes.objectives.reference import Start
from fa2_recipes.objectives.rollouts import AnsweredRow, Rewards, Rollout, RolloutLoop, episode_metrics
from fa2_recipes.objectives.weighting import counted
from fa2_recipes.system import processes
from fa2_recipes.training.loop import WEIGHT, is_extreme

# These losses divide by the mean tokens of the round's steps, and bnpo by its own step's. The others are over answers.
_OVER_ROUND = ("dapo", "cispo", "vespo")
# A larger advantage may overflow the square of the gradient's norm in fp32.
_LARGEST_ADVANTAGE = 1e12
# The run's own figures, which a reward's `log_metric` must not replace.
_OWN_METRICS = re.compile(
    rf"(rewards|completions|sampling|clip_ratio|logps|vespo|tools|episodes)/.*|(eval_|frac_|{WEIGHT}).*|(\w+_)?loss|\w*per_second"
    "|step|epoch|seconds|runtime|reward|reward_std|kl|entropy|grad_norm|learning_rate|num_tokens|cispo_clip_ratio"
)


class GRPOTrainer(RolloutLoop, trl.GRPOTrainer):
    """TRL's GRPOTrainer with each group's prompt computed once. Its `reward_funcs` come from `Run.rewards`."""

    objective = recipes.GRPO
    _is_restored = False

    def __init__(self, model: nn.Module, args: Any, *, recipe: TrainConfig, **kwargs: Any) -> None:
        _check(args, recipe, kwargs)
        self.objective, self.rewards = self.objective.under(args), kwargs["reward_funcs"]
        args.use_vllm = False  # A copied recipe may set it, and TRL's constructor would start vLLM.
        args.num_generations_eval = args.num_generations_eval or 1
        args.scale_rewards = {"true": "group", "false": "none"}.get(args.scale_rewards, args.scale_rewards)
        # The run prints the samples. TRL would make a folder and a table for its own.
        self.prints_samples, args.log_completions = args.log_completions, False
        # With a beta, TRL's constructor would load a second model or copy the adapter.
        with overridden((args, "beta", 0.0)):
            super().__init__(model, args, recipe=recipe, **kwargs)
        self.beta = args.beta
        # TRL's loss is that of one micro-batch alone. `share_of_loss` weighs it, and adds the entropy's term.
        self.current_gradient_accumulation_steps, self._entropy_bonus_enabled = 1, False
        # A recipe that was copied before these flags existed trains as it did.
        self.flags = recipe if isinstance(recipe, GroupFlags) else GroupFlags(max_refills=0, exploration=0)
        self._exploration = Exploration()
        self.round = rounds.SampledRound([], {})
        self.place = 0
        """The index of the current step in its round. The step at 0 samples the round's answers."""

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

    def get_train_dataloader(self) -> rounds.Rounds:
        steps = vars(super().get_train_dataloader())
        return rounds.Rounds(**steps, parts=self.args.steps_per_generation, iterations=self.num_iterations)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self.place = inputs.get("place", 0)
        return super().training_step(model, inputs)

    def save_extras(self, folder: Path) -> None:
        if self.place + 1 < len(self.round.steps) * self.num_iterations:
            self.round.save(folder)
        if self.flags.exploration:
            self._exploration.save(folder)

    def load_extras(self, folder: Path) -> None:
        if self.flags.exploration:
            self._exploration.load(folder)
        self._is_restored = (folder / rounds.FILE).exists()
        if self._is_restored:
            self.round = rounds.SampledRound.load(folder)

    def answered(self, rows: list[Row]) -> tuple[list[Row], dict[str, float]]:
        if not self.model.training:
            held_out = self._new_round(rows, iter(()), 1)
            return held_out.rows, held_out.metrics
        fresh = self.get_train_dataloader().fresh(rows, self.state.global_step - self.place, self.flags.max_refills)
        if self.place == 0:
            self.round = self._new_round(rows, fresh, -(-len(rows) // self.rows_per_step))
        elif self._is_restored:
            self.round, self._is_restored = self.round.with_media([*rows, *itertools.chain(*fresh)]), False
        elif not self.round.steps:
            cause = f"The checkpoint of step {self.state.global_step} lacks {rounds.FILE}, with its sampled answers."
            raise InputError(cause, "Delete that checkpoint, and the same command goes on from the one before.")
        return self.round.steps[self.place % len(self.round.steps)], self.round.metrics

    def _new_round(self, prompts: list[Row], fresh: Iterator[list[Row]], parts: int) -> rounds.SampledRound:
        """Samples and scores a group for each prompt. Groups to the `fresh` prompts replace those that tie."""
        wanted, weights = len(prompts), self.reward_weights.double()
        with self.losing_no_step(InputError):
            groups = self.groups(prompts)
            while sum(differ := advantages.differ(_scores(groups), weights)) < wanted and (more := next(fresh, None)):
                prompts, groups = prompts + more, groups + self.groups(more)
            # Those that teach come first, and so are dealt evenly to the steps.
            kept = sorted(range(len(groups)), key=lambda at: not differ[at])[:wanted]
            scores = _scores(groups)
            totals, relative = advantages.of(scores[kept], weights, self.args, self.flags.advantage == "rloo")
            self._check_size([prompts[at] for at in kept], scores[kept], relative)
        if self.model.training:
            self._exploration.see(totals.flatten().tolist())
        found = zip(kept, totals.tolist(), relative.tolist(), strict=True)
        rows = {at: self._rows(prompts[at], at, groups[at], *values) for at, *values in found}
        steps = [self._step_of([rows[at] for at in sorted(kept[first::parts])]) for first in range(parts)]
        if not self.model.training:
            self.held_out_rewards += totals.nanmean(1)[np.argsort(kept)].tolist()
        rollouts = [one for group in groups for one in group]
        metrics = advantages.metrics(scores, weights, self.rewards.names) | _lengths(rollouts) | _logged(rollouts)
        metrics |= episode_metrics(rollouts)
        if self.model.training:
            metrics |= _sameness(prompts, groups) | {"sampling/prompts": len(prompts)}
            metrics["frac_stuck"] = sum(group[0].values["is_stuck"] for group in rows.values()) / wanted
        return rounds.SampledRound(steps, metrics)

    def _rows(
        self, prompt: Row, at: int, group: list[Rollout], rewards: list[float], relative: list[float]
    ) -> list[Row]:
        """A row for each answer of one group."""
        sequences = [one.sequence(prompt.sequences[0]) for one in group]
        is_stuck = self.model.training and self._exploration.is_stuck(sequences, rewards)
        rows: list[Row] = []
        for one, sequence, reward, advantage in zip(group, sequences, rewards, relative, strict=True):
            counts = one.answer.ended or not self.mask_truncated_completions
            values = {"reward": reward, "advantage": advantage, "counts": counts, "is_stuck": is_stuck}
            rows.append(AnsweredRow([sequence], prompt.weight, prompt.origin, values, at, rollout=one))
        return rows

    def _step_of(self, groups: list[list[Row]]) -> list[Row]:
        """A group that adds nothing to the gradient gets the weight 0, and is not computed. One always is."""
        needs_all = not self.model.training or self.beta or self.aux_loss_enabled
        teaches = [needs_all or any(row.values["advantage"] or self._bonus(row) for row in rows) for rows in groups]
        teaches[0] = teaches[0] or not any(teaches)
        return [
            row if on else replace(row, weight=0.0) for on, rows in zip(teaches, groups, strict=True) for row in rows
        ]

    def _bonus(self, row: Row) -> float:
        """The weight of the entropy of the row's tokens."""
        return self.entropy_coef + self.flags.exploration * row.values["is_stuck"]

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
        steps = self.round.steps if self.model.training else [step.rows]
        self._tokens = self._divisor = _counted_tokens([step.rows])
        if self.loss_type in _OVER_ROUND:
            self._divisor = _counted_tokens(steps) / len(steps)
        if self.model.training and self.place == 0:
            # A step that is taken once, and before any update, has ratios of 1.
            self._note_log_probs(model, steps[self.num_iterations == 1 :])
        self._reference: dict[int, Tensor] = {}
        if self._start:
            with torch.no_grad(), self._start.weights():
                self._reference = {id(batch): self.scores(model, batch)["log_probs"] for batch in step.batches}

    def _note_log_probs(self, model: nn.Module, steps: list[list[Row]]) -> None:
        """Gives each sequence its `old` log-probabilities, from the very micro-batches that will train on it."""
        for rows in steps:
            found, places = dict[Any, Any](), {row: at for at, row in enumerate(rows)}
            for batch in self.forward.step(rows).batches:
                with torch.no_grad():
                    scores = self.scores(model, batch)
                lines = zip(batch.rows, scores["log_probs"].cpu(), scores["label_mask"].cpu(), strict=True)
                found |= {places[row]: line[mask].numpy() for row, line, mask in lines if batch.weight}
            for at, log_probs in (item for some in processes.gather(found) for item in some.items()):
                sequence: Any = rows[at].sequences[0]
                sequence.values["old"] = np.zeros(len(sequence.ids), np.float32)
                sequence.values["old"][sequence.scored + 1] = log_probs

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        # On the host: the GPU would stand idle for TRL's many tiny operations, and for each metric's copy.
        scores = {name: values.cpu() for name, values in self.scores(model, batch).items()}
        written = scores["label_mask"]
        mask = written.long() * torch.tensor([row.values["counts"] for row in batch.rows])[:, None]
        drawn = batch.values("sampled", written)[written]
        # TRL reads only the shapes of the ids, since the forward pass has run.
        inputs = dict.fromkeys(("prompt_ids", "prompt_mask"), mask[:, :0])
        inputs |= dict.fromkeys(("completion_ids", "completion_mask"), mask)
        inputs["advantages"] = torch.tensor([row.values["advantage"] for row in batch.rows])
        inputs["num_items_in_batch"] = mask.sum()
        if self._start:
            inputs["ref_per_token_logps"] = self._reference[id(batch)].cpu()
        if all("old" in sequence.values for sequence in batch.sequences):
            inputs["old_per_token_logps"] = batch.values("old", written)
        with overridden((self.args, "steps_per_generation", 1)):
            loss, metrics = self.trl_loss(scores, inputs)
        of_tokens = int(mask.sum()) / self._tokens
        gaps = (inputs.get("old_per_token_logps", scores["log_probs"].detach())[written] - drawn).abs().nan_to_num(0)
        shares: dict[str, float] = {}
        for name, value in metrics.items():
            # TRL gives NaN for the extremes of a micro-batch whose answers are all masked.
            if value == value and of_tokens:
                shares |= {name: value} if is_extreme(name) else counted(name, value, of_tokens)
        shares |= counted(f"{SAMPLER_GAP}/mean", float(gaps.mean()), len(gaps))
        shares[f"{SAMPLER_GAP}/max"] = float(gaps.max())
        is_over_tokens = self.loss_type in ("bnpo", *_OVER_ROUND)
        loss = loss * (int(mask.sum()) / self._divisor if is_over_tokens else step.row_share(batch))
        if self.entropy_coef:
            shares["policy_loss"] = loss.item()
        if any(bonuses := [self._bonus(row) for row in batch.rows]):
            loss = loss - (torch.tensor(bonuses)[:, None] * scores["entropy"] * mask).sum() / self._tokens
        return loss, shares


def _scores(groups: list[list[Rollout]]) -> Tensor:
    """`[groups, answers, rewards]`, with NaN where a reward does not apply."""
    values = [[[torch.nan if v is None else v for v in one.scores] for one in group] for group in groups]
    return torch.tensor(values, dtype=torch.float64)


def _counted_tokens(steps: list[list[Row]]) -> float:
    """The tokens under the loss, and 1 if there are none."""
    return max(sum(len(row.sequences[0].scored) for rows in steps for row in rows if row.values["counts"]), 1)


def _sameness(prompts: list[Row], groups: list[list[Rollout]]) -> dict[str, float]:
    """`frac_same_answer` is the chance that two answers to different prompts are equal."""

    def pairs(keys: Iterable[Hashable]) -> int:
        return sum(count * count for count in Counter(keys).values())

    said = [(row.key, tuple(one.answer.drawn)) for row, group in zip(prompts, groups, strict=True) for one in group]
    across = len(said) ** 2 - pairs(prompt for prompt, _ in said)
    return {"frac_same_answer": (pairs(answer for _, answer in said) - pairs(said)) / across} if across else {}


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


def _check(args: Any, recipe: TrainConfig, kwargs: dict[str, Any]) -> None:
    """Refuses what a copied recipe may ask of TRL's trainer, and this one would not do."""
    cause = "The trainer's reward_funcs must come from the run, which knows the text behind each row."
    fix = "Write reward_funcs=run.rewards([my_function, ...])."
    require(isinstance(kwargs.get("reward_funcs"), Rewards), cause, fix)
    for name in ("rollout_func", "reward_processing_classes"):
        require(not kwargs.get(name), f"The trainer does not take {name}.", "Use trl.GRPOTrainer for that.")
    values = {name: str(getattr(args, name)) for name in trl_fields.GRPO_UNSUPPORTED}
    for name, text in values.items():
        require(trl_fields.is_harmless(name, text), f"{name} is refused.", trl_fields.GRPO_UNSUPPORTED[name])
    cause = f"--batch_size is {recipe.batch_size}, and a step holds whole groups of {args.num_generations} answers."
    require(recipe.batch_size % args.num_generations == 0, cause, "Give a multiple of num_generations.")
    cause = "gradient_accumulation_steps is refused."
    require(args.gradient_accumulation_steps == 1, cause, trl_fields.DECIDED["gradient_accumulation_steps"])
    if getattr(recipe, "advantage", "") == "rloo":
        cause = "--advantage rloo compares the summed rewards, and does not scale them by group."
        is_plain = str(args.scale_rewards).lower() in ("none", "false", "batch")
        is_plain &= args.multi_objective_aggregation == "sum_then_normalize"
        require(is_plain, cause, "Leave out --multi_objective_aggregation, and give --scale_rewards none or batch.")
