"""The fused layers compute what the plain modules do, under every memory plan."""

import dataclasses
import math

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from fa2_recipes import dpo, sft
from fa2_recipes.batching.rows import fetch
from fa2_recipes.batching.splitting import MicroBatch

pytest.importorskip("triton")
from fa2_recipes.fused import attending
from fa2_recipes.fused.layers import Layer
from fa2_recipes.ops import attention_backward, lora_input, swiglu, swiglu_lora

BOTH = [pytest.param("here"), pytest.param("gpu", marks=pytest.mark.gpu)]


def woken(flags, recipe=sft):
    trainer = tiny.trainer_of(recipe, **flags)
    tiny.wake(trainer.model)
    return trainer


@pytest.mark.parametrize(
    "changes",
    [
        dict(method="lora"),
        dict(lora_target_modules=["v_proj", "up_proj"], lora_r=5, lora_alpha=7),
        dict(lora_target_modules=["gate_proj", "up_proj", "o_proj"]),
        dict(lora_r=5),
        dict(lora_r=40),
        dict(attention="eager"),
    ],
    ids=str,
)
def test_loss_and_gradients_match_the_plain_modules(flags_for, model_of, changes):
    model = model_of("llama", attention_bias=True, mlp_bias=True, num_hidden_layers=3)
    fused, plain = (woken(flags_for(sft, model=model, fast=fast, **changes)) for fast in (True, False))
    (loss, gradients), (plain_loss, plain_gradients) = tiny.step_of(fused), tiny.step_of(plain)

    assert fused.engine.route.path == "fused"
    assert loss == pytest.approx(plain_loss, rel=1e-5)
    assert max(tiny.distance(gradients[name], plain_gradients[name]) for name in gradients) < 1e-4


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
    fused.engine.use(dataclasses.replace(fused.engine.plan, cached=0))
    gradients, plain_gradients = tiny.step_of(fused)[1], tiny.step_of(plain)[1]

    layers = fused.engine.fused.layers
    assert len({str([one.ranks for one in layer.projections]) for layer in layers}) == 4
    assert len({one.frozen_cells[0].data_ptr() for layer in layers for one in layer.projections}) == 4
    assert max(tiny.distance(gradients[name], plain_gradients[name]) for name in gradients) < 1e-4


@pytest.fixture
def as_on_hopper(monkeypatch):
    """The backward kernel runs in the interpreter, after a dense forward pass."""
    if torch.cuda.is_available():
        pytest.skip("test_gpu.py has the real forward kernels")
    monkeypatch.setattr(attending, "choose", lambda asked, *_: attending.Attention("eager", asked == "auto"))
    monkeypatch.setattr(attending, "attend_with_sums", tiny.attend_with_sums)


def test_a_wrong_backward_pass_of_attention_is_left_out_alone(as_on_hopper, flags_for, monkeypatch, capsys):
    sound = attention_backward.kernel
    monkeypatch.setattr(attention_backward, "kernel", lambda *arguments: (sound(*arguments), arguments[-1].neg_()))
    fused, plain = (woken(flags_for(sft, fast=fast)) for fast in (True, False))

    assert "backward pass in Triton failed its self-check, as its gradients" in capsys.readouterr().err
    assert fused.engine.route.path == "fused" and not fused.engine.fused.attend.own_backward
    assert tiny.distance(tiny.step_of(fused)[1], tiny.step_of(plain)[1]) < 1e-4


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_our_backward_pass_of_attention_matches_the_plain_modules(as_on_hopper, flags_for, model_of, family):
    fused, plain = (woken(flags_for(sft, model=model_of(family), fast=fast)) for fast in (True, False))
    gradients, plain_gradients = tiny.step_of(fused, 3)[1], tiny.step_of(plain, 3)[1]

    assert fused.engine.fused.attend.own_backward
    assert max(tiny.distance(gradients[name], plain_gradients[name]) for name in gradients) < 1e-4


@pytest.mark.parametrize("where", BOTH)
@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_every_memory_plan_gives_the_same_gradients(flags_for, model_of, family, where):
    trainer = woken(flags_for(sft, model=model_of(family, num_hidden_layers=3)))
    roomy = trainer.engine.plan
    wanted = tiny.step_of(trainer)
    tokens = MicroBatch(fetch(trainer.train_dataset, range(6))).packed.input_ids.size(1)
    seen = set()
    for recomputed, cached in ((0, 0), (1, 1), (2, 0), (None, 0)):
        budget = 1 if recomputed is None else roomy.footprint.need(tokens, recomputed, cached) / 0.96 + 1
        plan = dataclasses.replace(roomy, budget=budget, cached=cached)
        trainer.engine.use(plan)
        seen.add(plan.recompute(tokens))
        loss, gradients = tiny.step_of(trainer)
        assert loss == pytest.approx(wanted[0], rel=1e-6)
        assert tiny.distance(gradients, wanted[1]) < 1e-5
    assert seen == {(0, False), (1, False), (2, False), (3, True)}


@pytest.mark.parametrize(
    ("module", "name", "result", "rank"),
    [
        (lora_input, "fill", 3, 16),
        (swiglu_lora, "backward", 0, 16),
        (swiglu, "forward", 1, 32),
        (swiglu, "backward", 0, 32),
    ],
)
def test_the_self_check_leaves_a_wrong_kernel_for_the_plain_modules(
    train, monkeypatch, capsys, module, name, result, rank
):
    sound = getattr(module, name)

    def wrong(*arguments):
        returned = sound(*arguments)
        arguments[result].mul_(1.5)
        return returned

    monkeypatch.setattr(module, name, wrong)
    run = train(sft, lora_r=rank)

    assert run.record["results"]["execution"]["path"] == "packed"
    assert "the fused path failed its self-check" in capsys.readouterr().err
    assert run.series("loss") == pytest.approx(train(sft, "plain", fast=False, lora_r=rank).series("loss"), rel=1e-5)


@pytest.mark.parametrize("where", BOTH)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_new_adapters_reference_is_the_plain_model_after_the_adapter_has_moved(train, model_of, family, where):
    flags = dict(model=model_of(family), max_steps=4, eval_fraction=0)
    fused, plain = train(dpo, **flags), train(dpo, "plain", fast=False, **flags)

    assert fused.record["results"]["execution"]["path"] == "fused"
    assert fused.series("rewards/chosen")[0] == fused.series("rewards/rejected")[0] == 0
    assert abs(plain.series("rewards/margins")[-1]) > 0.1
    for name in ("rewards/chosen", "rewards/rejected", "loss"):
        assert fused.series(name) == pytest.approx(plain.series(name), abs=1e-3)


def test_the_self_check_covers_the_pass_without_the_adapter(train, monkeypatch, capsys):
    sound = Layer.forward_frozen
    monkeypatch.setattr(Layer, "forward_frozen", lambda *arguments: -sound(*arguments))

    assert train(dpo, max_steps=1).record["results"]["execution"]["path"] == "packed"
    assert "the fused path failed its self-check" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(lora_dropout=0.1), "LoRA dropout"),
        (dict(lora_modules_to_save=["lm_head"]), "training lm_head"),
        (dict(method="full"), "full fine-tuning"),
    ],
)
def test_what_is_not_covered_takes_the_packed_path_and_says_why(train, capsys, changes, reason):
    assert train(sft, max_steps=1, **changes).record["results"]["execution"]["path"] == "packed"
    assert f"packed rows: the fused layers do not cover {reason}" in capsys.readouterr().err


def log_probs_of(trainer, count):
    """Each answer's log-probabilities, token by token, in a table padded with zeros."""
    with trainer.engine.running(), trainer.engine.autocast(), torch.no_grad():
        scores = trainer.engine.scores(trainer.model, MicroBatch(fetch(trainer.train_dataset, range(count))))
    return scores["log_probs"][scores["label_mask"]], scores["log_probs"].sum(1)


@pytest.fixture(params=BOTH)
def three_ways(request, flags_for, rows_of, tmp_path):
    """Builds the trainers of fp32 on the plain modules, bf16 on the plain modules, and bf16 fused."""
    larger = dict(hidden_size=1024, intermediate_size=2816, num_attention_heads=8, num_key_value_heads=2, head_dim=128)
    shape = larger | dict(num_hidden_layers=8, initializer_range=0.03) if request.param == "gpu" else {}
    model = tiny.save_model(tmp_path / "model", "llama", torch.bfloat16, **shape)

    def build(recipe, **changes):
        data = rows_of("sft" if recipe is sft else "dpo", 64)
        ways = (dict(precision="fp32", fast=False), dict(precision="bf16", fast=False), dict(precision="bf16"))
        return [tiny.trainer_of(recipe, **flags_for(recipe, model=model, data=data, **way | changes)) for way in ways]

    build.model = model
    return build


@pytest.mark.parametrize(("method", "rank"), [("qlora", 16), ("lora", 16), ("qlora", 8), ("qlora", 32)])
def test_in_bf16_it_errs_no_more_than_stock(three_ways, method, rank):
    trainers = three_ways(sft, method=method, lora_r=rank)
    for trainer in trainers:
        tiny.wake(trainer.model)
    assert trainers[2].engine.route.path == "fused"
    for name, measure in (
        ("log-probs", lambda t: log_probs_of(t, 32)[0]),
        ("gradients", lambda t: tiny.step_of(t, 32)[1]),
    ):
        exact, stock, fused = map(measure, trainers)
        ratio = tiny.distance(fused, exact) / tiny.distance(stock, exact)
        print(f"error of the fused {name} over stock's, {method} of rank {rank}: {ratio:.2f}")
        assert ratio <= 1.5


def test_in_bf16_the_pass_without_the_adapter_errs_no_more_than_stock(three_ways):
    trainers = three_ways(dpo)
    exact, stock, blank = (log_probs_of(trainer, 32)[0] for trainer in trainers)
    tiny.wake(trainers[2].model)
    with trainers[2].engine.fused.without_adapter():
        frozen = log_probs_of(trainers[2], 32)[0]
    ratio = tiny.distance(frozen, exact) / tiny.distance(stock, exact)
    print(f"error without the adapter over stock's: {ratio:.2f}; from a blank one: {tiny.distance(frozen, blank):.1e}")
    assert ratio <= 1.5


@pytest.mark.parametrize("start", ["fresh", "trained"])
def test_in_bf16_dpo_margins_at_a_tiny_rate_err_no_more_than_stock(three_ways, train, start):
    adapter = train(sft, "start", model=three_ways.model, learning_rate=2e-4).folder if start == "trained" else None
    margins = []
    for trainer in three_ways(dpo, adapter=adapter, learning_rate=1e-6, max_steps=5, eval_fraction=0):
        before = log_probs_of(trainer, 64)[1]
        trainer.train()
        chosen, rejected = (log_probs_of(trainer, 64)[1] - before).chunk(2)
        margins.append(chosen - rejected)
        assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    exact, stock, fused = margins
    ratio = tiny.distance(fused, exact) / tiny.distance(stock, exact)
    print(f"error of the fused margins over stock's, {start} adapter: {ratio:.2f}")
    assert ratio <= 1.5


def test_running_out_of_memory_does_the_step_again_in_less(flags_for, monkeypatch, capsys):
    trainer = woken(flags_for(sft))
    wanted, before = tiny.step_of(trainer, 18), trainer.engine.plan
    trainer.engine.use(dataclasses.replace(before, capacity=256))
    sound, calls = swiglu_lora.backward, []

    def fails_once(*tensors):
        # In the second micro-batch, when the first has left its gradients.
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        return sound(*tensors)

    monkeypatch.setattr(swiglu_lora, "backward", fails_once)
    loss, gradients = tiny.step_of(trainer, 18)

    assert "ran out; doing the step again" in capsys.readouterr().err and trainer.engine.plan.budget < before.budget
    assert loss == pytest.approx(wanted[0], rel=1e-6) and tiny.distance(gradients, wanted[1]) < 1e-5
