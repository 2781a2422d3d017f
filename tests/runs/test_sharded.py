"""A sharded model is never whole in one process, yet it trains, stops, resumes and is saved as a whole one is."""

import multimodal
import pytest
import tiny
import torch
from jobs import launch, needs_deepspeed, seen_by
from run_helpers import names
from test_foreign_adapters import GROWN, foreign

from fa2_recipes import dpo, merge, sft
from fa2_recipes.parallel.files import read_weights

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="compares in fp32 on the CPU")]


def assert_close(many, one, name):
    assert many.series("loss") == pytest.approx(one.series("loss"), abs=1e-4), name
    assert many.series("grad_norm") == pytest.approx(one.series("grad_norm"), rel=1e-3), name
    assert tiny.distance(many.weights, one.weights) < 1e-3, name


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_whatever_starts_from_the_bases_values_gets_the_whole_ones(flags_for, train, model_of, tmp_path, strategy):
    needs_deepspeed(strategy)
    wrapper = multimodal.save_model(tmp_path / "wrapper", "gemma3")
    foreign(tmp_path / "theirs", model_of("qwen2"), **GROWN)
    cases = {
        "stored tables": (sft, dict(model=None, adapter=tmp_path / "theirs", special_tokens=["<tool>"])),
        "dora": (sft, dict(use_dora=True)),
        "embeddings": (sft, dict(model=model_of("qwen2"), lora_modules_to_save=["embed_tokens", "lm_head"])),
        "tokens": (sft, dict(special_tokens=["<tool>", "bird"])),
        "adapter": (dpo, dict(adapter=train(sft, "start", method="lora").folder)),
        "tied tokens": (sft, dict(model=model_of("qwen2"), special_tokens=["<tool>"], method="full")),
        "shared keys": (sft, dict(model=model_of("gemma4_text"))),
        "towers": (sft, dict(model=wrapper, method="full")),
    }
    if strategy == "fsdp":
        untied = multimodal.save_model(tmp_path / "untied", "qwen3_vl")
        four_bit = multimodal.save_in_4_bits(tmp_path / "four-bit", untied, unquantized=["model.visual"])
        cases["stored in 4 bits, head too"] = (sft, dict(model=four_bit, method="qlora"))

    def flags(name, folder, **more):
        recipe, changes = cases[name]
        return flags_for(
            recipe, f"{name}-{folder}", **dict(method="lora", max_steps=2, eval_fraction=0) | changes | more
        )

    jobs = [
        dict(recipe=recipe.__name__, flags=flags(name, "many", strategy=strategy), piece_bytes=1)
        for name, (recipe, _) in cases.items()
    ]
    launch(tmp_path, jobs, 2)

    for name, (recipe, _) in cases.items():
        many = tiny.Finished(tmp_path / f"{name}-many")
        assert_close(many, tiny.run(recipe, **flags(name, "one")), name)
        assert strategy != "fsdp" or many.record["results"]["execution"]["path"] == "fused", name
    saved = tmp_path / "towers-many"
    assert 0.5 <= seen_by(1, saved)["share_loaded"] < 0.51
    assert len(names(saved, "model-*.safetensors")) > 2
    assert tiny.distance(multimodal.tower_tensors(saved), multimodal.tower_tensors(wrapper)) == 0
    assert not multimodal.load(saved, output_loading_info=True)[1]["missing_keys"]


def test_one_signal_stops_all_and_another_number_of_processes_goes_on(flags_for, tmp_path):
    cases = {"qlora": (sft, dict(method="qlora")), "full": (dpo, dict(method="full", learning_rate=1e-4))}

    def jobs(**more):
        return [
            dict(recipe=recipe.__name__, flags=flags_for(recipe, name, max_steps=4, strategy="fsdp", **changes), **more)
            for name, (recipe, changes) in cases.items()
        ]

    launch(tmp_path, jobs(stop=2), 2)
    ones = {
        name: tiny.run(recipe, **flags_for(recipe, f"{name}-one", max_steps=4, save_steps=2, **changes))
        for name, (recipe, changes) in cases.items()
    }
    for name, one in ones.items():
        checkpoint = tmp_path / name / "checkpoint-2"
        assert all(seen_by(rank, tmp_path / name)["stopped"].startswith("stopped after step 2") for rank in (0, 1))
        first, second = (path.stat().st_size for path in checkpoint.glob("shards/*.distcp"))
        assert first == pytest.approx(second, rel=0.05)
        assert tiny.distance(read_weights(checkpoint), read_weights(one.folder / "checkpoint-2")) < 1e-3
    merge.main(merge.Config(run=str(tmp_path / "full/checkpoint-2"), output_dir=str(tmp_path / "merged")))
    assert tiny.distance(tiny.Finished(tmp_path / "merged").weights, read_weights(tmp_path / "full/checkpoint-2")) == 0
    begun = {name: tiny.Finished(tmp_path / name).series("seconds") for name in cases}

    launch(tmp_path, jobs(), 3)
    for name, one in ones.items():
        many = tiny.Finished(tmp_path / name)
        assert many.series("seconds")[:2] == begun[name] and many.record["hardware"]["processes"] == 3
        assert_close(many, one, name)
