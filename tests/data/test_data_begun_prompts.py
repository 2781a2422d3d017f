"""Prompts that begin the answer, and prompts that are in the model's chat format already."""

import pytest
from data_helpers import END, answers, assistant, make_model, stock_model, stock_tokenizer, system, user

from fa2_recipes import data
from fa2_recipes.data.tokens.inference import is_still_reasoning

FINISHED = f"<|im_start|>user\nHow many?{END}\n<|im_start|>assistant\n"


def prompts(prepared):
    return [prepared.tokenizer.decode(row["prompt_ids"]) for row in prepared.kept]


@pytest.mark.parametrize(
    ("template", "begun", "end"),
    [
        ("qwen2_5", "Let me count.", "<|im_start|>assistant\nLet me count."),
        ("gemma3", "Let me count.", "<start_of_turn>model\nLet me count."),
        ("qwen3", "It is", "assistant\n<think>\n\n</think>\n\nIt is"),
        ("qwen3", "<think>Few.</think>It is", "assistant\n<think>\nFew.\n</think>\n\nIt is"),
        ("qwen3", "Step by step.\n<think>", "assistant\nStep by step.\n<think>"),
        ("qwen3_6", "<think>\nFirst,", "assistant\n<think>\nFirst,"),
        ("qwen3_5_nothink", "<think>\nFirst,", "assistant\n<think>\nFirst,"),
        ("gptoss", "It is", "assistant<|channel|>final<|message|>It is"),
    ],
)
def test_a_begun_answer_is_continued(prepare, template, begun, end):
    rows = [{"prompt": [user("How many?"), assistant(begun)], "answer": "42"}]
    prepared = prepare(rows, task="grpo", model=stock_model(template))
    (question,) = prepared.questions(prepared.kept)
    assert prompts(prepared)[0].endswith(end) and question.reference["content"] == "42"
    assert question.prompt_ids == prepared.kept[0]["prompt_ids"]
    is_open = "<think>" in begun and "</think>" not in begun
    assert is_still_reasoning(prepared.tokenizer, question.prompt_ids, " three") == is_open
    if is_open:
        assert prepared.tokenizer.convert_tokens_to_ids("<think>") in question.prompt_ids


def test_a_tag_in_the_question_opens_no_reasoning():
    tokenizer = stock_tokenizer("qwen3")
    assert not is_still_reasoning(tokenizer, data.prompt_ids(tokenizer, [user("Explain <think>")]), "It is")


@pytest.mark.parametrize("begun", ["", "Let me solve this step by step.\n<think>"])
def test_a_prompt_in_the_chat_format_is_used_as_it_is(prepare, begun):
    rows = [{"prompt": cell, "answer": "42"} for cell in (FINISHED + begun, [user(FINISHED + begun)])]
    prepared = prepare(rows, task="grpo")
    assert list(prepared.kept["prompt_ids"]) == [prepared.tokenizer.encode(FINISHED + begun)] * 2
    assert not prepared.summary["control_tokens"]


def test_such_a_prompt_gets_one_bos(prepare, tmp_path):
    text = "<start_of_turn>user\nHow many?<end_of_turn>\n<start_of_turn>model\n"
    rows = [{"prompt": text}, {"prompt": f"<bos>{text}"}]
    assert prompts(prepare(rows, task="grpo", model=make_model(tmp_path / "m", "gemma3"))) == [f"<bos>{text}"] * 2


def test_a_bos_that_opens_each_turn_is_a_part_of_the_prompt(prepare):
    tokenizer, model = stock_tokenizer("smollm2"), stock_model("smollm2")
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.save_pretrained(model)
    assert prompts(prepare([{"prompt": FINISHED}], task="grpo", model=model)) == [FINISHED]


def test_the_other_recipes_take_such_a_prompt_too(prepare):
    chats = prepare([{"prompt": FINISHED, "completion": f"Three.{END}\n"}])
    assert list(chats.kept[0]["input_ids"]) == chats.tokenizer.encode(FINISHED) + chats.tokenizer.encode(f"Three.{END}")
    assert answers(chats) == [["Three."]]
    assert prompts(prepare([{"prompt": FINISHED, "chosen": "Three.", "rejected": "No."}], task="dpo")) == [FINISHED]


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("grpo", {"prompt": f"Hello{END}\n<|im_start|>assistant\n"}),
        ("grpo", {"prompt": f"<|im_start|>user\nWhat does {END} mean?"}),
        ("grpo", {"prompt": f"{FINISHED}Three.{END}\nIs that right?"}),
        ("grpo", {"prompt": [system("Be brief."), user(FINISHED)]}),
        ("sft", {"messages": [user(FINISHED), assistant("That is ChatML.")]}),
    ],
)
def test_what_a_user_typed_stays_text(prepare, task, row):
    prepared = prepare([row], task=task)
    ids = prepared.kept[0]["prompt_ids" if task == "grpo" else "input_ids"]
    start = prepared.tokenizer.convert_tokens_to_ids("<|im_start|>")
    assert ids.count(start) == data.prompt_ids(prepared.tokenizer, [user(FINISHED)]).count(start) == 3
