"""The flags that say which rows are read and how they are rendered."""

import io
import math
import os
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, Literal, Self

from fa2_recipes.config.model import ModelConfig, require_range
from fa2_recipes.errors import InputError, require

NAME_DATA = "Name your rows. To try the bundled sample, leave data out altogether."


class InMemory(str):
    """Rows that were given in Python. As text, which is how run.json stores it, it is "<DataFrame of 300 rows>"."""

    rows: Any

    @classmethod
    def of(cls, rows: Any) -> Self:
        size = f" of {len(rows):,} row{'s' * (len(rows) != 1)}" if not isinstance(rows, Mapping) else ""
        named = cls(f"<{type(rows).__name__}{size}>")
        named.rows = rows
        return named

    def __deepcopy__(self, memo: object) -> Self:
        return self  # `dataclasses.asdict` would copy every row.


@dataclass(kw_only=True)
class DataConfig(ModelConfig):
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets. Also --dataset_name. Left out: the bundled sample.
    In Python, also a Path, a Dataset, a DataFrame or a list of dicts."""
    data_weights: tuple[float, ...] = ()
    """The share of each name in --data among the training rows, as in: 3 1. Rows are repeated to reach it."""
    dataset_config: str | None = None
    """The configuration of a Hub data set that has several."""
    dataset_split: str | None = None
    """The split of --data to train on, where it has splits. Default: train."""
    encoding: str | None = None
    """The encoding of the text files, such as utf-8 or cp1252. Default: detected."""
    columns: tuple[str, ...] = ()
    """Names columns that cannot be recognised, as in: prompt=ticket chosen=good. ROLE=none leaves a role out."""
    good_if: tuple[str, ...] = ()
    """The value of a label or a mask that marks a good answer, as in: label=1 mask=0. NAME=any: it is no verdict."""
    eval_data: tuple[str, ...] = ()
    """Held-out rows. Left out: a share of --data."""
    eval_split: str | None = None
    """The split to evaluate on: of --eval_data, or else of --data."""
    eval_fraction: float | None = None
    """The share of --data that is held out. Default: 0.05, at most 500 rows. 0 turns evaluation off."""
    chat_template: str | None = None
    """A Jinja template or its file, another model's name, or `none` to only join the turns. Default: the model's."""
    system_prompt: str | None = None
    """The system message of each chat that has none. It becomes the saved template's default."""
    chat_template_kwargs: tuple[str, ...] = ()
    """Variables of the chat template, as in: enable_thinking=false. They become the saved template's defaults."""
    special_tokens: tuple[str, ...] = ()
    """New or existing tokens that the data may hold as real tokens. Their embedding rows are trained."""
    train_on: Literal["answers", "turns", "all"] = "answers"
    """What the SFT loss covers. answers: the assistant's turns, in one row a chat. turns: each of them exactly as
    at inference, with its reasoning. all: every token."""
    max_length: int | None = None
    """Cuts rows to this many tokens. Default: nothing is cut, and a row past the model's limit is left out."""
    max_prompt_length: int | None = None
    """Leaves out the rows whose prompt has more tokens. Not for SFT."""
    image_root: str | None = None
    """The folder that the paths of images start from, and may not leave. Default: that of each data file."""
    max_pixels: int | None = None
    """Scales larger images down to this many pixels, which bounds their tokens. Default: the model's own limit,
    and 1536 x 1536 for Qwen."""
    skip_bad_rows: bool = False
    """Count broken rows and go on, instead of stopping at the first."""
    allow_most_dropped: bool = False
    """Go on even if over half of the rows are dropped."""
    seed: int = 42
    """Fixes the held-out split, the order of the rows and the adapter's first values."""

    # No field: --max_length comes from a TRL config for another model, so this model's limit may take its place.
    borrows_max_length = False
    # No field: an environment sets each episode up from its row. --environment implies it.
    has_environment = False
    # No field: `count_tools` puts the descriptions of a run's tools here, so that they count towards `prompt_limit`.
    # They are listed under the name of each environment that a row may choose, or else under "".
    tool_schemas = dict[str, list[Any]]()  # noqa: RUF012 (it is replaced, and never changed)
    # No field: the columns that play no role when the data of an earlier release's run is read again.
    ignored_columns = tuple[str, ...]()

    def __post_init__(self) -> None:
        require(not isinstance(self.data, list) or bool(self.data), "data is an empty list.", NAME_DATA)
        self.data, self.eval_data = _sources("data", self.data), _sources("eval_data", self.eval_data)
        super().__post_init__()
        require_range(self, "eval_fraction", lambda x: 0 <= x < 1, "Give a share from 0 to below 1, such as 0.05.")
        require(
            not (self.eval_fraction and (self.eval_data or self.eval_split)),
            "--eval_fraction holds out rows of --data, but --eval_data or --eval_split names them already.",
            "Leave one of them out.",
        )
        require_range(self, "max_length", lambda x: x >= 2, "Give at least 2 tokens, or leave it out.")
        require_range(self, "max_prompt_length", lambda x: x > 0, "Give a number above 0.")
        require_range(self, "max_pixels", lambda x: x > 0, "Give a number above 0, such as 262144.")
        require_range(self, "seed", lambda x: 0 <= x < 2**32, "Give a whole number from 0 to 4294967295.")
        for pair in self.columns:
            role, _, column = pair.partition("=")
            require(bool(role and column), f"--columns got {pair!r}.", "Write --columns prompt=ticket answer=reply.")
        for pair in self.good_if:
            name, _, value = pair.partition("=")
            require(bool(name and value), f"--good_if got {pair!r}.", "Write NAME=VALUE, as in --good_if label=1.")
        for pair in self.chat_template_kwargs:
            is_pair = "=" in pair and pair.partition("=")[0].isidentifier()
            require(is_pair, f"--chat_template_kwargs got {pair!r}.", "Write KEY=VALUE, as in enable_thinking=false.")
        for token in self.special_tokens:
            is_token = bool(token) and token == token.strip() and token.isprintable()
            require(is_token, f"--special_tokens got {token!r}.", "Give printable text with no space around it.")
        self._check_weights()
        self._check_encoding()

    @property
    def prompt_limit(self) -> tuple[int, str] | None:
        """The most tokens that the flags allow in a prompt, and the flag that says so."""
        limits = [(self.max_prompt_length, "--max_prompt_length")] if self.max_prompt_length else []
        return min([*limits, (self.max_length - 1, "--max_length")] if self.max_length else limits, default=None)

    def _check_weights(self) -> None:
        require(
            len(self.data_weights) in (0, len(self.data)),
            f"--data_weights has {len(self.data_weights)} values, and --data has {len(self.data)}.",
            "Give one weight for each name after --data.",
        )
        for weight in self.data_weights:
            fix = "Give numbers above 0. To do without a source, leave it out of --data."
            require(0 < weight < math.inf, f"--data_weights holds {weight}.", fix)

    def _check_encoding(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError) as error:
            fix = "Give a name that Python knows, such as utf-8, utf-16, cp1252 or shift_jis."
            raise InputError(f"--encoding {self.encoding} is unknown.", fix) from error


def is_jinja(chat_template: str | None) -> bool:
    """Whether the value of --chat_template is a template itself, and not a name."""
    return any(mark in (chat_template or "") for mark in ("{%", "{{"))


def _sources(flag: str, value: Any) -> tuple[str, ...]:
    """One source or a list of them, each as a name."""
    is_several = isinstance(value, list | tuple) and not (value and _is_row(value[0]))
    names = []
    for source in value if is_several else [] if value is None else [value]:
        if isinstance(source, str | os.PathLike):
            names.append(source if isinstance(source, str) else os.fspath(source))
        elif isinstance(source, list | tuple | Mapping) or _is_table(source):
            names.append(InMemory.of(source))
        else:
            fix = "Give a path, a Dataset, a DataFrame or a list of dicts. For a stream, give list(stream)."
            raise InputError(f"--{flag} got an object of type {type(source).__name__}.", fix)
    return tuple(names)


def _is_row(item: Any) -> bool:
    """A row is a dict, or a bare list of messages."""
    if isinstance(item, list) and item and isinstance(item[0], Mapping):
        return "role" in item[0] or "from" in item[0]
    return isinstance(item, Mapping) and type(item).__name__ != "DatasetDict"


def _is_table(source: Any) -> bool:
    """Told by the class's name, so that a Config imports neither `datasets` nor pandas."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(source).__mro__}
    return isinstance(source, Sized) and bool(kinds & {("datasets", "Dataset"), ("pandas", "DataFrame")})
