"""Counts the good and the bad rows, and finds the weights that balance them."""

import numpy as np

from fa2_recipes.data.summary import Summary

# The KTO paper lets the weighted classes differ by this factor (arXiv:2402.01306, equation 8).
_TOLERATED = 4 / 3


def of(labels: np.ndarray) -> Summary:
    """The size of each class, and a weight that brings a much smaller class up to the other."""
    good, bad = int(labels.sum()), int((~labels).sum())

    def weight(own: int, other: int) -> float:
        return round(other / own, 4) if own and other > _TOLERATED * own else 1.0

    return {"good": good, "bad": bad, "desirable_weight": weight(good, bad), "undesirable_weight": weight(bad, good)}


def warnings(train: Summary, held_out: np.ndarray) -> list[str]:
    good, bad, lines = train["good"], train["bad"], []
    if not good or not bad:
        other = "sft is the usual recipe for that" if good else "nothing shows the model what to write instead"
        lines.append(f"Every row to train on is labelled {'good' if good else 'bad'}: {other}")
    elif max(good, bad) > _TOLERATED * min(good, bad):
        lines.append(f"The classes are unbalanced: {good:,} good and {bad:,} bad rows to train on")
    if good and bad and len(set(held_out)) == 1:
        lines.append("The held-out rows all have one label, so they give no margin. Raise --eval_fraction")
    return lines
