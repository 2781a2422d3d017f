"""Drives the engine through episodes. One that waits for a tool keeps its cache, and the others go on."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fa2_recipes import data
from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.batching.steps import prompt_of
from fa2_recipes.data.rows import Message
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError, require
from fa2_recipes.generation.answering import positions, stop_ids
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Request, Sampling
from fa2_recipes.rollouts.episodes import Allowance, Episode, Ongoing
from fa2_recipes.rollouts.equipment import Equipment
from fa2_recipes.rollouts.hosting import Act, Finish, Response
from fa2_recipes.rollouts.replies import ReplyReader
from fa2_recipes.rollouts.stages import Stage
from fa2_recipes.rollouts.turns import TurnWriter
from fa2_recipes.rollouts.watch import TICK
from fa2_recipes.system import processes

if TYPE_CHECKING:
    from fa2_recipes.generation.session import Session

# While the model has nothing to do, responses that follow each other within so many seconds are read in one pass.
_TOGETHER = 0.01


@dataclasses.dataclass(frozen=True)
class Rules:
    """How a set of episodes is played."""

    tokens: int
    """The most tokens after the prompt, with those of tools and of the user."""
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    adapted: bool = True
    rounds_of_calls: int | None = None
    """TRL's `max_tool_calling_iterations`."""
    prompt_limit: tuple[int, str] | None = None
    """The most tokens in a prompt, and the flag that says so."""
    in_step: bool = False
    """Every turn waits for all episodes, so that the batches and their rounding never depend on a tool's speed."""
    progress: Callable[[float], None] = lambda _: None
    """Is called often with the number of episodes that are left. It may raise."""
    look: Callable[[], None] = lambda: None
    """Is called while nothing but the user's code runs. It may raise."""
    follow: Callable[[Ongoing], None] = lambda _: None
    """Gets each episode that has new tokens or messages."""


class Player:
    """Plays episodes with one chat template. Refuses at once a template that cannot call the tools.

    Example:
        with player.equipment.stage() as stage:
            episodes = player.play(stage, engine, player.open(stage, questions), Rules(256), seeds)
            ...  # A reward can read the environments until the block ends.
    """

    def __init__(self, equipment: Equipment, tokenizer: Any) -> None:
        self.equipment, self.tokenizer = equipment, tokenizer
        template = Template(tokenizer)
        self.writer = TurnWriter(template)
        self.reader = ReplyReader(template) if equipment.has_tools else None

    def check(self, questions: Iterable[data.Question]) -> int:
        """Refuses a row that no episode could begin with. Returns the most tokens that the tools add to a prompt.

        Only the first prompt with each set of tools is written.
        """
        added: dict[str | None, int] = {}
        for question in questions:
            offer, order = self.equipment.opening(0, question)
            if order.name not in added:
                bare = dataclasses.replace(question, tools=None)
                with_tools, without = (self.writer.question(bare, tools, "?") for tools in (offer.schemas, []))
                added[order.name] = len(with_tools.prompt_ids) - len(without.prompt_ids)
        return max([0, *added.values()])

    def open(
        self, stage: Stage, questions: Sequence[data.Question], look: Callable[[], None] = lambda: None
    ) -> list[Ongoing]:
        """One episode for each question, with its environment made and reset."""
        episodes, orders = {}, []
        for question in questions:
            key = Ongoing.new_key()
            offer, order = self.equipment.opening(key, question)
            episodes[key] = Ongoing(question, offer, key)
            orders += [order] * self.equipment.has_environment
        stage.send(orders)
        for response in _all_responses(stage, episodes, look):
            episodes[response.key].observation = response.text or ""
        return list(episodes.values())

    def prompts(self, episodes: Sequence[Ongoing]) -> list[TokenSequence]:
        """Those of a group are written once."""
        keys = [(id(one.question), one.observation) for one in episodes]
        written = {
            key: prompt_of(self.writer.question(one.question, one.offer.schemas, one.observation))
            for key, one in dict(zip(keys, episodes, strict=True)).items()
        }
        return [written[key] for key in keys]

    def play(
        self,
        stage: Stage,
        engine: Engine,
        episodes: Sequence[Ongoing],
        rules: Rules,
        seeds: Sequence[Sequence[int]],
        prompts: Sequence[TokenSequence] = (),
    ) -> list[Episode]:
        """Plays opened episodes to their ends. With sharded weights all processes call, each with its own episodes.

        `prompts` take the place of those of the episodes' questions.
        """
        model, flags = engine.forward.base, self.equipment.flags
        stops = dict.fromkeys([*stop_ids(model, self.tokenizer), *(self.writer.ends_of_calls() if self.reader else ())])
        sampling = dataclasses.replace(rules.sampling, stops=tuple(stops))
        game = _Game(self, stage, episodes, dataclasses.replace(rules, sampling=sampling))

        def begin() -> None:
            begun = functools.cache(lambda prompt: game.begun(self.tokenizer.decode(prompt.ids)))
            most, limit = min(filter(None, [rules.prompt_limit, (positions(model) - 1, "the model")]))
            for one, prompt, seed in zip(episodes, prompts or self.prompts(episodes), seeds, strict=True):
                room = positions(model) - len(prompt.ids)
                cause = f"With its tools and what `reset` adds, the prompt of {one.question.where} has "
                cause += f"{len(prompt.ids):,} tokens, and {limit} allows {most:,}."
                require(len(prompt.ids) <= most, cause, "Shorten it, or give fewer tools.")
                limits = min(rules.tokens, room), flags.max_turn_length, flags.max_turns, rules.rounds_of_calls
                one.begin(prompt, Allowance(*limits), seed, rules.adapted)
                one.begun = begun(prompt)

        jointly(engine, begin)
        expected = [dataclasses.replace(one.request, left=one.room) for one in episodes]
        if engine.shards_weights or (expected and not engine.can_pause(expected)):
            game.in_rounds(engine)
        elif expected:
            engine.drive(sampling, expected, game.in_session)
        stage.send([Finish(one.key) for one in episodes if "get_reward" in one.offer.hooks])
        for response in jointly(engine, lambda: _all_responses(stage, game.by_key, rules.look)):
            game.by_key[response.key].rewards.append(response.reward)
        return [one.finished() for one in episodes]


def jointly(engine: Engine, action: Callable[[], Any]) -> Any:
    """Runs `action`. Where the processes generate together, an error of one is raised by all, so that none waits."""
    if not engine.shards_weights:
        return action()
    found: list[Any] = []
    processes.together(lambda: found.append(action()))
    return found[0]


class _Game:
    """The loop of one set of episodes."""

    def __init__(self, player: Player, stage: Stage, episodes: Sequence[Ongoing], rules: Rules) -> None:
        self._player, self._stage, self._rules = player, stage, rules
        self.by_key = {one.key: one for one in episodes}
        self._live = dict(self.by_key)

    def begun(self, text: str) -> str:
        return self._player.reader.begun(text) if self._player.reader else ""

    def in_session(self, session: "Session") -> None:
        """It is called again, with a smaller session, if the memory runs out."""
        stage, by_request = self._stage, {one.request: one for one in self._live.values()}
        for request in by_request:
            session.add(request)
        while self._live:
            self._end_turns([by_request[request] for request in session.advance()])
            is_idle = not (session.running or session.waiting)
            if self._rules.in_step:
                responses = _all_responses(stage, self.by_key, self._rules.look) if is_idle else []
                self._go_on(responses, session)
            else:
                seconds = TICK if is_idle else 0
                while responses := stage.receive(seconds):
                    self._go_on(responses, session)
                    seconds = _TOGETHER if is_idle else 0
            self._report()

    def in_rounds(self, engine: Engine) -> None:
        """For a model that keeps no cache between two calls: all episodes take each turn together."""
        while True:
            own = [one.request for one in self._live.values()]
            shares = processes.gather(own) if engine.shards_weights else [own]
            shares[processes.rank() if engine.shards_weights else 0] = own
            if not any(shares):
                return
            engine.generate([request for share in shares for request in share], self._rules.sampling, self._report)
            jointly(engine, self._answer_all)

    def _answer_all(self) -> None:
        self._end_turns(list(self._live.values()))
        self._go_on(_all_responses(self._stage, self.by_key, self._rules.look), None)

    def _report(self, _advanced: Sequence[Request] = ()) -> None:
        self._rules.progress(sum(one.room for one in self._live.values()) / self._rules.tokens)

    def _end_turns(self, advanced: list[Ongoing]) -> None:
        for one in advanced:
            self._rules.follow(one)
        # One by one, so that a tool starts while the next turn is read.
        for one in advanced:
            if one.request.has_ended:
                self._stage.send([self._order(one)])

    def _order(self, one: Ongoing) -> Act:
        tokenizer, reader, ids, is_whole = self._player.tokenizer, self._player.reader, one.turn, one.request.stopped
        text = tokenizer.decode(ids[: len(ids) - is_whole], clean_up_tokenization_spaces=False)
        if reader and one.offer.schemas:
            message, calls = reader.read(ids, one.begun, one.offer.schemas)
        else:
            message, calls = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}, []
        reply = ""
        if "user_turn" in one.offer.hooks and not calls:
            is_blank = not is_whole and data.is_still_reasoning(tokenizer, one.request.ids[: -len(ids)], text)
            reply = "" if is_blank else data.split_reasoning(tokenizer, [text])[0][1]
        return one.end_turn(text, reply, message, calls)

    def _go_on(self, responses: list[Response], session: "Session | None") -> None:
        writer, over = self._player.writer, []
        going: list[tuple[Ongoing, list[Message]]] = []
        for response in responses:
            one = _whose(response, self.by_key)
            going += [(one, messages)] if (messages := one.answers(response)) else []
            over += [] if messages else [one]
            self._rules.follow(one)
        texts = [writer.between(messages, one.stop, one.question.variables) for one, messages in going]
        for (one, _), (_, text), ids in zip(going, texts, writer.encode(texts), strict=True):
            one.begun, left = self.begun(text), one.go_on(len(ids))
            if not left:
                over.append(one)
            elif session:
                session.resume(one.request, ids, left)
            else:
                one.request.go_on(ids, left)
        for one in over:
            del self._live[one.key]
            if session:
                session.end(one.request)


def _all_responses(stage: Stage, episodes: dict[int, Ongoing], look: Callable[[], None]) -> list[Response]:
    """In the order of the episodes."""
    found: list[Response] = []
    while stage.pending:
        new = stage.receive(TICK)
        look()
        for response in new:
            _whose(response, episodes)
        found += new
    return sorted(found, key=lambda response: response.key)


def _whose(response: Response, episodes: dict[int, Ongoing]) -> Ongoing:
    """Raises the response's fault, if it has one."""
    one = episodes[response.key]
    if response.fault:
        raise InputError(
            f"{response.fault.cause.rstrip('.')}, in an episode of {one.question.where}.", response.fault.fix
        )
    return one
