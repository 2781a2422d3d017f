"""A run is known by its base, rows and settings, not by where they lie or how long it was meant to be."""

import json
import os
import shutil
import stat
from pathlib import Path

import huggingface_hub
import pytest
import tiny
from run_helpers import assert_same_run, contents
from safetensors.torch import load_file, save_file

from fa2_recipes import chat, cli, dpo, merge, sft
from fa2_recipes import eval as evaluation
from fa2_recipes.errors import InputError
from fa2_recipes.runs import Run
from fa2_recipes.stored import identity, records


def call(command, **flags):
    command.main(cli.parse(command.Config, tiny.argv(**flags)))


def change_one_value(model):
    path = Path(model, "model.safetensors")
    weights = {name: values.clone() for name, values in load_file(path).items()}
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(weights, path, metadata={"format": "pt"})


def test_a_changed_base_is_refused_by_every_command(train, interrupted, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model")
    original = shutil.copytree(model, tmp_path / "original")
    done = train(sft, "done", model=model).folder
    before = contents(interrupted(model=model).folder)
    change_one_value(model)
    commands = [
        lambda **more: call(evaluation, run=done, answers=0, **more),
        lambda **more: call(chat, run=done, prompt="red", max_new_tokens=1, **more),
        lambda **more: call(merge, run=done, output_dir=tmp_path / "merged", **more),
        lambda **more: train(dpo, "next", adapter=done, model=None, max_steps=1, **more),
        lambda **more: train(sft, model=model, max_steps=6, **more),
    ]
    for command in commands:
        with pytest.raises(InputError, match=r"(?s)has changed.*--allow_changed_base"):
            command()
    assert contents(tmp_path / "run") == before and not (tmp_path / "merged").exists()

    assert train(dpo, "from-copy", adapter=done, model=original, max_steps=1).record["status"] == "finished"
    for command in commands:
        capsys.readouterr()
        command(allow_changed_base=True)
        assert "as --allow_changed_base asks" in capsys.readouterr().err


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_a_project_resumes_and_opens_in_another_place(train, interrupted, rows_of, tmp_path, monkeypatch, transfer):
    flags = dict(model="models/base", data="rows.jsonl", output_dir="runs/one", max_steps=6)
    tiny.save_model(tmp_path / "old/models/base")
    shutil.copy(rows_of("sft"), tmp_path / "old/rows.jsonl")
    monkeypatch.chdir(tmp_path / "old")
    interrupted(**flags)
    train(sft, **flags | dict(output_dir="runs/unbroken"))
    transfer(tmp_path / "old", tmp_path / "new")
    if transfer is shutil.copytree:
        change_one_value(tmp_path / "old/models/base")
    monkeypatch.chdir(tmp_path / "new")
    assert_same_run(train(sft, **flags), tiny.Finished(Path("runs/unbroken")))

    monkeypatch.chdir(tmp_path)
    call(evaluation, run="new/runs/unbroken", answers=0)
    following = train(dpo, adapter="new/runs/unbroken", model=None, max_steps=1)
    assert following.record["base_model"] == str(tmp_path / "new/models/base")


def test_model_names_a_base_that_moved_alone(train, interrupted, tmp_path):
    checkpoint = interrupted(model=tiny.save_model(tmp_path / "model")).folder / "checkpoint-3"
    moved = shutil.move(tmp_path / "model", tmp_path / "renamed")
    with pytest.raises(InputError, match=r"(?s)which is gone.*--model"):
        train(dpo, "next", adapter=checkpoint, model=None)
    assert len(train(sft, model=moved, max_steps=6).series("loss")) == 6


def test_a_later_commit_on_the_hub_changes_nothing(train, interrupted, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--owner--model"

    def publish(commit, **changes):
        tiny.save_model(repository / "snapshots" / commit, **changes)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    publish("a" * 40)
    interrupted(model="owner/model")
    unbroken = train(sft, "unbroken", model="owner/model", max_steps=6)
    publish("b" * 40, initializer_range=0.1)
    (repository / "snapshots" / ("b" * 40) / "chat_template.jinja").write_text("A " + tiny.CHATML)

    assert_same_run(train(sft, model="owner/model", max_steps=6), unbroken)
    assert identity.recorded_base(unbroken.folder, unbroken.record) == ("owner/model", "a" * 40)
    assert train(dpo, "next", adapter=unbroken.folder, model=None, max_steps=1).record["base_identity"] == "a" * 40
    assert train(sft, "new", model="owner/model", max_steps=1).record["base_identity"] == "b" * 40
    download = shutil.copytree(repository / "snapshots" / ("a" * 40), tmp_path / "download")
    assert identity.recorded_base(unbroken.folder, unbroken.record, str(download)) == (str(download), None)


@pytest.mark.parametrize(
    ("recipe", "short", "long"),
    [
        (sft, dict(max_steps=3), dict(max_steps=6)),
        (sft, dict(max_steps=None, num_train_epochs=1), dict(max_steps=None, num_train_epochs=1.5)),
        (dpo, dict(max_steps=2, method="full"), dict(max_steps=6, method="full")),
    ],
)
def test_a_finished_run_is_made_longer(train, recipe, short, long):
    flags = dict(save_steps=5, trainer_args=["lr_scheduler_type=constant"])
    train(recipe, **flags | short)
    longer, unbroken = train(recipe, **flags | long), train(recipe, "unbroken", **flags | long)

    assert longer.series("loss") == unbroken.series("loss") and len(longer.series("loss")) == 6
    assert tiny.distance(longer.weights, unbroken.weights) == 0


def test_a_longer_run_follows_the_longer_schedule_and_says_so(train, interrupted, capsys):
    interrupted()
    with pytest.raises(InputError, match="--max_steps was 6 and is now 5"):
        train(sft, max_steps=5)
    rates, wanted = (train(sft, name, max_steps=8).series("learning_rate") for name in ("run", "unbroken"))

    assert rates[3:] == wanted[3:] and rates[2] < wanted[2]
    said = " ".join(capsys.readouterr().err.split())
    assert f"spans 8 steps, not 6: after a learning rate of {rates[2]:.2e}, step 4 takes {rates[3]:.2e}" in said


def test_a_longer_run_leaves_no_file_of_its_earlier_weights(train):
    run = train(sft, method="full", save_steps=3)
    (run.folder / "model.safetensors").rename(run.folder / "model-00001-of-00001.safetensors")
    records.write_run(run.folder, run.record | {"files": [*run.record["files"], "model-00001-of-00001.safetensors"]})
    train(sft, method="full", save_steps=3, max_steps=4)
    assert [path.name for path in run.folder.glob("model*")] == ["model.safetensors"]


def test_without_a_checkpoint_a_longer_run_is_sent_to_adapter(train):
    folder = train(sft).folder
    before = contents(folder)
    with pytest.raises(InputError, match=f"(?s)no whole checkpoint.*--adapter {folder}"):
        train(sft, max_steps=6)
    assert contents(folder) == before


def test_a_flag_that_the_stored_run_lacks_must_do_what_that_run_did(train, interrupted):
    run = interrupted()
    record = run.record
    del record["config"]["use_rslora"]
    records.write_run(run.folder, record)
    with pytest.raises(InputError, match="--use_rslora was False and is now True"):
        train(sft, max_steps=6, use_rslora=True)
    assert train(sft, max_steps=6).record["status"] == "finished"


def test_a_recipe_with_a_task_name_of_its_own_opens(train, monkeypatch, capsys):
    begin = Run.__init__
    monkeypatch.setattr(Run, "__init__", lambda run, config, _, rows: begin(run, config, "mine", rows))
    run = train(dpo)
    capsys.readouterr()
    call(evaluation, run=run.folder, answers=0, json=True)

    assert run.record["task"] == "mine" and "tuned" in json.loads(capsys.readouterr().out)["models"]


@pytest.mark.parametrize(("method", "umask"), [("lora", 0o022), ("full", 0o027)])
def test_every_file_gets_the_mode_that_the_umask_allows(train, rows_of, tmp_path, method, umask):
    rows = Path(shutil.copy(rows_of("sft"), tmp_path))
    rows.chmod(0o644)
    before = os.umask(umask)
    try:
        folder = train(sft, data=rows, method=method, save_steps=3).folder
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in contents(folder)} == {0o666 & ~umask}
