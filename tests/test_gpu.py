"""The recipes on a real GPU, with each FlashAttention kernel and in each half precision."""

import math

import pytest
import tiny
import torch
from accelerate.optimizer import AcceleratedOptimizer

from fa2_recipes import dpo, reward, sft
from fa2_recipes.attention import choice
from fa2_recipes.errors import InputError

pytestmark = pytest.mark.gpu

CONSTANT_RATE = ["lr_scheduler_type=constant"]


def needs(backend):
    if backend == "flash_attn":
        pytest.importorskip("flash_attn")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("backend", ["flash_attn", "torch_flash"])
@pytest.mark.parametrize(("family", "path"), [("mistral", "fused"), ("starcoder2", "packed")])
@pytest.mark.parametrize("recipe", [sft, dpo])
def test_packed_training_follows_padded_fp32(
    train, model_of, recipe, family, path, backend, precision, capfd, monkeypatch
):
    needs(backend)
    flags = dict(model=model_of(family), max_steps=8, learning_rate=3e-4, trainer_args=CONSTANT_RATE)
    run = train(recipe, attention=backend, precision=precision, **flags)
    said = capfd.readouterr().err
    # Loss scaling may skip steps. The run in fp32 then leaves out the same ones.
    norms, step = iter(run.series("grad_norm")), AcceleratedOptimizer.step
    monkeypatch.setattr(AcceleratedOptimizer, "step", lambda self: next(norms) is None or step(self))
    exact = train(recipe, "exact", fast=False, **flags)

    execution = run.record["results"]["execution"]
    assert (execution["path"], execution["attention"]) == (path, backend)
    audit = {row["check"]: row["found"] for row in run.record["audit"]}
    assert audit["policy pass"] == audit["evaluation pass"] == f"autocast {precision}, attention in {precision}"
    assert "warning" not in said.lower() and "[transformers]" not in said
    assert run.series("loss")[0] == pytest.approx(exact.series("loss")[0], rel=1e-6 if recipe is dpo else 5e-3)
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0]
    assert run.series("eval_loss") == pytest.approx(exact.series("eval_loss"), rel=0.03)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("backend", ["flash_attn", "torch_flash"])
def test_our_attention_matches_the_back_ends(flags_for, model_of, backend, precision, monkeypatch):
    needs(backend)
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it runs on Hopper only")
    monkeypatch.setattr(choice, "BACKENDS", [backend])
    results = []
    for attention in ("auto", backend):
        flags = flags_for(dpo, model=model_of("mistral"), precision=precision, attention=attention)
        trainer = tiny.trainer_of(dpo, **flags)
        tiny.wake(trainer.model)
        results.append(tiny.step_of(trainer)[1])
        assert trainer.forward.fused.attention_kernels()[64].own_backward == (attention == "auto")
        assert trainer.forward.attention.backend == backend

    assert tiny.distance(*results) < (2e-2 if precision == "bf16" else 3e-3)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("recipe", [sft, dpo, reward])
def test_full_fine_tuning_with_flash_attn_gives_no_dtype_warning(train, recipe, fast, caplog, monkeypatch):
    needs("flash_attn")
    import logging

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    run = train(recipe, method="full", precision="bf16", attention="flash_attn", fast=fast, learning_rate=1e-4)

    audit = {row["check"]: row["found"] for row in run.record["audit"]}
    assert audit["evaluation pass"] == "autocast bf16, attention in bf16"
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_dpo_from_an_adapter_at_a_tiny_rate_moves_nearly_every_value(train):
    start = train(sft, "start", precision="bf16")
    run = train(dpo, model=None, adapter=start.folder, precision="bf16", learning_rate=1e-6, max_steps=10)

    assert run.series("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert torch.cat([(run.weights[name] != old).flatten() for name, old in start.weights.items()]).float().mean() > 0.9


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("gemma4_text", dict(global_head_dim=512)), ("qwen3_5_text", {})]
)
def test_new_batch_shapes_compile_nothing(flags_for, model_of, monkeypatch, family, changes):
    import triton

    trainer = tiny.trainer_of(dpo, **flags_for(dpo, model=model_of(family, **changes), precision="bf16"))
    tiny.step_of(trainer, 2)
    # From here on the reference leaves the adapter out.
    tiny.wake(trainer.model)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **found: compiled.append(found["repr"]))
    for count in (1, 3, 8, 16, 17):
        tiny.step_of(trainer, count)

    assert trainer.forward.route.path == "fused" and compiled == []


def test_a_real_out_of_memory_error_splits_the_step(flags_for, model_of, rows_of, capsys):
    model = model_of("llama", intermediate_size=32768, num_hidden_layers=4)
    flags = flags_for(sft, model=model, data=rows_of("sft", 256), batch_size=200, eval_fraction=0)
    trainer = tiny.trainer_of(sft, **flags)
    torch.cuda.reset_peak_memory_stats()
    loss, gradients = tiny.step_of(trainer, 200)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.5 * torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1])
    try:
        again = tiny.step_of(trainer, 200)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert "ran out; doing the step again" in capsys.readouterr().err
    assert again[0] == pytest.approx(loss, rel=1e-5) and tiny.distance(again[1], gradients) < 1e-4


def test_a_budget_that_nothing_fits_says_what_is_needed(train):
    with pytest.raises(InputError, match=r"does not fit in 0\.05 GiB\. It needs about"):
        train(sft, max_memory="50MiB")
