"""Shows rows as the model will see them, with the trained tokens marked. Loads no weights.

python -m fa2_recipes.preview --task sft --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
"""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.text import Text

from fa2_recipes import cli, plan
from fa2_recipes.config import DataConfig
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.config.objective import Rows
from fa2_recipes.errors import require
from fa2_recipes.terminal import console

Spans = list[tuple[str, str]]
"""The decoded parts of a row, each with its kind."""

_STYLES = {
    "trained": "bold green",
    "chosen": "bold green",
    "rejected": "bold red",
    "good": "bold green",
    "bad": "bold red",
}
_LONGEST_SPAN = 2000
_BAR = 40


@dataclass(kw_only=True)
class Config(EpisodeFlags, DataConfig):
    task: Rows = "sft"
    """The recipe that the rows are for. A reward model reads those of dpo."""
    rows: int = 3
    """How many rows to show."""
    json: bool = False
    """Print every kept row as one JSON object a line instead."""

    # No field: with --config, the keys of every recipe and of TRL's scripts are taken too.
    takes_file_of = plan.Config

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rows >= 0, f"--rows is {self.rows}.", "Give 0 or more.")
        cause = f"--tools and --environment are for the episodes of grpo, and --task is {self.task}."
        require(self.task == "grpo" or not (self.tools or self.environment), cause, "Give --task grpo.")


def main(config: Config) -> None:
    from fa2_recipes import data
    from fa2_recipes.data.images import picture
    from fa2_recipes.data.shapes import SHAPES
    from fa2_recipes.rollouts.equipment import count_tools

    count_tools(config)
    prepared, shape = data.prepare(config, config.task), SHAPES[config.task]
    player = _player(config, prepared.tokenizer) if config.tools or config.environment else None

    def as_played(row: dict[str, Any]) -> dict[str, Any]:
        """With the tools in its prompt, and with what the environment's reset adds."""
        if not player:
            return row
        with player.equipment.stage() as stage:
            (one,) = player.open(stage, [prepared.text.of(row)])
        asked = player.writer.question(one.question, one.offer.schemas, one.observation)
        played = {"prompt_ids": asked.prompt_ids, "length": len(asked.prompt_ids)}
        return row | played | ({picture.COLUMN: picture.dumps(asked.pictures)} if asked.pictures else {})

    def pictures_of(row: dict[str, Any]) -> list[Any]:
        return picture.loads(row.get(picture.COLUMN))

    def spans_of(row: dict[str, Any]) -> Spans:
        spans, at = [], 0
        for kind, ids in shape.spans(row):
            spans.append((kind, picture.decode(partial(_decode, prepared.tokenizer), ids, pictures_of(row), at)))
            at += len(ids)
        return [*spans, ("reference", prepared.text.of(row).reference["content"])] if shape.keeps_text else spans

    if config.json:
        for row in map(as_played, prepared.kept):
            images = [_about(one) for one in pictures_of(row)]
            print(json.dumps(_as_json(prepared.tokenizer, row, spans_of(row)) | ({"images": images} if images else {})))
        return
    for index in range(min(config.rows, len(prepared.kept))):
        row = as_played(prepared.kept[index])
        spans = [(kind, text or "(none)") for kind, text in spans_of(row)]
        _show_row(f"{prepared.where(row)}, {row['length']:,} tokens", spans, is_whole=bool(player))
    _show_totals(prepared.summary)


def _player(config: Config, tokenizer: Any) -> Any:
    from fa2_recipes.rollouts.equipment import Equipment
    from fa2_recipes.rollouts.playing import Player

    return Player(Equipment(config.tools, config.environment, EpisodeFlags.of(config)), tokenizer)


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _about(picture: Any) -> dict[str, Any]:
    return {name: getattr(picture, name) for name in ("name", "width", "height", "start")} | {"tokens": picture.length}


def _as_json(tokenizer: Any, row: dict[str, Any], spans: Spans) -> dict[str, Any]:
    if "labels" not in row:
        return {"line": row["line"], **dict(spans)} | {key: row[key] for key in row.keys() & {"margin"}}
    trained = [text for kind, text in spans if kind == "trained"]
    ids = row["input_ids"]
    return {"line": row["line"], "ids": ids, "text": _decode(tokenizer, ids), "trained": trained}


def _show_row(title: str, spans: Spans, is_whole: bool) -> None:
    terminal = console.terminal(stderr=False)
    coloured = terminal.color_system is not None and not terminal.no_color
    body = Text()
    for kind, text in spans:
        if (extra := len(text) - _LONGEST_SPAN) > 100 and not is_whole:
            text = f"{text[: _LONGEST_SPAN // 2]} ... ({extra:,} more characters) ... {text[-_LONGEST_SPAN // 2 :]}"
        if kind not in ("prompt", "trained"):
            body.append(f"\n{kind + ':':<9} ", "bold")
        marked = text if coloured or kind not in _STYLES else f"[[{text}]]"
        body.append(console.plain(marked), _STYLES.get(kind, "dim"))
    legend = "what is in colour" if coloured else "what is in [[ ]]"
    legend = "the model's own answers" if spans[-1][0] in ("reference", "prompt") else legend
    terminal.print(Text(f"\n{console.plain(title)}; the loss covers {legend}", "bold cyan"), soft_wrap=True)
    terminal.print(body, soft_wrap=True)


def _show_totals(summary: dict[str, Any]) -> None:
    terminal = console.terminal(stderr=False)
    bins = summary["lengths"]["histogram"]
    most = max(one["rows"] for one in bins)
    bars = [(f"{b['from']:,}-{b['to']:,}", f"{b['rows']:,}", "#" * -(-b["rows"] * _BAR // most)) for b in bins]
    terminal.print()
    console.table("Lengths", ["tokens", "rows", ""], bars, stderr=False)
    totals = [("read", summary["read"])]
    totals += [(f"dropped: {reason}", entry["count"]) for reason, entry in summary["dropped"].items()]
    totals += [("kept", summary["kept"]), ("cut", summary["cut"])]
    totals += [("to train on", summary["train"]), ("to evaluate on", summary["eval"])]
    terminal.print()
    console.table("Rows", ["", "rows"], [(name, f"{count:,}") for name, count in totals], stderr=False)
    if trained := summary["trained_tokens"]:
        tokens = summary["tokens"]
        terminal.print(f"\nThe loss covers {trained:,} of {tokens:,} tokens ({trained / tokens:.0%}).")
    if images := summary["images"]:
        terminal.print(f"The {images['count']:,} images of the kept rows take {images['tokens']:,} tokens.")
    if labels := summary.get("labels"):
        terminal.print(f"Of the rows to train on, {labels['good']:,} are good and {labels['bad']:,} bad.")
    if (longer := summary["chosen_longer"]) is not None:
        terminal.print(f"The chosen answer is the longer one in {longer:.0%} of the pairs.")


if __name__ == "__main__":
    cli.run(main, Config)
