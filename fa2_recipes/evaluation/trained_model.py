"""What `open_run` returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fa2_recipes import data as rendering
from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.config.model import require
from fa2_recipes.config.opening import check_generation
from fa2_recipes.evaluation import held_out, measure, metrics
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
        base: bool = False,
    ) -> Any:
        """The text of each answer, with any reasoning. A `temperature` of 0 is greedy."""
        cause = f"{self._variants.run.name} is a reward model, which writes no text."
        require(self._variants.run.objective.head.writes_text, cause, "Call `score`.")
        check_generation(max_new_tokens, temperature)
        chats, is_one = _chats(prompts)
        ids = [rendering.prompt_ids(self.tokenizer, chat, tools) for chat in chats]
        self._check_lengths(ids, room=1)
        name = BASE if base else TUNED
        with meter.showing(name, len(ids)) as show:
            sampling, asked = Sampling(temperature=temperature), [TokenSequence.of(one) for one in ids]
            answers = self._variants.generate([name], asked, max_new_tokens, sampling, progress=show)[name]
        return answers[0].text if is_one else [answer.text for answer in answers]

    def score(self, prompts: Prompt | Iterable[Prompt], answers: str | Iterable[str], *, base: bool = False) -> Any:
        """The log-probability of each answer with its end of turn, or for a reward model its reward."""
        chats, is_one = _chats(prompts)
        texts = [answers] if isinstance(answers, str) else list(answers)
        chats = chats * len(texts) if is_one else chats
        fix = "Give one answer for each prompt, or one prompt for all answers."
        require(len(chats) == len(texts), f"There are {len(chats):,} prompts and {len(texts):,} answers.", fix)
        parts = [rendering.answer_ids(self.tokenizer, chat, text) for chat, text in zip(chats, texts, strict=True)]
        self._check_lengths([prompt + answer for prompt, answer in parts], room=0)
        with self._variants.use(BASE if base else TUNED) as forward:
            scores = totals(forward, [Row([TokenSequence.of(prompt, answer)]) for prompt, answer in parts])
        return scores[0] if is_one and isinstance(answers, str) else scores

    def evaluate(
        self,
        data: Any = None,
        *,
        metric: metrics.Given | Iterable[metrics.Given] = (),
        columns: Any = None,
        max_new_tokens: int | None = None,
    ) -> dict[str, Any]:
        """The object that `eval --json` prints. Nothing is written to the run's folder.

        Args:
            data: Anything that a recipe's `data` takes. Default: the run's held-out rows.
            metric: One or several of: a built-in name, a reward run's folder, "FILE.py:FUNCTION", or a function.
            columns: Names the columns of `data`, as in {"prompt": "ticket"}. Default: as in the run.
            max_new_tokens: The most tokens in an answer. Default: room for the longest reference, and 256 or more.
        """
        run = self._variants.run
        if max_new_tokens is not None:
            check_generation(max_new_tokens)
        require(data is not None or columns is None, "`columns` describes `data`, which is missing.", "Give `data`.")
        given = [metric] if isinstance(metric, str) or callable(metric) else metric
        chosen = metrics.load(given, run.objective, run.trust_remote_code)
        rows = held_out.of_run(run, chosen) if data is None else held_out.of_data(run, data, columns=columns)
        return measure.evaluate(self._variants, rows, chosen, 0, max_new_tokens)

    def _check_lengths(self, sequences: list[list[int]], room: int) -> None:
        limit = positions(self.model)
        for at, ids in enumerate(sequences):
            cause = f"Chat {at} has {len(ids):,} tokens, and the model {limit:,} positions."
            require(len(ids) + room <= limit, cause, "Shorten it.")


def _chats(prompts: Any) -> tuple[list[Any], bool]:
    """Each prompt as messages, and whether `prompts` was a single one."""
    many = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if many and isinstance(many[0], Mapping):
        return [many], True
    return [[{"role": "user", "content": one}] if isinstance(one, str) else one for one in many], isinstance(
        prompts, str
    )
