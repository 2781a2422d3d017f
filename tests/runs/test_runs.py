"""A run loses nothing: not to a NaN, a signal, a full disk, a damaged checkpoint or another run."""

import json
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from filelock import FileLock
from run_helpers import assert_same_run, contents, names

from fa2_recipes import cli, dpo, sft
from fa2_recipes import eval as evaluation
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.runs import guards
from fa2_recipes.stored import records
from fa2_recipes.training.loop import Outcome


def nan_loss(trainer):
    trainer.forward.base.model.norm.weight.data[0] = torch.nan


def nan_gradient(trainer):
    next(weight for weight in trainer.model.parameters() if weight.requires_grad).register_hook(lambda g: g * torch.inf)


@pytest.mark.parametrize(("spoil", "cause"), [(nan_loss, "the loss is nan"), (nan_gradient, "the gradient's norm is")])
@pytest.mark.parametrize(
    "optim", [pytest.param("adamw_torch_fused", marks=pytest.mark.gpu), "adamw_torch_fused", "adamw_torch"]
)
def test_a_nan_stops_the_run_before_it_reaches_the_weights(flags_for, at_step, capsys, spoil, cause, optim):
    flags, seen = flags_for(sft, save_steps=2, max_steps=6, trainer_args=[f"optim={optim}"]), {}

    def act(trainer):
        seen.update({weight: weight.detach().clone() for weight in trainer.model.parameters() if weight.requires_grad})
        spoil(trainer)

    at_step(3, act)
    with pytest.raises(SystemExit) as stop:
        cli.run(sft.main, sft.Config, tiny.argv(**flags))

    said, run = capsys.readouterr().err, tiny.Finished(flags["output_dir"])
    assert stop.value.code == 3 and f"At step 3 {cause}" in said and said.count("jsonl line ") == 6
    assert all(torch.equal(weight, before) for weight, before in seen.items())
    assert run.record["status"] == "failed" and len(run.series("loss")) == 2
    assert names(run.folder, "checkpoint-*") == ["checkpoint-2"] and not names(run.folder, "*.safetensors")
    assert "At step 3" in (run.folder / "report.html").read_text()


def test_weights_that_are_not_finite_are_never_saved(flags_for, tmp_path):
    trainer = tiny.trainer_of(sft, **flags_for(sft))
    next(weight for weight in trainer.model.parameters() if weight.requires_grad).data[0, 0] = torch.inf
    with pytest.raises(GuardError, match="is not finite"):
        trainer.save_model(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_in_fp16_a_skipped_step_is_ordinary_and_a_streak_is_not():
    trainer = SimpleNamespace()
    guard = guards.FiniteGuard(trainer, str)

    def step(norm):
        trainer.outcome = Outcome([], 1.0, norm)
        guard.on_pre_optimizer_step(SimpleNamespace(fp16=True), SimpleNamespace(global_step=0), optimizer=None)

    for norm in [*[torch.inf] * (guards.MOST_SKIPS - 1), 1.0, *[torch.nan] * (guards.MOST_SKIPS - 1)]:
        step(norm)
    with pytest.raises(GuardError, match="overflowed in 18 steps in a row"):
        step(torch.inf)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        (sft, dict(lora_dropout=0.1, precision="bf16")),
        (dpo, {}),
        (dpo, dict(method="full")),
        (sft, dict(method="full", trainer_args=["optim=adamw_8bit"])),
    ],
)
def test_the_same_command_resumes_to_the_same_bits(train, interrupted, recipe, flags, capsys):
    interrupted(recipe, **flags)
    resumed = train(recipe, max_steps=6, **flags)

    assert "going on after step 3" in capsys.readouterr().err
    assert_same_run(resumed, train(recipe, "unbroken", max_steps=6, **flags))
    assert not names(resumed.folder, "checkpoint-*")
    assert ("policy = reference at start" in str(resumed.record["audit"])) == (recipe is dpo)


def test_a_checkpoint_is_written_when_time_has_passed(train, at_step, monkeypatch, tmp_path):
    monkeypatch.setattr(guards, "CHECKPOINT_SECONDS", 0)
    seen = []
    at_step(5, lambda _: seen.extend(names(tmp_path / "run", "checkpoint-*")))
    train(sft, max_steps=5)

    assert seen == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("room", [100_000, 400_000], ids=["weights", "optimizer"])
def test_a_full_disk_spoils_nothing(train, at_step, tmp_path, room):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step(4, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limit[1])))
    try:
        with pytest.raises(GuardError, match="the disk is full"):
            train(sft, max_steps=6, save_steps=2, trainer_args=["save_total_limit=1"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)

    assert names(tmp_path / "run", "checkpoint-*") == ["checkpoint-2"] and not (tmp_path / "run/.staging").exists()
    assert_same_run(train(sft, max_steps=6), train(sft, "unbroken", max_steps=6))


def test_changed_settings_or_data_are_refused_by_name(train, interrupted, rows_of, tmp_path):
    folder = interrupted().folder
    before = contents(folder)
    other = tiny.save_rows(tmp_path / "other.jsonl", "sft", seed=1)
    for changes, message in (
        (dict(learning_rate=5e-4), "--learning_rate was 0.001 and is now 0.0005"),
        (dict(data=other), "the data's rows or tokens differ"),
        (dict(trainer_args=["weight_decay=0.1"]), "weight_decay"),
    ):
        with pytest.raises(InputError, match=message):
            train(sft, max_steps=6, **changes)
    assert contents(folder) == before

    moved = shutil.copy(rows_of("sft"), tmp_path / "moved.jsonl")
    allowed = dict(data=moved, max_memory="1GiB", save_steps=5, trainer_args=["eval_steps=5"])
    assert len(train(sft, max_steps=6, **allowed).series("loss")) == 6
    assert "checkpoint-5" in names(folder)


def test_a_changed_adapter_is_refused(train, interrupted):
    adapter = train(sft, "start").folder
    interrupted(dpo, adapter=adapter)
    train(sft, "start", overwrite=True, seed=1)
    with pytest.raises(InputError, match="the weights of --adapter differ"):
        train(dpo, adapter=adapter, max_steps=6)


def test_a_finished_run_says_so_and_stays_as_it_is(train, flags_for, capsys):
    before = contents(train(sft).folder)
    with pytest.raises(SystemExit) as stop:
        cli.run(sft.main, sft.Config, tiny.argv(**flags_for(sft)))

    assert stop.value.code == 0 and "already finished" in capsys.readouterr().err
    assert contents(flags_for(sft)["output_dir"]) == before


def test_a_second_run_in_the_folder_is_refused(train, at_step, tmp_path):
    def second(_):
        with pytest.raises(InputError, match="Another run is using"):
            train(sft, overwrite=True)
        seen.append(True)

    seen = []
    at_step(2, second)
    assert train(sft).record["status"] == "finished" and seen
    FileLock(tmp_path / "run/.lock").acquire(timeout=0)


def test_the_run_folder_has_the_documented_format(train):
    run = train(dpo)
    step, evaluation = (json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()[1:3])

    files = {"adapter_model.safetensors", "adapter_config.json", "tokenizer.json", "chat_template.jinja"}
    assert files | {"run.json", "metrics.jsonl", "report.html", "README.md"} <= set(names(run.folder))
    assert {"format_version", "status", "config", "versions", "hardware", "data", "audit", "results"} <= set(run.record)
    assert run.record["format_version"] == records.FORMAT_VERSION
    assert {"step", "loss", "grad_norm", "learning_rate", "rewards/margins"} <= set(step)
    assert "eval_loss" in evaluation and "loss" not in evaluation


def test_a_refusal_leaves_the_users_own_empty_folder(train, tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "run").symlink_to(tmp_path / "volume")
    with pytest.raises(InputError, match="matches no such module"):
        train(sft, lora_target_modules=["qproj"])
    assert (tmp_path / "run").is_dir()


def test_a_full_model_is_saved_despite_stray_sampling_settings(train, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    Path(model, "generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
    run = train(sft, model=model, method="full")

    generation = json.loads((run.folder / "generation_config.json").read_text())
    assert run.weights and generation["temperature"] == 0.9 and 2 in generation["eos_token_id"]


def test_eval_of_a_short_bf16_run_shows_what_training_saw(train, capsys):
    run = train(sft, precision="bf16", max_steps=1, learning_rate=3e-5)
    capsys.readouterr()
    cli.run(evaluation.main, evaluation.Config, tiny.argv(run=run.folder, answers=0, json=True))

    figures = json.loads(capsys.readouterr().out)["models"]
    before, after = run.series("eval_loss")
    gain = figures["base"]["loss"]["value"] - figures["tuned"]["loss"]["value"]
    assert gain == pytest.approx(before - after, rel=0.3)
