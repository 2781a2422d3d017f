"""--metric in training, the best step and early stopping."""

import json
import os
import shutil
import signal

import pytest
import tiny
import torch
from jobs import launch, needs_deepspeed, seen_by

from fa2_recipes import data, dpo, reward, sft
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.objectives import rollouts
from fa2_recipes.reporting import history, page, scores
from fa2_recipes.stored import records

# Gives the next value of a list at each evaluation, and may stop the run there.
SCRIPTED = """
import json, os, pathlib, signal

def scripted(completions):
    path = pathlib.Path(__file__).with_name("values.json")
    value, *rest = json.loads(path.read_text())
    path.write_text(json.dumps(rest))
    if isinstance(value, list):
        os.kill(os.getpid(), signal.SIGTERM)
        (value,) = value
    return [1 / 0 if value == "fail" else value] * len(completions)
"""
VALUES = [0.9, 0.2, 0.6, 0.4, 0.6, 0.3, 0.7]


@pytest.fixture
def scripted(train, tmp_path):
    """Trains for 6 steps with an evaluation before the first and after each, which score `values`."""
    (tmp_path / "metric.py").write_text(SCRIPTED)

    def run(values, name="run", **changes):
        (tmp_path / "values.json").write_text(json.dumps(values))
        flags = dict(metric=f"{tmp_path}/metric.py:scripted", max_new_tokens=2, max_steps=6, eval_steps=1)
        return train(sft, name, **flags | dict(lr_scheduler_type="constant", method="lora") | changes)

    return run


def same_weights(one, other):
    return tiny.distance(one.weights, other.weights) == 0


def test_the_report_shows_the_scores_and_samples_of_training(routed):
    run, html = tiny.Finished(routed), (routed / "report.html").read_text()
    assert len(run.series("eval_exact_match")) == 5 and run.series("eval_exact_match")[-1] > 0.8
    assert all(words in html for words in ("Held-out exact_match <", "Got better", "What base answered", "step 18"))
    assert html.count("During training") == 3 and "Held-out exact_match" in (routed / "README.md").read_text()
    assert all((routed / name).exists() for name in run.record["files"])


@pytest.mark.parametrize("damage", ['{"step": 24, "models": []}', '{"step": 1, "samples": [1]}', "\x00{"])
def test_damaged_scores_cannot_break_the_report(routed, tmp_path, damage):
    run = shutil.copytree(routed, tmp_path / "run")
    for name in (scores.SCORES, scores.ANSWERS):
        (run / name).write_text(damage)
    html = page.render(history.read_all([run]))
    assert "Held-out exact_match" in html and "Got better" not in html


def test_answers_stay_text_in_the_report(routed, tmp_path):
    run = shutil.copytree(routed, tmp_path / "run")
    for name in (scores.SCORES, scores.ANSWERS):
        (run / name).write_text((run / name).read_text().replace('"blue"', '"<img src=x>"'))
    html = page.render(history.read_all([run]))
    assert "&lt;img src=x&gt;" in html and "<img" not in html


def test_long_labels_are_numbered_in_the_confusion_table(routed):
    found = scores.comparison(history.read_all([routed])[0])
    found.confusion["base"].labels = [f"{'a long label ' * 20}{end}" for end in "xyz"]
    table = found.tables()[1]
    assert table.header == ["reference", "(1)", "(2)", "(3)", "(other)"]
    assert [(row[0][:3], row[0][-1]) for row in table.rows] == [("(1)", "x"), ("(2)", "y"), ("(3)", "z")]


def test_the_best_weights_are_saved_and_scoring_changes_no_update(scripted, train, evaluated, capsys):
    run = scripted(VALUES, early_stopping_patience=3, save_steps=1)
    results = run.record["results"]
    assert results["best"] == {"step": 2, "metric": "scripted", "value": 0.6} and results["stopped_early"]
    assert results["steps"] == 5 and results["eval_after"]["step"] == 2
    assert [step for step, _ in records.checkpoints(run.folder)] == [5, 4, 2]
    assert "stops early after step 5" in capsys.readouterr().err
    assert same_weights(run, train(sft, "short", max_steps=2, lr_scheduler_type="constant", method="lora"))
    loss = evaluated(run.folder)["models"]["tuned"]["loss"]["value"]
    assert loss == pytest.approx(results["eval_after"]["eval_loss"], abs=1e-5)
    card = (run.folder / "README.md").read_text()
    assert "| Weights saved from step | 2 |" in card and "0.9 → 0.6" in card and "No gain in scripted" in card


def test_a_resumed_run_picks_and_stops_as_an_unbroken_one(scripted):
    whole = scripted(VALUES, "whole", early_stopping_patience=3)
    # Scores that met a signal are thrown away, and that evaluation is made up for.
    with pytest.raises(Stopped, match="after step 3"):
        scripted([*VALUES[:3], [9.0]], early_stopping_patience=3)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        scripted([*VALUES[3:5], "fail", "fail"], early_stopping_patience=3)
    assert records.checkpoints(whole.folder.with_name("run"))[0][0] == 5
    run = scripted(VALUES[5:], early_stopping_patience=3)
    assert same_weights(run, whole) and run.record["results"]["best"] == whole.record["results"]["best"]
    assert run.series("eval_scripted") == whole.series("eval_scripted") == pytest.approx(VALUES[:6])
    for name in (scores.SCORES, scores.ANSWERS):
        assert (run.folder / name).read_text() == (whole.folder / name).read_text()


def test_a_signal_does_not_wait_for_the_answers_and_that_evaluation_is_made_up(scripted, monkeypatch):
    generate, calls = rollouts.generate, []

    def signalled(*args, **options):
        calls.append("begun")
        if calls.count("begun") == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        answers = generate(*args, **options)
        calls.append("done")
        return answers

    monkeypatch.setattr(rollouts, "generate", signalled)
    with pytest.raises(Stopped, match="after step 2"):
        scripted(VALUES, load_best_model_at_end=True, max_steps=3)
    assert calls[-1] == "begun"
    run = scripted(VALUES[2:], load_best_model_at_end=True, max_steps=3)
    assert run.record["results"]["best"]["step"] == 2 and run.series("eval_scripted") == pytest.approx(VALUES[:4])


def test_a_lost_best_checkpoint_gives_way_to_the_next_best(scripted, capsys):
    flags = dict(load_best_model_at_end=True, save_steps=1, greater_is_better=False)
    run = scripted(VALUES, max_steps=3, **flags)
    assert run.record["results"]["best"]["step"] == 1
    (run.folder / "checkpoint-1/manifest.json").unlink()
    assert scripted(VALUES[4:], max_steps=4, **flags).record["results"]["best"]["step"] == 3
    assert "its checkpoint is lost" in capsys.readouterr().err


@pytest.mark.parametrize(("recipe", "name"), [(sft, "eval_loss"), (dpo, "rewards/margins"), (reward, "loss")])
def test_any_figure_of_an_evaluation_can_rank_it(train, evaluated, recipe, name):
    # The worst is asked for, since a short run only improves.
    flags = dict(metric_for_best_model=name, greater_is_better="loss" in name, load_best_model_at_end=True)
    run = train(recipe, metric="contains" if recipe is dpo else None, max_new_tokens=2, **flags)
    first = next(entry for entry in records.read_metrics(run.folder) if entry["step"] == 1 and "eval_loss" in entry)
    assert run.record["results"]["best"]["step"] == 1
    assert evaluated(run.folder)["models"]["tuned"]["loss"]["value"] == pytest.approx(first["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(metric="exact"), "is unknown"),
        (dict(metric="json"), "needs references that hold JSON"),
        (dict(metric="contains", eval_fraction=0), "needs held-out rows"),
        (dict(early_stopping_patience=1, eval_strategy="no"), "needs evaluations"),
        (dict(load_best_model_at_end=True, metric_for_best_model="los"), "Did you mean loss"),
        (dict(lr_scheduler_type="reduce_lr_on_plateau", metric_for_best_model="contains"), "--metric contains"),
    ],
)
def test_a_refusal_leaves_the_earlier_run_as_it_was(run_of, train, tmp_path, flags, message):
    folder = shutil.copytree(run_of("sft"), tmp_path / "run")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match=message):
        train(sft, overwrite=True, **flags)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_overwrite_removes_the_scores_that_eval_left(run_of, train, evaluated, tmp_path):
    folder = shutil.copytree(run_of("sft"), tmp_path / "run")
    evaluated(folder, metric="contains", max_new_tokens=1)
    assert (folder / scores.SCORES).exists()
    train(sft, overwrite=True, max_steps=1)
    assert not (folder / scores.SCORES).exists()


def test_a_recipe_may_put_held_out_rows_of_its_own_in_place(train, evaluated, monkeypatch):
    def prepare(*args, prepare=data.prepare):
        rows = prepare(*args)
        rows.eval = rows.train.select([0, 1]).remove_columns("record")
        return rows

    monkeypatch.setattr(data, "prepare", prepare)
    assert evaluated(train(sft, max_steps=1).folder)["data"]["rows"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("strategies", [("ddp", "fsdp"), ("zero2", "zero3")], ids="-".join)
def test_two_processes_give_the_answers_and_the_best_weights_of_one(flags_for, train, tickets, tmp_path, strategies):
    needs_deepspeed(strategies[0])
    # The highest loss is asked for, so that the best step is not the last.
    flags = dict(data=tickets, eval_fraction=0.09, metric="contains", max_new_tokens=3, early_stopping_patience=1)
    flags |= dict(max_steps=8, metric_for_best_model="loss", greater_is_better=True)
    cases = [(strategy, method) for strategy in strategies for method in ("lora", "full")]
    jobs = [
        {"recipe": sft.__name__, "flags": flags_for(sft, strategy + method, strategy=strategy, method=method, **flags)}
        for strategy, method in cases
    ]
    launch(tmp_path, jobs, 2)
    alone = {method: train(sft, method, method=method, **flags) for method in ("lora", "full")}
    for strategy, method in cases:
        run = tiny.Finished(tmp_path / (strategy + method))
        assert "error" not in seen_by(1, run.folder)
        assert (run.record["results"]["best"]["step"], run.record["results"]["steps"]) == (2, 4)
        assert records.read_steps(run.folder / scores.ANSWERS) == records.read_steps(
            alone[method].folder / scores.ANSWERS
        )
        assert tiny.distance(run.weights, alone[method].weights) < 1e-3


@pytest.mark.slow
def test_in_bf16_sharded_weights_give_the_answers_of_whole_ones(flags_for, tickets, tmp_path):
    flags = dict(data=tickets, eval_fraction=0.09, metric="contains", max_new_tokens=2, precision="bf16", max_steps=2)
    names = ("ddp", "fsdp")
    launch(
        tmp_path, [{"recipe": sft.__name__, "flags": flags_for(sft, one, strategy=one, **flags)} for one in names], 2
    )
    whole, sharded = (records.read_steps(tmp_path / one / scores.ANSWERS)[-1] for one in names)

    assert whole["step"] == 2 and sharded == whole


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["qlora", "full"])
def test_on_a_gpu_training_and_eval_give_the_same_score(train, tickets, evaluated, method):
    flags = dict(data=tickets, precision="bf16", method=method, max_steps=40, batch_size=8, learning_rate=3e-3)
    run = train(sft, metric="exact_match", max_new_tokens=3, load_best_model_at_end=True, **flags)
    result = evaluated(run.folder, metric="exact_match", max_new_tokens=3)
    assert run.record["results"]["execution"]["path"] != "padded" and run.series("eval_exact_match")[0] == 0
    assert result["models"]["tuned"]["exact_match"]["value"] == pytest.approx(
        max(run.series("eval_exact_match")), abs=0.07
    )
    assert result["differences"]["base"]["exact_match"]["low"] > 0
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}


@pytest.mark.slow
def test_zero3_refuses_a_metric_that_would_lose_the_adapter(flags_for, tickets, tmp_path):
    needs_deepspeed("zero3")
    flags = dict(data=tickets, eval_fraction=0.09, metric="contains", precision="bf16", method="lora", max_steps=1)
    with pytest.raises(AssertionError, match="most of a young adapter is lost"):
        launch(tmp_path, [{"recipe": sft.__name__, "flags": flags_for(sft, "run", strategy="zero3", **flags)}], 1)
