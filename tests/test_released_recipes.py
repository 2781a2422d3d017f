"""Recipes that users copied out of release 0.1.0 still train. Never edit the copies in released_recipes/."""

import runpy
import sys
from pathlib import Path

import pytest
import tiny

from fa2_recipes import dpo, reward, sft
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


def test_a_copy_of_dpo_is_checked_as_the_packaged_one_is():
    config_class = runpy.run_path(copy_of(dpo))["Config"]

    assert config_class(model="m", loss_type="IPO").loss_type == ("ipo",)
    with pytest.raises(InputError, match="--beta is nan"):
        config_class(model="m", beta=float("nan"))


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
