"""Checkpoints and adapters from elsewhere open as the models that they hold."""

import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from fa2_recipes import data, sft
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import open_run
from fa2_recipes.runs import Run


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_a_checkpoint_of_a_run_that_is_still_going_scores_as_it_did_then(
    train, evaluated, tmp_path, monkeypatch, method
):
    found = {}

    class Look(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                found.update(evaluated(tmp_path / "run/checkpoint-1", metric="contains", max_new_tokens=1))
                with pytest.raises(InputError, match=r"still running(.|\n)*checkpoint-2"):
                    evaluated(tmp_path / "run")

    def looking(run, trainer, train=Run.train):
        trainer.add_callback(Look())
        train(run, trainer)

    monkeypatch.setattr(Run, "train", looking)
    run = train(sft, method=method, save_steps=1)
    losses = [found["models"][name]["loss"]["value"] for name in ("base", "tuned")]
    assert losses == pytest.approx(run.series("eval_loss")[:2], abs=1e-4)
    assert found["data"]["as_in_training"] and len(found["answers"]) == run.record["data"]["eval"]


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"bias": "all"}, {"modules_to_save": ["lm_head"]}], ids=str
)
def test_a_plain_peft_adapter_scores_as_it_does_in_peft(model_of, tmp_path, options):
    base = AutoModelForCausalLM.from_pretrained(model_of("qwen2" if "bias" in options else "llama"), use_kernels=False)
    prompt, answer = data.answer_ids(tiny.tokenizer(), [{"role": "user", "content": "the cat"}], "red dog")
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    torch.manual_seed(0)
    before = -len(answer) * base(ids, labels=labels).loss.item()
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options))
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(tmp_path)
    after = -len(answer) * model(ids, labels=labels).loss.item()
    opened = open_run(tmp_path)
    found = [opened.score("the cat", "red dog", base=is_base) for is_base in (True, False)]
    assert found == pytest.approx([before, after], abs=1e-3) and abs(after - before) > 0.01


def test_a_base_that_has_moved_is_named_and_one_that_has_changed_is_refused(train, model_of, evaluated, tmp_path):
    run = train(sft, model=shutil.copytree(model_of("llama"), tmp_path / "base"), max_steps=1).folder
    wanted = evaluated(run)["models"]
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--model"):
        evaluated(run)
    assert evaluated(run, model=moved)["models"] == wanted
    tiny.save_model(moved, initializer_range=0.1)
    with pytest.raises(InputError, match="--allow_changed_base"):
        evaluated(run, model=moved)
    assert evaluated(run, model=moved, allow_changed_base=True)["models"] != wanted
