"""What is merged or evaluated is the model that was trained, however little it has learnt."""

import json
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fa2_recipes import merge
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import open_run
from fa2_recipes.export import destination

PLAIN = dict(use_kernels=False, attn_implementation="eager")
IDS = torch.arange(3, 43).view(2, 20)


def adapter(folder, base, size=1.0, **settings):
    """Saves a PEFT adapter whose B has `size` times the usual values. Returns the logits without it and with it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **PLAIN)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", **settings))
    with torch.no_grad():
        before = model(input_ids=IDS).logits
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.02 * size)
        model.save_pretrained(folder)
        return before, model(input_ids=IDS).logits


@pytest.mark.parametrize(
    ("size", "is_loud", "dtype"),
    [(1, False, "bfloat16"), (0.02, False, "float16"), (0.02, True, "float32"), (1e-4, False, "float32")],
)
def test_auto_takes_the_narrowest_dtype_that_keeps_what_was_learnt(command, model_of, tmp_path, size, is_loud, dtype):
    base = model_of("llama", dtype=torch.bfloat16)
    if is_loud:
        # The same model, with activations that fp16 cannot hold.
        base = shutil.copytree(base, tmp_path / "base")
        weights = load_file(base / "model.safetensors")
        weights["model.layers.0.mlp.up_proj.weight"] *= 2**16
        weights["model.layers.0.mlp.down_proj.weight"] /= 2**16
        save_file(weights, base / "model.safetensors", {"format": "pt"})
    before, after = adapter(tmp_path / "adapter", base, size, exclude_modules=["down_proj"])
    printed = command(merge, run=tmp_path / "adapter", output_dir=tmp_path / "out").err

    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == dtype
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32, **PLAIN)
    assert tiny.distance(merged(input_ids=IDS).logits - before, after - before) < 0.25
    assert "warning" not in printed and (f"vLLM needs --dtype {dtype}" in printed) == (dtype != "bfloat16")


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=str)
def test_bf16_shows_what_a_short_dpo_run_has_learnt(run_of, evaluated, rows_of, settings):
    rows = rows_of("dpo", 48)
    run = run_of("dpo", data=rows, method="lora", precision="bf16", learning_rate=4e-6, batch_size=36, **settings)
    # Rounding moves one row's margin by more than was learnt. Over this many rows, that leaves about 3% of the mean.
    exact, half = (evaluated(run, data=rows_of("dpo", 2000), precision=one) for one in ("fp32", "bf16"))
    assert half["models"]["tuned"]["margin"]["value"] == pytest.approx(
        exact["models"]["tuned"]["margin"]["value"], rel=0.25
    )


def test_a_dora_run_opens_with_the_norms_that_it_was_trained_with(run_of, evaluated, rows_of, tmp_path):
    flags = dict(method="lora", use_dora=True, lora_target_modules=("embed_tokens",), learning_rate=1e-12)
    new = run_of("dpo", precision="bf16", **flags)
    # Its magnitudes are exact, so rounded norms move it away from the base.
    old = shutil.copytree(new, tmp_path / "old")
    (old / "run.json").write_text(json.dumps(json.loads((old / "run.json").read_text()) | {"rounds_dora_norms": True}))
    exact, rounded = (
        evaluated(run, data=rows_of("dpo"), precision="bf16")["models"]["tuned"]["margin"] for run in (new, old)
    )
    assert exact["high"] - exact["low"] < (rounded["high"] - rounded["low"]) / 10


def test_another_base_for_an_adapter_from_elsewhere_is_a_changed_base(command, model_of, tmp_path):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    adapter(tmp_path / "adapter", base)
    other, flags = model_of("llama", initializer_range=0.1), dict(run=tmp_path / "adapter", output_dir=tmp_path / "out")
    with pytest.raises(InputError, match=r"is another model(.|\n)*--allow_changed_base"):
        command(merge, model=other, **flags)
    assert not (tmp_path / "out").exists()

    def score(**flags):
        return open_run(tmp_path / "adapter", **flags).score("the cat", "red")

    wanted = score()
    assert score(model=model_of("llama")) == wanted != score(model=other, allow_changed_base=True)
    shutil.rmtree(base)
    with pytest.raises(InputError, match="cannot be compared"):
        score(model=other)
    assert score(model=model_of("llama"), allow_changed_base=True) == wanted


def test_what_a_killed_command_left_is_removed_and_work_in_progress_is_not(tmp_path):
    killed = (
        "import os, sys; from fa2_recipes.export.destination import new_folder\n"
        "with new_folder(sys.argv[1]) as folder: (folder / 'half').write_text('x'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "first"], check=False)
    (left,) = tmp_path.iterdir()
    (mine := tmp_path / ".notes.partial-draft").mkdir()
    (mine / "text").write_text("mine")
    with destination.new_folder(str(tmp_path / "second")) as folder:
        assert not left.exists()
        (folder / "whole").write_text("x")
        with destination.new_folder(str(tmp_path / "third")):
            pass
    assert {path.name for path in tmp_path.iterdir()} == {mine.name, "second", "third"}
    assert [path.name for path in (tmp_path / "second").iterdir()] == ["whole"]
