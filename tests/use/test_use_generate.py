"""`generate`: what it writes for each row, in each format."""

import datetime
import json
import shutil

import datasets
import pyarrow as pa
import pytest
import tiny
import torch
from generate_helpers import COLOURS, PETS, function, jsonl, rows_in
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.chat_template_utils import qwen3_5_think_chat_template

from fa2_recipes import cli, data, generate
from fa2_recipes.bulk.answerers import Writing
from fa2_recipes.config import DataConfig
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import open_run


@pytest.fixture
def answered(command, routed, tmp_path):
    """The output's rows for `rows`, and the messages."""

    def run(rows, output="out.jsonl", **flags):
        source = jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        usual = {"run": None if "model" in flags else routed, "max_new_tokens": None if "choices" in flags else 4}
        said = command(generate, **usual | {"data": source, "output": tmp_path / output} | flags).err
        return rows_in(tmp_path / output), said

    return run


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_each_row_keeps_its_place_with_its_answer_or_the_reason(answered, routed, suffix):
    rows = [*PETS[:2], '{"id": 7, "prompt": ', {"id": 8, "prompt": " "}, {"id": 9, "prompt": "a " * 5000}, *PETS[2:]]
    found, said = answered(rows, f"out.{suffix}")
    assert [str(row.get("id") or 0) for row in found] == list("010892345")
    assert list(found[0]) == ["id", "prompt", "answer", "reasoning", "finish_reason", "error"]
    wanted = open_run(routed).generate([row["prompt"] for row in PETS], max_new_tokens=4)
    assert [row["answer"] for row in found[:2] + found[5:]] == wanted and set(wanted) == {*COLOURS.values()}
    assert [row["finish_reason"] for row in found] == ["stop"] * 2 + ["error"] * 3 + ["stop"] * 4
    for row, reason in zip(found[2:5], ("line 3: this is not valid JSON", "empty question", "positions"), strict=True):
        assert reason in row["error"] and not row["answer"]
    assert "3 of 9 rows cannot be answered" in said


@pytest.mark.parametrize("four_bits", [None, True])
def test_a_model_that_was_never_tuned_answers_as_in_transformers(answered, model_of, four_bits):
    found, said = answered(PETS[:2], model=model_of("llama"), system_prompt="the bird", load_in_4bit=four_bits)
    assert [row["finish_reason"] for row in found] == ["length"] * 2 and "2 of 2 answers are cut off" in said
    if four_bits:
        assert "with 4-bit weights" in said
        return
    tokenizer, model = (kind.from_pretrained(model_of("llama")) for kind in (AutoTokenizer, AutoModelForCausalLM))
    for row in found:
        chat = [{"role": "system", "content": "the bird"}, {"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        assert row["answer"] == tokenizer.decode(model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:])


def test_a_text_file_says_when_its_lines_are_joined(answered, tmp_path):
    (path := tmp_path / "in.txt").write_text("a cat\na dog\n\na bird\n")
    found, said = answered(path, columns="prompt=text")
    assert [row["text"] for row in found] == ["a cat\na dog", "a bird"] and "each paragraph is one row" in said


def test_a_split_column_chooses_rows_only_when_asked(answered):
    rows = [row | {"split": split} for row, split in zip(PETS, ("train", "test", "train"), strict=False)]
    assert [row["split"] for row in answered(rows)[0]] == ["train", "test", "train"]
    assert [row["id"] for row in answered(rows, "test.jsonl", dataset_split="test")[0]] == [rows[1]["id"]]


def test_columns_named_like_ours_stay_as_they_are(answered):
    row = PETS[0] | {"Answer": "mine", "response": "too", "generated_answer": "also", "error": None, "label": 0}
    (found,), said = answered([row])
    assert found == row | {"generated_answer_2": "red", "reasoning": "", "finish_reason": "stop", "generated_error": ""}
    assert "written as 'generated_answer_2'" in said


def test_a_spreadsheet_runs_no_cell(answered):
    cells = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", " \n=1", "\uff1d1"]
    plain = ["-5", "+1.5e3", "a=b", "it's"]
    found, _ = answered([PETS[0] | {"=note": cell} for cell in cells + plain], "out.csv")
    assert [row["'=note"] for row in found] == [f"'{cell}" for cell in cells] + plain


def test_an_unlabelled_split_keeps_its_types(answered, tmp_path):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["red", "blue"])}
    features |= {"size": datasets.Value("float32"), "day": datasets.Value("date32"), "raw": datasets.Value("binary")}
    row = {"text": PETS[0]["prompt"], "label": -1, "size": 0.1, "day": datetime.date(2024, 2, 3), "raw": b"\0\xff"}
    given = datasets.Dataset.from_list([row], datasets.Features(features))
    given.to_parquet(source := tmp_path / "in.parquet")
    flags = {"columns": ["prompt=text", "answer=label"]}
    assert answered(source, "out.parquet", **flags)[0][0]["answer"] == "red"
    found = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet")).select_columns(list(features))
    assert found.features == given.features and found[0] == given[0]
    assert answered(source, **flags)[0][0].items() >= (row | {"day": "2024-02-03", "raw": "AP8="}).items()


def test_a_parquet_column_of_mixed_types_is_text(answered, tmp_path):
    cells = [{"mixed": 1, "wide": 1, "empty": {}}, {"mixed": ["a"], "wide": 0.5, "late": {"a": 1}}]
    found, _ = answered([PETS[0] | one for one in cells], "out.parquet")
    assert [(row["mixed"], row["wide"], row["empty"], row["late"]) for row in found] == [
        ("1", 1.0, "{}", None),
        ('["a"]', 0.5, None, {"a": 1}),
    ]
    assert parquet.read_schema(tmp_path / "out.parquet").field("id").type == pa.int64()


def test_new_rows_need_only_the_prompt_of_the_runs_columns(answered, run_of, tmp_path):
    rows = [{"ticket": f"{row['prompt']} {at}", "team": "red"} for at in range(4) for row in PETS]
    run = run_of("sft", data=jsonl(tmp_path / "train.jsonl", rows), columns=("prompt=ticket", "answer=team"))
    found, _ = answered([{"ticket": "the cat"}], run=run)
    assert found[0]["answer"] == open_run(run).generate("the cat", max_new_tokens=4)
    with pytest.raises(InputError, match=r"No row can be answered(.|\n)*--columns prompt=COLUMN"):
        answered([{"words": "the cat"}], "other.jsonl", run=run)


def test_the_probabilities_of_choices_are_those_of_the_whole_answers(answered, routed):
    choices = ["red", "red cat", "blue", "green"]
    found, _ = answered(PETS, choices=choices)
    model = open_run(routed)
    for row in found:
        wanted = torch.tensor(model.score(row["prompt"], choices)).softmax(0).tolist()
        assert [row[f"probability_{choice}"] for choice in choices] == pytest.approx(wanted, rel=1e-3)
        assert row["answer"] == COLOURS[row["prompt"].split()[-1]]
    assert {row["answer"] for row in answered(PETS, "two.csv", choices=["red", "dog"])[0]} <= {"red", "dog"}


@pytest.fixture
def sampled(answered, tmp_path):
    """Six prompts with references, of which no answer to the last can match."""
    rows = [row | {"answer": COLOURS[row["prompt"].split()[-1]]} for row in PETS]
    rows[-1]["answer"] = "purple"
    flags = {"num_generations": 6, "temperature": 0.95, "reward": "exact_match"}
    return lambda output, **more: answered(rows, output, **flags | more)


def texts_of(model, path, task):
    """What a recipe trains on in each row of a file."""
    rows = data.prepare(DataConfig(model=str(model), data=str(path), eval_fraction=0), task)
    if task == "sft":
        return [rows.tokenizer.decode([token for token in row["labels"] if token >= 0]) for row in rows.train]
    return [tuple(rows.tokenizer.decode(row[f"{side}_ids"]) for side in ("chosen", "rejected")) for row in rows.train]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_sft_and_dpo_take_the_kept_answers(sampled, routed, tmp_path, suffix):
    every, _ = sampled("all.jsonl")
    assert [(row["id"], row["generation"]) for row in every] == [(at, n + 1) for at in range(6) for n in range(6)]
    assert all(row["reward"] == (row["generated_answer"].strip() == row["answer"]) for row in every)
    whole = [row for row in every if row["finish_reason"] == "stop" and row["generated_answer"].strip()]
    right, wrong = ({row["id"] for row in whole if row["reward"] == score} for score in (1, 0))
    assert right - wrong and right & wrong and 5 not in right

    best, said = sampled(f"best.{suffix}", keep="best")
    assert [int(row["id"]) for row in best] == sorted(right) and f"{6 - len(right)} have no good answer" in said
    trained = texts_of(routed, tmp_path / f"best.{suffix}", "sft")
    assert [text.strip() for text in trained] == [f"{row['original_answer']}<|im_end|>" for row in best]

    pairs, said = sampled(f"pairs.{suffix}", keep="pairs")
    assert [int(row["id"]) for row in pairs] == sorted(right & wrong) and f"{len(right - wrong)} have no worse" in said
    for row, (chosen, rejected) in zip(pairs, texts_of(routed, tmp_path / f"pairs.{suffix}", "dpo"), strict=True):
        worse = [one["generated_answer"] for one in whole if one["id"] == int(row["id"]) and not one["reward"]]
        assert chosen.strip() == f"{row['original_answer']}<|im_end|>" and rejected.removesuffix("<|im_end|>") in worse


def test_a_wrong_answer_is_not_good_for_another_reward(sampled, tmp_path):
    rewards = ["exact_match", function(tmp_path, "[5] * len(replies)")]
    found, _ = sampled("strict.jsonl", keep="best", reward=rewards, reward_weights=[2, 1])
    assert {row["reward"] for row in found} == {7} and 5 not in [row["id"] for row in found]
    assert sampled("lax.jsonl", keep="best", reward=rewards, min_reward=5)[0][-1]["id"] == 5


def test_an_answer_that_no_reference_checks_is_not_good_for_another_reward(answered, tmp_path):
    rows = [PETS[0] | {"answer": "red"}, PETS[1] | {"answer": ""}, PETS[2]]
    found, said = answered(rows, keep="best", reward=["exact_match", function(tmp_path, "[5] * len(replies)")])
    assert [row["id"] for row in found] == [0] and "2 have no good answer" in said


def test_a_reward_models_scores_only_rank(sampled, run_of, tmp_path):
    path = shutil.copytree(run_of("reward"), tmp_path / "judge") / "adapter_model.safetensors"
    save_file({name: -one if "score" in name else one for name, one in load_file(path).items()}, path)
    flags = {"reward": path.parent}
    every, best = sampled("all.jsonl", **flags)[0], sampled("best.jsonl", keep="best", **flags)[0]
    whole = [row for row in every if row["finish_reason"] == "stop" and row["generated_answer"].strip()]
    wanted = [max(row["reward"] for row in whole if row["id"] == at) for at in range(6)]
    assert [row["reward"] for row in best] == pytest.approx(wanted, abs=1e-4) and min(wanted) < 0


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_only_the_new_answer_of_any_prompt_is_trained(answered, routed, tmp_path, suffix):
    def turns(*texts):
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]

    formatted = "<|im_start|>user\nthe dog<|im_end|>\n<|im_start|>assistant\n"
    rows = [{"prompt": turns("a cat", "sings", "a dog")}, {"prompt": formatted}, {"prompt": turns("a cat", "=")}]
    answered(rows, f"best.{suffix}", keep="best", choices=["=blue", "-1"])
    picked = [row["answer"] for row in answered(rows, choices=["=blue", "-1"])[0]]
    trained = texts_of(routed, tmp_path / f"best.{suffix}", "sft")
    assert trained == [f"{begun}{one}<|im_end|>" for begun, one in zip(("", "", "="), picked, strict=True)]
    prepared = data.prepare(
        DataConfig(model=str(routed), data=str(tmp_path / f"best.{suffix}"), eval_fraction=0), "sft"
    )
    assert prepared.tokenizer.decode(prepared.train[1]["input_ids"]) == formatted + trained[1]


def test_reasoning_has_a_column_of_its_own(answered, run_of, tmp_path):
    template = tiny.CHATML + "{# <think> </think> #}"
    rows = [row | {"answer": "<think>\nthe cat\n</think>\n\nred"} for row in PETS]
    flags = {"method": "full", "max_steps": 30, "eval_fraction": 0, "chat_template": template, "learning_rate": 1e-2}
    run = run_of("sft", data=jsonl(tmp_path / "train.jsonl", rows), **flags)
    for limit, wanted in ((40, ("red", "the cat", "stop")), (10, ("", "the cat", "length"))):
        (row,), _ = answered(PETS[:1], f"{limit}.jsonl", run=run, max_new_tokens=limit)
        assert (row["answer"], row["reasoning"], row["finish_reason"]) == wanted
    (row,), _ = answered(PETS[:1], run=run, max_new_tokens=40, keep="best")
    assert row["completion"] == [{"role": "assistant", "content": "red", "reasoning_content": "the cat"}]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--output a.xlsx", "does not show its format"),
        ("--num_generations 4 --temperature 0", "--num_generations is for sampled answers"),
        ("--top_p 0.9", "--top_p is for sampled answers"),
        ("--num_generations 4 --keep best", "no reward says"),
        ("--keep pairs --reward number", "several answers"),
        ("--choices a b --temperature 1", "only picks one"),
        ("--choices a a", "twice"),
        ("--choices a, b, c", "with its comma"),
        ("--min_reward 1", "--min_reward says"),
        ("--reward number --reward_weights 1 2", "has 2 values"),
        ("--revision main", "for --model alone"),
    ],
)
def test_a_flag_that_could_not_take_effect_is_refused(words, cause):
    with pytest.raises(InputError, match=cause):
        cli.parse(generate.Config, f"--run r --data d --output o.csv {words}".split())


def test_references_that_a_reward_cannot_trust_are_refused(answered):
    with pytest.raises(InputError, match="needs references that hold a number"):
        answered(PETS, reward="number")
    with pytest.raises(InputError, match="--good_if label=1"):
        answered([PETS[0] | {"answer": "red", "label": 0}, PETS[1] | {"answer": "blue", "label": 1}], reward="contains")


def test_a_run_that_could_not_answer_as_it_was_trained_is_refused(answered, routed, run_of, tmp_path):
    with pytest.raises(InputError, match="is a reward model"):
        answered(PETS, run=run_of("reward"))
    path = shutil.copytree(routed, tmp_path / "run") / "run.json"
    record = json.loads(path.read_text())
    for part, more in (("config", {"tools": ["tools.py:add"]}), ("results", {"plays_episodes": True})):
        path.write_text(json.dumps(record | {part: record[part] | more}))
        with pytest.raises(InputError, match="was trained with tools"):
            answered(PETS, run=path.parent)


def test_a_tool_call_is_marked_and_kept_as_a_call_unless_it_is_broken(answered, tmp_path, monkeypatch):
    call = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
    texts = [call, "<tool_call>\n<function=", "red<|im_start|>", "red"]

    def scripted(self, rows, progress):
        for row, text in zip(rows, (f"the cat\n</think>\n\n{text}" for text in texts), strict=True):
            row.answers = [{"text": text, "ids": tokenizer.encode(text), "ended": True, "stop": 2}]

    monkeypatch.setattr(Writing, "answer", scripted)
    tool = {
        "name": "add",
        "description": "",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
    }
    model = tiny.save_model(tmp_path / "model", vocab_size=tiny.VOCABULARY + 2, max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = qwen3_5_think_chat_template
    tokenizer.save_pretrained(model)
    rows = [row | {"tools": [tool]} for row in PETS[:4]]
    for given in (rows, PETS[:4]):
        found, said = answered(given, model=model, overwrite=True)
        assert [row["finish_reason"] for row in found] == ["tool_calls", "tool_calls", "stop", "stop"]
        assert "2 of the 4 written answers call a tool" in said
    judged = [row | {"answer": answer} for row, answer in zip(rows, ("2", "2", "2", "red"), strict=True)]
    assert [row["reward"] for row in answered(judged, "judged.csv", model=model, reward="contains")[0]] == [
        *["0.0"] * 3,
        "1.0",
    ]
    found, said = answered(rows, "best.parquet", model=model, keep="best")
    assert "1 of the 2 written answers call a tool" in said
    assert found[0]["completion"][0]["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 2}'}
    trained = texts_of(model, tmp_path / "best.parquet", "sft")
    assert trained[0] == f"the cat\n</think>\n\n{call}<|im_end|>" and [row["id"] for row in found] == [0, 3]
