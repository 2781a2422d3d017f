"""With an environment, a row is a task: it may share its prompt with the others, or have none."""

import pytest
import scripting
from episode_tools import Quiz

from fa2_recipes import data, grpo
from fa2_recipes.errors import InputError


def prepared(model, **flags):
    return data.prepare(grpo.Config(model=model, **flags), "grpo")


def test_rows_with_one_prompt_are_held_out_by_what_they_hide(model_with):
    rows = [{"id": at, "prompt": "Guess.", "secret": at % 10} for at in range(40)]
    flags = dict(data=rows, eval_fraction=0.2)
    assert prepared(model_with("smollm2"), **flags).eval is None
    tasks = prepared(model_with("smollm2"), **flags, environment="quiz.py:Quiz")
    trained, held = ({one.columns["secret"] for one in tasks.questions(side)} for side in (tasks.train, tasks.eval))
    assert (len(trained), len(held), len(trained | held)) == (8, 2, 10)


@pytest.mark.parametrize("rows", [None, [{"level": 1, "answer": "a"}], [{"prompt": [{"role": "user", "content": ""}]}]])
def test_the_environment_may_write_the_prompt(model_with, table_with, monkeypatch, rows):
    class Asking:
        def reset(self, **row):
            return "Well?"

    tasks = prepared(model_with("smollm2"), data=rows, environment="quiz.py:Quiz")
    assert not tasks.summary["sample"] and len(tasks.kept) == (len(rows) if rows else 1000)
    table, first = table_with("smollm2"), [tasks.text.at(0)]
    (episode,) = table.play(monkeypatch, [[scripting.END]], environment=Asking, rows=first)
    assert table.tokenizer.decode(episode.sequence.prompt).endswith("user\nWell?<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(InputError, match="has no prompt"):
        table.play(monkeypatch, [[scripting.END]], environment=Quiz, rows=first)
