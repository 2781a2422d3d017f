"""A packed micro-batch as a recurrent layer reads it: a tree, which branches where sequences stop being alike."""

import itertools

import numpy as np

from fa2_recipes.attention.layout import Layout


class Tree:
    """The tokens are cut into segments. Each starts from the final state of its parent, which lies before it."""

    def __init__(self, layout: Layout, longest: int | None = None) -> None:
        """A segment of more than `longest` tokens is cut into a chain."""
        starts, continued = np.cumsum([0, *layout.query_lengths]), np.array(layout.continued)
        self.previous = np.arange(-1, starts[-1] - 1)
        """For each token, the one before it in its sequence, or -1."""
        self.previous[starts[:-1]] = continued
        cuts = np.union1d(starts, continued + 1)
        if longest:
            cuts = np.concatenate([*(np.arange(*ends, longest) for ends in itertools.pairwise(cuts)), cuts[-1:]])
        self.offsets, self.lengths = cuts, np.diff(cuts)
        self.parents = np.searchsorted(cuts, self.previous[cuts[:-1]], side="right") - 1
        """-1 for a segment that begins a sequence."""
        self.depths = np.zeros_like(self.parents)
        for segment, parent in enumerate(self.parents):
            self.depths[segment] = self.depths[parent] + 1 if parent >= 0 else 0

    def windows(self, width: int) -> np.ndarray:
        """`[tokens, width]`: each token, and then those before it in its sequence. -1 is before the beginning."""
        previous, columns = np.append(self.previous, -1), [np.arange(len(self.previous))]
        for _ in range(width - 1):
            columns.append(previous[columns[-1]])
        return np.stack(columns, axis=1)
