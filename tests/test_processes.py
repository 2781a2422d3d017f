"""Several processes take the updates that one does, and resume them."""

from pathlib import Path

import pytest
import tiny
import torch
from jobs import launch, needs_deepspeed, rewound, seen_by, torchrun
from transformers import AutoModelForCausalLM

from fa2_recipes import dpo, reward, sft
from fa2_recipes.errors import InputError

CASES = {
    "sft-qlora": (sft, dict(method="qlora")),
    "sft-full": (sft, dict(method="full")),
    "dpo-lora": (dpo, dict(method="lora", loss_type=["aot", "sft"])),
    "dpo-full": (dpo, dict(method="full", learning_rate=1e-4)),
    "orpo-lora": (dpo, dict(method="lora", loss_type="orpo")),
    "reward-lora": (reward, dict(method="lora")),
}


def check_audit(run, precision, quantized, full):
    """The audit made each check that applies to this run, and found what the precision rule asks for."""
    found = {row["check"]: row["found"] for row in run.record["audit"]}
    dtypes = dict.fromkeys(("rotary frequencies", "trainable weights", "gradients", "optimizer state"), "fp32")
    dtypes |= {"4-bit compute dtype": precision} if quantized else {}
    dtypes |= {} if full else {"frozen weights": precision}
    has_reference = run.record["results"]["objective"] == "dpo"
    passes = ["policy pass", "evaluation pass", *["reference pass"] * has_reference]
    others = ["non-zero gradients", "values an update changed", *["policy = reference at start"] * has_reference]
    assert found.keys() == {*dtypes, *passes, *others}
    assert {check: found[check].split(" (")[0] for check in dtypes} == dtypes
    autocast = "off" if precision == "fp32" else precision
    assert {found[check] for check in passes} == {f"autocast {autocast}, attention in {precision}"}
    with_gradient, _, tensors, _ = found["non-zero gradients"].split()
    assert with_gradient == tensors != "0"
    assert float(found["values an update changed"].partition("%")[0]) > 90


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "count", "precision"),
    [
        ("ddp", 2, "fp32"),
        ("fsdp", 2, "fp32"),
        ("zero2", 2, "fp32"),
        ("zero3", 2, "fp32"),
        pytest.param("ddp", 2, "bf16", marks=pytest.mark.gpu),
        pytest.param("fsdp", 2, "bf16", marks=pytest.mark.gpu),
        pytest.param("zero2", 1, "bf16", marks=pytest.mark.gpu),
        pytest.param("zero3", 1, "bf16", marks=pytest.mark.gpu),
    ],
)
def test_processes_train_and_resume_as_one_does(flags_for, model_of, rows_of, tmp_path, strategy, count, precision):
    needs_deepspeed(strategy)
    cases = {name: case for name, case in CASES.items() if (strategy, name) != ("zero3", "sft-qlora")}
    if strategy.startswith("zero"):
        del cases["orpo-lora"]

    def flags(name, folder, **more):
        recipe, changes = cases[name]
        # 19 rows in steps of 9: the processes get unequal shares, and in the third step one gets none.
        usual = dict(model=model_of("qwen2"), batch_size=9, max_steps=4, save_steps=2, precision=precision)
        return flags_for(recipe, f"{name}-{folder}", **usual | changes | more)

    jobs = []
    for name, (recipe, _) in cases.items():
        first = flags(name, "many", strategy=strategy)
        jobs.append(dict(recipe=recipe.__name__, flags=first))
        jobs.append(
            dict(recipe=recipe.__name__, flags=flags(name, "resumed", strategy=strategy), resumes=first["output_dir"])
        )
    launch(tmp_path, jobs, count)

    for name, (recipe, _) in cases.items():
        seen = seen_by(0, tmp_path / f"{name}-many")
        assert seen["sharded"] == (strategy in ("fsdp", "zero3"))
        assert (seen["wrapper"] == "DistributedDataParallel") == (strategy == "ddp")
        one = tiny.run(recipe, **flags(name, "one"))
        many, resumed = tiny.Finished(tmp_path / f"{name}-many"), tiny.Finished(tmp_path / f"{name}-resumed")
        assert one.record["data"]["train"] == 19
        if not strategy.startswith("zero"):
            assert many.record["results"]["execution"]["path"] == "fused", name
        assert not (seen["sharded"] and many.record["results"]["execution"]["cached_layers"]), name
        exact = precision == "fp32"
        for series in ("loss", "eval_loss"):
            assert many.series(series) == pytest.approx(one.series(series), abs=1e-4 if exact else 0.06), name
        assert many.series("grad_norm") == pytest.approx(one.series("grad_norm"), rel=1e-3 if exact else 0.15), name
        assert tiny.distance(many.weights, one.weights) < (1e-3 if exact else 0.03), name
        assert {weight.dtype for weight in many.weights.values()} == {torch.float32}
        check_audit(many, precision, quantized=name == "sft-qlora", full=name.endswith("full"))
        assert exact or recipe is reward or "flash" in many.record["results"]["execution"]["attention"]
        assert resumed.series("step") == many.series("step")
        assert tiny.distance(resumed.weights, many.weights) <= (1e-3 if torch.cuda.is_available() else 0), name
    if strategy == "ddp":
        rewound(tmp_path / "dpo-lora-many", tmp_path / "dpo-lora-alone", 2)
        alone = tiny.run(dpo, **flags("dpo-lora", "alone"))
        assert tiny.distance(alone.weights, tiny.Finished(tmp_path / "dpo-lora-many").weights) < (
            1e-3 if exact else 0.03
        )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "sft-full-many")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.slow
def test_a_process_that_fails_alone_ends_the_job_and_the_group_has_ddp_timeout(flags_for, tmp_path):
    lines = [
        "import torch",
        "timeout = torch.distributed.group.WORLD._get_backend(trainer.args.device).options._timeout.seconds",
        "assert trainer.args.process_index == 0, f'rank 1 broke, with a timeout of {timeout}'",
        "run.train(trainer)",
    ]
    recipe = tmp_path / "failing_sft.py"
    recipe.write_text(Path(sft.__file__).read_text().replace(lines[-1], "; ".join(lines)))
    ended = torchrun(2, recipe, *tiny.argv(**flags_for(sft, trainer_args=["ddp_timeout=777"])))

    assert ended.returncode != 0 and "rank 1 broke, with a timeout of 777" in ended.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [(dict(strategy="zero3"), "ZeRO-3 needs one dtype"), (dict(strategy="fsdp"), "needs a launcher")],
)
def test_a_strategy_that_cannot_work_is_refused(train, changes, message):
    with pytest.raises(InputError, match=message):
        train(sft, **changes)
