"""KTO: the margin is the mean reward of the good answers, less that of the bad ones."""

from bisect import bisect_left, bisect_right
from statistics import fmean
from typing import ClassVar

from fa2_recipes.evaluation import intervals
from fa2_recipes.evaluation.figures.scorer import Figures, Labels, Scorer, totals
from fa2_recipes.execution.forward import Forward


class Separation(Scorer):
    labels: ClassVar[Labels] = {
        "accuracy": ("good answers ranked above bad ones", ".0%"),
        "margin": ("margin", ".3f"),
        "reward_good": ("reward of good answers", ".3f"),
        "reward_bad": ("reward of bad answers", ".3f"),
        "log_prob_good": ("log-probability of good answers", ".2f"),
        "log_prob_bad": ("log-probability of bad answers", ".2f"),
    }
    headline = "accuracy"
    note = "Rewards and their margin are KTO's, with {reference} as the reference."

    def measure(self, name: str, forward: Forward) -> Figures:
        self.scores[name] = totals(forward, self.rows)
        return self._means("log_prob", self.scores[name])

    def against(self, tuned: str, reference: str) -> Figures:
        beta, both = self.flags.get("beta", 0.1), zip(self.scores[tuned], self.scores[reference], strict=True)
        rewards = [beta * (now - then) for now, then in both]
        good, bad = self._classes(rewards).values()
        if not (good and bad):
            return self._means("reward", rewards)
        self.by_row[tuned] = self._placements(rewards, sorted(good), sorted(bad))
        accuracy = intervals.within_0_and_1(intervals.mean(self.by_row[tuned]))
        return {"accuracy": accuracy, "margin": intervals.gap(good, bad)} | self._means("reward", rewards)

    def _placements(self, rewards: list[float], good: list[float], bad: list[float]) -> list[float]:
        """Their mean is the share of the pairs of a good and a bad row that rank right, with DeLong's variance."""

        def below(reward: float, others: list[float]) -> float:
            return (bisect_left(others, reward) + bisect_right(others, reward)) / 2 / len(others)

        both = list(zip(rewards, (row.values["label"] for row in self.rows), strict=True))
        shares = [below(reward, bad) if is_good else 1 - below(reward, good) for reward, is_good in both]
        value, sizes = fmean(shares), [len(good if is_good else bad) for _, is_good in both]
        return [value + (share - value) * len(both) / size for share, size in zip(shares, sizes, strict=True)]

    def _means(self, name: str, values: list[float]) -> Figures:
        """The mean of `values` over the good rows and over the bad ones, where there are any."""
        return {f"{name}_{side}": {"value": fmean(some)} for side, some in self._classes(values).items() if some}

    def _classes(self, values: list[float]) -> dict[str, list[float]]:
        both = list(zip(values, self.rows, strict=True))
        return {
            side: [value for value, row in both if row.values["label"] == (side == "good")] for side in ("good", "bad")
        }
