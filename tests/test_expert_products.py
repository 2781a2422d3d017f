"""Experts in plain PyTorch and as a fused block, against transformers and PEFT as they are installed."""

import math

import pytest
import tiny
import torch
from peft import PeftModel
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from fa2_recipes import dpo, sft
from fa2_recipes.batching.splitting import MicroBatch
from fa2_recipes.batching.steps import fetch, row_of
from fa2_recipes.models import experts

pytest.importorskip("triton")

FAMILIES = ["qwen3_moe", "gpt_oss", "gemma4_moe", "qwen3_5_moe_text", "glm4_moe"]


def log_probs(trainer, rows):
    forward = trainer.forward
    with forward.running(), forward.autocast():
        scores = forward.scores(trainer.model, MicroBatch(rows))
    return scores["log_probs"] * scores["label_mask"]


def paths(trainer):
    """Takes each path in turn."""
    while True:
        yield trainer.forward.route.path
        if not trainer.forward.packed:
            return
        trainer.forward.step_down("for the comparison")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_path_has_the_gradients_of_plain_peft(flags_for, model_of, tmp_path, family):
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of(family), method="lora", lora_expert_r=3))
    tiny.wake(trainer.model)
    trainer.model.save_pretrained(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(model_of(family), experts_implementation="eager")
    plain, rows = (
        PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True),
        fetch(trainer.train_dataset, range(3)),
    )
    loss = 0
    for row in rows:
        ids, labels = (torch.from_numpy(one)[None] for one in (row.sequences[0].ids, row.sequences[0].labels))
        loss += plain(input_ids=ids, labels=labels).loss * len(row.sequences[0].scored)
    loss.backward()
    wanted = loss.item(), {name: grad.to(trainer.args.device) for name, grad in tiny.gradients_of(plain).items()}
    assert any("experts.base_layer.lora_A" in name for name in wanted[1])

    taken = []
    for path in paths(trainer):
        trainer.model.zero_grad()
        with trainer.forward.running():
            found = -log_probs(trainer, rows).sum()
            found.backward()
        tiny.assert_same_step((found.item(), tiny.gradients_of(trainer.model)), wanted)
        taken.append(path)
    assert taken == ["fused", "packed", "padded"]


def test_an_adapter_too_small_for_bf16_weights_still_reaches_the_output(flags_for, model_of):
    flags = flags_for(sft, model=model_of("qwen3_moe"), method="lora", precision="bf16")
    trainer = tiny.trainer_of(sft, **flags)
    stack = experts.stacks(next(experts.modules(trainer.model))[1])[1]
    a, b, rows = (
        stack.adapter.lora_A.default.weight,
        stack.adapter.lora_B.default.weight,
        fetch(trainer.train_dataset, range(6)),
    )
    stack.weight.data.copy_(stack.weight.sign() * 0.05)
    a.data.fill_(1e-2)

    for _ in paths(trainer):
        outputs = []
        for value in (0, 5e-4):
            b.data.fill_(value)
            with torch.no_grad():
                assert (stack.weight + stack.adapter.get_delta_weight("default")).equal(stack.weight)
                outputs.append(log_probs(trainer, rows))
        assert not torch.equal(*outputs)


@pytest.mark.parametrize("method", ["qlora", "lora"])
def test_no_path_keeps_a_dense_copy_of_the_experts(flags_for, model_of, method):
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of("qwen3_moe"), method=method))
    stacks = [stack for _, stack in experts.all_stacks(trainer.model)]
    own = {stack.weight.data_ptr() for stack in stacks}
    shapes = {shape for stack in stacks for shape in (stack.shape, torch.empty(stack.shape).mT.shape)}

    for _ in paths(trainer):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            log_probs(trainer, fetch(trainer.train_dataset, range(2)))
        assert saved and [one.shape for one in saved if one.shape in shapes and one.data_ptr() not in own] == []


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.gpu)])
def test_changing_one_packed_row_changes_no_other(flags_for, model_of, family, precision):
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of(family), precision=precision))
    tiny.wake(trainer.model)
    rows = fetch(trainer.train_dataset, range(4))
    fields = trainer.train_dataset[1]
    other = row_of(fields | {"input_ids": [*fields["input_ids"][:-6], 9, 9, *fields["input_ids"][-4:]]})
    with torch.no_grad():
        before, after = (log_probs(trainer, [rows[0], second, *rows[2:]]) for second in (rows[1], other))

    assert trainer.forward.route.path == "fused"
    assert ((before - after).abs().amax(1) > 1e-5).tolist() == [False, True, False, False]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("recomputed", [0, 2])
def test_the_balancing_loss_counts_a_shared_prompt_for_both_answers(flags_for, model_of, family, recomputed):
    trainer = tiny.trainer_of(dpo, **flags_for(dpo, model=model_of(family)))
    forward, batch = trainer.forward, MicroBatch(fetch(trainer.train_dataset, range(4)))
    tiny.wake(trainer.model)
    trainer.set_mode(trainer.model, training=True)
    # No token from a sequence's last trained one on is computed.
    sequences = [batch.packed.input_ids[0, places] for places in batch.packed.places]
    ids, mask = (
        torch.stack([pad(one, (0, max(map(len, sequences)) - len(one))) for one in some])
        for some in (sequences, map(torch.ones_like, sequences))
    )
    assert mask.sum() > 1.3 * batch.packed.input_ids.size(1)

    def step(loss):
        trainer.model.zero_grad()
        loss.backward()
        return loss.item(), {
            name: w.grad.clone() for name, w in trainer.model.named_parameters() if w.grad is not None and w.grad.any()
        }

    logits = forward.base.model(input_ids=ids, output_router_logits=True).router_logits
    wanted = step(load_balancing_loss_func(logits, 4, 2, mask))
    for path in ("fused", "packed"):
        assert forward.route.path == path and forward.route.fuses_head == (path == "fused")
        forward.recompute(recomputed, 2, offload=False)
        with forward.running():
            tiny.assert_same_step(step(forward.scores(trainer.model, batch)["aux_loss"]), wanted)
        forward.step_down("for the comparison")


@pytest.mark.parametrize(
    ("stored", "asked", "weight", "reason"),
    [
        (0.02, None, 0.02, "the model's config says"),
        (0.9, None, 0.001, "the 0.9 in the model's config would outweigh the objective"),
        (0.9, 0.9, 0.9, "asked"),
    ],
)
def test_the_weight_of_the_balancing_loss(train, model_of, capsys, stored, asked, weight, reason):
    run = train(dpo, model=model_of("gpt_oss", router_aux_loss_coef=stored), router_aux_loss_coef=asked, max_steps=1)

    assert f"{weight} times their balancing loss, as {reason}" in " ".join(capsys.readouterr().err.split())
    assert run.series("loss")[0] == pytest.approx(math.log(2) + weight * run.series("aux_loss")[0])
