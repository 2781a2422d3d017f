"""Rows for GRPO: a prompt in any layout, with or without a reference."""

import pytest

from fa2_recipes import data
from fa2_recipes.config import DataConfig
from fa2_recipes.errors import InputError

ASKED = [{"role": "user", "content": "the cat"}]


@pytest.fixture
def prepare(model_of):
    return lambda rows, **flags: data.prepare(DataConfig(model=model_of("llama"), data=rows, **flags), "grpo")


@pytest.mark.parametrize(
    ("row", "columns", "reference"),
    [
        ({"prompt": "the cat"}, (), ""),
        ({"prompt": "the cat", "answer": None}, (), ""),
        ({"question": "the cat", "answer": 0}, (), "0"),
        ({"prompt": ASKED, "solution": "red"}, (), "red"),
        ({"prompt": "the cat", "answer": {"legs": [4]}}, (), '{"legs": [4]}'),
        ({"messages": ASKED}, (), ""),
        ({"messages": ASKED, "answer": "red"}, (), "red"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "red"}]}, (), "red"),
        ({"task": "the cat", "truth": "red"}, ("prompt=task", "answer=truth"), "red"),
    ],
)
def test_each_layout_gives_the_prompt_of_inference(prepare, row, columns, reference):
    rows = prepare([row | {"level": 3}], columns=columns)
    (question,) = rows.questions(rows.train)
    assert rows.train[0]["prompt_ids"] == question.prompt_ids == data.prompt_ids(rows.tokenizer, ASKED)
    assert (question.reference["content"], question.columns["level"]) == (reference, 3)


def test_a_prompt_is_dropped_and_never_cut(prepare):
    rows = prepare(
        [{"prompt": "the cat"}, {"prompt": "a dog"}, {"prompt": "red " * 50}, {"prompt": " "}], max_length=40
    )
    assert rows.summary["dropped"].keys() == {"the prompt fills --max_length", "empty question"}
    assert (len(rows.train), rows.summary["cut"]) == (2, 0)


def test_rows_without_a_prompt_are_refused(prepare):
    with pytest.raises(InputError, match=r"row needs a prompt.*\n.*--columns prompt=COLUMN"):
        prepare([{"text": "the cat"}])
