"""A run deletes only what it has replaced with something whole."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import tiny
from run_helpers import assert_same_run, contents, names

from fa2_recipes import dpo, sft
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.stored import records


@pytest.mark.parametrize("damage", ["truncate", "flip", "remove"])
def test_a_damaged_checkpoint_is_set_aside(train, interrupted, damage, capsys):
    path = interrupted(save_steps=2).folder / "checkpoint-3" / "optimizer.pt"
    data = path.read_bytes()
    path.unlink()
    if damage != "remove":
        path.write_bytes(data[:1000] if damage == "truncate" else data[:-1] + bytes([data[-1] ^ 1]))
    resumed = train(sft, max_steps=6, save_steps=1)

    said = capsys.readouterr().err
    assert "checkpoint-3 is ignored: optimizer.pt" in said and "going on after step 2" in said
    assert "is set aside as" in said and (resumed.folder / "damaged-checkpoint-3/trainable.safetensors").exists()
    assert_same_run(resumed, train(sft, "unbroken", max_steps=6))


def test_the_only_checkpoint_keeps_its_weights_when_it_lacks_a_file(train, interrupted):
    folder = interrupted().folder
    (folder / "checkpoint-3/scheduler.pt").unlink()
    weights = (folder / "checkpoint-3/adapter_model.safetensors").read_bytes()
    interrupted()
    (folder / "checkpoint-3/manifest.json").write_text("[]")
    train(sft, max_steps=6)

    assert names(folder, "*checkpoint-*") == ["damaged-checkpoint-3", "damaged-checkpoint-3-2"]
    assert (folder / "damaged-checkpoint-3/adapter_model.safetensors").read_bytes() == weights


def test_a_kept_copy_of_a_checkpoint_is_left_alone(train, interrupted):
    folder = interrupted().folder
    shutil.copytree(folder / "checkpoint-3", folder / "checkpoint-3-keep")
    train(sft, max_steps=6)
    assert names(folder, "checkpoint-*") == ["checkpoint-3-keep"]


def test_overwrite_removes_only_what_a_run_wrote_and_only_once_it_starts(train, rows_of):
    folder = train(sft, method="full", save_steps=1).folder
    data = shutil.copy(rows_of("sft"), folder / "mine.jsonl")
    before = contents(folder)
    with pytest.raises(InputError, match="matches no such module"):
        train(sft, overwrite=True, lora_target_modules=["qproj"])
    assert contents(folder) == before

    train(sft, overwrite=True, data=data)
    assert Path(data).exists() and not names(folder, "checkpoint-*")
    assert names(folder, "*.safetensors") == ["adapter_model.safetensors"]


@pytest.mark.parametrize("inside", ["", "checkpoint-2"])
def test_overwrite_never_removes_the_runs_own_input(train, inside):
    folder = train(sft, save_steps=2).folder
    before = contents(folder)
    with pytest.raises(InputError, match="which starting afresh would remove"):
        train(dpo, adapter=folder / inside, overwrite=True)
    assert contents(folder) == before


def test_a_strangers_files_are_not_replaced(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/README.md").write_text("mine")
    with pytest.raises(InputError, match=r"README\.md was not written by a run"):
        train(sft, overwrite=True)
    assert (tmp_path / "run/README.md").read_text() == "mine"


def crash(_trainer):
    raise RuntimeError("the recipe has a fault")


@pytest.mark.parametrize("flags", [dict(overwrite=True), dict(max_steps=5)], ids=["overwrite", "longer"])
def test_a_run_that_fails_before_its_first_step_leaves_the_earlier_one(train, at_step, flags):
    folder = train(sft, save_steps=2).folder
    before = contents(folder)
    at_step(1 if "overwrite" in flags else 4, crash)
    with pytest.raises(RuntimeError, match="has a fault"):
        train(sft, save_steps=2, **flags)
    assert contents(folder) == before


def test_an_overwritten_run_is_kept_until_the_new_one_has_saved(train, at_step, capsys):
    earlier = train(sft)
    weights = {name: values.clone() for name, values in earlier.weights.items()}
    for _ in range(2):
        at_step(2, crash)
        with pytest.raises(RuntimeError, match="has a fault"):
            train(sft, overwrite=True, seed=1)

    kept = tiny.Finished(earlier.folder / ".replaced")
    assert f"the earlier run is kept in {kept.folder}" in capsys.readouterr().err
    assert kept.record["status"] == "finished" and tiny.distance(kept.weights, weights) == 0
    assert train(sft, overwrite=True, seed=1).record["status"] == "finished" and not kept.folder.exists()


def test_the_command_that_began_with_overwrite_goes_on_and_another_starts_again(train, interrupted, at_step, capsys):
    interrupted(overwrite=True)
    at_step(5, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped, match="with or without --overwrite"):
        train(sft, max_steps=6, overwrite=True)
    assert "going on after step 3" in capsys.readouterr().err

    assert len(train(sft, max_steps=2, overwrite=True).series("loss")) == 2


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (["save_strategy=epoch", "save_total_limit=1"], ["checkpoint-6"]),
        (["save_strategy=epoch", "save_total_limit=2"], ["checkpoint-4", "checkpoint-6"]),
        (
            ["save_strategy=epoch", "save_total_limit=-1", "eval_steps=0"],
            ["checkpoint-4", "checkpoint-6"],
        ),
        (["save_strategy=best", "metric_for_best_model=eval_loss", "save_total_limit=1"], ["checkpoint-6"]),
    ],
)
def test_checkpoints_that_were_asked_for_stay(train, words, kept):
    run = train(sft, max_steps=6, trainer_args=words)
    assert names(run.folder, "checkpoint-*") == kept
    assert [records.checkpoint_damage(run.folder / name) for name in kept] == [None] * len(kept)


def test_a_best_metric_with_room_for_one_checkpoint_finishes(train):
    run = train(sft, max_steps=5, save_steps=2, trainer_args=["metric_for_best_model=eval_loss", "save_total_limit=1"])
    assert run.record["status"] == "finished" and "checkpoint-5" in names(run.folder)
