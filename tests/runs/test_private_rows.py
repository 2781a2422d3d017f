"""What a run writes of its rows is no more readable than they are, and holds no column that nothing can use."""

import json
import os

import pytest
import tiny

from fa2_recipes import cli, grpo, report, sft
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import kept

FUNCTIONS = """
def by_level(completions, level):
    return [float(one) for one in level]

def by_any(completions, **columns):
    return [0.0] * len(completions)
"""
BRIEF = {"max_steps": 1, "method": "lora", "max_new_tokens": 2}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def source(tmp_path):
    rows = [{"question": word, "answer": "red", "email": "ann@example.org", "level": 1} for word in tiny.WORDS[:10]]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "own.py").write_text(FUNCTIONS)
    return tmp_path / "rows.jsonl"


def modes(folder):
    names = ("run.json", "report.html", "held_out_*", "*.npy", "sampled*")
    return {path.name: path.stat().st_mode & 0o777 for name in names for path in folder.glob(name)}


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_copies_have_the_mode_of_their_source(train, source, tmp_path, mode):
    source.chmod(mode)
    run = train(sft, data=source, metric="exact_match", **BRIEF)
    assert len(found := modes(run.folder)) >= 6 and set(found.values()) == {mode}
    assert (run.folder / "adapter_model.safetensors").stat().st_mode & 0o777 == 0o644
    report.main(report.Config(run=(str(run.folder),), output=str(tmp_path / "page.html")))
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == mode
    assert all(one.columns.keys() == {"question", "answer"} for one in kept.read(run.folder)[1])


@pytest.mark.parametrize(
    ("recipe", "flag", "function", "withheld"), [(grpo, "reward", "by_level", ["email"]), (sft, "metric", "by_any", [])]
)
def test_a_column_is_kept_for_a_function_that_can_ask_for_it(train, source, recipe, flag, function, withheld):
    source.chmod(0o600)
    own = {"num_generations": 2, "max_completion_length": 2, "max_new_tokens": None} if recipe is grpo else {}
    run = train(recipe, data=source, **BRIEF | own | {flag: f"{source.parent / 'own.py'}:{function}"})
    question = kept.read(run.folder)[1][0]
    assert (question.withheld, question.columns["level"]) == (withheld, 1)
    assert set(modes(run.folder).values()) == {0o600}


@pytest.mark.parametrize("text", ["data:\n", "data: []\n"])
def test_empty_data_is_not_the_bundled_sample(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    given = ["--model", "m", "--config", str(tmp_path / "run.yaml")]
    for words in (given, ["--model", "m", "--data"]):
        with pytest.raises(InputError, match="is empty"):
            cli.parse(sft.Config, words)
    assert cli.parse(sft.Config, [*given, "--data", "rows.csv"]).data == ("rows.csv",)
