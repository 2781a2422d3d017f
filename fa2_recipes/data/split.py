"""Chooses the held-out rows, keeping rows that ask the same, or that share an image, on one side."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DEFAULT_FRACTION = 0.05
DEFAULT_MOST = 500
_NONE = slice(0)


def held_out(questions: np.ndarray, fraction: float | None, seed: int, known: np.ndarray | slice = _NONE) -> np.ndarray:
    """A mask over the rows. It depends on their questions and the seed, not on their order.

    `known` marks the rows that the model was trained on before this run. They are taken last.
    """
    total = len(questions)
    if fraction is None:
        room = min(int(total * DEFAULT_FRACTION), DEFAULT_MOST)
    else:
        room = min(max(round(total * fraction), 1), total - 1) if fraction else 0
    keys, members, sizes = np.unique(questions, return_inverse=True, return_counts=True)
    taken = np.zeros(len(keys), bool)
    for group in np.lexsort((scramble(keys, seed), np.isin(keys, questions[known]))):
        if room == 0:
            break
        if sizes[group] <= room:
            taken[group] = True
            room -= sizes[group]
    return taken[members]


def groups(table: pa.Table) -> np.ndarray:
    """Each row's question. Rows that share an image, also by way of other rows, get one and the same."""
    questions = table["question"].to_numpy()
    counts = pc.list_value_length(table["images"]).to_numpy()
    if counts.max(initial=0) < 2:
        return questions
    parents: dict[int, int] = {}

    def root(key: int) -> int:
        while key in parents:
            parents[key] = parents.get(parents[key], parents[key])
            key = parents[key]
        return key

    for question, image in zip(np.repeat(questions, counts).tolist(), images(table).tolist(), strict=True):
        low, high = sorted((root(question), root(image)))
        if low != high:
            parents[high] = low
    return np.array([root(question) for question in questions.tolist()], np.uint64)


def images(table: pa.Table) -> np.ndarray:
    """The hashes of the images of all rows, in order."""
    return pc.list_flatten(table["images"]).to_numpy()


def shows_only(table: pa.Table, known: np.ndarray) -> np.ndarray:
    """A mask of the rows that have images, all of which are `known`."""
    counts = pc.list_value_length(table["images"]).to_numpy()
    rows = np.repeat(np.arange(len(table)), counts)
    return (counts > 0) & (np.bincount(rows[~np.isin(images(table), known)], minlength=len(table)) == 0)


def scramble(keys: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64. NumPy's generators may change between versions, and a resumed run must hold out the same rows."""
    mixed = keys + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def select(table: pa.Table, mask: np.ndarray) -> pa.Table:
    """The rows under `mask`, as slices that stay on disk."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return pa.concat_tables([table.slice(start, stop - start) for start, stop in edges] or [table.slice(0, 0)])
