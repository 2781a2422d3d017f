"""A long row runs in tiles when the memory plan asks for it, with the same loss and gradients."""

import pytest
import tiny
import torch
from test_blocks import SETTINGS
from test_delta_nets import Allocations
from test_memory import rows_of_length
from transformers import AutoConfig

from fa2_recipes import dpo, sft
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.batching.steps import row_of
from fa2_recipes.config.recipes import SFT
from fa2_recipes.errors import InputError
from fa2_recipes.execution import memory, route
from fa2_recipes.execution.footprint import TILES, Saving
from fa2_recipes.fused import attending
from fa2_recipes.fused.projection import Projection
from fa2_recipes.models.loading import trainable_skeleton
from fa2_recipes.system import hardware

GIB = 2**30
SLOW = pytest.mark.slow


def take_tiles(monkeypatch):
    monkeypatch.setattr(memory.Plan, "saving", lambda plan, _: Saving(plan.footprint.layers, True, TILES))


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("recipe", "family", "changes"),
    [
        (dpo, "llama", {}),
        (sft, "gemma4_text", SETTINGS["full"]),
        pytest.param(sft, "granite", SETTINGS["embeddings"], marks=SLOW),
        pytest.param(sft, "olmo3", SETTINGS["dora"], marks=SLOW),
        pytest.param(sft, "qwen3_5_text", SETTINGS["rslora"], marks=SLOW),
        pytest.param(sft, "gemma4_moe", {}, marks=SLOW),
        pytest.param(sft, "gpt_oss", SETTINGS["full"], marks=SLOW),
        pytest.param(sft, "llama", dict(lora_target_modules=["up_proj"]), marks=SLOW),
    ],
)
def test_tiled_and_whole_agree(flags_for, model_of, monkeypatch, recipe, family, changes, precision):
    model = model_of(family, num_attention_heads=4, num_key_value_heads=2)
    trainer = tiny.trainer_of(recipe, **flags_for(recipe, model=model, precision=precision, **changes))
    tiny.step_of(trainer)
    tiny.wake(trainer.model)
    whole = tiny.step_of(trainer)
    take_tiles(monkeypatch)
    trainer.forward.fused.cache(0)
    tiled = tiny.step_of(trainer)

    assert trainer.forward.fused.tiles == TILES
    if precision == "fp32":
        tiny.assert_same_step(tiled, whole)
    assert tiny.distance(tiled[1], whole[1]) < 0.03


def test_attention_takes_its_heads_in_parts(flags_for, model_of, monkeypatch):
    trainer = tiny.trainer_of(
        sft, **flags_for(sft, model=model_of("llama", num_attention_heads=8, num_key_value_heads=4))
    )
    take_tiles(monkeypatch)
    heads, attend = [], attending.attend_gathered

    def watched(backend, query, key, *rest):
        if query.requires_grad:
            heads.append((query.size(1), key.size(1)))
        return attend(backend, query, key, *rest)

    monkeypatch.setattr(attending, "attend_gathered", watched)
    tiny.step_of(trainer)
    assert heads == 2 * 4 * [(2, 1)]


def test_each_tile_has_dropout_masks_of_its_own_in_both_passes(flags_for, monkeypatch):
    trainer = tiny.trainer_of(sft, **flags_for(sft, lora_dropout=0.3))
    tiny.wake(trainer.model)
    take_tiles(monkeypatch)
    trainer.forward.fused.seed, made, masks = 5, [], Projection.masks
    monkeypatch.setattr(Projection, "masks", lambda *args: made.append(masks(*args)) or made[-1])
    grads = {name: grad for name, grad in tiny.step_of(trainer)[1].items() if ".mlp." in name}
    assert len(set(made)) == 2 * (2 + 2 * TILES)

    size, losses = float(torch.cat([grad.flatten() for grad in grads.values()]).norm()), []
    for step in (0.01, -0.02):
        for name, grad in grads.items():
            trainer.model.get_parameter(name).data += step / size * grad
        losses.append(tiny.step_of(trainer)[0])
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(size, rel=2e-3)


def test_tiles_save_what_the_plan_counts(flags_for, model_of):
    forward = tiny.trainer_of(sft, **flags_for(sft, model=model_of("llama", intermediate_size=2048))).forward
    batch = MicroBatch([row_of({"input_ids": [first] * 65, "labels": [first] * 65}) for first in range(3, 19)])
    forward.recompute(2, 2, offload=False)
    peaks = []
    for forward.fused.tiles in (1, TILES):
        with forward.running(), Allocations() as allocations:
            forward.scores(forward.model, batch)["log_probs"].sum().backward()
        peaks.append(allocations.peak)
    counted = forward.footprint.need(1024, Saving(2)) - forward.footprint.need(1024, Saving(2, tiles=TILES))

    assert peaks[0] - peaks[1] >= counted > 0 and peaks[1] < peaks[0] / 4


def test_a_run_in_little_memory_takes_tiles_and_says_so(flags_for, train, model_of, monkeypatch, capsys):
    monkeypatch.setattr(memory, "_LEAST_TILED", 0)
    monkeypatch.setattr(memory, "_CAPACITIES", (16,))
    flags = dict(model=model_of("llama", intermediate_size=2048), max_steps=1)
    forward = tiny.trainer_of(sft, **flags_for(sft, **flags)).forward
    tiled = train(
        sft, "tiled", max_memory=f"{memory.least(forward.footprint, forward.workload) / 2**20 + 0.01}MiB", **flags
    )
    whole = train(sft, "whole", **flags)

    assert [run.record["results"]["execution"]["tiles"] for run in (tiled, whole)] == [TILES, 1]
    assert " ".join(capsys.readouterr().err.split()).count("the longest row in 8 tiles") == 1
    for name in ("loss", "grad_norm", "eval_loss"):
        assert tiled.series(name) == pytest.approx(whole.series(name), rel=1e-4)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """What a plan is made from, for Llama-3-8B under QLoRA and rows of some length."""
    folder, objective = tmp_path_factory.mktemp("8b"), SFT
    AutoConfig.for_model("llama", vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(
        folder
    )
    config = sft.Config(model=str(folder))
    model = trainable_skeleton(config)
    way = route.choose(model, route.ForwardSettings.of(config, objective))
    return lambda length: memory.needs(model, config, objective, way, torch.bfloat16, [rows_of_length(length, 2)], 1)


def test_a_whole_window_is_planned_in_24_gib_if_the_host_has_room(llama_8b):
    footprint, workload = needs = llama_8b(131_072)
    plan = memory.choose(*needs, 24 * GIB, host=32 * GIB)

    assert plan.cached == 0
    assert plan.saving(131_071) == Saving(32, True, TILES) and plan.offloaded(workload) == 32 * GIB
    assert "up to 32.0 GiB of the host's memory" in plan.describe(workload)
    assert footprint.need(131_071, Saving(32, offload=True)) > 30 * GIB
    with pytest.raises(InputError, match=r"offloads 32\.0 GiB to the host, which has 24\.0 GiB"):
        memory.choose(*needs, 24 * GIB, host=24 * GIB)
    for host, tiles, offload in ((32 * GIB, 1, True), (0, TILES, False)):
        plan = memory.choose(*needs, 58 * GIB, host=host)
        assert plan.saving(131_071) == Saving(32, offload, tiles)


def test_rows_that_share_a_micro_batch_are_never_tiled(llama_8b):
    footprint, _ = llama_8b(2048)
    assert memory.Plan(footprint, 8 * GIB, capacity=16384, cached=0).saving(16384).tiles == 1
    assert memory.Plan(footprint, 8 * GIB, capacity=16384, cached=0).saving(16385).tiles == TILES


def test_too_little_memory_on_the_host_is_refused_before_the_weights_load(
    flags_for, train, model_of, monkeypatch, capsys
):
    flags = dict(model=model_of("llama", num_hidden_layers=4))
    forward = tiny.trainer_of(sft, **flags_for(sft, **flags)).forward
    monkeypatch.setattr(hardware, "offload_memory", lambda: 1000)
    capsys.readouterr()
    with pytest.raises(InputError, match="to the host"):
        train(
            sft, "small", max_memory=f"{memory.least(forward.footprint, forward.workload) / 2**20 + 0.01}MiB", **flags
        )
    assert "weights train" not in capsys.readouterr().err
