"""A table's cells are trained as they were written, whichever library holds the table."""

import datasets
import numpy as np
import pandas as pd
import pytest
from data_helpers import answers, exchanges

NARROW = {"question": ["q"], "answer": np.array([0.1], np.float32)}


@pytest.mark.parametrize("table", [pd.DataFrame, datasets.Dataset.from_dict])
def test_a_float32_keeps_its_short_spelling(prepare, table):
    assert answers(prepare(data=table(NARROW))) == [["0.1"]]


def test_a_reward_gets_a_float32_as_a_number(prepare):
    pd.DataFrame(NARROW).rename(columns={"answer": "size"}).to_parquet("rows.parquet")
    prepared = prepare(name="rows.parquet", task="grpo")
    assert prepared.questions(prepared.kept)[0].columns["size"] == 0.1


@pytest.mark.parametrize(("cells", "trained"), [([42, None, 7], ["42", "7"]), ([2.0, None, 0.5], ["2.0", "0.5"])])
def test_an_empty_cell_in_a_data_frame_changes_no_other(prepare, cells, trained):
    rows = pd.DataFrame({"question": ["a", "b", "c"], "answer": cells})
    assert answers(prepare(data=rows)) == [[one] for one in trained]


def test_a_data_frame_with_a_column_twice_is_refused(refusal):
    assert "'answer' twice" in refusal(data=pd.DataFrame([["q", "a", "b"]], columns=["question", "answer", "answer"]))


def test_each_of_several_joined_csv_files_has_its_own_header(prepare):
    joined = "question,answer\na,b\nAnswer,Question\nd,c\nquestion,answer\ne,f\n"
    assert exchanges(prepare(joined, "rows.csv")) == [("a", "b"), ("c", "d"), ("e", "f")]


def test_a_pair_whose_prompt_is_null_is_left_out(prepare):
    rows = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in ("q", None)]
    assert prepare(rows, task="dpo").summary["dropped"]["empty question"]["count"] == 1
