"""Rewards for the tiny models, whose answers are noise."""


def letters(completions, **_):
    """The share of an answer that is lower-case letters."""
    return [sum(map(str.islower, text)) / max(len(text), 1) for text in completions]


def even(completion_ids, level, **_):
    """Applies to the rows of one level only."""
    return [float(ids[0] % 2) if one else None for ids, one in zip(completion_ids, level, strict=True)]


def same(completions, **_):
    return [0.1] * len(completions)


def choosy(completion_ids, level, **_):
    """Leaves out some answers of each group, and all those to the rows of one level."""
    return [sum(ids) % 7 if one and len(ids) % 3 else None for ids, one in zip(completion_ids, level, strict=True)]


def on_even_rows(level, **_):
    """Ranks a group of four by their places. The groups of the other level tie."""
    return [0 if one else at % 4 for at, one in enumerate(level)]
