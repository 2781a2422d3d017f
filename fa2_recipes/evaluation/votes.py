"""Sums up several sampled answers to one row: their mean score, pass@k, and the score of their majority."""

import math
from collections.abc import Sequence
from statistics import fmean

from fa2_recipes.evaluation.metrics import final_answer
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric, Scores


def names(metric: str, count: int) -> list[str]:
    """The figures of a metric for `count` answers to each row."""
    more = [*(f"{metric}_pass@{k}" for k in _sizes(count)), f"{metric}_majority"]
    return [metric, *more] if count > 1 else [metric]


def summed_up(metric: Metric, attempts: Sequence[Attempt], scores: Scores) -> dict[str, float | None]:
    """One row's value for each of `names`. Answers without a score do not count."""
    given = [(attempt, score) for attempt, score in zip(attempts, scores, strict=True) if score is not None]
    values: Scores = [None] * len(names(metric.name, len(scores)))
    if own := [score for _, score in given]:
        values = [fmean(own), *(pass_at(min(k, len(own)), own) for k in _sizes(len(scores))), _majority(metric, given)]
    return dict(zip(names(metric.name, len(scores)), values, strict=True))


def pass_at(k: int, scores: Sequence[float]) -> float:
    """The best score among k of the answers, averaged over all ways to pick k.

    For n scores of which c are 1 and the others 0, that is the unbiased estimate 1 - C(n - c, k) / C(n, k).
    """
    ways = math.comb(len(scores), k)
    if set(scores) <= {0, 1}:
        return 1 - math.comb(scores.count(0), k) / ways
    return sum(score * (math.comb(lower, k - 1) / ways) for lower, score in enumerate(sorted(scores)))


def _sizes(count: int) -> list[int]:
    """2, 4, 8 and so on, and `count` itself."""
    return sorted({*(2**power for power in range(1, count.bit_length())), count} - {1})


def _majority(metric: Metric, given: Sequence[tuple[Attempt, float]]) -> float:
    """The score of the result that most answers give. The reference has no say in which that is.

    An answer that gives no result does not vote. A tie counts as the mean of the tied results, as if drawn by lot.
    """
    agree = metric.agree or _same_text
    groups: list[tuple[Attempt, list[float]]] = []
    for one, score in given:
        same = (own for first, own in groups if first.reply == one.reply or (agree(one, first) and agree(first, one)))
        if (group := next(same, None)) is not None:
            group.append(score)
        elif one.reply.strip() and agree(one, one) is not None:
            groups.append((one, [score]))
    if not groups:
        return fmean(score for _, score in given)
    most = max(len(scores) for _, scores in groups)
    return fmean(fmean(scores) for _, scores in groups if len(scores) == most)


def _same_text(one: Attempt, other: Attempt) -> bool:
    first, second = ((final_answer.marked(each.reply) or each.reply).strip() for each in (one, other))
    return first == second
