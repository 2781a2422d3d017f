"""Packing and splitting, for any rows."""

import time

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fa2_recipes.batching.packing import Packed, packed_length
from fa2_recipes.batching.splitting import size, split
from fa2_recipes.batching.steps import row_of
from fa2_recipes.data.tokens import IGNORED

# Few kinds of token, so that rows often begin alike.
tokens = st.lists(st.sampled_from([1, 1, 1, 2]), min_size=1, max_size=14)
pairs = st.builds(lambda p, c, r: row_of({"prompt_ids": p, "chosen_ids": c, "rejected_ids": r}), tokens, tokens, tokens)
chats = st.builds(
    lambda turns: row_of(
        {
            "input_ids": [token for turn in turns for token in turn],
            "labels": [token if index % 2 else IGNORED for index, turn in enumerate(turns) for token in turn],
        }
    ),
    st.lists(tokens, min_size=2, max_size=5),
)
steps = st.lists(pairs, min_size=1, max_size=7) | st.lists(chats, min_size=1, max_size=7)


@given(steps)
def test_each_scored_token_sees_exactly_its_own_past(rows):
    packed = Packed(rows, torch.device("cpu"))
    layout, ids = packed.layout, packed.input_ids[0]
    keys = layout.gather(torch.arange(len(ids))).split(layout.key_lengths)
    pasts = [
        segment[: len(segment) - back]
        for segment, count in zip(keys, layout.query_lengths, strict=True)
        for back in reversed(range(count))
    ]
    places = packed.spread(packed.scored + 1) - 1

    sequences = [row.sequences[side] for side in range(len(rows[0].sequences)) for row in rows]
    for sequence, found in zip(sequences, places, strict=True):
        for position, place in zip(sequence.scored, found[found >= 0], strict=True):
            assert ids[pasts[place]].tolist() == sequence.ids[: position + 1].tolist()
            assert packed.position_ids[0, pasts[place]].tolist() == list(range(position + 1))
            assert packed.shift_labels[0, place] == sequence.ids[position + 1]
    assert len(ids) == packed_length(rows)


def test_a_prompt_is_computed_once():
    pair = row_of({"prompt_ids": list(range(100)), "chosen_ids": [1] * 10, "rejected_ids": [2] * 20})
    # The prompt's last token is there twice, to predict each answer. The answers' last tokens predict nothing.
    assert packed_length([pair]) == 100 + 1 + 9 + 19


@given(steps, st.integers(1, 120), st.booleans(), st.integers(1, 4))
def test_a_split_holds_each_row_once_in_equally_many_batches_that_fit(rows, capacity, packed, processes):
    shares = split(rows, capacity, packed, processes)
    batches = [batch for share in shares for batch in share if batch.weight]

    assert len(shares) == processes and len({len(share) for share in shares}) == 1
    assert sorted(id(row) for batch in batches for row in batch.rows) == sorted(map(id, rows))
    assert all(len(batch.rows) == 1 or size(batch.rows, packed) <= capacity for batch in batches)


def test_processes_get_like_numbers_of_tokens():
    rng = np.random.default_rng(0)
    texts = (rng.integers(3, 99, rng.integers(20, 900)).tolist() for _ in range(64))
    rows = [row_of({"input_ids": ids, "labels": [IGNORED, *ids[1:]]}) for ids in texts]
    loads = [sum(size(batch.rows, True) for batch in share) for share in split(rows, 2048, True, 4)]

    assert max(loads) < 1.03 * min(loads)


def test_the_rows_of_a_whole_evaluation_are_split_in_little_more_than_linear_time():
    rng = np.random.default_rng(0)
    rows = [row_of({"prompt_ids": [at], "completion_ids": [1] * rng.integers(600, 900)}) for at in range(4000)]
    began = time.process_time()
    (batches,) = split(rows, 2048, True)

    assert len(batches) < 2300 and time.process_time() - began < 10
