"""Rows that are given in Python read as their file does, and never as other rows from the cache."""

from pathlib import Path

import pandas as pd
import pytest
from data_helpers import answers, assistant, user
from datasets import Dataset, DatasetDict

ROWS = [
    {"messages": [user("Q"), assistant("A", weight=0), user("Again"), assistant("B")], "label": True},
    {"messages": [user("Q"), assistant("C")], "label": False},
    {"prompt": "Code?", "answer": "007"},
]


def filled(rows):
    return [dict.fromkeys(key for row in rows for key in row) | row for row in rows]


FORMS = {
    "list": list,
    "DataFrame": pd.DataFrame,
    "Dataset": lambda rows: Dataset.from_list(filled(rows)),
    "Dataset for NumPy": lambda rows: Dataset.from_list(filled(rows)).with_format("numpy"),
    "DataFrame of arrays": lambda rows: Dataset.from_list(filled(rows)).to_pandas(),
    "DatasetDict": lambda rows: DatasetDict(train=Dataset.from_list(filled(rows))),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_in_memory_give_the_files_tokens_and_have_their_own_cache_entry(prepare, form):
    expected = prepare(ROWS)
    assert answers(expected) == [["B"], ["007"]]
    assert prepare(data=FORMS[form](ROWS)).fingerprint == expected.fingerprint
    assert answers(prepare(data=FORMS[form]([*ROWS[:2], ROWS[2] | {"answer": "008"}]))) == [["B"], ["008"]]


def test_views_of_one_data_set_differ(prepare):
    Dataset.from_dict({"prompt": ["Q"] * 3, "answer": list("ABC")}).save_to_disk("rows")
    rows = Dataset.load_from_disk("rows")
    assert [answers(prepare(data=rows.select(at))) for at in ([0, 1], [1, 2], [2, 0])] == [
        [[one] for one in both] for both in ("AB", "BC", "CA")
    ]
    lower = rows.with_transform(lambda batch: batch | {"answer": [one.lower() for one in batch["answer"]]})
    assert answers(prepare(data=lower)) == [["a"], ["b"], ["c"]]


def test_a_frame_that_is_changed_in_place_is_read_again(prepare):
    frame = pd.DataFrame({"prompt": ["Q", "R"], "answer": [1, 2]})
    assert answers(prepare(data=frame)) == [["1"], ["2"]]
    frame.loc[1, "answer"] = 3
    assert answers(prepare(data=frame)) == [["1"], ["3"]]


def test_paths_and_rows_mix_and_a_bad_row_is_placed(prepare, refusal):
    prepare(ROWS[2:])
    prepared = prepare(data=[Path("rows.jsonl"), ROWS[:1]], eval_data=[{"prompt": "New", "answer": "C"}])
    assert (answers(prepared), len(prepared.eval)) == ([["007"], ["B"]], 1)
    assert "<list of 2 rows> row 2: " in refusal(data=[ROWS[2], {"prompt": "Q"}])
    assert "list(stream)" in refusal(data=iter(ROWS))
    assert "is empty" in refusal(data=pd.DataFrame())
