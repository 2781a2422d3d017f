"""Recipes that users copied out of release 0.1.0 still train. Never edit the copies in released_recipes/."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tiny

from fa2_recipes import dpo, models, reward, sft
from fa2_recipes.errors import InputError

COPIES = Path(__file__).parent / "released_recipes"


def copy_of(recipe):
    return str(COPIES / f"my_{recipe.__name__.rpartition('.')[2]}.py")


@pytest.mark.parametrize("recipe", [sft, dpo, reward])
def test_a_copy_trains_to_the_same_weights_as_the_packaged_recipe(recipe, flags_for, train, monkeypatch):
    flags = flags_for(recipe, "copy", max_steps=2, method="lora", trainer_args=["weight_decay=0.1"])
    monkeypatch.setattr(sys, "argv", ["my_recipe.py", *tiny.argv(**flags)])
    runpy.run_path(copy_of(recipe), run_name="__main__")

    copied, packaged = (
        tiny.Finished(flags["output_dir"]),
        train(recipe, **flags | {"output_dir": f"{flags['output_dir']}2"}),
    )
    assert copied.record["status"] == "finished" and len(copied.series("loss")) == 2
    assert any(weight.any() for name, weight in copied.weights.items() if "lora_B" in name)
    assert tiny.distance(copied.weights, packaged.weights) == 0


def edited(recipe, tmp_path, *changes):
    """The `main` and the `Config` of a copy, with each (pattern, replacement) applied to its text."""
    source = Path(copy_of(recipe)).read_text()
    for pattern, replacement in changes:
        source, count = re.subn(pattern, replacement, source)
        assert count
    (tmp_path / "edited.py").write_text(source)
    names = runpy.run_path(str(tmp_path / "edited.py"))
    return names["main"], names["Config"]


class ReachedTheModelError(Exception):
    pass


@pytest.fixture
def stops_at_the_model(monkeypatch):
    def load(config, *_, **__):
        raise ReachedTheModelError(config)

    monkeypatch.setattr(models, "load", load)


DROPPED = (r"    label_smoothing: float.*\n.*\n| *label_smoothing=config.label_smoothing,\n", "")
RENAMED_TASK = (r'Run\(config, "\w+"', 'Run(config, "mine"')
RENAMED_FLAG = (r"(config\.|    )label_smoothing\b(?!=)", r"\1noise")


@pytest.mark.usefixtures("stops_at_the_model")
@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ([], dict(beta=float("nan")), "--beta is nan"),
        ([DROPPED], dict(loss_type=()), "--loss_type is empty"),
        ([DROPPED, RENAMED_TASK], dict(loss_type="EXO_PAIR"), "exo_pair needs more than 0"),
        ([RENAMED_FLAG, RENAMED_TASK], dict(loss_type="robust", noise=0.6), "Give less than 0.5"),
    ],
)
def test_a_copy_of_dpo_is_checked_before_the_model_loads(changes, flags, message, flags_for, tmp_path):
    main, config_class = edited(dpo, tmp_path, *changes)
    with pytest.raises(InputError, match=message):
        main(config_class(**flags_for(dpo) | flags))


@pytest.mark.usefixtures("stops_at_the_model")
def test_a_renamed_copy_of_reward_keeps_a_flag_that_dpo_would_refuse(flags_for, tmp_path):
    main, config_class = edited(reward, tmp_path, RENAMED_TASK, ("    learning_rate:", "    beta: float = 0.0\n\\g<0>"))
    with pytest.raises(ReachedTheModelError) as reached:
        main(config_class(**flags_for(reward)))
    assert reached.value.args[0].recipe_objective.name == "reward"


def run_with(argument, flags, monkeypatch, tmp_path):
    """Runs a copy of sft whose trainer gets one more argument."""
    source = Path(copy_of(sft)).read_text().replace("recipe=config", f"recipe=config, {argument}")
    (tmp_path / "mine.py").write_text(f"import trl\n{source}")
    monkeypatch.setattr(sys, "argv", ["mine.py", *tiny.argv(**flags)])
    runpy.run_path(str(tmp_path / "mine.py"), run_name="__main__")
    return tiny.Finished(flags["output_dir"])


def test_a_recipes_own_data_collator_takes_effect(flags_for, train, monkeypatch, tmp_path):
    stock = "trl.trainer.sft_trainer.DataCollatorForLanguageModeling(rows.tokenizer.pad_token_id)"
    blanking = f"data_collator=lambda some: (batch := {stock}(some)) | dict(input_ids=batch['input_ids'] * 0 + 5)"
    brief, losses = dict(max_steps=1, method="lora", eval_fraction=0), []
    for fast in (True, False):
        flags = flags_for(sft, f"fast-{fast}", fast=fast, **brief)
        losses += run_with(blanking, flags, monkeypatch, tmp_path).series("loss")
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert losses[0] != pytest.approx(train(sft, **brief).series("loss")[0], abs=1e-3)


def test_a_formatting_function_is_refused(flags_for, monkeypatch, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_with("formatting_func=str", flags_for(sft, method="lora"), monkeypatch, tmp_path)
    assert "formatting_func cannot be applied" in capsys.readouterr().err
