"""Means and shares with their 95% intervals."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

Figure = dict[str, float]
"""Has a `value`, and may have the `low` and `high` end of its interval."""

_Z = 1.959964


def share(outcomes: Sequence[float]) -> Figure:
    """The share of ones, with Wilson's 95% interval, which holds for few rows and for shares near 0 or 1."""
    count, value = len(outcomes), fmean(outcomes)
    centre = (value + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(value * (1 - value) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return {"value": value, "low": max(centre - half, 0.0), "high": min(centre + half, 1.0)}


def mean(values: Sequence[float]) -> Figure:
    """The mean, with Student's 95% interval, if there are two values or more."""
    value = fmean(values)
    if len(values) < 2:
        return {"value": value}
    half = _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return {"value": value, "low": value - half, "high": value + half}


def gap(higher: Sequence[float], lower: Sequence[float]) -> Figure:
    """The difference of two groups' means, with Welch's 95% interval at the smaller group's degrees of freedom."""
    value, least = fmean(higher) - fmean(lower), min(len(higher), len(lower))
    if least < 2:
        return {"value": value}
    half = _student(least - 1) * math.sqrt(sum(stdev(group) ** 2 / len(group) for group in (higher, lower)))
    return {"value": value, "low": value - half, "high": value + half}


def score(values: Sequence[float]) -> Figure:
    """A share if every value is 0 or 1, and else a mean."""
    return share(values) if set(values) <= {0, 1} else mean(values)


def difference(before: Sequence[float], after: Sequence[float]) -> Figure:
    """The mean change of the same rows' scores, and how many rows got `better` and `worse`.

    Scores of 0 and 1 get Bonett and Price's interval for paired shares, which keeps a width when few rows change.
    """
    changes = [new - old for old, new in zip(before, after, strict=True)]
    better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    figure = mean(changes)
    if {*before, *after} <= {0, 1}:
        count = len(changes) + 2
        up, down = (better + 1) / count, (worse + 1) / count
        half = _Z * math.sqrt((up + down - (up - down) ** 2) / count)
        figure |= {"low": max(up - down - half, -1.0), "high": min(up - down + half, 1.0)}
    return figure | {"better": better, "worse": worse}


def paired(
    scores: Mapping[str, Sequence[float | None]], weights: Sequence[float] = ()
) -> tuple[dict[str, Figure], dict[str, dict[str, Figure]]]:
    """Compares several models by their scores of the same rows. A row that any of them has no score for is left out.

    Args:
        scores: For each model, one score for each row.
        weights: What each row counts in the mean, such as its tokens for a loss. Default: all count alike.

    Returns:
        Each model's score with the number of its `rows`, and for each model its `difference` from each other one.
        Both are empty if no row is left.

    Example:
        figures, differences = paired({"a": [1, 0, 1], "b": [0, 0, 1]})
        is_clearly_higher = differences["a"]["b"]["low"] > 0
    """
    rows = [at for at, row in enumerate(zip(*scores.values(), strict=True)) if None not in row]
    kept = {name: [values[at] or 0.0 for at in rows] for name, values in scores.items() if rows}
    counted = [weights[at] for at in rows] if weights else []

    def change(before: list[float], after: list[float]) -> Figure:
        changes = [new - old for old, new in zip(before, after, strict=True)]
        return difference(before, after) | (mean(unweighted(changes, counted)) if counted else {})

    figures = {name: mean(unweighted(values, counted)) if counted else score(values) for name, values in kept.items()}
    differences = {name: {other: change(kept[other], kept[name]) for other in kept if other != name} for name in kept}
    return {name: figure | {"rows": len(rows)} for name, figure in figures.items()}, differences


def unweighted(values: Sequence[float], weights: Sequence[float]) -> list[float]:
    """A number for each row. Their plain mean is the weighted mean of `values`, with the delta method's variance."""
    value, usual = fmean(values, weights), fmean(weights)
    return [value + (one - value) * weight / usual for one, weight in zip(values, weights, strict=True)]


def within_0_and_1(figure: Figure) -> Figure:
    """The figure of a mean of shares, whose interval by Student may reach past what is possible."""
    return figure | {end: min(max(figure[end], 0.0), 1.0) for end in ("low", "high") if end in figure}


def _student(freedom: int) -> float:
    """The 97.5% point: tabled up to 4 degrees of freedom, then Fisher's expansion, which is within 0.2%."""
    if freedom <= 4:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def cell(figure: Figure | None, form: str) -> str:
    if figure is None:
        return ""
    interval = f" ({figure['low']:{form}} to {figure['high']:{form}})" if "low" in figure else ""
    return f"{figure['value']:{form}}{interval}"
