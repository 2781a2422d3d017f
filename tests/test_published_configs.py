"""Configs in the style of open-r1 and the alignment handbook run with another model and other data."""

import json
from pathlib import Path

import pytest
import tiny
import trl
from transformers import AutoTokenizer

from fa2_recipes import cli, data, dpo, grpo, sft
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import metrics, open_run
from fa2_recipes.evaluation.metrics.metric import Attempt

THEIRS = "model_name_or_path: lab/big; model_revision: tuned; trust_remote_code: true; per_device_train_batch_size: 2"
ACCOUNTS = "push_to_hub: true; hub_model_id: lab/big-sft; hub_private_repo: false; report_to: [wandb]"
HOME = dict(push_to_hub=False, hub_model_id=None, hub_private_repo=True, report_to=())
TEMPLATE = (
    "{% for turn in messages %}{{ turn['role'] + ' says: ' + turn['content'] }}"
    "{{ eos_token if turn['role'] == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant says: {% endif %}"
    "{# Longer than the name of a file may be. " + "x" * 300 + " #}"
)


@pytest.fixture
def parse(tmp_path):
    def parse(text, flags="--model m", recipe=sft):
        (tmp_path / "theirs.yaml").write_text(text.replace("; ", "\n"))
        return cli.parse(recipe.Config, ["--config", str(tmp_path / "theirs.yaml"), *flags.split()])

    return parse


@pytest.mark.parametrize(
    ("text", "flags", "wanted"),
    [
        ("torch_dtype: float16; max_seq_length: 9", "", dict(precision="fp16", max_length=9, method="qlora")),
        ("evaluation_strategy: no", "", dict(eval_fraction=0)),
        ("warmup_ratio: 0.1; warmup_steps: 0", "", dict(trainer_args=("warmup_steps=0.1",))),
        ("warmup_ratio: 0.1; warmup_steps: 7", "", dict(trainer_args=("warmup_steps=7",))),
        ("warmup_steps: 7", "--warmup_ratio 1", dict(trainer_args=("warmup_steps=0.999999999",))),
        ("overwrite_output_dir: true; do_eval: false; do_eval: false", "", dict(overwrite=False)),
        ("eval_strategy: steps; eval_steps: 9", "--eval_fraction 0", dict(trainer_args=())),
        (THEIRS, "", dict(revision=None, trust_remote_code=False, method="qlora")),
        (THEIRS, "--model lab/big", dict(revision="tuned", trust_remote_code=True)),
        (f"{THEIRS}; use_liger: true", "", dict(method="full")),
        (f"{THEIRS}; use_liger: true", "--lora_r 4", dict(method="qlora")),
        (f"{THEIRS}; num_processes: 7", "", dict(batch_size=14)),
        (f"{THEIRS}; {ACCOUNTS}", "", HOME),
        (f"{THEIRS}; {ACCOUNTS}; use_liger: true", "--model lab/big", HOME),
        (f"{THEIRS}; {ACCOUNTS}; hub_model_revision: v2", "--push_to_hub", HOME | dict(push_to_hub=True)),
        (f"{THEIRS}; {ACCOUNTS}", "--model lab/big", dict(push_to_hub=True, report_to=("wandb",))),
        (f"model: mine; {ACCOUNTS}", "", dict(push_to_hub=True, hub_model_id="lab/big-sft")),
        ("dataset_name: a/b; dataset_config: all; do_eval: true", "--data c", dict(dataset_config=None, data=("c",))),
        ("dataset_mixer: {a/b: 0.1}; dataset_splits: [train_x]", "--data c", dict(dataset_split=None, data=("c",))),
        (
            "dataset_mixer: {a/b: 1.0, a/c: 1.0}; dataset_splits: [train_x, test_x]; dataset_configs: [small]",
            "",
            dict(data=("a/b", "a/c"), dataset_split="train_x", eval_split="test_x", dataset_config="small"),
        ),
        (
            "dataset_mixture: {datasets: [{id: a/b, split: x}], test_split_size: 0.2}",
            "",
            dict(data=("a/b",), dataset_split="x", eval_fraction=0.2),
        ),
    ],
)
def test_what_their_keys_become(parse, text, flags, wanted):
    config = parse(text, f"--model m {flags}")
    assert {name: getattr(config, name) for name in wanted} == wanted


def test_the_keys_of_grpo(parse, capsys):
    text = f"{THEIRS}; num_generations: 7; use_vllm: true; vllm_device: auto; reward_weights: [1, 2, 3, 4]; "
    text += "reward_funcs: [accuracy, format, trl.rewards.think_format_reward, lab.checks.polite]"
    config = parse(text, recipe=grpo)

    assert config.reward == ("math", "format", "think_format_reward", "lab/checks.py:polite")
    assert (config.batch_size, config.trainer_args) == (14, ())
    assert "itself: use_vllm, vllm_device\n" in capsys.readouterr().err
    assert parse(text, "--reward number", grpo).reward_weights == ()


def test_all_that_would_change_the_result_is_refused_at_once(parse):
    text = "reward_funcs: [code, format]; sync_ref_model: true; tokenizer_name_or_path: a/t; dataset_mixer: {a/b: 0.5}"
    with pytest.raises(InputError, match="4 settings") as refusal:
        parse(text, recipe=grpo)
    assert all(part in str(refusal.value) for part in ("names code,", "sync_ref", "tokenizer_name", "share of 0.5"))


@pytest.mark.parametrize("column", ["riddle", "question"])
def test_other_data_may_lack_the_files_prompt_column(parse, model_of, tmp_path, column):
    (tmp_path / "rows.jsonl").write_text(json.dumps({column: "Why?", "answer": "1"}))
    text = "dataset_name: a/b; dataset_prompt_column: riddle; system_prompt: Be brief."
    rows = data.prepare(parse(text, f"--model {model_of('llama')} --data {tmp_path}/rows.jsonl", grpo), "grpo")

    prompt = rows.tokenizer.decode(rows.train[0]["prompt_ids"])
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>") and "Why?" in prompt
    assert [turn["content"] for turn in rows.questions(rows.train)[0].messages] == ["Be brief.", "Why?"]


def test_a_longer_prompt_is_left_out(parse, model_of, tmp_path):
    pairs = [dict(prompt=prompt, chosen="yes", rejected="no") for prompt in ("a", "b", "c " * 80)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = f"--model {model_of('llama')} --data {tmp_path}/rows.jsonl"

    assert data.prepare(parse("max_prompt_length: 60", flags, dpo), "dpo").summary["kept"] == 2
    assert data.prepare(parse("max_prompt_length: 600", flags, dpo), "dpo").summary["kept"] == 3


def test_it_trains_and_saves_with_the_files_template_and_system_prompt(parse, model_of, rows_of, tmp_path):
    system = "It's {{ text }} with a \\n,\nand a second line."
    text = f"{THEIRS}; {ACCOUNTS}; torch_dtype: float32; max_seq_length: 999999; max_steps: 4; learning_rate: 1.0e-3; "
    text += f"lr_scheduler_type: constant_with_warmup; warmup_ratio: 0.5; output_dir: {tmp_path}/run; save_steps: 2; "
    text += f"chat_template: {json.dumps(TEMPLATE)}; system_prompt: {json.dumps(system)}"
    sft.main(parse(text, f"--model {model_of('llama')} --data {rows_of('sft')}"))
    run, saved = tiny.Finished(tmp_path / "run"), AutoTokenizer.from_pretrained(tmp_path / "run")
    question = {"role": "user", "content": "Hi"}

    assert run.series("learning_rate") == pytest.approx([0, 5e-4, 1e-3, 1e-3])
    assert saved.apply_chat_template([question], tokenize=False) == f"system says: {system} user says: Hi "
    own = saved.apply_chat_template([{"role": "system", "content": "Mine."}, question], tokenize=False)
    assert own == "system says: Mine. user says: Hi "
    open_run(str(tmp_path / "run/checkpoint-2")).generate(["Hi"], max_new_tokens=1)


def test_a_template_without_system_messages_refuses_a_system_prompt(model_of):
    template = "{% for turn in messages if turn['role'] != 'system' %}{{ turn['content'] + eos_token }}{% endfor %}"
    with pytest.raises(InputError, match="leaves --system_prompt out"):
        data.prepare(sft.Config(model=model_of("llama"), chat_template=template, system_prompt="Be brief."), "sft")


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("<think>\nFirst, add.\nNext, carry.\n</think>\n<answer>\n4\n</answer>", [1, 1, 2 / 3, 1]),
        ("<think>\nhm\n</think>\n<answer>\n4\n</answer> or 5", [0, 1, 0, 1]),
        ("<think>\nhm\n</think>\n4", [0, 0.5, 0, 1]),
        ("1. So\n- a\n* b\n- c <think>\n", [0, 0.25, 1, 0]),
    ],
)
def test_the_rewards_for_an_answers_form(text, scores):
    rewards = metrics.load_rewards(["format", "tag_count", "reasoning_steps", "think_format_reward"])
    assert [reward.score([Attempt(None, "", "", text=text)])[0] for reward in rewards] == scores


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "gptoss"])
def test_a_system_prompt_trains_as_that_message_in_each_row_would(model_of, name):
    template = str(Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja")
    chat = [{"role": role, "content": f"{role} words"} for role in ("user", "assistant") * 2]

    def row(messages, **flags):
        config = sft.Config(
            model=model_of("llama", max_position_embeddings=2048),
            chat_template=template,
            data=[{"messages": messages}],
            **flags,
        )
        return data.prepare(config, "sft").train[0]

    assert row(chat, system_prompt="Be brief.") == row([{"role": "system", "content": "Be brief."}, *chat])
