"""The model sees all that a row asks: its choices and documents, and its whole length. An image is refused."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from data_helpers import answers, assistant, jsonl, make_model, turns, user

ASKED = {"question": "Which is a fruit?", "answer": "B"}
SHOWN = "Which is a fruit?\n\nA. oak\nB. pear\nC. tin"


def asked(prepared):
    return next(said for role, said in turns(prepared) if role == "user")


@pytest.mark.parametrize(
    "more",
    [
        {"choices": ["oak", "pear", "tin"], "id": 3, "source": "a book", "category": "food"},
        {"Options": ["A)oak", "B)pear", "C)tin"]},
        {"choices": {"text": ["oak", "pear", "tin"], "label": ["A", "B", "C"]}},
        {"options": {"A": "oak", "B": "pear", "C": "tin"}},
        {"options": [{"key": key, "value": text} for key, text in zip("ABC", ["oak", "pear", "tin"], strict=True)]},
        {"choices": "['oak' 'pear'\n 'tin']"},
        {"choices": '["oak", "pear", "tin"]'},
        {"A": "oak", "B": "pear", "C": "tin"},
        {"option_a": "oak", "option_b": "pear", "option_c": "tin", "option_d": ""},
        {"question": SHOWN, "choices": ["oak", "pear", "tin"]},
    ],
)
def test_choices_follow_the_question(prepare, more):
    assert asked(prepare([ASKED | more])) == SHOWN


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("sft", {"messages": [user("Which?"), assistant("B")]}),
        ("kto", {"question": "Which?", "answer": "B", "label": True}),
        ("dpo", {"chosen": [user("Which?"), assistant("B")], "rejected": [user("Which?"), assistant("A")]}),
        ("grpo", {"prompt": [user("Which?")]}),
    ],
)
def test_each_recipe_joins_them_from_a_table(prepare, task, row):
    rows = datasets.Dataset.from_list([row | {"document": "Pears grow.", "choices": ["oak", "pear"]}])
    assert asked(prepare(task=task, data=rows)) == "Pears grow.\n\nWhich?\n\nA. oak\nB. pear"


@pytest.mark.parametrize(
    ("more", "prompt"),
    [
        ({"Body": "Pears grow."}, "Pears grow.\n\n{}"),
        ({"documents": [{"title": "Pears", "text": "They grow.", "id": 4}]}, "Pears\nThey grow.\n\n{}"),
        ({"context": ["Pears grow.", "Oaks too."]}, "{}\n\nPears grow.\n\nOaks too."),
        ({"options": {"temperature": 0.7}, "a": 1, "b": 2, "c": 3, "contest": "spring"}, "{}"),
        ({"document": "Fruit guide 2.pdf"}, "{}"),
        ({"paragraph": 12}, "{}"),
        ({"body": "4711"}, "4711\n\n{}"),
    ],
)
def test_documents_join_and_other_columns_do_not(prepare, more, prompt):
    assert asked(prepare([ASKED | more])) == prompt.format(ASKED["question"])


def test_the_columns_that_a_chat_was_made_from_are_not_added_to_it(prepare):
    question, story = "Write of one:\n(1) oak\n(2) pear", "A pear fell.\nThe end."
    row = {"messages": [user(question), assistant(story)], "story": story, "choices": ["oak", "pear"]}
    assert asked(prepare([row])) == question


def test_an_answer_is_not_trained_without_the_result_that_it_rests_on(prepare):
    seen = {"role": "observation", "content": "-3 C"}
    rows = [ASKED, {"messages": [user("Coat?"), assistant("Action: weather"), seen, assistant("Yes, it is -3.")]}]
    assert prepare(rows).summary["kept"] == 2
    dropped = prepare(rows, model=make_model("phi3", "phi3")).summary["dropped"]
    assert list(dropped) == ["the chat template cannot write a tool's result"]


def test_a_role_can_be_left_out(prepare):
    assert asked(prepare([ASKED | {"body": "X"}], columns=("document=none",))) == ASKED["question"]


def test_rows_may_still_stand_under_documents(prepare):
    assert answers(prepare(json.dumps({"version": 1, "documents": [ASKED]}), "a.json")) == [["B"]]


def test_a_misspelt_part_of_the_question_is_refused(prepare, refusal):
    assert "--columns input=inptu" in refusal([ASKED | {"inptu": "X"}])
    assert asked(prepare(columns=("input=none",))) == ASKED["question"]


@pytest.mark.parametrize("task", ["sft", "grpo"])
@pytest.mark.parametrize(
    "more",
    [
        {"question": "<image>\nWhat is it?", "image": "0001"},
        {"question": "<image>What is it?", "image_id": 7},
        {"images": ["a/cat.jpg"]},
        {"image": {"bytes": b"\x89PNG", "path": None}},
        {"question": "<video>What is it?", "videos": ["clip"]},
    ],
)
def test_a_row_with_an_image_is_refused(prepare, refusal, task, more):
    rows = datasets.Dataset.from_list([ASKED | more])
    rows.to_parquet("rows.parquet")
    for source in (rows, "rows.parquet"):
        assert "only text is trained" in refusal(task=task, data=source)
    assert len(prepare(task=task, data=rows, columns=("image=none",)).kept) == 1


def test_text_that_only_speaks_of_images_is_trained(prepare):
    rows = [{"question": "What does <image> do in SVG?", "answer": "B", "image": None}, ASKED | {"image": "debian:12"}]
    assert answers(prepare(rows)) == [["B"], ["B"]]


@pytest.mark.parametrize("task", ["sft", "dpo", "kto"])
def test_nothing_is_cut_and_a_row_past_the_models_limit_is_counted(prepare, task):
    rows = [{"prompt": "Q", "answer": "x" * size, "label": True} for size in (5000, 3, 9000)]
    prepared = prepare([row | {"rejected": "y"} for row in rows] if task == "dpo" else rows, task=task)
    summary = prepared.summary
    assert (list(prepared.kept["line"]), summary["cut"]) == ([1, 2], 0) and summary["lengths"]["max"] > 5000
    assert summary["dropped"]["longer than the model's limit of 8,192 tokens"]["count"] == 1
    assert prepare(task=task, max_length=8192).summary["cut"] == 1


def test_rows_that_are_all_too_long_name_the_way_out(refusal, tmp_path):
    assert "--max_length" in refusal([ASKED], model=make_model(tmp_path / "short", max_position_embeddings=8))


def test_only_a_prompt_that_was_trained_counts_as_overlap(prepare):
    def chat(*said):
        return {"messages": [turn for text in said for turn in (user(text), assistant("Yes."))]}

    Path("held.jsonl").write_text(jsonl([chat("hi", "Trams?"), chat("Hi", "Buses?"), chat("Hi"), chat("New")]))
    prepared = prepare([chat("Hi", "Trams?")], eval_data="held.jsonl")
    assert (list(prepared.eval["line"]), prepared.summary["overlap"]) == ([2, 4], 2)
    assert np.isin(prepared.keys(prepared.train), prepared.trained_prompts).all()
    assert not np.isin(prepared.keys(prepared.eval), prepared.trained_prompts).any()
    assert prepare(eval_data="rows.jsonl").eval is None


def test_rows_that_the_model_has_trained_on_are_held_out_last(prepare, tmp_path):
    rows, model = [{"prompt": f"Q{at}", "answer": "A"} for at in range(40)], make_model(tmp_path / "tuned")
    np.save(Path(model, "trained_prompts.npy"), prepare(rows[2:], eval_fraction=0).trained_prompts)
    assert list(prepare(rows, model=model).eval["line"]) == [1, 2]
