import json
import math
import shutil

import pytest
import tiny

from fa2_recipes import eval as evaluate
from fa2_recipes import records, sft
from fa2_recipes.errors import InputError
from fa2_recipes.inference import scoring


def value(result, model, figure):
    return result["models"][model][figure]["value"]


def changed_copy(run, folder, **flags):
    shutil.copytree(run, folder)
    record = records.read_run(folder)
    record["config"] |= flags
    records.write_run(folder, record)
    return folder


@pytest.mark.parametrize(
    ("task", "flags"), [("sft", {}), ("sft", {"method": "full"}), ("sft", {"train_on": "all"}), ("reward", {})], ids=str
)
def test_the_losses_are_those_that_training_measured_before_and_after(run_of, evaluated, task, flags):
    run = run_of(task, **flags)
    result, recorded = evaluated(run, answers=2, max_new_tokens=3), records.read_run(run)["results"]
    assert value(result, "base", "loss") == pytest.approx(recorded["eval_before"]["eval_loss"], abs=1e-4)
    assert value(result, "tuned", "loss") == pytest.approx(recorded["eval_after"]["eval_loss"], abs=1e-4)
    assert result["data"] == {"source": "the rows that the run held out", "rows": 6, "as_in_training": True}
    if task == "reward":
        assert value(result, "tuned", "accuracy") == pytest.approx(recorded["eval_after"]["eval_accuracy"])
        assert not result["answers"]
    else:
        assert value(result, "tuned", "perplexity") == pytest.approx(math.exp(value(result, "tuned", "loss")))
        assert [sample["prompt"].endswith("<|im_start|>assistant\n") for sample in result["answers"]] == [True, True]
        ended = [sample["tuned"]["ended"] for sample in result["answers"]]
        assert value(result, "tuned", "ends_by_itself") == sum(ended) / 2


@pytest.mark.parametrize("reference", ["base", "start"])
def test_the_dpo_margin_is_against_the_runs_own_reference(run_of, evaluated, reference):
    run = run_of("dpo", adapter=run_of("sft")) if reference == "start" else run_of("dpo", beta=0.3)
    result, recorded = evaluated(run), records.read_run(run)["results"]["eval_after"]
    assert result["reference"] == reference
    for ours, theirs in {"margin": "rewards/margins", "accuracy": "rewards/accuracies", "loss": "loss"}.items():
        assert value(result, "tuned", ours) == pytest.approx(recorded[f"eval_{theirs}"], abs=1e-4)
    assert value(result, "tuned", "log_prob_chosen") == pytest.approx(recorded["eval_logps/chosen"], abs=1e-3)


@pytest.mark.parametrize("fate", ["has changed since", "cannot be found"])
def test_no_margin_is_given_against_another_reference(run_of, command, tmp_path, fate):
    other = run_of("dpo", beta=0.3) if "changed" in fate else tmp_path / "gone"
    run = changed_copy(run_of("dpo", adapter=run_of("sft")), tmp_path / "run", adapter=str(other))
    printed = command(evaluate, run=run, answers=0, json=True)
    result = json.loads(printed.out)
    assert fate in printed.err
    assert result["reference"] is None and "margin" not in result["models"]["tuned"]


def test_changed_or_lost_data_is_said(run_of, command, tmp_path):
    run = changed_copy(run_of("sft"), tmp_path / "run", data=[str(tmp_path / "rows.jsonl")], own_flag=1)
    with pytest.raises(InputError, match=r"own data cannot be read(.|\n)*--data"):
        command(evaluate, run=run)
    tiny.save_rows(tmp_path / "rows.jsonl", "sft", seed=1)
    printed = command(evaluate, run=run, answers=0, json=True)
    assert "The data has changed" in printed.err
    assert json.loads(printed.out)["data"]["as_in_training"] is False


def test_relative_paths_are_found_from_another_working_folder(model_of, evaluated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_rows("rows.jsonl", "sft")
    flags = dict(model=model_of("llama"), precision="fp32", max_steps=1, eval_fraction=0.25)
    tiny.run(sft, data="rows.jsonl", output_dir="runs/one", **flags)
    monkeypatch.chdir(tmp_path / "runs")
    assert evaluated("one")["data"]["as_in_training"]


def test_other_data_is_scored_whole_and_its_text_stays_text(run_of, command, tmp_path):
    rows = [{"ticket": f"\x1b[31m[bold]cat {n}[/bold]", "reply": "red"} for n in range(5)]
    (tmp_path / "other.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = dict(data=tmp_path / "other.jsonl", columns=["prompt=ticket", "answer=reply"], max_new_tokens=3)
    shown = command(evaluate, run=run_of("sft"), **flags).out
    assert "Rows scored: 5." in shown and "perplexity" in shown
    assert "\\x1b[31m[bold]cat 0[/bold]" in shown and "\x1b" not in shown


def test_a_run_that_held_nothing_out_needs_data(run_of, command, tmp_path):
    run = shutil.copytree(run_of("sft"), tmp_path / "run")
    record = records.read_run(run)
    records.write_run(run, record | {"data": record["data"] | {"eval": 0}})
    with pytest.raises(InputError, match="held out no rows"):
        command(evaluate, run=run)


def test_the_intervals_are_wilsons_and_students():
    assert scoring.share([True] * 8 + [False] * 2) == pytest.approx(
        {"value": 0.8, "low": 0.4902, "high": 0.9433}, abs=1e-4
    )
    assert scoring.share([True] * 4)["low"] == pytest.approx(0.5101, abs=1e-4)
    assert scoring.mean([1, 2, 3])["high"] == pytest.approx(2 + 4.303 / 3**0.5)
    assert scoring.mean([-1, 1] * 3)["high"] == pytest.approx(2.571 / 5**0.5, rel=2e-3)
    assert scoring.mean([7]) == {"value": 7}
