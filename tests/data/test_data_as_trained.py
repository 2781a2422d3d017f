"""The saved template prompts as the rows were trained, and no row is trained without its tool call."""

from pathlib import Path

import pytest
from data_helpers import answers, assistant, stock_model, user

from fa2_recipes import data

THOUGHT, PLAIN = {"prompt": "Q", "answer": "<think>Why.</think>Yes."}, {"prompt": "R", "answer": "Yes."}
CALL = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]


def served(prepared, question):
    options = {"add_generation_prompt": True, "return_dict": False}
    return prepared.tokenizer.apply_chat_template([user(question)], **options)


def trained_prompt(prepared, at):
    row = prepared.kept[at]
    return row["input_ids"][: row["labels"].count(-100)]


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "gemma4_v10"])
def test_the_saved_template_thinks_as_most_rows_do(prepare, template):
    mostly = prepare([THOUGHT, THOUGHT, PLAIN], model=stock_model(template))
    assert served(mostly, "Q") == trained_prompt(mostly, 0) == data.prompt_ids(mostly.tokenizer, [user("Q")])
    assert "enable_thinking=true" in mostly.summary["template"] and not mostly.summary["warnings"]
    assert mostly.questions(mostly.kept)[2].prompt_ids == trained_prompt(mostly, 2) != served(mostly, "R")
    rarely = prepare([THOUGHT, PLAIN, PLAIN], model=template)
    assert served(rarely, "R") == trained_prompt(rarely, 1)


@pytest.mark.parametrize(
    ("template", "variables"), [("qwen3", {"enable_thinking": False}), ("gptoss", {"reasoning_effort": "low"})]
)
def test_a_column_of_variables_reaches_the_saved_template(prepare, template, variables):
    prepared = prepare([PLAIN | {"chat_template_kwargs": variables}], model=stock_model(template))
    saved = prepared.tokenizer.apply_chat_template([user("R")], add_generation_prompt=True, tokenize=False)
    assert saved.endswith("</think>\n\n") or "Reasoning: low" in saved


def test_a_flag_and_private_text_are_not_overruled_or_saved(prepare):
    row = PLAIN | {"chat_template_kwargs": {"reasoning_effort": "low", "model_identity": "You serve Ann Lee."}}
    prepared = prepare([row], model=stock_model("gptoss"), chat_template_kwargs=("reasoning_effort=high",))
    assert "Reasoning: high" in prepared.tokenizer.decode(served(prepared, "R"))
    assert "Ann Lee" not in prepared.tokenizer.chat_template


@pytest.mark.parametrize("train_on", ["answers", "turns", "all"])
def test_a_row_whose_call_the_template_cannot_write_is_dropped(prepare, refusal, train_on):
    call, result = assistant("Let me check.", tool_calls=CALL), {"role": "tool", "content": "Cold"}
    chats = [[call], [call, result, assistant("Cold.")], [call | {"content": ""}]]
    rows = [{"messages": [user("Q"), *chat]} for chat in chats]
    prepared = prepare(rows + [PLAIN] * 3, train_on=train_on)
    assert len(prepared.kept) == 3 and "check" not in str(answers(prepared))
    assert prepared.summary["dropped"]["the chat template cannot write a tool call"]["count"] == 3
    assert "cannot write a tool call" in refusal([*rows, PLAIN], train_on=train_on)


def test_so_is_an_answer_from_a_result_that_the_template_hides(prepare, refusal):
    chat = [user("Q"), assistant("", tool_calls=CALL), {"role": "tool", "content": "Cold"}, assistant("Take a coat.")]
    rows = [{"messages": chat}]
    assert answers(prepare(rows)) == answers(prepare(rows, train_on="turns")) == [["Take a coat."]]
    assert "cannot write a tool call" in refusal(rows, train_on="all")
    Path("t.jinja").write_text(
        "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant ' if add_generation_prompt }}"
    )
    assert "cannot write a tool call" in refusal(rows, chat_template="t.jinja")


def test_so_is_a_pair(refusal):
    row = {"prompt": [user("Q")], "chosen": [assistant("Let me check.", tool_calls=CALL)], "rejected": "No idea."}
    assert "cannot write a tool call" in refusal([row], task="dpo")
