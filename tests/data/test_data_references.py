"""Which cell is the reference of a prompt, in the layouts of public RL data."""

import json
from pathlib import Path

import datasets
import pytest
from data_helpers import assistant, jsonl, user

from fa2_recipes import preview

VERL = {"prompt": [user("Q")], "reward_model": {"style": "rule", "ground_truth": "42"}, "extra_info": {"index": 0}}


def question(prepared):
    return prepared.text.of(prepared.kept[0])


@pytest.mark.parametrize(
    "row",
    [
        VERL,
        VERL | {"solution": "6 times 7", "answer": "wrong"},
        {"problem": "Q", "solution": "42, for each of 4", "final_answer": "42"},
        {"problem": "Q", "solution": "6 times 7", "answer": 42},
        {"messages": [user("Q"), assistant("6 times 7")], "Ground Truth": "42"},
        {"question": "Q", "reference": "42", "reward_model": "a name"},
    ],
)
def test_the_bare_answer_wins(prepare, row):
    datasets.Dataset.from_list([row]).to_parquet("rows.parquet")
    for prepared in (prepare([row], task="grpo"), prepare(name="rows.parquet", task="grpo")):
        assert (question(prepared).reference["content"], question(prepared).columns) == ("42", row)


def test_a_named_column_wins_over_all(prepare):
    prepared = prepare([VERL | {"solution": "worked"}], task="grpo", columns=("answer=solution",))
    assert question(prepared).reference["content"] == "worked"


@pytest.mark.parametrize(
    ("more", "accepted"),
    [
        ({"answer": ["oxygen", 8]}, ["oxygen", "8"]),
        ({"answer": '["oxygen", "O2"]'}, ["oxygen", "O2"]),
        ({"answers": {"text": ["oxygen"], "answer_start": [3]}}, ["oxygen"]),
        ({"reward_model": {"ground_truth": {"target": ["oxygen", "O2"]}}}, ["oxygen", "O2"]),
        ({"answer": "[1, 2]"}, []),
        ({"answer": [{"gas": 1}]}, []),
    ],
)
def test_a_list_of_references_stays_a_list(prepare, more, accepted):
    assert question(prepare([{"question": "Q"} | more], task="grpo")).accepted == accepted


def test_the_text_of_a_prompt_needs_its_file_no_more(prepare):
    Path("held.jsonl").write_text(jsonl([{"prompt": "H", "answer": "held"}]))
    rows = [{"prompt": f"Q{at}", "answer": f"<think>So.</think>{at}" * (at != 1)} for at in range(3)]
    prepared = prepare(rows, task="grpo", eval_data="held.jsonl")
    Path("rows.jsonl").unlink()
    assert prepared.text.of(prepared.eval[0]).where == "held.jsonl line 1"
    whole = prepared.questions(prepared.train)
    light = [prepared.text.at(index, tokenized=False) for index in range(3)]
    assert [one.prompt_ids for one in whole] == list(prepared.train["prompt_ids"])
    assert [(one.where, one.reference) for one in whole] == [(one.where, one.reference) for one in light]


def test_preview_gives_the_reference(chatml_folder, capsys):
    preview.main(preview.Config(model=chatml_folder, data=[VERL], task="grpo", json=True))
    assert json.loads(capsys.readouterr().out)["reference"] == "42"
