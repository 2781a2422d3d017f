"""Distillation's packed, split steps give the loss and the gradients of one padded batch in TRL's own trainers."""

import dataclasses
import json
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
import trl
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.speed.trl_distillation import GivenAnswers, padded
from fa2_recipes import distill, models
from fa2_recipes.batching.steps import fetch
from fa2_recipes.errors import InputError
from fa2_recipes.ops.divergence_reference import FIELDS, reference

COUNT = 7
# Other weights and another width. The logits are sharp, so that the two directions of KL are far apart.
TEACHER = dict(hidden_size=192, num_attention_heads=3, initializer_range=0.1)


@pytest.fixture
def trainer_for(flags_for, model_of, rows_of):
    def trainer(student="llama", teacher="llama", rows=(tiny.VOCABULARY, tiny.VOCABULARY), **changes):
        names = dict(
            model=model_of(student, vocab_size=rows[0], lm_head_bias=True),
            teacher=model_of(teacher, vocab_size=rows[1], **TEACHER),
        )
        found = tiny.trainer_of(
            distill, **flags_for(distill, data=rows_of("sft"), **names | {"method": "lora"} | changes)
        )
        tiny.wake(found.model)
        return found

    return trainer


def stock_step(ours, make, collate):
    """The loss and the gradients from a trainer that has nothing of ours, with both vocabularies cut to one size."""
    student = models.load(ours.recipe, torch.float32)
    teacher = AutoModelForCausalLM.from_pretrained(ours.recipe.teacher)
    for model in (student, teacher):
        if model.config.vocab_size > ours.forward.heads.width:
            model.resize_token_embeddings(ours.forward.heads.width)
    rows = ours.train_dataset.select_columns(["input_ids", "labels"])
    stock = make(model=student, teacher_model=teacher, train_dataset=rows, processing_class=ours.processing_class)
    tiny.wake(student)
    loss = stock.compute_loss(student.train(), collate(rows.select(range(COUNT)).to_list()))
    loss.backward()
    return loss.item(), tiny.gradients_of(student), stock._metrics["train"]


def chunked_step(ours):
    args = trl.DistillationConfig(
        ours.args.output_dir, beta=ours.args.beta, temperature=ours.args.temperature, use_cpu=True, bf16=False
    )
    return stock_step(ours, lambda **parts: GivenAnswers(args=args, **parts), GivenAnswers._collate)


def assert_same_step(ours, wanted, splits=((2048, 1),)):
    whole = ours.forward.plan
    for capacity, least in splits:
        ours.forward.use(dataclasses.replace(whole, capacity=capacity))
        assert len(ours.forward.step(fetch(ours.train_dataset, range(COUNT))).batches) >= least
        loss, gradients = tiny.step_of(ours, COUNT)
        assert loss == pytest.approx(wanted[0], rel=1e-5) and loss > 0.01
        assert tiny.distance(gradients, wanted[1]) < 1e-4
        if "entropy" in wanted[2]:
            assert ours._metrics["train"]["entropy"][-1] == pytest.approx(wanted[2]["entropy"][0], rel=1e-4)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_a_step_is_that_of_both_of_trls_trainers(trainer_for, monkeypatch, beta):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental import gkd

    ours = trainer_for(beta=beta, rows=(328, 336))
    assert (ours.forward.route.path, ours.forward.heads.teacher.route.path) == ("fused", "fused")
    assert_same_step(ours, chunked_step(ours), ((2048, 1), (100, 2), (1, COUNT)))
    args = gkd.GKDConfig(ours.args.output_dir, beta=beta, lmbda=0, use_cpu=True, bf16=False)
    assert_same_step(ours, stock_step(ours, lambda **parts: gkd.GKDTrainer(args=args, **parts), padded))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        dict(student="gemma2", teacher="granite", temperature=2),
        dict(student="qwen2", teacher="gemma2", method="full", beta=1),
        dict(rows=(336, 328), beta=1),
        dict(student="qwen3_moe", teacher="qwen3_moe"),
        dict(student="phimoe", method="full", beta=0),
        dict(fast=False),
        dict(student="starcoder2", teacher="lfm2"),
    ],
    ids=str,
)
def test_other_heads_paths_and_paddings_give_trls_step(trainer_for, changes):
    ours = trainer_for(**changes)
    assert_same_step(ours, chunked_step(ours))


def assert_kernel_is_its_reference(beta, device, dtype, width, tolerance):
    from fa2_recipes.ops.divergence import kernel

    torch.manual_seed(0)
    student, teacher = (4 * torch.randn(3, size, device=device, dtype=dtype) for size in (width, width + 128))
    teacher[1, 7] = student[1, 7] = 40
    targets = torch.tensor([0, 7, width - 1], device=device)
    for transforms in (((1.0, None), (1.0, None)), ((0.5, 30.0), (2.0, 25.0))):
        found = []
        for compute in (kernel, reference):
            logits, fields = student.clone(), torch.empty(3, len(FIELDS), device=device)
            compute(logits, teacher[:, :width], targets, fields, True, beta, transforms)
            found.append((fields, logits))
        assert found[0][0][:, FIELDS.index("agrees")].tolist() == [0, 1, 0]
        torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-4)
        assert tiny.distance(found[0][1], found[1][1]) < tolerance


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_kernel_is_its_reference(beta):
    pytest.importorskip("triton")
    assert_kernel_is_its_reference(beta, "cuda" if torch.cuda.is_available() else "cpu", torch.float32, 5000, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("beta", "dtype"), [(0.0, torch.bfloat16), (0.5, torch.float16), (1.0, torch.bfloat16)])
def test_the_kernel_is_its_reference_on_a_real_vocabulary(beta, dtype):
    assert_kernel_is_its_reference(beta, "cuda", dtype, 151936, 5e-3)


@pytest.mark.parametrize("method", ["qlora", pytest.param("full", marks=pytest.mark.gpu)])
def test_a_step_in_bf16_is_near_that_of_the_stock_modules(trainer_for, method):
    ours = trainer_for(method=method, precision="bf16", rows=(320, 336), teacher_load_in_4bit=True)
    found, wanted = tiny.step_of(ours), tiny.stock_step_of(ours)
    assert found[0] == pytest.approx(wanted[0], rel=0.01) and tiny.distance(found[1], wanted[1]) < 0.05


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("qwen2_5_vl", marks=pytest.mark.slow)])
def test_both_models_see_the_images_as_in_plain_transformers(flags_for, tmp_path, family):
    student = tiny_vision.save_model(tmp_path / "small", family)
    teacher = tiny_vision.save_model(tmp_path / "large", family, intermediate_size=256, initializer_range=0.1)
    rows = tiny_vision.save_rows(tmp_path / "rows.jsonl", count=4)
    flags = flags_for(
        distill, model=student, teacher=teacher, data=rows, method="lora", eval_fraction=0, beta=0, lmbda=0.01
    )
    ours, processor, found = tiny.trainer_of(distill, **flags), tiny_vision.processor(student), []
    stock = [AutoModelForImageTextToText.from_pretrained(one) for one in (student, teacher)]
    for line, row in zip(Path(rows).read_text().splitlines(), fetch(ours.train_dataset, range(4)), strict=True):
        record = json.loads(line)
        images = [Image.open(tmp_path / name) for name in record["images"]]
        inputs = tiny_vision.stock_inputs(processor, record["messages"], images)
        q, p = (model(**inputs).logits[0, row.sequences[0].scored].log_softmax(1) for model in stock)
        found.append((p.exp() * (p - q)).sum(1).detach())
    assert tiny.step_of(ours, 4)[0] == pytest.approx(float(torch.cat(found).mean()), rel=1e-4)
    ours.teacher.lmbda, ours.objective = 1.0, dataclasses.replace(ours.objective, answer_tokens=3)
    tiny.step_of(ours, 4)
    assert [len(row.sequences[0].media) for row in ours.outcome.rows] == [1, 1, 2, 0]
    # The sampler never draws an image token, and shares its probability among the others.
    assert ours._metrics["train"]["sampling/sampling_logp_difference/max"][-1] < 0.02


def test_a_teacher_that_sees_images_otherwise_is_refused(flags_for, tmp_path):
    student, teacher = (tiny_vision.save_model(tmp_path / name) for name in ("small", "large"))
    for path in Path(teacher).glob("*processor_config.json"):
        settings = json.loads(path.read_text())
        settings.get("image_processor", settings)["image_mean"] = [0.1, 0.2, 0.3]
        path.write_text(json.dumps(settings))
    rows = tiny_vision.save_rows(tmp_path / "rows.jsonl", "grpo", count=4)
    with pytest.raises(InputError, match="other tokens or pixels"):
        tiny.run(distill, **flags_for(distill, model=student, teacher=teacher, data=rows))
