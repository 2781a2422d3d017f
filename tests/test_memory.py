"""What the memory plan counts on, and says, is what a run's micro-batches meet."""

import pytest
from datasets import Dataset

from fa2_recipes.batching.rows import Steps
from fa2_recipes.batching.splitting import size, split
from fa2_recipes.execution import memory
from fa2_recipes.execution.footprint import Footprint


def rows_of_length(length, count):
    """Rows that share no beginning."""
    ids = [[first] * length for first in range(count)]
    return Dataset.from_dict({"input_ids": ids, "labels": ids, "length": [length] * count})


def met(dataset, batch_size, capacity, packed, processes=1):
    """The tokens in each micro-batch of the first step."""
    shares = split(next(iter(Steps(dataset, batch_size)))["rows"], capacity, packed, processes)
    return {size(batch.rows, packed) for share in shares for batch in share}


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("length", "batch_size", "processes"),
    [(100, 16, 1), (100, 32, 2), (600, 8, 1), (3000, 4, 1), (3000, 1, 1), (600, 2, 4), (100, 64, 8)],
)
def test_the_typical_micro_batch_is_made_of_whole_rows(length, batch_size, processes, packed):
    dataset = rows_of_length(length, 2 * batch_size)
    workload = memory.Workload([dataset], batch_size, processes, packed)
    for capacity in (64, 256, 896, 16384):
        assert met(dataset, batch_size, capacity, packed, processes) == {workload.typical(capacity)}


def test_a_plan_for_long_rows_tells_what_they_recompute():
    sizes = dict(weights=0, state=0, scratch=0, cacheable=0, boundary=0, working=0, head=0)
    footprint = Footprint(layers=10, kept=1000, layer_weights=10**9, **sizes)
    workload = memory.Workload([rows_of_length(20_001, 2)], batch_size=1, processes=1, packed=True)
    # A layer keeps 20 MB of such a row, so three fit.
    plan = memory.choose(footprint, workload, budget=70 * 10**6)
    assert plan.describe(workload).endswith("or one longer row, 7 of 10 layers recomputed")
    assert plan.highest(workload) == 60 * 10**6
