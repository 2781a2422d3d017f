"""Prints the result of `eval` on a terminal."""

from typing import Any

from fa2_recipes import console
from fa2_recipes.reporting.scores import Comparison

_FIGURES = {
    "accuracy": ("preference accuracy", ".0%"),
    "margin": ("margin", ".3f"),
    "loss": ("loss", ".4f"),
    "perplexity": ("perplexity", ".4g"),
    "chosen_likelier": ("chosen is the likelier", ".0%"),
    "log_prob_chosen": ("log-probability of chosen", ".2f"),
    "log_prob_rejected": ("log-probability of rejected", ".2f"),
    "reward_good": ("reward of good answers", ".3f"),
    "reward_bad": ("reward of bad answers", ".3f"),
    "log_prob_good": ("log-probability of good answers", ".2f"),
    "log_prob_bad": ("log-probability of bad answers", ".2f"),
    "ends_by_itself": ("answers that end by themselves", ".0%"),
    "answer_tokens": ("tokens in an answer", ".1f"),
}
_SHOWN_ANSWERS = 3


def show(result: dict[str, Any]) -> None:
    models, terminal = result["models"], console.terminal(stderr=False)
    rows = [
        (label, *(_cell(figures.get(name), form) for figures in models.values()))
        for name, (label, form) in _FIGURES.items()
        if name in models["tuned"] and name not in result["metrics"]
    ]
    title = f"Rows scored: {result['data']['rows']:,}. Prompts answered: {len(result['answers']):,}."
    console.table(title, ("", *models), rows, stderr=False)
    notes = ["In brackets: the 95% interval."] if any("(" in cell for row in rows for cell in row[1:]) else []
    if "start" in models:
        notes.append("start is the adapter that the run went on from.")
    if result["reference"] and result["task"] == "kto":
        notes.append(f"Rewards and their margin are KTO's, with {result['reference']} as the reference.")
    elif result["reference"]:
        notes.append(f"Accuracy, margin and loss are DPO's, with {result['reference']} as the reference.")
    if loss := result.get("loss_type"):
        notes.append(f"Accuracy, margin and loss are those of --loss_type {loss}, which has no reference.")
    if result["task"] == "reward":
        notes.append("An untrained head guesses: chance is 50%.")
    terminal.print(" ".join(notes), soft_wrap=True)
    if not result["answers"]:
        return
    comparison = Comparison.model_validate(result)
    # The scores come last, where a terminal leaves them in sight.
    for table in comparison.tables(_SHOWN_ANSWERS)[::-1] or [comparison.samples(_SHOWN_ANSWERS)]:
        terminal.print()
        console.table(table.title, table.header, table.rows, stderr=False)


def _cell(figure: dict[str, float] | None, form: str) -> str:
    if figure is None:
        return ""
    interval = f" ({figure['low']:{form}} to {figure['high']:{form}})" if "low" in figure else ""
    return f"{figure['value']:{form}}{interval}"
