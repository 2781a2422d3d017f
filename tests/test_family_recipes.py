"""The files in recipes/ for the newer families train a tiny model that is stored as the one they name is."""

from pathlib import Path

import multimodal
import pytest
import tiny
from test_stored_forms import MXFP4, quantize

from fa2_recipes import dpo, sft

LONG = dict(max_position_embeddings=4096)
RECIPES = {
    "qwen3.5-4b-sft": lambda at: multimodal.save_model(at, "qwen3_5", **LONG),
    "gemma-4-26b-a4b-dpo": lambda at: multimodal.save_model(at, "gemma4_moe", **LONG),
    "qwen3-30b-a3b-sft": lambda at: tiny.save_model(at, "qwen3_moe", **LONG),
    "gpt-oss-20b-sft": lambda at: quantize(tiny.save_model(at.with_name("dense"), "gpt_oss", **LONG), at, MXFP4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_trains_on_the_fused_path(tmp_path, name):
    task, path = name.rpartition("-")[2], Path(__file__).parents[1] / "recipes" / f"{name}.yaml"
    (data := tmp_path / "data").mkdir()
    splits = ("train_sft",) if task == "sft" else ("train_prefs", "test_prefs")
    for seed, split in enumerate(splits):
        tiny.save_rows(data / f"{split}.jsonl", task, 12, seed)
    files = "".join(f"  - {{split: {split}, path: {split}.jsonl}}\n" for split in splits)
    (data / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")
    flags = dict(model=RECIPES[name](tmp_path / "base"), data=data, output_dir=tmp_path / "run", max_steps=3)
    run = tiny.run(sft if task == "sft" else dpo, config=path, **flags)

    assert run.record["status"] == "finished" and run.record["results"]["execution"]["path"] == "fused"
    assert run.series("loss")[-1] < run.series("loss")[0]
    assert any(".experts." in key and "lora_B" in key and b.any() for key, b in run.weights.items()) == (
        "3.5" not in name
    )
