"""Ranks the trials of a sweep by their scores on the same rows, and says how sure that ranking is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from fa2_recipes.errors import require
from fa2_recipes.evaluation import intervals
from fa2_recipes.reporting.scores import Table
from fa2_recipes.sweeping.trials import Grid, Trial

TITLE = "Trials by held-out"


@dataclass(frozen=True)
class Criterion:
    """The figure that ranks the trials."""

    name: str
    is_greatest: bool
    """Whether the highest value is the best."""


class Standings:
    """`scores` has a value for each held-out row, for each trial that finished. `fates` says what became of the rest.

    Only the rows that all finished trials have scored count.
    """

    def __init__(
        self, grid: Grid, criterion: Criterion, scores: Mapping[Trial, Mapping[str, float]], fates: Mapping[Trial, str]
    ) -> None:
        self._grid, self._criterion, self._fates = grid, criterion, fates
        rows = sorted(set.intersection(*map(set, scores.values()))) if scores else []
        cause = f"No held-out row has a {criterion.name} in all trials."
        require(bool(rows) or not scores, cause, "Hold out more rows, or rank by a --metric that scores them.")
        self._values = {trial: [some[row] for row in rows] for trial, some in scores.items()}
        self._title = f"{TITLE} {criterion.name}, on {len(rows):,} rows"
        self.order = sorted(scores, key=lambda trial: fmean(self._values[trial]), reverse=criterion.is_greatest)
        """The finished trials, the best one first."""
        self.figures = {trial: intervals.score(self._values[trial]) for trial in self.order}
        self.differences = {
            trial: intervals.difference(self._values[self.order[0]], self._values[trial]) for trial in self.order[1:]
        }
        """Each other trial's figure less the best one's, with the interval of the paired rows."""

    def table(self) -> Table:
        rows = [
            [str(place), *trial.values.values(), intervals.cell(self.figures[trial], ".4g"), self._behind(trial)]
            for place, trial in enumerate(self.order, start=1)
        ]
        rows += [["", *trial.values.values(), fate, ""] for trial, fate in self._fates.items()]
        header = ["rank", *self._grid.tried, f"{self._criterion.name} (95% interval)", "difference from the best"]
        return Table(self._title, header, rows)

    def remarks(self) -> list[str]:
        """Whether the best trial is clearly the best, and whether a better one may lie beyond those tried."""
        if len(self.order) < 2:
            return ["Only one trial is ranked, so nothing was compared."] * len(self.order)
        if close := [trial.name for trial, figure in self.differences.items() if not _is_clear(figure)]:
            said = (
                f"{self.order[0].name} is not clearly better than {', or '.join(close)}. More held-out rows may tell."
            )
        else:
            said = f"{self.order[0].name} is clearly better than every other trial on these rows."
        return [said, *self._edges()]

    def _behind(self, trial: Trial) -> str:
        return intervals.cell(self.differences.get(trial), "+.3g")

    def _edges(self) -> Iterator[str]:
        for flag, words in self._grid.tried.items():
            try:
                numbers, best = [float(word) for word in words], self.order[0].values[flag]
            except ValueError:
                continue
            is_tied = any(one.values[flag] != best and not gap["value"] for one, gap in self.differences.items())
            # A seed is no amount, and no flag goes below 0.
            is_edge = not flag.endswith("seed") and float(best) in {min(numbers), max(numbers)} - {0}
            if len(numbers) > 1 and is_edge and not is_tied:
                end, further = ("highest", "higher") if float(best) == max(numbers) else ("lowest", "lower")
                yield f"The best {flag}, {best}, is the {end} that was tried. A {further} one may be better still."


def _is_clear(difference: intervals.Figure) -> bool:
    return "low" in difference and not difference["low"] <= 0 <= difference["high"]
