"""Renders one or more runs as a single HTML page that loads nothing."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from fa2_recipes.reporting import charts, facts, findings, groups, scores
from fa2_recipes.reporting.history import History, finite
from fa2_recipes.terminal import console

NAME = "report.html"
_SIGNATURE = b'<meta name="generator" content="fa2_recipes">'


def render(
    runs: Sequence[History],
    new_scores: scores.Comparison | None = None,
    ranking: scores.Table | None = None,
    remarks: Sequence[str] = (),
) -> str:
    """`new_scores` take the place of those in the folder of a single run. A sweep gives a `ranking` and `remarks`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fa2_recipes.reporting", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else console.plain(value),
    )
    compared = [(run, found) for run in runs if (found := new_scores or scores.comparison(run))]
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        ranking=ranking,
        remarks=remarks,
        describe=facts.description,
        findings=[(run, finding) for run in runs for finding in findings.of(run)],
        headline=_side_by_side(runs, lambda run: _headline(run, compared)),
        scored=[(run, found.data.source, found.tables()) for run, found in compared],
        samples=[(run, table) for run in runs for table in (*scores.samples(run), *groups.samples(run))],
        charts=charts.of(runs),
        frame=charts,
        audit=_side_by_side(runs, facts.audit),
        data=_side_by_side(runs, facts.data),
        histograms=[(run, bars) for run in runs if (bars := _histogram(run))],
        settings=_side_by_side(runs, facts.settings),
        execution=_side_by_side(runs, facts.execution),
        versions=_side_by_side(runs, facts.versions),
    )


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(1024)


def _headline(run: History, compared: list[tuple[History, scores.Comparison]]) -> facts.Facts:
    """The scores come first. Those that `eval` measured take the place of the same ones from training."""
    found = {name: text for one, comparison in compared if one is run for name, text in comparison.headline().items()}
    return found | {
        label: text for label, text in facts.headline(run).items() if label.removeprefix("Held-out ") not in found
    }


def _side_by_side(runs: Sequence[History], read: Callable[[History], facts.Facts]) -> dict[str, list[str]]:
    columns = [read(run) for run in runs]
    return {label: [column.get(label, "") for column in columns] for one in columns for label in one}


def _histogram(run: History) -> list[dict[str, Any]]:
    bins = [one for one in run.objects("data", "lengths", "histogram") if finite(one.get("rows")) is not None]
    most = max([1, *(one["rows"] for one in bins)])
    return [one | {"percent": round(100 * one["rows"] / most, 1)} for one in bins]
