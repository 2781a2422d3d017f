"""Several processes take the updates that one does, and resume them."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from jobs import rewound
from transformers import AutoModelForCausalLM

from fa2_recipes import dpo, reward, sft
from fa2_recipes.errors import InputError

CASES = {
    "sft-qlora": (sft, dict(method="qlora")),
    "sft-full": (sft, dict(method="full")),
    "dpo-lora": (dpo, dict(method="lora", loss_type=["aot", "sft"])),
    "dpo-full": (dpo, dict(method="full", learning_rate=1e-4)),
    "reward-lora": (reward, dict(method="lora")),
}


def launch(tmp_path, jobs, count):
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(count), "--rdzv_backend", "c10d"]
    command += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
    command += [Path(__file__).with_name("jobs.py"), tmp_path / "jobs.json"]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


def check_audit(run, recipe, precision, quantized, full):
    """The audit made each check that applies to this run, and found what the precision rule asks for."""
    found = {row["check"]: row["found"] for row in run.record["audit"]}
    dtypes = dict.fromkeys(("rotary frequencies", "trainable weights", "gradients", "optimizer state"), "fp32")
    dtypes |= {"4-bit compute dtype": precision} if quantized else {}
    dtypes |= {} if full else {"frozen weights": precision}
    passes = ["policy pass", "evaluation pass", *["reference pass"] * (recipe is dpo)]
    others = ["non-zero gradients", "values an update changed", *["policy = reference at start"] * (recipe is dpo)]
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
    if strategy.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed")
    cases = {name: case for name, case in CASES.items() if (strategy, name) != ("zero3", "sft-qlora")}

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
    ended = launch(tmp_path, jobs, count)
    assert ended.returncode == 0, ended.stderr[-6000:]

    for name, (recipe, _) in cases.items():
        seen = json.loads((tmp_path / f"{name}-many.0.json").read_text())
        assert seen["sharded"] == (strategy in ("fsdp", "zero3"))
        assert (seen["wrapper"] == "DistributedDataParallel") == (strategy == "ddp")
        one = tiny.run(recipe, **flags(name, "one"))
        many, resumed = tiny.Finished(tmp_path / f"{name}-many"), tiny.Finished(tmp_path / f"{name}-resumed")
        assert one.record["data"]["train"] == 19
        exact = precision == "fp32"
        for series in ("loss", "eval_loss"):
            assert many.series(series) == pytest.approx(one.series(series), abs=1e-4 if exact else 0.06), name
        assert many.series("grad_norm") == pytest.approx(one.series("grad_norm"), rel=1e-3 if exact else 0.15), name
        assert tiny.distance(many.weights, one.weights) < (1e-3 if exact else 0.03), name
        assert {weight.dtype for weight in many.weights.values()} == {torch.float32}
        check_audit(many, recipe, precision, quantized=name == "sft-qlora", full=name.endswith("full"))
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


def test_a_process_that_fails_alone_ends_the_job(flags_for, tmp_path):
    (tmp_path / "failing_sft.py").write_text(
        Path(sft.__file__)
        .read_text()
        .replace(
            "        run.train(trainer)",
            "        assert trainer.args.process_index == 0, 'rank 1 broke'\n        run.train(trainer)",
        )
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        ended = launch(tmp_path, [dict(recipe="failing_sft", flags=flags_for(sft))], 2)

    assert ended.returncode != 0 and "rank 1 broke" in ended.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [(dict(strategy="zero3"), "ZeRO-3 needs one dtype"), (dict(strategy="fsdp"), "needs a launcher")],
)
def test_a_strategy_that_cannot_work_is_refused(train, changes, message):
    with pytest.raises(InputError, match=message):
        train(sft, **changes)
