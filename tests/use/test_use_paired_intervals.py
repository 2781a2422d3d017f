"""Several models' scores of the same rows."""

import random
from statistics import fmean

import pytest

from fa2_recipes.evaluation import intervals


def test_a_row_that_one_model_has_no_score_for_counts_for_none():
    figures, differences = intervals.paired({"a": [1, 1, 0, 1], "b": [0, None, 0, 1], "c": [0, 0, 0, None]})
    assert [(one["value"], one["rows"]) for one in figures.values()] == [(0.5, 2), (0, 2), (0, 2)]
    assert differences["a"]["b"] == intervals.difference([0, 0], [1, 0])
    assert differences["b"]["a"]["value"] == -0.5 and list(differences["c"]) == ["a", "b"]
    assert intervals.paired({"a": [None, 1], "b": [1, None]}) == ({}, {})


def test_the_interval_of_a_weighted_difference_is_that_of_a_bootstrap():
    rng = random.Random(0)
    tokens = [rng.randint(1, 60) for _ in range(300)]
    old = [rng.gauss(3, 1) for _ in tokens]
    changes = [rng.gauss(-count / 100, 0.2) for count in tokens]
    figures, differences = intervals.paired({"old": old, "new": list(map(sum, zip(old, changes, strict=True)))}, tokens)
    assert figures["old"]["value"] == pytest.approx(fmean(old, tokens))
    rows = list(zip(changes, tokens, strict=True))
    means = sorted(fmean(*zip(*rng.choices(rows, k=300), strict=True)) for _ in range(1000))
    found = differences["new"]["old"]
    assert (found["low"], found["high"]) == pytest.approx((means[25], means[975]), abs=0.004)
