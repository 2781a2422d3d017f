"""Distillation: the mean divergence between the student's and the teacher's next token, over the answers' tokens."""

from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor, nn
from trl.trainer.utils import add_fused_lm_head

from fa2_recipes.batching.sequences import Row
from fa2_recipes.batching.splitting import MicroBatch, Step, scored_tokens
from fa2_recipes.config import TrainConfig, recipes
from fa2_recipes.config.trl_fields import SAMPLER_GAP
from fa2_recipes.execution.taught import TaughtForward
from fa2_recipes.generation.answering import Answer
from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.objectives.answer_mix import AnswerMix
from fa2_recipes.objectives.rollouts import SamplingLoop
from fa2_recipes.objectives.weighting import counted
from fa2_recipes.system import processes
from fa2_recipes.terminal import console
from fa2_recipes.trained.teacher import Teacher


class DistillationTrainer(SamplingLoop, trl.DistillationTrainer):
    """TRL's DistillationTrainer with packed rows. Like TRL's GKDTrainer, it also learns from the rows' own answers."""

    objective = recipes.DISTILL
    forward: TaughtForward

    def __init__(self, model: nn.Module, args: Any, *, teacher: Teacher, recipe: TrainConfig, **kwargs: Any) -> None:
        """`teacher` has been loaded. It stands in for TRL's `teacher_model`."""
        self.objective, self.teacher = self.objective.under(args), teacher
        args.use_vllm = False  # A copied recipe may set it, and TRL's constructor would start vLLM.
        # TRL would make a folder and a table for its own samples.
        self.prints_samples, args.log_completions = args.log_completions, False
        super().__init__(model, args, recipe=recipe, **kwargs)
        # The self-check and --metric take log-probabilities, as in the other recipes.
        add_fused_lm_head(base_of(model), args.temperature)

    def new_forward(self, dtype: torch.dtype) -> TaughtForward:
        forward = TaughtForward(self.model, dtype, self.recipe, self.objective, router_logits=False)
        forward.needs = self.teacher.needs
        forward.learn_from(self.teacher.model, self.args.beta, self.teacher.has_images)
        console.say("loss", f"{recipes.divergence_name(self.args.beta)}, on {self._whose_answers()}")
        return forward

    def answered(self, rows: list[Row]) -> tuple[list[Row], dict[str, float]]:
        step = self.state.global_step + 1 if self.model.training else 0
        mix = AnswerMix(rows, self.teacher.lmbda, self.args.seed, step)
        if not mix.prompts:
            return rows, {}
        shares = processes.together(lambda: self._own_answers(mix))
        answers = [shares[at % len(shares)][at // len(shares)] for at in range(len(mix.prompts))]
        if self.prints_samples and step:
            asked = (self.processing_class.decode(one.ids[-64:], skip_special_tokens=True) for one in mix.prompts)
            shown = [
                (prompt, one.text + " (cut off)" * (not one.ended)) for prompt, one in zip(asked, answers, strict=True)
            ]
            console.table(
                f"Step {step:,}", ("end of the prompt", "answer"), shown[: self.args.num_completions_to_print]
            )
        rows = mix.answered(answers, self.forward.heads.width)
        # An evaluation weighs each step by its tokens, and these are means over answers.
        weight = len(answers) / scored_tokens(rows)
        lengths = counted("own_answers/mean_length", float(np.mean([len(one.drawn) for one in answers])), weight)
        return rows, lengths | counted(
            "own_answers/cut_off", float(np.mean([not one.ended for one in answers])), weight
        )

    def share_of_loss(self, model: nn.Module, step: Step, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        found, tokens = self.forward.divergence(model, batch), scored_tokens(step.rows)
        entropy, agrees, log_probs = torch.stack([found[name] for name in ("entropy", "agrees", "log_probs")]).cpu()
        metrics = {"entropy": float(entropy.sum()) / tokens, "teacher_agreement": float(agrees.sum()) / tokens}
        drawn = [one.values.get("sampled", np.full(len(one.ids), np.nan))[one.scored + 1] for one in batch.sequences]
        gaps = np.abs(log_probs.numpy() - np.concatenate(drawn))
        if len(gaps := gaps[~np.isnan(gaps)]) and self.model.training:
            metrics |= counted(f"{SAMPLER_GAP}/mean", float(gaps.mean()), len(gaps))
            metrics[f"{SAMPLER_GAP}/max"] = float(gaps.max())
        return found["total"] / tokens, metrics

    def _own_answers(self, mix: AnswerMix) -> list[Answer]:
        """Those to every Nth prompt."""
        with self._generating():
            return self._sampled(mix.prompts, 1, mix.seeds)

    def _whose_answers(self) -> str:
        answered = int(np.count_nonzero(np.asarray(self.train_dataset.with_format("arrow")["is_answered"])))
        alone, lmbda = len(self.train_dataset) - answered, self.teacher.lmbda
        replaced = f", which the student's replace in {lmbda:.0%} of the steps" * bool(lmbda)
        parts = [f"the answers of {answered:,} rows{replaced}"] * bool(answered)
        return " and ".join(parts + [f"the student's own answers to {alone:,} prompts"] * bool(alone))
