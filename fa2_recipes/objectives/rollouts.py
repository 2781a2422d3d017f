"""The base class of a trainer whose model writes the answers that it is trained on."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from datasets import Dataset

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.batching.steps import Steps, longest
from fa2_recipes.data import Question
from fa2_recipes.errors import GuardError, require
from fa2_recipes.generation.answering import Answer, generate, positions
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.objectives.weighting import counted
from fa2_recipes.precision.audit import Audit
from fa2_recipes.rollouts import watch
from fa2_recipes.rollouts.episodes import NO_ROOM, Episode
from fa2_recipes.rollouts.playing import Player, Rules, jointly
from fa2_recipes.rollouts.stages import Stage
from fa2_recipes.system import processes
from fa2_recipes.terminal import meter
from fa2_recipes.training.trl_loop import TrlLoop


@dataclasses.dataclass
class Rollout:
    """One sampled answer, and what the rewards made of it."""

    answer: Answer
    scores: list[float | None] = dataclasses.field(default_factory=list)
    """One for each reward, or None where it does not apply."""
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the functions gave to `log_extra`."""
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """What they gave to `log_metric`. It comes with the first answer of a call."""

    def sequence(self, prompt: TokenSequence) -> TokenSequence:
        """What trains: the sampled tokens are scored, and have the sampler's log-probabilities under `sampled`."""
        if isinstance(self.answer, Episode):
            return self.answer.sequence
        return TokenSequence.of(prompt.ids, self.answer.drawn, prompt.media, sampled=self.answer.log_probs)


def episode_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Means over the episodes, with TRL's names where it has some. There are none for plain answers."""
    episodes = [one.answer for one in rollouts if isinstance(one.answer, Episode)]
    if not episodes:
        return {}
    calls, failed = sum(one.calls for one in episodes), sum(one.failed_calls for one in episodes)
    return {
        "episodes/turns": sum(one.turns for one in episodes) / len(episodes),
        "episodes/frac_out_of_tokens": sum(one.limit == NO_ROOM for one in episodes) / len(episodes),
        "tools/call_frequency": calls / len(episodes),
    } | counted("tools/failure_frequency", failed / max(calls, 1), max(calls, 1e-9) / len(episodes))


class Rewards(ABC):
    """Scores the answers. `Run.rewards` makes one."""

    names: list[str]
    player: Player | None = None
    """Plays the episodes, if the model has tools or an environment."""
    tool_tokens = 0
    """The most tokens that the descriptions of its tools add to a prompt."""

    @abstractmethod
    def equip(self, tools: Sequence[Any], environment: Any) -> None:
        """Takes the trainer's `tools` and `environment_factory`. An environment's own reward joins `names`, last."""

    @abstractmethod
    def question(self, row: Row) -> Question:
        """The text behind a prompt."""

    @abstractmethod
    def score(self, prompts: Sequence[Row], answers: Sequence[Answer]) -> list[Rollout]:
        """One rollout for each answer. Raises InputError if a reward fails, and Signalled after a signal."""

    @abstractmethod
    def where(self, prompt: Row) -> str:
        """As in "sums.csv line 17"."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AnsweredRow(Row):
    """A prompt with one of its sampled answers."""

    rollout: Rollout


def require_room(model: Any, prompts: Sequence[Dataset], limit: int | None, tool_tokens: int) -> None:
    """Refuses answers of `limit` tokens if the model has no positions for them after the longest prompt."""
    prompt = max((longest(rows, 1)[0].length for rows in prompts), default=0) + tool_tokens
    room = positions(model) - prompt
    cause = f"The longest prompt has {prompt:,} tokens{' with its tools' * bool(tool_tokens)}, "
    cause += f"which leaves {max(room, 0):,} of the model's positions for an answer."
    first = f"Give --max_completion_length {room} or less" if room > 0 else "Give fewer tools"
    fix = f"{first}, or drop the long prompts with a lower --max_length."
    require(limit is not None and limit <= room, cause, fix)


class SamplingLoop(TrlLoop):
    """A trainer whose model samples answers, as the fields of TRL's config say."""

    def start(self) -> None:
        if not self._is_started:
            super().start()
            self.engine = Engine(self.forward)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for audit in (one for one in self.callback_handler.callbacks if isinstance(one, Audit)):
                stack.enter_context(audit.generation())
            # Not `set_mode`, which would have a schedule-free optimizer put other weights in the model.
            stack.callback(self.model.train, self.model.training)
            self.model.eval()
            try:
                yield
            except torch.OutOfMemoryError as error:
                cause = f"Sampling the answers of step {self.state.global_step + 1} ran out of memory."
                fix = "Free the GPU, raise --max_memory, or lower --max_completion_length."
                raise GuardError(cause, fix) from error

    @property
    def _sampling(self) -> Sampling:
        args = self.args
        return Sampling((), args.temperature, args.top_k, args.top_p, args.min_p, args.repetition_penalty)

    def _sampled(self, prompts: list[TokenSequence], size: int, seeds: Sequence[Sequence[int]]) -> list[Answer]:
        limit = self.objective.answer_tokens
        return own_answers(self, self.engine, "sampling", prompts, limit, size, self._sampling, seeds)


class RolloutLoop(SamplingLoop):
    """The rows of its data sets are prompts. Each process samples and scores whole groups, and all get the results."""

    rewards: Rewards

    def __init__(self, model: Any, args: Any, **kwargs: Any) -> None:
        """TRL's constructor gets no tools: it would change the template, and make environments of its own."""
        self.rewards.equip(kwargs.pop("tools", None) or (), kwargs.pop("environment_factory", None))
        datasets = [kwargs[name] for name in ("train_dataset", "eval_dataset") if kwargs.get(name) is not None]
        require_room(model, datasets, args.max_completion_length, self.rewards.tool_tokens)
        player, weights = self.rewards.player, args.reward_weights
        if player and weights:
            weights = [*weights, *[1.0] * len(player.equipment.rewards)]
        kwargs["reward_funcs"] = [self.rewards.score] * len(self.rewards.names)
        with overridden((args, "reward_weights", weights)):
            super().__init__(model, args, **kwargs)
        self.objective = dataclasses.replace(self.objective, tool_tokens=self.rewards.tool_tokens)

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> Steps:
        steps = super().get_eval_dataloader(eval_dataset)
        return dataclasses.replace(steps, batch_size=max(self.recipe.batch_size // self.num_generations_eval, 1))

    def groups(self, prompts: list[Row]) -> list[list[Rollout]]:
        """The scored answers to each prompt."""
        shares = processes.together(lambda: self._own_groups(prompts))
        return [shares[at % len(shares)][at // len(shares)] for at in range(len(prompts))]

    def _own_groups(self, prompts: list[Row]) -> list[list[Rollout]]:
        """The scored answers to this process's prompts: with N processes, every Nth."""
        is_training = self.model.training
        size = self.num_generations if is_training else self.num_generations_eval
        # Every evaluation draws the same random numbers, so that two of them differ only by the model.
        step = self.state.global_step + 1 if is_training else 0
        seeds = [
            (self.args.seed, step, row.origin.source, row.origin.record, at, answer)
            for at, row in enumerate(prompts)
            for answer in range(size)
        ]
        own = [at for at in range(len(seeds)) if at // size % processes.count() == processes.rank()]
        asked, player = [prompts[at // size] for at in own], self.rewards.player
        answers: Sequence[Answer]
        # The environments stay open while the rewards read them.
        with player.equipment.stage() if player else nullcontext() as stage:
            with self._generating():
                if player and stage:
                    questions, rules = [self.rewards.question(row) for row in asked], self.rules(self._sampling)
                    answers = own_episodes(
                        self.engine, player, stage, "sampling", questions, rules, [seeds[at] for at in own]
                    )
                else:
                    answers = self._sampled([row.sequences[0] for row in prompts], size, seeds)
            rollouts = self.rewards.score(asked, answers) if answers else []
        return [rollouts[at : at + size] for at in range(0, len(rollouts), size)]

    def rules(self, sampling: Sampling) -> Rules:
        """How this run plays its episodes."""
        rounds, in_step = self.args.max_tool_calling_iterations, self.args.full_determinism
        tokens, limit = self.objective.answer_tokens, self.recipe.prompt_limit
        return Rules(tokens, sampling, rounds_of_calls=rounds, prompt_limit=limit, in_step=in_step)


def own_episodes(
    engine: Engine,
    player: Player,
    stage: Stage,
    label: str,
    questions: Sequence[Question],
    rules: Rules,
    seeds: Sequence[Sequence[int]],
) -> list[Episode]:
    """Plays this process's `questions`. It shows how far it is under `label`, and raises `Signalled` at a signal."""

    def look() -> None:
        if number := watch.CURRENT.get().signalled():
            raise watch.Signalled(number)

    with meter.showing(label, len(questions), "episodes") as show:
        episodes = jointly(engine, lambda: player.open(stage, questions, look))
        rules = dataclasses.replace(rules, progress=_stopping(show, engine.shards_weights), look=look)
        return player.play(stage, engine, episodes, rules, seeds)


def own_answers(
    trainer: TrlLoop,
    engine: Engine,
    label: str,
    prompts: Sequence[TokenSequence],
    limit: int,
    size: int = 1,
    sampling: Sampling | None = None,
    seeds: Sequence[Sequence[int]] = (),
) -> list[Answer]:
    """`size` answers to every Nth prompt. With sharded weights, all N processes generate for all prompts together.

    It shows how far it is under `label`, and raises `Signalled` at a signal. `seeds` has one for each answer of all.
    """
    sharded = trainer.strategy.shards_weights
    every = range(len(prompts) * size)
    own = [at for at in every if at // size % processes.count() == processes.rank()]
    places = every if sharded else own
    asked, seeds = [prompts[at // size] for at in places], [seeds[at] for at in places if seeds]

    with meter.showing(label, len(asked)) as show:
        progress = _stopping(show, sharded)
        answers = generate(engine, trainer.processing_class, asked, limit, sampling, seeds=seeds, progress=progress)
    return [answers[at] for at in own] if sharded else answers


def _stopping(show: Callable[[float], None], sharded: bool) -> Callable[[float], None]:
    signalled = watch.CURRENT.get().signalled

    def progress(left: float) -> None:
        show(left)
        # With sharded weights, all processes must leave at the same token.
        if number := max(processes.gather(signalled())) if sharded else signalled():
            raise watch.Signalled(number)

    return progress
