"""Prints the result of `eval` on a terminal."""

from itertools import combinations
from typing import Any

from fa2_recipes.config.objective import Objective
from fa2_recipes.evaluation.figures import scorer_of
from fa2_recipes.evaluation.grading import samples
from fa2_recipes.evaluation.intervals import cell
from fa2_recipes.reporting.scores import Comparison, score_format
from fa2_recipes.terminal import console

_OF_ANSWERS = {
    "ends_by_itself": ("answers that end by themselves", ".0%"),
    "answer_tokens": ("tokens in an answer", ".1f"),
    "episode_turns": ("turns in an episode", ".2f"),
    "episode_calls": ("calls in an episode", ".2f"),
    "episode_failed_calls": ("failed calls in an episode", ".2f"),
}
_SHOWN_ANSWERS = 3


def show(result: dict[str, Any], objective: Objective) -> None:
    models, terminal = result["models"], console.terminal(stderr=False)
    scorer = scorer_of(objective)

    def figures(title: str, models: dict[str, Any]) -> list[tuple[str, ...]]:
        rows = [
            (label, *(cell(figures.get(name), form) for figures in models.values()))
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
    if sampling := result.get("sampling"):
        count = sampling["num_generations"]
        notes.append(f"Each prompt got {count:,} answer{'s' * (count > 1)} at temperature {sampling['temperature']:g}.")
    if "start" in models:
        notes.append("start is the adapter that the run went on from.")
    if result["reference"] if objective.needs_reference else scorer.headline in models["tuned"]:
        notes.append(scorer.note.format_map(result))
    terminal.print(" ".join(notes), soft_wrap=True)
    if not result["answers"]:
        return
    comparison = Comparison.model_validate(result)
    # The scores come last, where a terminal leaves them in sight.
    for table in comparison.tables(_SHOWN_ANSWERS)[::-1] or [comparison.samples(_SHOWN_ANSWERS)]:
        terminal.print()
        console.table(table.title, table.header, table.rows, stderr=False)


def show_runs(result: dict[str, Any]) -> None:
    """Several runs: a table of their figures, and one of the difference of each run from each before it."""
    runs, models = result["runs"], result["models"]
    names = list(dict.fromkeys(name for figures in models.values() for name in figures))
    every = [one["scores"] for row in result["answers"] for own in row["runs"].values() for one in samples(own)]
    forms = {"accuracy": ".1%"} | {name: score_format(name, every) for name in result["metrics"]}
    forms = {name: forms.get(name, ".4f") for name in names}
    rows = [(run, name, cell(models[run].get(name), forms[name])) for name in names for run in runs]
    title = f"Scores of {result['data']['rows']:,} rows, with 95% intervals"
    console.table(title, ("run", "figure", "score"), rows, stderr=False)
    lower = {*names} - {"accuracy", *result["metrics"]}
    changes = [
        (f"{later} - {earlier}", name, cell(figure, f"+{forms[name]}"), _better(figure, name in lower, earlier, later))
        for name in names
        for earlier, later in combinations(runs, 2)
        if (figure := result["differences"][later][earlier].get(name))
    ]
    console.terminal(stderr=False).print()
    console.table("Paired differences", ("runs", "figure", "difference", "clearly better"), changes, stderr=False)


def _better(figure: dict[str, float], is_lower_better: bool, earlier: str, later: str) -> str:
    if_risen, if_fallen = (earlier, later) if is_lower_better else (later, earlier)
    return if_risen if figure.get("low", 0) > 0 else if_fallen if figure.get("high", 0) < 0 else "neither"
