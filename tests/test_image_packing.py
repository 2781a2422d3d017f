"""Packed rows with images share what they can, and train alike whatever the memory plan and the kernels."""

from functools import partial

import grpo_rewards
import image_rows
import pytest
import tiny
import tiny_vision
import torch
from torch.utils.checkpoint import checkpoint

from fa2_recipes import grpo
from fa2_recipes.batching.packing import packed_length
from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.execution.forward import Forward
from fa2_recipes.fused import attending
from fa2_recipes.inspection import internals

SLOW = pytest.mark.slow


def test_the_answers_to_one_text_with_several_images_share_each_image():
    prompt = [5, 6, 7, 8, *[9] * 20, 10, 11]
    groups = [[TokenSequence.of(prompt, [at, 2], [Media(4, 20, name)]) for at in (20, 21, 22)] for name in "ab"]
    rows = [Row([one]) for group in groups for one in group]

    assert packed_length(rows) == packed_length(rows[:3]) + packed_length(rows[3:]) - 4
    assert packed_length(rows[:3]) == len(prompt) - 1 + 3 * 2


def passes(forward, examples):
    """The log-probabilities and the gradients."""
    found = [values for (values,) in forward.log_probs(image_rows.rows_of(examples))]
    with forward.running():
        return torch.cat(found).detach().cpu(), image_rows.gradients(forward.model, found)


def stock_passes(folder, model, examples):
    twin = image_rows.stock_twin(folder, model)
    wanted = [image_rows.stock_log_probs(twin, one) for one in examples]
    return torch.cat(wanted).detach(), image_rows.gradients(twin, wanted)


def gap(found, wanted):
    """The larger relative error: that of the log-probabilities, or of all gradients together."""
    assert found[1].keys() == wanted[1].keys()
    gradients = [torch.cat([some[name].cpu().flatten() for name in wanted[1]]) for _, some in (found, wanted)]
    return max(tiny.distance(found[0], wanted[0]), tiny.distance(*gradients))


@pytest.mark.parametrize("family", ["qwen3_vl", *(pytest.param(one, marks=SLOW) for one in ("gemma3", "gemma4_e2b"))])
def test_recomputing_and_tiling_give_the_gradients_of_stock_transformers(tmp_path, family):
    folder = tiny_vision.save_model(tmp_path, family, num_attention_heads=4, num_key_value_heads=2)
    model, examples = image_rows.load(folder, train_vision=family == "qwen3_vl"), image_rows.mixed(folder)
    forward, wanted = Forward(model, torch.float32), stock_passes(folder, model, examples)
    forward.allow_images()
    forward.check()

    for forward.fused.tiles in (1, 4):
        forward.fused.recomputed, forward.fused.offload = len(forward.fused.layers), True
        assert gap(passes(forward, examples), wanted) < 1e-4

    forward.step_down("asked")
    for layer in forward.base.get_decoder().layers:
        internals.set_checkpointing(layer, True, partial(checkpoint, use_reentrant=False))
    model.train()
    assert gap(passes(forward, examples), wanted) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_in_bf16_our_kernels_read_gemmas_images_as_stock_transformers_does(tmp_path, family):
    folder = tiny_vision.save_model(tmp_path, family, head_dim=256)
    model, examples = image_rows.load(folder, torch.bfloat16), image_rows.mixed(folder)
    forward = Forward(model, torch.bfloat16)

    found = passes(forward, examples)

    kernels = forward.fused.attention_kernels()[256]
    assert kernels.yields_images or kernels.backend == attending.TRITON
    assert gap(found, stock_passes(folder, model, examples)) < 0.05


@SLOW
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_grpo_trains_on_the_images_that_it_sampled_with(tmp_path, family):
    flags = dict(model=tiny_vision.save_model(tmp_path / "model", family), output_dir=tmp_path / "run")
    flags |= dict(data=tiny_vision.save_rows(tmp_path / "rows.jsonl", "grpo", 4), eval_fraction=0, precision="fp32")
    flags |= dict(reward=f"{grpo_rewards.__file__}:same", num_generations=4, batch_size=16, max_completion_length=4)
    trainer = tiny.trainer_of(grpo, **flags)
    tiny.wake(trainer.model)

    tiny.step_of(trainer, 4)

    rows = trainer.outcome.rows
    assert sorted(len(row.sequences[0].media) for row in rows) == [0] * 4 + [1] * 8 + [2] * 4
    with torch.no_grad():
        for row, (found,) in zip(rows, trainer.forward.log_probs(rows), strict=True):
            (text,) = row.sequences
            # The sampler gives the others the small share of the image tokens, which it never draws.
            gaps = text.values["sampled"][text.mask] - found.cpu().numpy()
            assert gaps.min() > 0 and gaps.max() < 0.02, gaps
