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


def test_a_data_collator_that_packed_rows_do_not_use_is_warned_of(flags_for, monkeypatch, tmp_path, capsys):
    source = Path(copy_of(sft)).read_text()
    collator = "data_collator=trl.trainer.sft_trainer.DataCollatorForLanguageModeling(rows.tokenizer.pad_token_id)"
    (tmp_path / "mine.py").write_text("import trl\n" + source.replace("recipe=config", f"recipe=config, {collator}"))

    for fast in (True, False):
        flags = flags_for(sft, f"fast-{fast}", fast=fast, max_steps=1, method="lora", eval_fraction=0)
        monkeypatch.setattr(sys, "argv", ["mine.py", *tiny.argv(**flags)])
        runpy.run_path(str(tmp_path / "mine.py"), run_name="__main__")
        assert ("data_collator has no effect" in capsys.readouterr().err) == fast
