"""Finds the prompts on which the model is stuck: it gets them wrong, and hardly tries other answers.

A group that is all wrong ties, so nothing in GRPO's loss opposes its answer. Whatever is rewarded on other prompts then
spreads to this one unchecked, until the model gives one answer to all. An entropy bonus on these groups is the missing
pull. On all groups it would blur what has been learned, and drive answers that vary already into noise.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from fa2_recipes.batching.sequences import TokenSequence

FEW_ANSWERS = 3.0
"""The entropy of a whole answer, in nats, below which a model tries few: that of 20 equally likely ones."""
WIDE_GAP = 0.4
"""A gap between rewards that is this share of their range parts wrong answers from right ones."""
_FILE = "seen_rewards.json"


class Exploration:
    """Tells wrong answers by the rewards that the run has seen.

    An answer is wrong if a wide gap lies above its reward, or if that is the lowest of all and far below the best. So
    among 0 and 1 it is 0, and a right answer that pays a small penalty is not wrong. Nor is a middling score of a
    reward model, since those scores leave no gap.
    """

    def __init__(self) -> None:
        self._bands: list[list[float]] = []
        """The lowest and the highest reward between each two wide gaps, in order. There are three at most."""

    def see(self, rewards: Sequence[float]) -> None:
        bands = sorted([*self._bands, *([reward, reward] for reward in rewards if not math.isnan(reward))])
        self._bands, wide = bands[:1], _wide_gap(bands)
        for low, high in bands[1:]:
            if low - self._bands[-1][1] > wide:
                self._bands.append([low, high])
            else:
                self._bands[-1][1] = max(self._bands[-1][1], high)

    def is_wrong(self, reward: float) -> bool:
        """For a reward that has been seen."""
        if math.isnan(reward):
            return False
        low, high = self._bands[-1]
        return reward < low or (reward == self._bands[0][0] and high - reward > _wide_gap(self._bands))

    def is_stuck(self, answers: Sequence[TokenSequence], rewards: Sequence[float]) -> bool:
        """For one group. The sampler's log-probabilities of its answers give an estimate of their entropy."""
        entropy = -fmean(float(one.values["sampled"][one.mask].sum()) for one in answers)
        return entropy < FEW_ANSWERS and any(map(self.is_wrong, rewards))

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self._bands))

    def load(self, folder: Path) -> None:
        self._bands = json.loads((folder / _FILE).read_text())


def _wide_gap(bands: list[list[float]]) -> float:
    """The range reaches to 0, so that 0.98 and 0.99 are close even if the run has seen nothing else."""
    ends = [0.0, *(end for band in bands for end in band)]
    return WIDE_GAP * (max(ends) - min(ends))
