"""Answers, reward files and configs of the kinds that people bring to GRPO."""

import json

import pytest
import tiny

from fa2_recipes import cli, data, grpo, preview
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import metrics
from fa2_recipes.evaluation.metrics import choices, functions, maths, text
from fa2_recipes.evaluation.metrics.metric import Attempt
from fa2_recipes.rollouts import worker
from fa2_recipes.runs.rewards import RowRewards

VARIABLES = [
    (r"\boxed{0.\overline{3}}", "3"), (r"\boxed{0.\overline{3}}", "0.3"),
    ("3ab", "3"), ("The answer is 3ab.", "3"), (r"\boxed{3}", "3ab"), (r"\boxed{5c}", "5d"), ("It is 2n.", "2"),
    (r"\boxed{\pi r^2 h}", r"\pi r^2"), (r"\boxed{\frac{1}{2}bc}", "1/2"), (r"\boxed{4x+3t}", "4x+3"),
    (r"\boxed{2+3m}", "5"), (r"\boxed{2\pi rh}", r"2\pi"), ("It costs $1.5M.", "1.5"), ("It is $2k$.", "2000"),
]  # fmt: skip
EQUAL = [
    (r"\boxed{3ab}", "3ba"), (r"\boxed{3m+2}", "2+3m"), (r"\boxed{5cm}", "5"), (r"\boxed{10 m/s}", "10"),
    (r"\boxed{3\sqrt{2}\text{ cm}^2}", r"3\sqrt{2}"), (r"\boxed{3\sqrt{2} m}", r"3\sqrt{2}"), (r"\boxed{9 figs}", "9"),
    ("It costs $1.5M.", "1500000"), ("#### $40k", "40000"), (r"\boxed{1.5\text{ million}}", "1500000"),
    (r"\boxed{0.\overline{3}}", "1/3"), (r"It is $-1.1\overline{6}$.", "-7/6"), ("2/11", r".\overline{18}"),
    ("It is 3x faster.", "3"), ("1,00,000", "100000"), ("答案是-5", "-5"), ("It is \N{EN DASH}5.", "-5"),
]  # fmt: skip


@pytest.mark.parametrize("scorer", [maths.number, maths.math])
def test_a_variable_is_no_unit_and_a_unit_is_no_variable(scorer):
    assert [case for case in VARIABLES if scorer(*case) is not False] == []
    assert [case for case in EQUAL if not scorer(*case)] == []


def test_contains_reads_signs_zeros_and_apostrophes():
    assert not any(text.contains(reply, "8") for reply in ("答案是-8", "It is \N{EN DASH}8", "8.05", "8.000"))
    assert text.contains("It is $8.00.", "8") and text.contains("It is O\u2019Brien", "O'Brien")


def test_contains_reads_thousands_with_or_without_commas():
    assert text.contains("It is $1,000.00.", "1000") and text.contains("12000 cats", "12,000 cats")
    assert not any(text.contains(reply, "1000") for reply in ("21,000", "1,000,000", "1,000.5", "-1,000", "1,0000"))


def test_an_option_that_is_denied_is_not_picked():
    options = {"A": "Paris", "B": "Rome"}
    said = ("The answer is not A.", "A is wrong.", "A is wrong. So B it is.", "It isn't (B), it is A")
    assert [choices.picked(one, options) for one in said] == [None, None, "B", "A"]


def test_each_reward_folder_has_its_own_neighbours(tmp_path):
    for name, value in (("first", 1), ("second", 2)):
        (tmp_path / name / "parts").mkdir(parents=True)
        for file in ("helper.py", "late.py", "parts/one.py"):
            (tmp_path / name / file).write_text(f"VALUE = {value}")
        body = (
            "import late, parts.one\n    late.VALUE += 1\n    return [helper.VALUE * 100 + one.VALUE * 10 + late.VALUE]"
        )
        (tmp_path / name / "own.py").write_text(f"import helper\nfrom parts import one\ndef {name}(**_):\n    {body}")
    try:
        loaded = metrics.load([f"{tmp_path}/{name}/own.py:{name}" for name in ("first", "second")])
        tried = [Attempt(data.Question("line 1", [], None, {}, {}, [], [], is_chat=False), "", "")]
        scores = [[one.scores[0] for one in functions.score_all(loaded, tried)] for _ in range(2)]
    finally:
        worker.close()
    assert scores == [[112, 223], [113, 224]]
    assert all("helper.py" in one.checksums() for one in loaded)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder)
    return str(folder)


def test_a_resume_marks_edits_of_what_the_rewards_read(model, tmp_path):
    def checked(cases, **_):
        return [0] * len(cases)

    def record(rewards, earlier, **edit):
        rows = [{"prompt": word, "answer": "1", "cases": "a"} | edit for word in tiny.WORDS[:3]]
        prepared = data.prepare(grpo.Config(model=model, data=rows, eval_fraction=0), "grpo")
        return RowRewards(rewards, prepared).record(earlier, 4)

    for rewards, edit, steps in (
        (["number"], {"answer": "2"}, [5]),
        (["number"], {"cases": "b"}, []),
        ([checked], {"cases": "b"}, [5]),
    ):
        assert [one["step"] for one in record(rewards, record(rewards, {}), **edit)["reward_edits"]] == steps


@pytest.mark.parametrize("unknown", ["", "colour: red\n"])
def test_a_configs_own_refusals_come_with_the_others(tmp_path, unknown):
    (file := tmp_path / "run.yaml").write_text(f"model: m\n{unknown}temperature: 0\nmax_length: 1\nweight_decay: -1")
    with pytest.raises(InputError) as refused:
        cli.parse(grpo.Config, ["--config", str(file)])
    assert f"{3 + bool(unknown)} settings" in str(refused.value)
    assert all(words in str(refused.value) for words in ("--temperature is 0", "--max_length is 1", "weight_decay is"))


def test_preview_takes_a_training_file(model, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"ticket": "the cat", "answer": "red"}))
    keys = {"model_name_or_path": model, "dataset_name": str(tmp_path / "rows.jsonl"), "system_prompt": "blue"}
    keys |= {"dataset_prompt_column": "ticket", "warmup_ratio": 0.1, "learning_rate": 0.1, "num_generations": 4}
    (file := tmp_path / "run.yaml").write_text(json.dumps(keys | {"torch_dtype": "bfloat16", "eval_strategy": "no"}))
    cli.run(preview.main, preview.Config, ["--config", str(file), "--task", "grpo", "--json"])
    row = json.loads(capsys.readouterr().out)
    assert row["reference"] == "red" and "blue" in row["prompt"] and "the cat" in row["prompt"]
    with pytest.raises(InputError, match="learning_rate is unknown"):
        cli.parse(preview.Config, ["--model", model, "--learning_rate", "1"])
