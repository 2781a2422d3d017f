"""`sweep` with images, a config and a copied task, and in a folder that has moved or is damaged."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import test_sweep
import tiny
import tiny_vision
from test_sweep import assert_equal_weights, counting

from fa2_recipes import new, sft, sweep
from fa2_recipes.errors import InputError
from fa2_recipes.models import vision_tower
from fa2_recipes.training.loop import StepLoop

swept = test_sweep.swept


@pytest.mark.parametrize("train_vision", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_the_vision_tower_is_read_once(swept, train, tmp_path, monkeypatch, train_vision):
    flags = dict(model=tiny_vision.save_model(tmp_path / "model", "smolvlm"), method="lora", train_vision=train_vision)
    flags |= dict(data=tiny_vision.save_rows(tmp_path / "rows.jsonl", "sft", 8), batch_size=3, max_steps=2)
    readings = counting(monkeypatch, vision_tower, "_weights")
    folder, record = swept(sft, "learning_rate=1e-2,1e-3", **flags)
    assert (len(readings), len(record["ranking"])) == (1, 2)
    assert_equal_weights(folder / "learning_rate=1e-3", train(sft, **flags))


def test_a_sweep_goes_on_after_a_move_and_without_its_record(swept, tmp_path, monkeypatch):
    folder, first = swept(sft, "learning_rate=1e30,1e-3", max_steps=2)
    steps, moved = counting(monkeypatch, StepLoop, "training_step"), folder.rename(tmp_path / "moved")
    again = dict(max_steps=2, output_dir=moved)
    assert swept(sft, "learning_rate=1e30,1e-3", **again)[1] == first and not steps

    cut = json.dumps(first)[:-40]
    for text in (cut, '{"method": "bayes"}', '{"trials": []}', '{"trials": {"learning_rate=1e-3": {"scores": 1}}}'):
        (moved / "sweep.json").write_text(text)
        with pytest.raises(InputError, match="is damaged, or no sweep wrote it"):
            swept(sft, "learning_rate=1e30,1e-3", **again)
        assert (moved / "sweep.json").read_text() == text
    (moved / "sweep.json").unlink()
    assert swept(sft, "learning_rate=1e30,1e-3", **again)[1]["ranking"] == first["ranking"]
    assert {trainer.args.learning_rate for trainer, *_ in steps} <= {1e30}

    (moved / "sweep.json").unlink()
    (moved / "report.html").write_text("mine")
    with pytest.raises(InputError, match="that no sweep wrote"):
        swept(sft, "learning_rate=1e30,1e-3", **again)


@pytest.mark.slow
def test_trials_are_ranked_by_the_step_that_they_saved(swept):
    folder, record = swept(sft, "learning_rate=1e-2,3", load_best_model_at_end=True, eval_steps=1, save_steps=1)
    for one in record["ranking"]:
        losses = tiny.Finished(folder / one["trial"]).series("eval_loss")
        assert one["value"] == pytest.approx(min(losses[1:]), rel=1e-4)


@pytest.mark.slow
def test_a_copied_task_sweeps_from_its_config(model_of, tmp_path, monkeypatch):
    new.main("guessing", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["guessing.py"])
    runpy.run_path("guessing.py", run_name="__main__")
    Path("guessing.jsonl").write_text("".join(Path("guessing.jsonl").read_text().splitlines(True)[:63:7]))
    # A random model wins no game, so another reward makes its answers differ.
    Path("sums.py").write_text("def ids(completion_ids, **_):\n    return list(map(sum, completion_ids))")
    flags = dict(config="guessing.yaml", model=model_of("llama", max_position_embeddings=4096), reward="sums.py:ids")
    flags |= dict(batch_size=2, num_generations=2, max_completion_length=48, method="lora", fast=False, max_steps=1)
    sweep.main(["grpo", *tiny.argv(**flags, eval_fraction=0.3), "--try", "learning_rate=1e-3,1e-2"])
    first, second = json.loads(Path("runs/guessing/sweep.json").read_text())["ranking"]
    results = tiny.Finished(Path("runs/guessing", first["trial"])).record["results"]
    assert first["value"] == pytest.approx(results["eval_after"]["eval_reward"]) and first["value"] >= second["value"]
