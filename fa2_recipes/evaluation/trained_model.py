"""What `open_run` returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.config.opening import check_generation
from fa2_recipes.errors import require
from fa2_recipes.evaluation import held_out, measure, metrics, played_rows
from fa2_recipes.evaluation.figures.scorer import totals
from fa2_recipes.generation.answering import positions
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.terminal import meter
from fa2_recipes.trained.variants import BASE, TUNED, Variants

Prompt = str | Sequence[Mapping[str, Any]]
"""One user message, or a list of messages."""


class TrainedModel:
    """A run's model, with the template and the stop tokens of its training.

    `generate` and `score` take one prompt and give one result, or take a list and give a list. With `base=True` they
    use the base model.

    An image is a path, bytes, a data URL or a Pillow image. It may stand in a part of a message, or in `images`: for
    one prompt that is an image or a list of them, and for a list of prompts a list with such an entry, or None, for
    each. These go to the prompt's <image> marks, or else before its first question.
    """

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self.model = variants.model
        """The PEFT or transformers model."""
        self.tokenizer = variants.tokenizer

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        tools: list[Any] | None = None,
        images: Any = None,
        base: bool = False,
    ) -> Any:
        """The text of each answer, with any reasoning. A `temperature` of 0 is greedy."""
        cause = f"{self._variants.run.name} is a reward model, which writes no text."
        require(self._variants.run.objective.head.writes_text, cause, "Call `score`.")
        check_generation(max_new_tokens, temperature)
        chats, is_one = _chats(prompts)
        asked = [self._variants.sequence(chat, None, tools, own) for chat, own in _with_images(chats, is_one, images)]
        self._check_lengths(asked, room=1)
        name = BASE if base else TUNED
        with meter.showing(name, len(asked)) as show:
            sampling = Sampling(temperature=temperature)
            answers = self._variants.generate([name], asked, max_new_tokens, sampling, progress=show)[name]
        return answers[0].text if is_one else [answer.text for answer in answers]

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        answers: str | Iterable[str],
        *,
        images: Any = None,
        base: bool = False,
    ) -> Any:
        """The log-probability of each answer with its end of turn, or for a reward model its reward."""
        chats, is_one = _chats(prompts)
        texts = [answers] if isinstance(answers, str) else list(answers)
        chats = _with_images(chats, is_one, images) * (len(texts) if is_one else 1)
        fix = "Give one answer for each prompt, or one prompt for all answers."
        require(len(chats) == len(texts), f"There are {len(chats):,} prompts and {len(texts):,} answers.", fix)
        scored = [
            self._variants.sequence(chat, text, None, own) for (chat, own), text in zip(chats, texts, strict=True)
        ]
        self._check_lengths(scored, room=0)
        with self._variants.use(BASE if base else TUNED) as forward:
            scores = totals(forward, [Row([sequence]) for sequence in scored])
        return scores[0] if is_one and isinstance(answers, str) else scores

    def evaluate(
        self,
        data: Any = None,
        *,
        metric: metrics.Given | Iterable[metrics.Given] = (),
        columns: Any = None,
        image_root: str | os.PathLike[str] | None = None,
        max_new_tokens: int | None = None,
        tools: Sequence[Any] = (),
        environment_factory: Any = None,
    ) -> dict[str, Any]:
        """The object that `eval --json` prints. Nothing is written to the run's folder.

        Args:
            data: Anything that a recipe's `data` takes. Default: the run's held-out rows.
            metric: One or several of: a built-in name, a reward run's folder, "FILE.py:FUNCTION", or a function.
            columns: Names the columns of `data`, as in {"prompt": "ticket"}. Default: as in the run.
            image_root: The folder that the paths of the images in `data` start from. Default: that of its file.
            max_new_tokens: The most tokens in an answer. Default: room for the longest reference, and 256 or more.
            tools: Functions, or "FILE.py:FUNCTION" words, that the model may call.
            environment_factory: A class, or "FILE.py:CLASS", of which each episode gets an object.
        """
        run = self._variants.run
        if max_new_tokens is not None:
            check_generation(max_new_tokens)
        reading = {"columns": columns, "image_root": image_root and os.fspath(image_root)}
        for name, value in reading.items():
            require(data is not None or value is None, f"`{name}` describes `data`, which is missing.", "Give `data`.")
        given = [metric] if isinstance(metric, str) or callable(metric) else list(metric)
        chosen = metrics.load(given, run.objective, run.trust_remote_code)
        flags = EpisodeFlags(tools=tuple(tools), environment=environment_factory)
        if data is None:
            played_rows.require_environment(run, flags)
        equipment = played_rows.equipment_for([run], flags, here=any(map(callable, given)))
        chosen, readers = played_rows.with_rewards(chosen, equipment), played_rows.readers(chosen, equipment)
        rows = held_out.of_run(run, readers) if data is None else held_out.of_data(run, data, **reading)
        rows.equipment = equipment
        return measure.evaluate(self._variants, rows, chosen, 0, max_new_tokens)

    def _check_lengths(self, sequences: list[TokenSequence], room: int) -> None:
        limit = positions(self.model)
        for at, ids in enumerate(one.ids for one in sequences):
            cause = f"Chat {at} has {len(ids):,} tokens, and the model {limit:,} positions."
            require(len(ids) + room <= limit, cause, "Shorten it.")


def _with_images(chats: list[Any], is_one: bool, images: Any) -> list[Any]:
    """Each chat with its entry of `images`."""
    entries = [images] * len(chats) if is_one or images is None else images
    cause = f"There are {len(chats):,} prompts, and `images` is no list of as many entries."
    require(isinstance(entries, list | tuple) and len(entries) == len(chats), cause, "Give one for each, or None.")
    return list(zip(chats, entries, strict=True))


def _chats(prompts: Any) -> tuple[list[Any], bool]:
    """Each prompt as messages, and whether `prompts` was a single one."""
    many = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if many and isinstance(many[0], Mapping):
        return [many], True
    return [[{"role": "user", "content": one}] if isinstance(one, str) else one for one in many], isinstance(
        prompts, str
    )
