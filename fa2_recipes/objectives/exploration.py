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
_FILE = "best_reward.json"


class Exploration:
    """An answer counts as wrong if the run has seen a higher reward."""

    def __init__(self) -> None:
        self._best = -math.inf

    def see(self, rewards: Sequence[float]) -> None:
        self._best = max([self._best, *(reward for reward in rewards if not math.isnan(reward))])

    def is_stuck(self, answers: Sequence[TokenSequence], rewards: Sequence[float]) -> bool:
        """For one group. The sampler's log-probabilities of its answers give an estimate of their entropy."""
        entropy = -fmean(float(one.values["sampled"][one.mask].sum()) for one in answers)
        return entropy < FEW_ANSWERS and any(reward < self._best for reward in rewards)

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self._best))

    def load(self, folder: Path) -> None:
        self._best = json.loads((folder / _FILE).read_text())
