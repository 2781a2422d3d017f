"""The start-up self-check catches a wrong description and a wrong kernel, and the run then takes a plainer path."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import tiny
import torch

from fa2_recipes import dpo, sft
from fa2_recipes.execution import exposing, selfcheck
from fa2_recipes.models import families

pytest.importorskip("triton")
from fa2_recipes.fused import attending
from fa2_recipes.fused.block import Block
from fa2_recipes.fused.fused_model import FusedModel
from fa2_recipes.ops import attention_backward, glu, glu_lora, lora_dropout, lora_input, norm_weight

FAILED = "the fused path failed its self-check"


def attention(**changes):
    return lambda family: replace(family, attention=replace(family.attention, **changes))


def mlp(**changes):
    return lambda family: replace(family, mlp=replace(family.mlp, **changes))


def model(**changes):
    return lambda family: replace(family, **changes)


MISTAKES = {
    # No row is as long as this window.
    "no window": ("mistral", dict(sliding_window=400), attention(window=lambda _: None)),
    "a window in every layer": ("gemma3_text", {}, attention(window=lambda module: module.config.sliding_window)),
    "no norms of the heads": ("qwen3", {}, attention(norms=(None, None, None))),
    "no cap of the scores": ("gemma2", {}, attention(softcap=lambda _: None)),
    "the wrong rotary pairs": ("glm4", {}, attention(rotary_pairs="halves")),
    "every layer rotates": ("smollm3", {}, attention(rotates=lambda _: True)),
    "gate and up swapped": ("llama", {}, mlp(inputs=("up_proj", "gate_proj"))),
    "a plain residual": ("granite", {}, mlp(adds_residual=True)),
    "no offset in the norms": ("gemma3_text", {}, model(norm_offset=0.0)),
    "the wrong activation": ("llama", {}, model(activation=lambda _: "gelu_new")),
    "no cap of the logits": ("gemma4_text", dict(final_logit_softcapping=1.0), model(logit_softcap=lambda _: None)),
    "no scale of the logits": ("granite", {}, model(logit_scale=lambda _: 1.0)),
}


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_description_is_caught(flags_for, model_of, monkeypatch, capsys, mistake, precision):
    family, changes, spoil = MISTAKES[mistake]
    right = families.of
    monkeypatch.setattr(families, "of", lambda config: spoil(right(config)))
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of(family, **changes), precision=precision))

    assert trainer.forward.route.path == "packed"
    assert FAILED in capsys.readouterr().err


def test_one_lucky_measurement_of_rounding_does_not_fail_a_sound_path(flags_for, monkeypatch):
    sound, calls = exposing.rounded_again, []

    def rounded_again(*arguments):
        calls.append(None)
        return nullcontext() if len(calls) == 1 else sound(*arguments)

    monkeypatch.setattr(exposing, "rounded_again", rounded_again)
    monkeypatch.setitem(selfcheck._FLOOR, 2, 0.0)

    assert tiny.trainer_of(sft, **flags_for(sft, precision="bf16")).forward.route.path == "fused"
    assert len(calls) == 2


def test_the_windows_and_the_adapter_are_as_before_afterwards(flags_for, model_of):
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of("mistral", sliding_window=400)))

    assert trainer.forward.base.config.sliding_window == 400
    assert {layer.blocks[0].options.window for layer in trainer.forward.fused.layers} == {400}
    assert trainer.forward.fused.adapter_is_blank()
    assert all(weight.grad is None for weight in trainer.model.parameters())


@pytest.mark.parametrize(
    ("module", "name", "result", "flags"),
    [
        (lora_input, "fill", 4, {}),
        (glu_lora, "backward", 0, {}),
        (glu, "forward", 1, dict(lora_r=32)),
        (glu, "backward", 0, dict(lora_r=32)),
        (lora_dropout, "a_grad", None, dict(lora_dropout=0.1)),
        (norm_weight, "grad", None, dict(method="full")),
    ],
)
def test_a_kernel_that_is_a_tenth_off_is_caught(flags_for, monkeypatch, capsys, module, name, result, flags):
    sound = getattr(module, name)

    def wrong(*arguments):
        returned = sound(*arguments)
        (returned if result is None else arguments[result]).mul_(1.1)
        return returned

    monkeypatch.setattr(module, name, wrong)

    assert tiny.trainer_of(sft, **flags_for(sft, **flags)).forward.route.path == "packed"
    assert FAILED in capsys.readouterr().err


def test_a_wrong_gradient_in_a_few_rows_of_a_large_table_is_caught(flags_for, model_of, monkeypatch, capsys):
    sound = Block.backward

    def wrong(self, *arguments):
        dx, d_extra = sound(self, *arguments)
        return dx * 1.1 if self.index == 0 and self.leads else dx, d_extra

    monkeypatch.setattr(Block, "backward", wrong)
    flags = flags_for(sft, model=model_of("llama", vocab_size=50_000), lora_modules_to_save=["embed_tokens"])

    assert tiny.trainer_of(sft, **flags).forward.route.path == "packed"
    assert "embed_tokens.modules_to_save.weight are off by 10.0%" in " ".join(capsys.readouterr().err.split())


def test_after_a_failed_check_the_run_trains_as_stock(train, monkeypatch):
    sound = glu_lora.backward
    monkeypatch.setattr(glu_lora, "backward", lambda *arguments: [-grad for grad in sound(*arguments)])
    run = train(sft)

    assert run.record["results"]["execution"]["reason"].startswith(FAILED)
    assert run.series("loss") == pytest.approx(train(sft, "plain", fast=False).series("loss"), rel=1e-5)


def test_wrong_attention_kernels_are_left_out_alone(flags_for, monkeypatch, capsys):
    if torch.cuda.is_available():
        pytest.skip("the kernel takes half precision on a GPU")
    sound = attention_backward.kernel
    monkeypatch.setattr(attending, "choose", lambda is_free, *_: attending.Kernels("eager", own_backward=is_free))
    monkeypatch.setattr(attending, "attend_with_logsumexp", tiny.attend_with_logsumexp)
    monkeypatch.setattr(attention_backward, "kernel", lambda *arguments: (sound(*arguments), arguments[-1].neg_()))
    forward = tiny.trainer_of(sft, **flags_for(sft)).forward

    assert "attention in Triton failed its self-check, as its gradients" in capsys.readouterr().err
    assert forward.route.path == "fused" and forward.fused.attention_kernels() == {64: attending.Kernels("eager")}


def test_the_pass_without_the_adapter_is_checked(flags_for, monkeypatch, capsys):
    sound = FusedModel.score_tokens
    monkeypatch.setattr(
        FusedModel, "score_tokens", lambda self, hidden, *rest: sound(self, hidden * (1 + self._adapted) / 2, *rest)
    )

    assert tiny.trainer_of(dpo, **flags_for(dpo)).forward.route.path == "packed"
    assert FAILED in capsys.readouterr().err
