"""A new DoRA adapter leaves a half-precision model as it is."""

import copy

import pytest
import tiny
import torch
from peft.tuners.lora import LoraLayer
from test_precision import stock_dpo

from fa2_recipes import cli, models, precision, sft
from fa2_recipes.precision.policy import without_input_copies
from fa2_recipes.system import hardware

CASES = {
    "lora": ("llama", dict(method="lora")),
    "qlora": ("llama", dict(method="qlora")),
    "embedding": ("llama", dict(method="lora", lora_target_modules=["embed_tokens", "q_proj"])),
    "transposed": ("gpt2", dict(method="lora")),
}


def new(model_of, case, dtype=torch.bfloat16, is_old=False):
    family, flags = CASES[case]
    config = cli.parse(sft.Config, tiny.argv(model=model_of(family), use_dora=True, **flags))
    config.rounds_dora_norms = is_old
    model = models.load(config, dtype)
    precision.set_compute_dtype(model, dtype)
    return model.eval()


def logits(model):
    return model(input_ids=torch.arange(3, 43, device=hardware.device()).view(2, 20)).logits.detach()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_first_magnitude_is_the_norm_of_the_bases_weights(model_of, case, dtype):
    layers = [module for module in new(model_of, case, dtype).modules() if isinstance(module, LoraLayer)]
    assert layers
    for layer in layers:
        base = layer.get_base_layer()
        if isinstance(base, torch.nn.Embedding):
            by_input = base.weight
        else:
            base = copy.deepcopy(base)
            base.bias = None if isinstance(base, torch.nn.Linear) else torch.nn.Parameter(0 * base.bias)
            by_input = base(torch.eye(layer.in_features, dtype=dtype, device=hardware.device()))
        wanted = by_input.double().norm(dim=0)
        torch.testing.assert_close(layer.lora_magnitude_vector["default"].weight.double(), wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_pefts_layers_give_the_bases_logits_under_autocast(model_of, case):
    model = new(model_of, case)
    with torch.autocast(hardware.device().type, torch.bfloat16), without_input_copies(model):
        adapted = logits(model)
        with model.disable_adapter():
            assert tiny.distance(adapted, logits(model)) < 1e-5


@pytest.mark.parametrize("case", ["qlora", "embedding"])
def test_trls_copy_for_the_reference_takes_the_same_norms(model_of, tmp_path, case):
    model = new(model_of, case)
    tiny.wake(model)
    stock_dpo(model, tmp_path, precision.Audit())
    with torch.autocast(hardware.device().type, torch.bfloat16), without_input_copies(model):
        policy = logits(model)
        model.set_adapter("ref")
        assert torch.equal(logits(model), policy)


@pytest.mark.parametrize("is_old", [False, True])
def test_only_a_run_of_an_earlier_release_keeps_its_rounded_start(model_of, is_old):
    weights = new(model_of, "lora", is_old=is_old).named_parameters()
    magnitudes = torch.cat([weight for name, weight in weights if "magnitude" in name])
    assert torch.equal(magnitudes.bfloat16().float(), magnitudes) == is_old
