"""The sampler draws from the model's distribution, and an answer does not depend on the others in its batch."""

from types import SimpleNamespace

import multimodal
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from fa2_recipes import hardware, models, precision, sft
from fa2_recipes.inference import generation, plain_layers
from fa2_recipes.inference.sampling import Sampler


def sampler(seeds, **changes):
    settings = dict(temperature=0.7, top_k=0, top_p=1.0, min_p=None, repetition_penalty=1.0) | changes
    return Sampler([(seed,) for seed in seeds], SimpleNamespace(**settings))


@pytest.mark.parametrize(
    ("changes", "weights"),
    [
        ({}, [8, 0, 4, 2, 1]),
        (dict(top_k=3), [8, 0, 4, 2, 0]),
        (dict(top_p=0.7), [8, 0, 4, 0, 0]),
        (dict(min_p=0.2), [8, 0, 4, 2, 0]),
        (dict(repetition_penalty=3), [2, 0, 4, 2, 1]),
    ],
)
def test_tokens_are_drawn_by_their_probability(changes, weights):
    count, device = 4000, hardware.device()
    odds = torch.tensor([8.0, 0, 4, 2, 1], device=device)
    own = sampler(range(count), **changes)
    left = own.for_batch(range(count), 1)(odds.new_zeros(count, 1).long(), 0.7 * odds.log().repeat(count, 1))
    shares = (left.argmax(1).bincount(minlength=5) / count).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share > 0 for share in shares] == [weight > 0 for weight in weights]
    (token,), (log_prob,) = own.drawn(7, 1)
    assert token == left[7].argmax() and log_prob == pytest.approx(float((odds[token] / 15).log()), abs=1e-5)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "mamba", "qwen3_5"])
def test_a_group_that_shares_its_prompt_gets_the_answers_of_each_row_alone(model_of, tmp_path, family):
    if family in multimodal.FAMILIES:
        model = multimodal.load(multimodal.save_model(tmp_path, family))
    else:
        model = AutoModelForCausalLM.from_pretrained(model_of(family))
    model, tokenizer = model.to(hardware.device()).eval(), tiny.tokenizer()
    prompts = [list(range(10, 30))] * 2 + [list(range(40, 45))] * 2
    with generation.predicting(model, None):
        together = sampler(range(4))
        generation.generate(model, tokenizer, prompts, 3, sampler=together)
        for at, prompt in enumerate(prompts):
            alone = sampler([at])
            generation.generate(model, tokenizer, [prompt], 3, sampler=alone)
            (ids, log_probs), wanted = together.drawn(at, 3), alone.drawn(0, 3)
            assert ids == wanted[0] and log_probs == pytest.approx(wanted[1], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "flags", "room", "replaced"),
    [
        ("qwen2", dict(method="qlora", use_rslora=True), 2**30, 14),
        ("llama", dict(method="qlora"), 4 * (128 * 128 + 128 * 64), 14),
        ("llama", dict(method="lora"), 0, 14),
        ("qwen2", dict(method="lora", frozen_products="fp8"), 4 * 128 * 128, 14),
        ("qwen2", dict(method="qlora", use_dora=True), 0, 14),
        ("gpt2", dict(method="lora"), 2**30, 0),
    ],
)
def test_the_plain_layers_give_the_logits_of_peft(model_of, monkeypatch, family, flags, room, replaced):
    monkeypatch.setattr(hardware, "require_fp8", lambda _: None)  # Generating takes no FP8 product.
    model = models.load(sft.Config(model=model_of(family), **flags), torch.float32).eval()
    precision.set_compute_dtype(model, torch.float32)
    tiny.wake(model)
    ids = torch.arange(10, 40, device=hardware.device()).view(2, -1)
    with torch.no_grad():
        wanted = model(input_ids=ids).logits
        for fused in (False, True):
            with plain_layers.in_place_of_lora(model, torch.float32, room, fused=fused):
                count = sum(hasattr(one, "lora_A") and "forward" in vars(one) for one in model.modules())
                assert count == (replaced if fused or "use_dora" not in flags else 0)
                assert tiny.distance(model(input_ids=ids).logits, wanted) < 1e-5


@pytest.mark.parametrize(("method", "room"), [("lora", 0), ("qlora", 0), ("qlora", 2**30)])
def test_a_small_adapter_does_not_round_away_in_the_plain_layers(model_of, method, room):
    model = models.load(sft.Config(model=model_of("qwen2"), method=method), torch.bfloat16).eval()
    precision.set_compute_dtype(model, torch.bfloat16)
    precision.cast_frozen(model, torch.bfloat16)
    layer = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    torch.manual_seed(0)
    x, outputs = torch.randn(4000, 128).to(up.device, torch.bfloat16), []
    with generation.predicting(model, torch.bfloat16):
        for size in (0, 2e-5):
            up.normal_(std=size)
            with plain_layers.in_place_of_lora(model, torch.bfloat16, room, fused=True):
                outputs.append(layer(x).float())
    # The term is far below an output's last bit. So it shows only on average, in the outputs that it tips over.
    term = layer.scaling["default"] * x.float() @ down.detach().T @ up.detach().T
    assert float(((outputs[1] - outputs[0]) * term).sum() / term.square().sum()) == pytest.approx(1, abs=0.1)
