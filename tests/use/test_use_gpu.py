import json
import re

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from fa2_recipes import chat, data, doctor, merge
from fa2_recipes.stored import records
from fa2_recipes.system import hardware

pytestmark = pytest.mark.gpu
BF16 = dict(precision="bf16")


@pytest.fixture
def tuned(run_of):
    return run_of("dpo", adapter=run_of("sft", **BF16), **BF16)


def test_from_sft_through_dpo_to_a_merged_model(tuned, run_of, command, evaluated, tmp_path):
    for run in (run_of("sft", **BF16), tuned):
        result, recorded = evaluated(run, answers=3, max_new_tokens=6), records.read_run(run)["results"]
        assert result["models"]["tuned"]["loss"]["value"] == pytest.approx(
            recorded["eval_after"]["eval_loss"], abs=0.03
        )
        assert len(result["answers"]) == 3
    assert result["reference"] == "start"

    said = command(chat, run=tuned, prompt="the cat", compare=True, max_new_tokens=6).out
    assert said.startswith("base: ") and "\ntuned: " in said

    printed = command(merge, run=tuned, output_dir=tmp_path / "fp32", dtype="fp32").err
    assert float(re.search(r"([\d.]+)% of the run's effect", printed)[1]) < 0.5
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "fp32", use_kernels=False).to(hardware.device())
    prompt = data.prompt_ids(tiny.tokenizer(), [{"role": "user", "content": "the cat"}])
    ids = merged.generate(torch.tensor([prompt], device=hardware.device()), max_new_tokens=6, do_sample=False)
    text = tiny.tokenizer().decode(ids[0, len(prompt) :]).removesuffix("<|im_end|>")
    said = command(chat, run=tuned, prompt="the cat", max_new_tokens=6, precision="fp32").out
    assert said == chat.console.plain(text) + "\n"

    command(merge, run=tuned, output_dir=tmp_path / "bf16")
    assert json.loads((tmp_path / "bf16/config.json").read_text())["dtype"] == "bfloat16"


def test_a_16_bit_base_is_merged_from_the_cpu_and_checked_on_the_gpu(run_of, command, tmp_path):
    printed = command(merge, run=run_of("sft", method="lora", **BF16), output_dir=tmp_path / "out", dtype="fp32").err
    assert float(re.search(r"([\d.]+)% of the run's effect", printed)[1]) < 0.5


def test_doctor_runs_every_kernel(command):
    printed = command(doctor).out
    statuses = dict(re.findall(r"^(\w+) +(ok|absent|FAILED) ", printed, re.MULTILINE))
    assert statuses.pop("flash_attn") != "FAILED", printed
    assert set(statuses.values()) == {"ok"} and {"triton", "torch_flash", "bitsandbytes"} <= statuses.keys(), printed
