"""Compare a finished run with its base model, on the rows that it held out or on other data.

python -m fa2_recipes.eval --run runs/my-sft
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

from fa2_recipes import cli, console
from fa2_recipes.config.model import require
from fa2_recipes.config.opening import OpenFlags

__all__: list[str] = []

_FIGURES = {
    "accuracy": ("preference accuracy", ".0%"),
    "margin": ("margin", ".3f"),
    "loss": ("loss", ".4f"),
    "perplexity": ("perplexity", ".4g"),
    "chosen_likelier": ("chosen is the likelier", ".0%"),
    "log_prob_chosen": ("log-probability of chosen", ".2f"),
    "log_prob_rejected": ("log-probability of rejected", ".2f"),
    "ends_by_itself": ("answers that end by themselves", ".0%"),
    "answer_tokens": ("tokens in an answer", ".1f"),
}
_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 3, 300


@dataclass(kw_only=True)
class Config(OpenFlags):
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets, all of whose rows are scored. Left out: the run's held-out rows."""
    dataset_split: str | None = None
    """The split of --data, where it has splits."""
    columns: tuple[str, ...] | None = None
    """Names the columns of --data, as in: prompt=ticket chosen=good. Default: as in the run."""
    answers: int = 16
    """How many prompts each model answers. 0 only scores."""
    max_new_tokens: int = 256
    """The most tokens in an answer."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of the arithmetic. auto is that of training, where this machine has it."""
    json: bool = False
    """Print one JSON object, with every answer, in place of the tables."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.answers >= 0, f"--answers is {self.answers}.", "Give 0 or more.")
        require(self.max_new_tokens > 0, f"--max_new_tokens is {self.max_new_tokens}.", "Give a number above 0.")
        is_stray = not self.data and (self.dataset_split or self.columns is not None)
        require(not is_stray, "--dataset_split and --columns describe --data, which is missing.", "Add --data.")


def main(config: Config) -> None:
    from fa2_recipes.inference.saved import SavedModel

    run = SavedModel(config)

    from fa2_recipes.inference import evaluation, held_out
    from fa2_recipes.inference.variants import Variants, compute_dtype

    rows = (
        held_out.of_data(run, config.data, config.dataset_split, config.columns)
        if config.data
        else held_out.of_run(run)
    )
    console.say("data", f"{len(rows.rows):,} to score: {rows.source}")
    variants = Variants(run, compute_dtype(run, config.precision))
    result = evaluation.evaluate(variants, rows, config.answers, config.max_new_tokens)
    if config.json:
        print(json.dumps(result, indent=2))
    else:
        _show(result)


def _show(result: dict[str, Any]) -> None:
    models, terminal = result["models"], console.terminal(stderr=False)
    rows = [
        (label, *(_cell(figures.get(name), form) for figures in models.values()))
        for name, (label, form) in _FIGURES.items()
        if name in models["tuned"]
    ]
    title = f"Rows scored: {result['data']['rows']:,}. Prompts answered: {len(result['answers']):,}."
    console.table(title, ("", *models), rows, stderr=False)
    notes = ["In brackets: the 95% interval."] if any("(" in cell for row in rows for cell in row[1:]) else []
    if "start" in models:
        notes.append("start is the adapter that the run went on from.")
    if result["reference"]:
        notes.append(f"Accuracy, margin and loss are DPO's, with {result['reference']} as the reference.")
    if result["task"] == "reward":
        notes.append("An untrained head guesses: chance is 50%.")
    terminal.print(" ".join(notes), soft_wrap=True)
    for sample in result["answers"][:_SHOWN_ANSWERS]:
        prompt = " ".join(sample["prompt"].split())
        end = "... " * (len(prompt) > _SHOWN_CHARACTERS) + prompt[-_SHOWN_CHARACTERS:]
        terminal.print(f"\n{console.plain(end)}", style="bold", soft_wrap=True)
        console.table("", list(models), [[_excerpt(sample[name]) for name in models]], stderr=False)


def _cell(figure: dict[str, float] | None, form: str) -> str:
    if figure is None:
        return ""
    interval = f" ({figure['low']:{form}} to {figure['high']:{form}})" if "low" in figure else ""
    return f"{figure['value']:{form}}{interval}"


def _excerpt(answer: dict[str, Any]) -> str:
    rest = " ..." * (len(answer["text"]) > _SHOWN_CHARACTERS) + " [does not end]" * (not answer["ended"])
    return answer["text"][:_SHOWN_CHARACTERS] + rest


if __name__ == "__main__":
    cli.run(main, Config)
