"""In bf16, the fused blocks are at most 1.5 times as far from fp32 as the stock modules are.

With `-s`, each test prints the ratios.
"""

import math

import pytest
import tiny
import torch
from test_blocks import FAMILIES, SETTINGS
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode

from fa2_recipes import dpo, reward, sft
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.batching.steps import fetch
from fa2_recipes.execution import exposing

pytest.importorskip("triton")

ROWS = 48
GPU = pytest.mark.gpu
LARGER = dict(hidden_size=1024, intermediate_size=2816, num_attention_heads=8, num_key_value_heads=2, head_dim=128)
LARGER |= dict(num_hidden_layers=8, initializer_range=0.03)
ODDEST = ("gemma4_text", "qwen3_5_text")
# The heads of the real models, which decide the kernels.
QWEN_3_5 = dict(head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128)
HEADS = {
    "gemma2": dict(head_dim=256),
    "gemma3_text": dict(head_dim=256),
    "gemma4_text": dict(head_dim=256, global_head_dim=512),
    "gemma4_unified_text": dict(head_dim=256, global_head_dim=512),
    "phi3": dict(head_dim=96),
    # And the real limit. At a low one, the few values that a rounding carries across it would decide the ratio.
    "gpt_oss": dict(head_dim=64, swiglu_limit=7.0),
    "qwen3_5_text": QWEN_3_5,
    "qwen3_5_moe_text": QWEN_3_5,
    "qwen3_next": QWEN_3_5,
}


@pytest.fixture
def three_ways(flags_for, rows_of, tmp_path):
    """Builds three trainers: for fp32 and bf16 on the stock modules, and for bf16 on the fused blocks."""

    def build(recipe, family="llama", shape=None, **changes):
        model = tiny.save_model(tmp_path / "model", family, torch.bfloat16, **shape or HEADS.get(family, {}))
        more = ["router_aux_loss_coef=0"] * (recipe is not reward) + ["disable_dropout=false"] * (recipe is not sft)
        flags = dict(model=model, data=rows_of("sft" if recipe is sft else "dpo", 64), trainer_args=more or None)
        ways = ("fp32", "bf16", "bf16")
        trainers = [tiny.trainer_of(recipe, **flags_for(recipe, **flags | changes, precision=way)) for way in ways]
        assert [trainer.forward.route.reason for trainer in trainers if trainer.forward.route.path != "fused"] == []
        return trainers

    return build


def scores_of(trainer, count=ROWS):
    forward, rows = trainer.forward, fetch(trainer.train_dataset, range(count))
    if forward.packed and not trainer.objective.head.writes_text:
        rows = [forward.head.as_packed(forward, row) for row in rows]
    with forward.running(), forward.autocast(), torch.no_grad():
        return forward.scores(trainer.model, MicroBatch(rows))


class RoutingByToken(TorchFunctionMode):
    """Inside, a token's id decides its experts. The router still gives their weights.

    A token that one rounding sends to another expert has a larger error than all the others together. Which path that
    happens to is chance, and would decide the ratio.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is embedding:
            self.ids, self.vocabulary = args[0].flatten(), len(args[1])
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        draws = torch.rand(self.vocabulary, *args[0].shape[1:], generator=torch.Generator().manual_seed(0))
        chosen = draws.to(self.ids.device)[self.ids].topk(result.indices.size(-1)).indices
        return type(result)((args[0].gather(-1, chosen), chosen))


def measure(trainer, is_stock):
    """The scores and the gradients of a model that has moved from its start, with the same dropout masks each time."""
    fused, packed = trainer.forward.fused, MicroBatch(fetch(trainer.train_dataset, range(ROWS))).packed
    tiny.without_stock_dropout(trainer)
    if is_stock:
        tiny.leave_to_stock(trainer)
    trainer.forward.use(tiny.roomy(trainer.forward.plan))
    trainer.set_mode(trainer.model, training=True)
    # Where fla is installed, the stock delta nets would take its kernels, which TRL's are made from.
    with exposing.same_dropout(fused, packed, seed=5), RoutingByToken(), trainer.forward.delta.stock_in_pytorch():
        tiny.step_of(trainer, ROWS)
        tiny.wake(trainer.model)
        scores = scores_of(trainer)
        values = scores["log_probs"][scores["label_mask"]] if "log_probs" in scores else scores["logits"]
        return {"scores": values, "gradients": tiny.step_of(trainer, ROWS)[1]}


def measure_all(trainers):
    return [measure(one, is_stock=at < 2) for at, one in enumerate(trainers)]


def assert_within_bound(label, exact, stock, fused):
    ratio = tiny.distance(fused, exact) / tiny.distance(stock, exact)
    print(f"error over stock's, {label}: {ratio:.2f}")
    assert ratio <= 1.5


def cases():
    """Each family with QLoRA, and each other setting on the plainest family and on the oddest."""
    pairs = [(family, "qlora") for family in FAMILIES]
    pairs += [(family, name) for family in ("llama", *ODDEST) for name in SETTINGS if name != "qlora"]
    for family, setting in pairs:
        for recipe in (sft, dpo, *[reward] * (family == "llama" and setting == "qlora")):
            yield pytest.param(family, setting, recipe, marks=GPU, id=f"{family}-{setting}-{recipe.__name__[12:]}")
    yield pytest.param("gemma3_text", "dropout", sft, id="here-sft")
    yield pytest.param("qwen3_5_text", "qlora", sft, id="here-delta-net", marks=pytest.mark.slow)
    yield pytest.param("gpt_oss", "qlora", dpo, id="here-experts", marks=pytest.mark.slow)
    yield pytest.param("llama", "qlora", reward, id="here-reward", marks=pytest.mark.slow)


@pytest.mark.parametrize(("family", "setting", "recipe"), list(cases()))
def test_each_family_and_setting(three_ways, family, setting, recipe):
    found = measure_all(three_ways(recipe, family, **SETTINGS[setting]))
    for name in found[0]:
        assert_within_bound(f"{family} {setting} {recipe.__name__[12:]} {name}", *(one[name] for one in found))


@GPU
@pytest.mark.parametrize(("method", "rank"), [("qlora", 16), ("lora", 16), ("qlora", 8), ("qlora", 32)])
def test_a_larger_llama(three_ways, method, rank):
    found = measure_all(three_ways(sft, shape=LARGER, method=method, lora_r=rank))
    for name in found[0]:
        assert_within_bound(f"larger llama {method} rank {rank} {name}", *(one[name] for one in found))


@pytest.mark.parametrize("shape", [pytest.param(None, id="here"), pytest.param(LARGER, id="gpu", marks=GPU)])
def test_the_pass_without_the_adapter(three_ways, shape):
    *stock, fused = three_ways(dpo, shape=shape)
    tiny.wake(fused.model)
    with fused.forward.fused.without_adapter():
        found = [scores_of(one) for one in (*map(tiny.leave_to_stock, stock), fused)]
    assert_within_bound("without the adapter", *(one["log_probs"][one["label_mask"]] for one in found))


@pytest.mark.parametrize("start", ["new", "trained"])
@pytest.mark.parametrize(
    "shape", [pytest.param(None, id="here", marks=pytest.mark.slow), pytest.param(LARGER, id="gpu", marks=GPU)]
)
def test_dpo_margins_at_a_tiny_rate(three_ways, train, tmp_path, shape, start):
    adapter = None
    if start == "trained":
        model = tiny.save_model(tmp_path / "model", "llama", torch.bfloat16, **shape or {})
        adapter = train(sft, "start", model=model, learning_rate=2e-4).folder
    *stock, fused = three_ways(dpo, shape=shape, adapter=adapter, learning_rate=1e-6, max_steps=5, eval_fraction=0)
    margins = []
    for trainer in (*map(tiny.leave_to_stock, stock), fused):
        before = scores_of(trainer, 64)["log_probs"].sum(1)
        trainer.train()
        chosen, rejected = (scores_of(trainer, 64)["log_probs"].sum(1) - before).chunk(2)
        margins.append(chosen - rejected)
        assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert_within_bound(f"margins of a {start} adapter", *margins)
