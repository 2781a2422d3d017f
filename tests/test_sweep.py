"""`sweep` trains ordinary runs on one loaded base, and ranks them on the same rows."""

import json
import math
import signal
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import PreTrainedModel

from fa2_recipes import dpo, grpo, kto, new, reward, sft, sweep
from fa2_recipes.data.build import Builder
from fa2_recipes.errors import GuardError, InputError, Stopped
from fa2_recipes.sweeping import trials
from fa2_recipes.sweeping.standings import Criterion, Standings
from fa2_recipes.training.loop import StepLoop


@pytest.fixture
def swept(flags_for):
    def run(recipe, *tried, word=None, **changes):
        flags = flags_for(recipe, "sweep", **changes)
        names = {pair.partition("=")[0] for pair in tried}
        shared = tiny.argv(**{name: value for name, value in flags.items() if name not in names})
        sweep.main([word or recipe.__name__.rpartition(".")[2], *shared, "--try", *tried])
        return flags["output_dir"], json.loads((flags["output_dir"] / "sweep.json").read_text())

    return run


def counting(monkeypatch, owner, name):
    """Counts the calls of a method, which still does its work."""
    calls, method = [], vars(owner)[name]
    function = getattr(method, "__func__", method)

    def counted(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, classmethod(counted) if isinstance(method, classmethod) else counted)
    return calls


def assert_equal_weights(trial, alone):
    weights = tiny.Finished(trial).weights
    assert weights.keys() == alone.weights.keys()
    assert all(torch.equal(values, alone.weights[name]) for name, values in weights.items())


def test_trials_equal_their_runs_alone_with_one_load_and_one_reading(swept, train, tmp_path, monkeypatch, capsys):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", "sft", seed=81)
    loads, readings = counting(monkeypatch, PreTrainedModel, "from_pretrained"), counting(monkeypatch, Builder, "write")
    folder, record = swept(sft, "learning_rate=1e-5,1e-2", "lora_r=4,8", data=rows, lora_dropout=0.1)
    assert (len(loads), len(readings)) == (1, 1)
    said = capsys.readouterr().out
    assert "The best learning_rate, 1e-2, is the highest that was tried" in said
    alone = train(sft, data=rows, learning_rate=1e-2, lora_r=8, lora_dropout=0.1)
    assert_equal_weights(folder / "learning_rate=1e-2,lora_r=8", alone)

    losses = {
        one["trial"]: tiny.Finished(folder / one["trial"]).record["results"]["eval_after"]["eval_loss"]
        for one in record["ranking"]
    }
    assert list(losses) == sorted(losses, key=losses.get)
    assert [one["value"] for one in record["ranking"]] == pytest.approx(list(losses.values()), rel=1e-5)
    assert all(one["low"] < one["value"] < one["high"] for one in record["ranking"])
    page = (folder / "report.html").read_text()
    assert "Trials by held-out loss" in page
    assert all(name in page for name in losses)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family", "flags", "figure"),
    [
        (sft, "llama", {"method": "full"}, "loss"),
        (sft, "qwen3_moe", {}, "loss"),
        (sft, "llama", {"metric": "contains", "max_new_tokens": 4, "fast": False}, "contains"),
        (dpo, "llama", {"method": "lora"}, "accuracy"),
        (kto, "llama", {}, "accuracy"),
        (reward, "llama", {}, "accuracy"),
        (grpo, "llama", {"num_generations": 3, "max_completion_length": 4}, "reward"),
    ],
)
def test_every_recipe_sweeps(swept, train, model_of, tmp_path, monkeypatch, recipe, family, flags, figure):
    flags = flags | {"model": model_of(family), "eval_fraction": 0.3}
    if recipe is grpo:
        (tmp_path / "sums.py").write_text("def ids(completion_ids, **_):\n    return list(map(sum, completion_ids))")
        flags["reward"] = f"{tmp_path}/sums.py:ids"
    folder, record = swept(recipe, "learning_rate=1e-2,1e-3", **flags)
    assert (record["ranked_by"], len(record["ranking"])) == (figure, 2)
    alone = train(recipe, **flags)
    assert_equal_weights(folder / "learning_rate=1e-3", alone)
    if figure in ("reward", "contains"):
        (ranked,) = (one for one in record["ranking"] if one["trial"] == "learning_rate=1e-3")
        assert ranked["value"] == pytest.approx(alone.record["results"]["eval_after"][f"eval_{figure}"])


def test_a_diverged_trial_is_recorded_and_a_stopped_sweep_goes_on(swept, train, monkeypatch):
    steps, step = [], StepLoop.training_step

    def interrupted(trainer, *args):
        steps.append((trainer.args.learning_rate, trainer.state.global_step))
        if steps[-1] == (1e-2, 1):
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, *args)

    monkeypatch.setattr(StepLoop, "training_step", interrupted)
    with pytest.raises(Stopped):
        swept(sft, "learning_rate=1e30,1e-3,1e-2", overwrite=True)
    steps.clear()
    folder, record = swept(sft, "learning_rate=1e30,1e-3,1e-2", overwrite=True)
    assert steps == [(1e-2, 2)]
    assert [one["status"] for one in record["trials"].values()] == ["diverged", "finished", "finished"]
    assert "diverged" in (folder / "report.html").read_text()
    monkeypatch.undo()
    assert_equal_weights(folder / "learning_rate=1e-2", train(sft, learning_rate=1e-2))


@pytest.mark.slow
def test_more_values_train_only_the_new_trials_and_other_flags_are_refused(swept, monkeypatch):
    swept(sft, "lora_r=2,4")
    steps = counting(monkeypatch, StepLoop, "training_step")
    _, record = swept(sft, "lora_r=2,4,8")
    assert (len(steps), len(record["ranking"])) == (3, 3)
    with pytest.raises(InputError, match="holds another run: --batch_size"):
        swept(sft, "lora_r=2,4", batch_size=4)
    with pytest.raises(GuardError, match="No trial gave a trained model"):
        swept(sft, "learning_rate=1e30,1e31")


@pytest.mark.slow
def test_a_copied_recipe_that_changes_the_base_spoils_no_later_trial(swept, flags_for, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    new.main("sft", path := tmp_path / "scales_its_base.py")
    loaded = "model = models.load(config, dtype)"
    path.write_text(path.read_text().replace(loaded, f"{loaded}; model.get_input_embeddings().weight.data.mul_(2)"))
    folder, _ = swept(sft, "learning_rate=1e-2,1e-3", word=str(path))
    assert_equal_weights(folder / "learning_rate=1e-3", tiny.run(sys.modules[path.stem], **flags_for(sft)))


@pytest.mark.parametrize(
    ("recipe", "tried", "flags", "cause"),
    [
        (sft, "lora_r=8", {}, "only one trial"),
        (sft, "lora_r=8, 16", {}, "--try got 'lora_r=8,'"),
        (sft, "lora_r=8,sixteen", {}, "--lora_r got 'sixteen'"),
        (sft, "lora_rr=8,16", {}, "--lora_rr is unknown"),
        (sft, "learning_rate=1e-3,0.001", {}, "are the same run"),
        (sft, "lora_r=4,8 lora-r=2", {}, "is given again"),
        (sft, "eval_fraction=0.1,0.2", {}, "all trials share it"),
        (sft, "lora_r=1,2,3,4,5,6,7,8,9 lora_alpha=1,2,3,4,5,6,7,8", {}, "72 trials"),
        (sft, "lora_r=4,8", {"eval_fraction": 0}, "needs held-out rows"),
        (sft, "lora_r=4,8", {"push_to_hub": True}, "would replace"),
        (sft, "seed=1,2", {}, "would hold out different rows"),
        (sft, "train_on=answers,all", {}, "score different tokens"),
        (dpo, "loss_type=sigmoid,simpo", {}, "in their own way"),
        (grpo, "temperature=0.5,1", {"batch_size": 8}, "changes what the held-out reward measures"),
    ],
)
def test_what_cannot_be_ranked_is_refused_before_anything_is_written(swept, tmp_path, recipe, tried, flags, cause):
    with pytest.raises(InputError, match=cause):
        swept(recipe, *tried.split(), **flags)
    assert not (tmp_path / "sweep").exists()


def test_a_value_cannot_lead_out_of_the_folder():
    grid = trials.parse(["sft", "--try", f"model=../a/b,{'x' * 300}", "lora_target_modules=q_proj v_proj"])
    names = [trial.folder_name for trial in grid.trials]
    assert all(Path(name).name == name and len(name) < 130 for name in names)
    assert grid.trials[0].config.lora_target_modules == ("q_proj", "v_proj")


@pytest.mark.parametrize(
    ("noise", "verdict"), [(0.01, "is clearly better"), (2, "is not clearly better than lora_r=4")]
)
def test_the_verdict_compares_row_by_row(noise, verdict):
    grid = trials.parse(["sft", "--model", "m", "--try", "lora_r=4,8,16"])
    # The rows differ far more than the trials do, so the trials' own intervals overlap.
    scores = {
        trial: {str(row): row + worse * (1 + noise * math.cos(math.pi * row)) for row in range(6)}
        for trial, worse in zip(grid.trials, (0.1, 0, 0.2), strict=True)
    }
    ranking = Standings(grid, Criterion("loss", is_greatest=False), scores, {})
    assert [trial.name for trial in ranking.order] == ["lora_r=8", "lora_r=4", "lora_r=16"]
    (remark,) = ranking.remarks()
    assert remark.startswith(f"lora_r=8 {verdict}")
