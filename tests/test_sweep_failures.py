"""A bad value is refused before any trial of a sweep trains, and a trial that fails later stops no other."""

import json

import pytest
import test_sweep
from test_sweep import counting

from fa2_recipes import distill, dpo, grpo, sft
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.sweeping import trials
from fa2_recipes.sweeping.standings import Criterion, Standings
from fa2_recipes.training.loop import StepLoop

swept = test_sweep.swept
METRIC = """from pathlib import Path
def size(replies, **_):
    calls = Path(__file__).with_name("calls")
    calls.write_text(calls.read_text() + "x")
    assert len(calls.read_text()) != 3
    return list(map(len, replies))
"""


@pytest.mark.parametrize(
    ("recipe", "tried", "flags", "cause"),
    [
        (sft, "lora_target_modules=q_proj,k_prj", {}, "k_prj cannot run.*matches no such module"),
        (sft, "lr_scheduler_type=linear,cosin", {}, "cosin cannot run"),
        (sft, "max_length=128,2", {}, "max_length=2 cannot run"),
        (sft, "method=lora,full", {"lora_r": 4}, "full cannot run.*--lora_r cannot take effect"),
        (dpo, "label_smoothing=0,0.1", {}, "0.1 cannot run.*does not use --label_smoothing"),
        (grpo, "max_completion_length=4,9999", {"reward": "contains", "batch_size": 8}, "9999 cannot run.*positions"),
        (grpo, "lora_r=2,4", {"reward": "contains", "batch_size": 8, "eval_strategy": "no"}, "no trial gets a"),
        (distill, "teacher_load_in_4bit=true,false", {"metric": "contains", "data": None}, "false.*nothing to learn"),
    ],
)
def test_a_bad_last_value_is_refused_before_any_training(swept, model_of, tmp_path, recipe, tried, flags, cause):
    own = {"teacher": model_of("llama"), "method": "lora", "max_completion_length": 4} if recipe is distill else {}
    with pytest.raises(InputError, match=cause):
        swept(recipe, tried, **flags, **own)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_the_others_go_on_after_a_failure_and_an_edited_metric_mixes_no_scores(swept, tmp_path, monkeypatch):
    (tmp_path / "calls").touch()
    (code := tmp_path / "metric.py").write_text(METRIC)
    flags = dict(metric=f"{code}:size", max_new_tokens=2, max_steps=1, method="lora")

    def record():
        return json.loads((tmp_path / "sweep" / "sweep.json").read_text())

    with pytest.raises(GuardError, match=r"These trials failed:\n  lora_r=4: .*AssertionError"):
        swept(sft, "lora_r=2,4,8", **flags)
    assert [one["status"] for one in record()["trials"].values()] == ["finished", "failed", "finished"]
    assert len(record()["ranking"]) == 2

    steps = counting(monkeypatch, StepLoop, "training_step")
    assert len(swept(sft, "lora_r=2,4,8", **flags)[1]["ranking"]) == 3 and len(steps) == 1

    code.write_text(METRIC.replace("list(map(len, replies))", "[-len(text) for text in replies]"))
    with pytest.raises(GuardError, match="The code behind size has changed"):
        swept(sft, "lora_r=2,4,8,16", **flags)
    assert [one["trial"] for one in record()["ranking"]] == ["lora_r=16"] and len(steps) == 2
    assert "outdated" in (tmp_path / "sweep" / "report.html").read_text()


def test_trials_that_tie_point_in_no_direction():
    grid = trials.parse(["sft", "--model", "m", "--try", "lora_r=4,8,16"])
    scores = {trial: {"0": 0.0, "1": 0.0} for trial in grid.trials}
    (remark,) = Standings(grid, Criterion("number", is_greatest=True), scores, {}).remarks()
    assert "is not clearly better" in remark
