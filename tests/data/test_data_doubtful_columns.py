"""A column that may judge the answer or belong to the question is used or asked about, whatever it is called."""

import datasets
import pytest
from data_helpers import answers, assistant, turns, user

from fa2_recipes import data
from fa2_recipes.config import DataConfig
from fa2_recipes.stored import migration

ASKED = {"question": "Which is a fruit?", "answer": "B"}
THUMB_DOWN, THUMB_UP = "\N{THUMBS DOWN SIGN}", "\N{THUMBS UP SIGN}"


def rated(column, *values):
    return [{"prompt": f"Q{at}", "completion": f"A{at}", column: value} for at, value in enumerate(values)]


def asked(prepared):
    return next(said for role, said in turns(prepared) if role == "user")


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("rating", "thumbs_up", "thumbs_down"),
        ("User Feedback", THUMB_UP, THUMB_DOWN),
        ("quality", "fine", "bad"),
        ("label", THUMB_UP + "\ufe0f", THUMB_DOWN + "\U0001f3fd"),
        ("thumbs_down", False, True),
    ],
)
def test_a_bad_answer_is_left_out(prepare, column, good, bad):
    assert answers(prepare(data=datasets.Dataset.from_list(rated(column, good, bad)))) == [["A0"]]


def test_kto_reads_a_thumb_with_a_skin_tone(prepare):
    rows = rated("label", THUMB_UP + "\U0001f3fd", THUMB_DOWN + "\ufe0f", "+1")
    assert list(prepare(rows, task="kto").kept["label"]) == [True, False, True]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("label", "+1", "-1"), ("is_correct", True, False), ("feedback", "like", "dislike"), ("vote", 1, 0)],
)
def test_a_value_that_may_be_a_verdict_is_asked_about(prepare, refusal, column, good, bad):
    assert f"--good_if {column}=" in refusal(rated(column, good, bad))
    assert answers(prepare(good_if=(f"{column}={good}",))) == [["A0"]]


@pytest.mark.parametrize(
    "rows",
    [
        rated("rating", 0, 1, 5),
        rated("label", "positive", "negative", "neutral"),
        rated("labels", [0, 1], [1]),
        [{"prompt": "Mood?", "completion": f"It is {word}.", "label": word} for word in ("positive", "negative")],
        [{"prompt": "Is it so?", "completion": word, "correct": word} for word in ("yes", "no")],
    ],
)
def test_classes_are_no_verdicts(prepare, rows):
    assert len(prepare(rows).kept) == len(rows)


@pytest.mark.parametrize("task", ["sft", "grpo"])
@pytest.mark.parametrize("column", ["text", "retrieved_context", "Email Body"])
def test_a_text_that_the_question_may_need_is_asked_about(prepare, refusal, task, column):
    rows = datasets.Dataset.from_list([ASKED | {column: "Pears grow."}])
    assert f"document={column}" in refusal(task=task, data=rows)
    assert asked(prepare(task=task, data=rows, columns=(f"document={column}",))) == "Pears grow.\n\nWhich is a fruit?"
    assert asked(prepare(task=task, data=rows, columns=("document=none",))) == "Which is a fruit?"


def test_choices_under_another_name_are_asked_about(refusal):
    assert "--columns choices=possible_answers" in refusal([ASKED | {"possible_answers": ["oak", "pear"]}])


def test_a_copy_of_the_row_and_a_name_are_not_asked_about(prepare):
    more = {"text": "### Which is a fruit?\n### B", "has_context": "true", "doc": "Fruit guide.pdf", "num_choices": 2}
    assert asked(prepare([ASKED | more])) == "Which is a fruit?"


@pytest.mark.parametrize("given", ["", "oak, pear", "oak,\n\npear "])
def test_alpacas_text_repeats_its_row(prepare, given):
    text = f"Do the task.\n\n### Instruction:\nName the fruit.\n\n### Input:\n{given}\n\n### Response:\npear"
    row = {"instruction": "Name the fruit.", "input": given, "output": "pear"}
    assert asked(prepare([row | {"text": text}])) == asked(prepare([row]))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("a b c d", "A B C D"),
        ("answerA answerB answerC", "A B C"),
        ("ending0 ending1", "0 1"),
        ("option_10 option_2 option_1", "10 2 1"),
    ],
)
def test_no_column_of_choices_is_lost(prepare, names, labels):
    shown = asked(prepare([ASKED | {name: f"of {name}" for name in names.split()}])).split("\n")[2:]
    lines = [f"{label}. of {name}" for label, name in zip(labels.split(), names.split(), strict=True)]
    assert shown == (lines[::-1] if "10" in labels else lines)


def test_the_fix_fits_a_column_of_plain_text(refusal):
    assert "--columns prompt=COLUMN" in refusal([{"dialogue": "Ann: Hi\nBo: Hello", "summary": "Greetings."}])
    assert "Did you mean" not in refusal([{"title": "Late", "body": "Where is it?", "answer": "Soon."}])


def test_the_data_of_an_earlier_release_is_read_again_as_it_was_trained(chatml_folder):
    rows = [ASKED | {"document": "Pears grow.", "text": "Oaks too.", "label": 0}]
    read = {"layout": "questions and answers (prompt=question, answer)"}
    read["sources"] = [{"unused_columns": ["document", "text", "label", "question"]}]
    config = DataConfig(model=chatml_folder, data=rows)
    config.ignored_columns = migration.ignored_columns({"format_version": 1, "data": read})
    assert asked(data.prepare(config, "sft")) == "Which is a fruit?"


def test_a_rating_on_a_message_judges_that_answer(prepare, refusal):
    def chat(**more):
        return [{"messages": [user("Q"), assistant("First", **more), user("R"), assistant("Second")]}]

    assert answers(prepare(chat(rating="thumbs_down"))) == [["Second"]]
    assert answers(prepare(chat(rating=4))) == [["First", "Second"]]
    assert "--good_if is_correct=" in refusal(chat(is_correct=False))
