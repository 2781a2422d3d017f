"""The fused blocks give the same step under every memory plan, and hold no memory that they should not."""

import contextlib
import dataclasses
import gc
import math

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from fa2_recipes import dpo, sft
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.batching.steps import fetch
from fa2_recipes.precision.passes import PassWatcher

pytest.importorskip("triton")
from fa2_recipes.execution.footprint import Saving
from fa2_recipes.fused import attending
from fa2_recipes.ops import glu_lora

BOTH = [pytest.param("here"), pytest.param("gpu", marks=pytest.mark.gpu)]


def woken(flags, recipe=sft):
    trainer = tiny.trainer_of(recipe, **flags)
    tiny.wake(trainer.model)
    return trainer


def test_layers_with_different_adapters_share_one_set_of_buffers(flags_for, model_of, train):
    model = model_of("llama", num_hidden_layers=4)
    adapter = train(sft, "start", model=model, max_steps=1).folder
    ranks = {"layers.0.self_attn.q_proj": 4, "layers.1.mlp.gate_proj": 8, "layers.2.self_attn.o_proj": 2}
    config = LoraConfig.from_pretrained(adapter)
    config.rank_pattern, config.alpha_pattern = (
        ranks,
        {name: rank * config.lora_alpha / 16 for name, rank in ranks.items()},
    )
    config.exclude_modules = ["layers.3.mlp.down_proj"]
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(adapter)
    fused, plain = (woken(flags_for(sft, model=model, adapter=adapter, fast=fast)) for fast in (True, False))
    fused.forward.use(dataclasses.replace(fused.forward.plan, cached=0))
    gradients, plain_gradients = tiny.step_of(fused)[1], tiny.step_of(plain)[1]

    layers = fused.forward.fused.layers
    assert len({str([one.ranks for one in layer.projections]) for layer in layers}) == 4
    assert len({one.base_cells[0].data_ptr() for layer in layers for one in layer.projections}) == 4
    assert max(tiny.distance(gradients[name], plain_gradients[name]) for name in gradients) < 1e-4


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_our_attention_kernels_give_the_stock_step(flags_for, model_of, family, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("they take half precision on a GPU, which test_accuracy.py has")
    trainer = woken(flags_for(sft, model=model_of(family)))
    monkeypatch.setattr(attending, "choose", lambda *_: attending.Kernels(attending.TRITON, own_backward=True))
    trainer.forward.fuse()

    assert [str(kernels) for kernels in trainer.forward.fused.attention_kernels().values()] == ["triton"]
    with contextlib.closing(PassWatcher(trainer.model, None)) as audit:
        step = tiny.step_of(trainer, 2)
    assert audit.passes["policy"].kernels == {torch.float32}
    tiny.assert_same_step(step, tiny.stock_step_of(trainer, 2))


@pytest.mark.parametrize("where", BOTH)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_moe", "starcoder2"])
def test_every_memory_plan_gives_the_same_gradients(flags_for, model_of, family, where):
    trainer = woken(flags_for(sft, model=model_of(family)))
    roomy = trainer.forward.plan
    wanted = tiny.step_of(trainer)
    tokens = MicroBatch(fetch(trainer.train_dataset, range(6))).packed.input_ids.size(1)
    seen = set()
    for recomputed, cached in ((0, 0), (1, bool(roomy.cached)), (None, 0)):
        budget = 1 if recomputed is None else roomy.footprint.need(tokens, Saving(recomputed), cached) / 0.96 + 1
        plan = dataclasses.replace(roomy, budget=budget, cached=cached)
        trainer.forward.use(plan)
        seen.add(plan.saving(tokens))
        loss, gradients = tiny.step_of(trainer)
        assert loss == pytest.approx(wanted[0], rel=1e-6)
        assert tiny.distance(gradients, wanted[1]) < 1e-5
    assert seen == {Saving(0), Saving(1), Saving(2, offload=True)}


@pytest.mark.parametrize("where", BOTH)
@pytest.mark.parametrize("family", ["qwen2", "gemma4_text"])
def test_a_new_adapters_reference_is_the_plain_model_after_the_adapter_has_moved(train, model_of, family, where):
    flags = dict(model=model_of(family), max_steps=4, eval_fraction=0)
    fused, plain = train(dpo, **flags), train(dpo, "plain", fast=False, **flags)

    assert fused.record["results"]["execution"]["path"] == "fused"
    assert fused.series("rewards/chosen")[0] == fused.series("rewards/rejected")[0] == 0
    assert abs(plain.series("rewards/margins")[-1]) > 0.1
    for name in ("rewards/chosen", "rewards/rejected", "loss"):
        assert fused.series(name) == pytest.approx(plain.series(name), abs=1e-3)


def test_a_finished_trainer_frees_its_dequantized_weights_and_can_still_evaluate(flags_for):
    def buffers():
        shapes = {(math.prod(one.buffer_shape),) for one, _ in trainer.forward.fused.projections()}
        tensors = (value for value in gc.get_objects() if type(value) is torch.Tensor)
        return sum(tensor.shape in shapes and not tensor.is_meta and not tensor._is_view() for tensor in tensors)

    gc.collect()
    trainer = tiny.trainer_of(sft, **flags_for(sft, lora_r=48, max_steps=1))
    before = trainer.evaluate()["eval_loss"]
    held = buffers()
    trainer.train()

    assert held - buffers() == 4 * trainer.forward.plan.cached == 8
    assert trainer.evaluate()["eval_loss"] < before


def test_running_out_of_memory_does_the_step_again_in_less(flags_for, monkeypatch, capsys):
    trainer = woken(flags_for(sft))
    wanted, before = tiny.step_of(trainer, 18), trainer.forward.plan
    trainer.forward.use(dataclasses.replace(before, capacity=256))
    sound, calls = glu_lora.backward, []

    def fails_once(*tensors):
        # In the second micro-batch, when the first has left its gradients.
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        return sound(*tensors)

    monkeypatch.setattr(glu_lora, "backward", fails_once)
    loss, gradients = tiny.step_of(trainer, 18)

    assert "ran out; doing the step again" in capsys.readouterr().err and trainer.forward.plan.budget < before.budget
    assert loss == pytest.approx(wanted[0], rel=1e-6) and tiny.distance(gradients, wanted[1]) < 1e-5
