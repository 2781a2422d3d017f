"""Less common spellings of reasoning, answers that were cut off, and where a tool call stops."""

import pytest
from data_helpers import answers, assistant, stock_model, stock_tokenizer, system, user

from fa2_recipes import data

HARMONY = "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"


def rows(*said):
    return [{"messages": [user("Q"), answer]} for answer in said]


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "qwen3"])
def test_each_spelling_trains_the_same_tokens(prepare, template):
    thinking = [assistant(f"<{tag}>Why.</{tag}>Yes.") for tag in ("think", "Think", "thinking", "thought")]
    thinking += [assistant(HARMONY), assistant("Yes.", reasoning_details=[{"type": "reasoning.text", "text": "Why."}])]
    plain = [assistant("Yes."), assistant("<|channel|>final<|message|>Yes.<|return|>"), assistant("Yes.", think=False)]
    trained = answers(prepare(rows(*thinking, *plain), model=stock_model(template)))
    assert trained == [trained[0]] * 6 + [trained[6]] * 3 and "Why." in trained[0][0]


def test_tags_that_the_prompt_asks_for_stay_text(prepare):
    answer = "<thinking>Why.</thinking>Yes."
    row = {"messages": [system("Plan in <thinking> tags."), user("Q"), assistant(answer)]}
    assert answers(prepare([row], model=stock_model("qwen3")))[0][0].endswith(answer)


def test_an_answer_without_a_reply_is_dropped_and_counted(prepare):
    cut = [assistant("<think>First I"), assistant("<think>Why.</think>\n")]
    prepared = prepare(rows(*cut, assistant("Write <think> first."), assistant("Yes.")), model=stock_model("gptoss"))
    assert len(prepared.kept) == 2 and "2 rows dropped, an answer has reasoning" in prepared.summary["warnings"][0]


def test_an_unused_column_of_reasoning_is_warned_of(prepare):
    prepared = prepare([{"question": "Q", "Complex_CoT": "Why.", "answer": "Yes."}])
    assert "--columns reasoning=COLUMN" in prepared.summary["warnings"][0]


def test_thinking_is_turned_off_in_any_spelling(prepare, refusal):
    model, row = stock_model("qwen3"), {"prompt": "Q", "answer": "Yes."}
    assert answers(prepare([row], model=model, chat_template_kwargs="enable_thinking=no")) == [["Yes."]]
    columns = [row | {"chat_template_kwargs": {"enable_thinking": off}} for off in ("false", 0)]
    assert answers(prepare(columns, model=model)) == [["Yes."]] * 2
    assert "true or false" in refusal([row], model=model, chat_template_kwargs="enable_thinking=flase")


@pytest.mark.parametrize("template", ["gptoss", "glm4moe", "gemma4", "qwen3", "llama3_1"])
def test_generation_stops_where_a_tool_call_ends(template):
    tokenizer = stock_tokenizer(template)
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    _, ids = data.answer_ids(tokenizer, [user("Q")], assistant("", reasoning_content="Why.", tool_calls=[call]))
    assert [token in data.stop_token_ids(tokenizer) for token in ids] == [False] * (len(ids) - 1) + [True]
