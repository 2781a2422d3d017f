"""Prints the result of `eval` on a terminal."""

from typing import Any

from fa2_recipes.config.objective import Objective
from fa2_recipes.evaluation.figures import scorer_of
from fa2_recipes.reporting.scores import Comparison
from fa2_recipes.terminal import console

_OF_ANSWERS = {
    "ends_by_itself": ("answers that end by themselves", ".0%"),
    "answer_tokens": ("tokens in an answer", ".1f"),
}
_SHOWN_ANSWERS = 3


def show(result: dict[str, Any], objective: Objective) -> None:
    models, terminal = result["models"], console.terminal(stderr=False)
    scorer = scorer_of(objective)

    def figures(title: str, models: dict[str, Any]) -> list[tuple[str, ...]]:
        rows = [
            (label, *(_cell(figures.get(name), form) for figures in models.values()))
            for name, (label, form) in (scorer.labels | _OF_ANSWERS).items()
            if name in models["tuned"] and name not in result["metrics"]
        ]
        if rows:
            console.table(title, ("", *models), rows, stderr=False)
        else:
            terminal.print(title, soft_wrap=True)
        return rows

    if apart := result.get("training_rows"):
        figures(f"Training rows, scored apart: {apart['rows']:,}.", apart["models"])
        terminal.print()
    kind = "Training rows" if result["data"].get("trained") else "Other rows" if apart else "Rows"
    answered = sum(not row.get("trained") for row in result["answers"])
    rows = figures(f"{kind} scored: {result['data']['rows']:,}. Prompts answered: {answered:,}.", models)
    notes = ["In brackets: the 95% interval."] if any("(" in cell for row in rows for cell in row[1:]) else []
    if "start" in models:
        notes.append("start is the adapter that the run went on from.")
    if note := scorer.note(result):
        notes.append(note)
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
