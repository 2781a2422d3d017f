"""A copy of `distill` trains, and its run is exported without the teacher."""

import runpy
import shutil
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file

from fa2_recipes import cli, export, new


@pytest.mark.slow
def test_a_copy_of_distill_trains_a_run_that_exports_without_its_teacher(
    flags_for, model_of, rows_of, tmp_path, monkeypatch
):
    teacher = shutil.copytree(model_of("llama", initializer_range=0.1), tmp_path / "teacher")
    new.main("distill", path := tmp_path / "my_distill.py")
    flags = flags_for(new, teacher=teacher, data=rows_of("sft"), method="lora", max_steps=2)
    monkeypatch.setattr(sys, "argv", [str(path), *tiny.argv(**flags)])
    runpy.run_path(str(path), run_name="__main__")
    shutil.rmtree(teacher)
    words = tiny.argv(run=flags["output_dir"], format="adapter", output_dir=tmp_path / "served")
    export.main(cli.parse(export.Config, words))
    served, trained = (
        load_file(tmp_path / "served/adapter_model.safetensors"),
        tiny.Finished(flags["output_dir"]).weights,
    )
    assert served.keys() == trained.keys() and all(torch.equal(served[name], trained[name]) for name in served)
