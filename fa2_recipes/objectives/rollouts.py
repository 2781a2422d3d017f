"""The base class of a trainer whose model writes the answers that it is trained on."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from datasets import Dataset

from fa2_recipes import console, meter, processes
from fa2_recipes.batching.rows import Row, Steps, longest
from fa2_recipes.config.model import require
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.inference import batches, generation, plain_layers
from fa2_recipes.inference.generation import Answer
from fa2_recipes.inference.sampling import Sampler
from fa2_recipes.precision.audit import Audit
from fa2_recipes.rollouts import watch
from fa2_recipes.training.trl_loop import TrlLoop


@dataclasses.dataclass
class Verdict:
    """What the rewards made of one answer."""

    scores: list[float | None] = dataclasses.field(default_factory=list)
    """One for each reward, or None where it does not apply."""
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the functions gave to `log_extra`."""
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """What they gave to `log_metric`. It comes with the first answer of a call."""


class Rewards(ABC):
    """Scores the answers. `Run.rewards` makes one."""

    names: list[str]

    @abstractmethod
    def score(self, prompts: Sequence[Row], answers: Sequence[Answer]) -> list[Verdict]:
        """One verdict for each answer. Raises InputError if a reward fails, and Signalled after a signal."""

    @abstractmethod
    def where(self, prompt: Row) -> str:
        """As in "sums.csv line 17"."""


@dataclasses.dataclass
class Rollout:
    """One sampled answer."""

    answer: Answer
    ids: list[int]
    """With the stop token, if the model wrote one."""
    log_probs: list[float]
    """Those of `ids`, as the sampler computed them."""
    verdict: Verdict = dataclasses.field(default_factory=Verdict)


def require_room(model: Any, prompts: Sequence[Dataset], limit: int | None) -> None:
    """Refuses answers of `limit` tokens if the model has no positions for them after the longest prompt."""
    prompt = max((longest(rows, 1)[0].length for rows in prompts), default=0)
    room = generation.positions(model) - prompt
    cause = f"The longest prompt has {prompt:,} tokens, which leaves {room:,} of the model's positions for an answer."
    fix = f"Give --max_completion_length {room} or less, or drop the long prompts with a lower --max_length."
    require(limit is not None and limit <= room, cause, fix)


class RolloutLoop(TrlLoop):
    """The rows of its data sets are prompts. Each process samples and scores whole groups, and all get the results."""

    rewards: Rewards

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> Steps:
        steps = super().get_eval_dataloader(eval_dataset)
        return dataclasses.replace(steps, batch_size=max(self.recipe.batch_size // self.num_generations_eval, 1))

    def groups(self, prompts: list[Row]) -> list[list[Rollout]]:
        """The scored answers to each prompt."""
        shares = processes.together(lambda: self._own_groups(prompts))
        return [shares[at % len(shares)][at // len(shares)] for at in range(len(prompts))]

    @contextmanager
    def losing_no_step(self) -> Iterator[None]:
        """Saves a checkpoint if a reward fails inside. Every process must meet the same error."""
        try:
            yield
        except InputError:
            if self.state.global_step and self.staged_checkpoint:
                self.save_checkpoint()
                console.say("run", f"saved step {self.state.global_step:,}, from which the same command goes on")
            raise

    def _own_groups(self, prompts: list[Row]) -> list[list[Rollout]]:
        """Those of every Nth prompt. With sharded weights, all N processes generate for all prompts together."""
        is_training, sharded = self.model.training, self.strategy.shards_weights
        size = self.num_generations if is_training else self.num_generations_eval
        own = range(processes.rank(), len(prompts), processes.count())
        places = range(len(prompts)) if sharded else own
        # Every evaluation draws the same random numbers, so that two of them differ only by the model.
        step = self.state.global_step + 1 if is_training else 0
        seeds = [
            (self.args.seed, step, prompts[at].fields["source"], prompts[at].fields["record"], at, answer)
            for at in places
            for answer in range(size)
        ]
        ids = [prompts[at].fields["prompt_ids"] for at in places for _ in range(size)]
        with self._generating():
            written = iter(self._sampled(ids, seeds))
        groups = {at: [next(written) for _ in range(size)] for at in places}
        asked, rollouts = [prompts[at] for at in own for _ in range(size)], [one for at in own for one in groups[at]]
        verdicts = self.rewards.score(asked, [one.answer for one in rollouts]) if rollouts else []
        for rollout, verdict in zip(rollouts, verdicts, strict=True):
            rollout.verdict = verdict
        return [groups[at] for at in own]

    @contextmanager
    def _generating(self) -> Iterator[None]:
        self.engine.release()
        with ExitStack() as stack:
            for audit in (one for one in self.callback_handler.callbacks if isinstance(one, Audit)):
                stack.enter_context(audit.generation())
            # Not `set_mode`, which would have a schedule-free optimizer put other weights in the model.
            stack.callback(self.model.train, self.model.training)
            self.model.eval()
            yield

    def _sampled(self, prompts: list[list[int]], seeds: Sequence[Sequence[int]]) -> list[Rollout]:
        sampler, limit, sharded = Sampler(seeds, self.args), self.objective.answer_tokens, self.strategy.shards_weights
        try:
            with ExitStack() as stack:
                stack.enter_context(generation.predicting(self.model, self.engine.dtype))
                stack.enter_context(self.strategy.generating(self.model))
                if prompts and not sharded:
                    # One large batch gains more than dense weights do, so they get what it leaves.
                    batch = len(prompts) * batches.row_bytes(self.model, max(map(len, prompts)), limit)
                    room = batches.free_memory() - batches.copy_bytes(self.model) - batch
                    fused = self.engine.fused is not None
                    stack.enter_context(plain_layers.in_place_of_lora(self.model, self.engine.dtype, room, fused=fused))
                answers = generation.generate(
                    self.model,
                    self.processing_class,
                    prompts,
                    limit,
                    progress=stack.enter_context(_followed(len(prompts), sharded)),
                    sampler=sampler,
                    sharded=sharded,
                    replayed=not sharded,
                )
        except torch.OutOfMemoryError as error:
            cause = f"Sampling the answers of step {self.state.global_step + 1} ran out of memory."
            raise GuardError(cause, "Free the GPU, raise --max_memory, or lower --max_completion_length.") from error
        return [Rollout(one, *sampler.drawn(at, len(one.ids) + one.ended)) for at, one in enumerate(answers)]


@contextmanager
def _followed(answers: int, sharded: bool) -> Iterator[Callable[[float], None]]:
    """Yields the `progress` of a generation. It shows how far the sampling is, and ends it at a signal."""
    signalled = watch.CURRENT.get().signalled

    def progress(left: float) -> None:
        show(left)
        # With sharded weights, all processes must leave at the same token.
        if number := max(processes.gather(signalled())) if sharded else signalled():
            raise watch.Signalled(number)

    with meter.showing("sampling", answers) as show:
        yield progress
