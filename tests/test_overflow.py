"""Families whose activations pass the range of fp16 train and answer in it all the same."""

import math

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from test_memory import rows_of_length
from transformers import AutoModelForCausalLM

from fa2_recipes import merge, precision, sft
from fa2_recipes.batching import Row, TokenSequence
from fa2_recipes.config.recipes import SFT
from fa2_recipes.errors import GuardError
from fa2_recipes.evaluation import open_run
from fa2_recipes.execution import memory
from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Request, Sampling
from fa2_recipes.system import hardware

ROWS = [Row([TokenSequence.of(range(5, 14), range(40, 40 + count))]) for count in (7, 12)]
# Each makes another value overflow, and leaves every weight within fp16.
GAINS = {
    "the stream": {"post_feedforward_layernorm": 3e4, "post_mlp_layernorm": 3e4},
    "the gated product": {"gate_proj": 1e3, "up_proj": 1e3},
    "attention's output": {"v_proj": 1e4, "o_proj": 1e3},
}


def overflowing(folder, family, place, dtype=torch.float32):
    tiny.save_model(folder, family, dtype)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        gain = next((gain for part, gain in GAINS[place].items() if name.endswith(f"{part}.weight")), 1)
        weights[name] = torch.full_like(weight, gain) if weight.dim() == 1 and gain > 1 else weight * gain
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def forward_of(folder, dtype):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear")).to(hardware.device())
    tiny.wake(model)
    precision.cast_frozen(model, dtype)
    return Forward(model, dtype)


def step(forward):
    """The log-probabilities, and the gradient of the adapter under the largest loss scale that keeps it finite."""
    for scale in (2.0**power for power in range(16, -1, -4)):
        forward.model.zero_grad()
        found = torch.cat([values for (values,) in forward.log_probs(ROWS)])
        (scale * found.mean()).backward()
        grad = torch.cat([one.flatten() for one in tiny.gradients_of(forward.model).values()]) / scale
        if grad.isfinite().all():
            break
    return found.detach(), grad


@pytest.mark.parametrize("device", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "place"),
    [
        ("gemma3_text", "the stream"),
        ("gemma4_text", "the stream"),
        ("gemma2", "attention's output"),
        ("glm4", "the gated product"),
    ],
)
def test_fp16_gives_what_fp32_gives(tmp_path, family, place, device):
    folder = overflowing(tmp_path, family, place)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, use_kernels=False)
    assert not stock(torch.tensor(ROWS[0].sequences[0].ids)[None]).logits.isfinite().all()

    narrow, wide = forward_of(folder, torch.float16), forward_of(folder, torch.float32)
    (found, grad), (wanted, wanted_grad) = step(narrow), step(wide)
    assert narrow.route.path == "packed"
    assert (found - wanted).abs().max() < 0.01
    assert (grad - wanted_grad).norm() < 0.02 * wanted_grad.norm()

    answers = [Request(list(range(5, 14)), 4) for _ in range(2)]
    for forward, request in zip((narrow, wide), answers, strict=True):
        with torch.no_grad(), forward.adding_before_rounding():
            Engine(forward).generate([request], Sampling(), lambda _: None)
    assert answers[0].drawn == answers[1].drawn
    assert answers[0].log_probs == pytest.approx(answers[1].log_probs, abs=0.01)


@pytest.mark.parametrize("family", ["gemma3_text", "glm4"])
def test_the_plan_counts_what_stays_in_fp32(tmp_path, family):
    forward = forward_of(tiny.save_model(tmp_path, family, intermediate_size=512), torch.float16)
    forward.check()

    def kept(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            forward.log_probs([Row([TokenSequence.of([5] * tokens, [7])])])
        return sum(storage.nbytes() for storage in storages.values())

    config = sft.Config(model=str(tmp_path), method="lora")
    footprint, _ = memory.needs(forward.model, config, SFT, forward.route, torch.float16, [rows_of_length(64, 2)], 1)
    assert sum(layer.kept for layer in footprint.parts) == pytest.approx((kept(12) - kept(4)) / 8, rel=0.2)


def test_merging_stores_a_dtype_in_which_plain_transformers_answers(tmp_path, capsys):
    base = overflowing(tmp_path / "base", "gemma3_text", "the stream", torch.float16)
    forward_of(base, torch.float32).model.save_pretrained(tmp_path / "adapter")

    def is_finite(dtype):
        merge.main(merge.Config(run=str(tmp_path / "adapter"), output_dir=str(tmp_path / dtype), dtype=dtype))
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / dtype, use_kernels=False)
        return merged(torch.tensor(ROWS[0].sequences[0].ids)[None]).logits.isfinite().all()

    assert is_finite("auto") and "warning" not in capsys.readouterr().err
    assert not is_finite("fp16") and "near the limit of fp16" in capsys.readouterr().err


@pytest.fixture
def without_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda: False)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "place"), [("gemma3_text", "the stream"), ("glm4", "the gated product")])
def test_a_card_without_bf16_trains_them_by_default(train, tmp_path, without_bf16, family, place):
    model = overflowing(tmp_path / "model", family, place)
    run = train(sft, model=model, precision="auto", max_steps=12, learning_rate=1e-2)
    results = run.record["results"]
    assert results["precision"] == "fp16"
    assert results["eval_after"]["eval_loss"] < results["eval_before"]["eval_loss"] < math.inf
    assert open_run(run.folder).generate("Say something.", max_new_tokens=4)


@pytest.mark.gpu
def test_another_family_that_overflows_is_told_a_precision_that_the_card_has(train, tmp_path, without_bf16):
    with pytest.raises(GuardError) as stopped:
        train(sft, model=overflowing(tmp_path / "model", "llama", "the gated product"), precision="auto")
    assert stopped.value.fix.endswith("the range of fp16. Start again with --precision fp32.")
