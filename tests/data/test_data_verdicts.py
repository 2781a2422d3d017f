"""Classes are read by name, and an answer that is labelled bad is neither trained nor a reference."""

import datasets
import pytest
from data_helpers import answers


def labelled(*labels, column="label"):
    return [{"prompt": f"Q{at}", "completion": f"A{at}", column: label} for at, label in enumerate(labels)]


def classed(rows, column, names):
    return datasets.Dataset.from_list(rows).cast_column(column, datasets.ClassLabel(names=names))


def lines(prepared):
    return list(prepared.kept["line"])


@pytest.mark.parametrize("name", ["rows.parquet", "saved", None])
def test_a_class_is_its_name_and_no_class_is_left_out(prepare, name):
    rows = classed(labelled(0, 1, -1, 0), "label", ["good", "bad"])
    if name:
        (rows.to_parquet if name == "rows.parquet" else rows.save_to_disk)(name)
    source = {"data": name or rows}
    assert list(prepare(task="kto", **source).kept["label"]) == [True, False, True]
    assert answers(prepare(columns=("answer=label",), **source)) == [["good"], ["bad"], ["good"]]
    assert answers(prepare(**source)) == [["A0"], ["A3"]]


def test_a_class_is_a_name_as_the_reference_and_a_number_for_a_function(prepare):
    rows = classed([{"question": "Q", "answer": 1}, {"question": "R", "answer": -1}], "answer", ["tram", "bus"])
    prepared = prepare(task="grpo", data=rows)
    (question,) = prepared.questions(prepared.kept)
    assert (question.reference["content"], question.columns["answer"]) == ("bus", 1)


def test_kto_takes_other_class_names_once_it_is_told_the_good_one(prepare, refusal):
    rows = classed(labelled(0, 1), "label", ["accept", "reject"])
    assert "--good_if label=VALUE" in refusal(task="kto", data=rows)
    assert list(prepare(task="kto", data=rows, good_if=("label=accept",)).kept["label"]) == [True, False]


@pytest.mark.parametrize("task", ["sft", "grpo"])
@pytest.mark.parametrize("column", ["label", "Feedback", "thumbs"])
def test_every_word_for_bad_leaves_the_row_out(prepare, task, column):
    bad = [False, "no", "Bad", "down", "thumbs_down", "undesirable", "\N{THUMBS DOWN SIGN}"]
    prepared = prepare(labelled("good", *bad, None, column=column), task=task, allow_most_dropped=True)
    assert lines(prepared) == [1, 9]


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_0_and_1_mean_what_the_flag_says(prepare, refusal, task):
    assert "line 2: 'label' is 0" in (message := refusal(labelled(1, 0), task=task)) and "--good_if label=1" in message
    found = [lines(prepare(task=task, good_if=(f"label={value}",))) for value in ("1", "0", "any")]
    assert found == [[1], [2], [1, 2]]


def test_other_labels_that_could_mean_either_are_refused(refusal):
    assert "--good_if" in refusal(labelled(1, -1))
    assert "--good_if" in refusal([{"question": "Is it so?", "answer": word, "label": word} for word in ("yes", "no")])


def test_a_column_of_several_classes_is_no_verdict(prepare):
    assert lines(prepare(labelled(0, 1, 2))) == [1, 2, 3]


def test_a_rule_that_no_row_meets_is_refused(refusal):
    assert "No answer is marked with --good_if lable=1" in refusal(labelled(2, 3), good_if=("lable=1",))


def test_a_label_does_not_judge_the_ground_truth_or_a_bare_prompt(prepare):
    rows = [{"prompt": "Q", "response": "7", "ground_truth": "8", "label": "bad"}, {"prompt": "R", "label": "no"}]
    assert lines(prepare(rows, task="grpo")) == [1, 2]
