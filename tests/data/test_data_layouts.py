import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import END, answers, assistant, make_model, system, turns, user

from fa2_recipes.data.rows import MAX_MESSAGES

CHAT = [user("Q"), assistant("A")]
HUMAN = {"from": "human", "value": "Q"}

CHATS = {
    "messages": {"messages": CHAT},
    "a bare list": CHAT,
    "case": {"Messages": [{"Role": "User", "Content": "Q"}, {"role": " ASSISTANT", "content": "A"}]},
    "parts": {"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "text": "A"}])]},
    "spelled out": {"messages": json.dumps(CHAT)},
    "sharegpt": {"id": 7, "conversations": [HUMAN, {"from": "gpt", "value": "A"}]},
    "alpaca": {"instruction": "Q", "input": "", "output": "A", "text": "### Instruction: Q ..."},
    "input alone": {"input": "Q", "output": "A"},
    "completion": {"prompt": "Q", "completion": "A"},
    "completion as messages": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "messages and an answer": {"messages": CHAT[:1], "answer": "A"},
    "messages beside their prompt": {"prompt": "Q", "messages": CHAT},
    "messages beside other answers": {"messages": CHAT, "answer": "1", "solution": "2"},
    "nulls of another layout": {"messages": None, "question": "Q", "answer": "A"},
    "speakers": {"user": "Q", "assistant": "A"},
}


@pytest.mark.parametrize("name", CHATS)
def test_sft_layouts(prepare, name):
    prepared = prepare([CHATS[name]] * 2)
    assert (turns(prepared), answers(prepared)) == ([("user", "Q"), ("assistant", "A")], [["A"]] * 2)


def test_every_part_of_the_question_is_kept(prepare):
    row = {"system": "S", "history": [["Q0", "A0"]], "instruction": "I", "input": "X", "context": "C", "output": "A"}
    expected = [("system", "S"), ("user", "Q0"), ("assistant", "A0"), ("user", "I\n\nX\n\nC"), ("assistant", "A")]
    assert turns(prepare([row])) == expected


@pytest.mark.parametrize("spell", [json.dumps, str])
def test_messages_in_a_csv_cell(prepare, spell):
    content = pd.DataFrame({"prompt": [spell(CHAT[:1])], "completion": [spell(CHAT[1:])]}).to_csv()
    assert turns(prepare(content, "a.csv")) == [("user", "Q"), ("assistant", "A")]


def test_an_answer_that_is_json_stays_text(prepare):
    assert answers(prepare([{"prompt": "Q", "completion": json.dumps(CHAT)}])) == [[json.dumps(CHAT)]]


def test_the_layout_and_unused_columns_are_announced(prepare, capsys):
    prepare([{"Question": "Q", "answer": "A", "notes": "N"}])
    assert "read as questions and answers (prompt=Question, answer); not used: notes" in capsys.readouterr().err


def test_a_named_answer_takes_the_place_of_the_one_in_the_chat(prepare):
    assert answers(prepare([{"messages": CHAT, "mended": "B"}], columns=("answer=mended",))) == [["B"]]


def test_columns_names_the_rest(prepare, refusal):
    row = {"Ticket Text": "Q", "good": "A", "prompt": "something else"}
    prepared = prepare([row], columns=("question=ticket text", "completion=good"))
    assert turns(prepared) == [("user", "Q"), ("assistant", "A")]
    assert "No row uses --columns prompt=tiket" in refusal([row], columns=("prompt=tiket", "answer=good"))
    assert "Did you mean prompt?" in refusal([row], columns=("promt=x",))
    assert "twice" in refusal([row], columns=("prompt=good", "answer=good"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"foo": "Q", "bar": "A"}, "--columns prompt=COLUMN answer=COLUMN"),
        ({"ticket": "Q", "answer": "A"}, "'ticket', 'answer'.\nFix: Name the columns with --columns prompt=COLUMN."),
        ({"qestion": "Q", "topic": "T", "answer": "A"}, "--columns prompt=qestion."),
        ({"prompt": "Q", "response1": "A", "response2": "B"}, "--columns answer=COLUMN."),
        ({"ticket": "Q", "text": "A"}, "--columns text=text"),
        ({"user": "ann", "message": "Q", "reply": "A"}, "only who asked"),
        ({"prompt": "P", "question": "Q", "answer": "A"}, "both 'prompt' and 'question'"),
        ({"mesages": CHAT}, "Did you mean messages?"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "--columns answer=chosen"),
        ({"prompt": "Q", "answer": {"city": "Oslo"}}, "has no role"),
        ({"messages": [user("Q"), {"role": "robot", "content": "A"}]}, "message 2 of 'messages' has the unknown role"),
        ({"messages": [user("Q"), {"role": "assistant", "contnet": "A"}]}, "'contnet'"),
        ({"messages": [user([{"type": "input_audio"}]), assistant("A")]}, "input_audio"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "weight 0.5"),
        ({"messages": CHAT * MAX_MESSAGES}, "limit of 10,000 messages"),
        ({"system": "one", "messages": [system("other"), *CHAT]}, "different system prompts"),
    ],
)
def test_nothing_is_guessed(refusal, row, expected):
    message = refusal([{"messages": CHAT}, row])
    assert "rows.jsonl line 2" in message
    assert expected in message


def test_raw_text_is_all_trained_between_one_bos_and_one_eos(prepare, tmp_path):
    rows = [{"text": text, "id": 1, "url": "u"} for text in ("the end", "<bos><bos>the end<eos>\n")]
    prepared = prepare(rows, model=make_model(tmp_path / "model", "gemma"))
    assert [prepared.tokenizer.decode(ids) for ids in prepared.kept["input_ids"]] == ["<bos>the end<eos>"] * 2
    assert answers(prepared) == [["the end<eos>"]] * 2


def test_tool_calls_in_each_spelling(prepare, tmp_path):
    model = make_model(tmp_path / "model", "qwen2_5_training")
    tool, arguments = {"name": "weather", "parameters": {"type": "object"}}, {"city": "Oslo", "days": 2}
    call = {"name": "weather", "arguments": arguments}
    spelled = {"type": "function", "function": call | {"arguments": json.dumps(arguments)}}
    result = {"role": "tool", "content": "cold"}
    sharegpt = [HUMAN, {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "cold"}]
    rows = [
        {"messages": [user("Q"), assistant(None, tool_calls=[spelled]), result, assistant("A")], "tools": [tool]},
        {"conversations": [*sharegpt, {"from": "gpt", "value": "A"}], "tools": json.dumps([tool])},
    ]
    prepared = prepare(rows, model=model)
    assert answers(prepared) == [[f"<tool_call>\n{json.dumps(call)}\n</tool_call>", "A"]] * 2
    assert prepared.kept[0]["input_ids"] == prepared.kept[1]["input_ids"]
    assert prepared.summary["warnings"] == []

    calls = [call, {"name": "clock", "arguments": {"zone": "UTC"}}]
    chats = [[user("Q"), assistant("", tool_calls=[one])] for one in calls]
    pq.write_table(pa.table({"messages": chats}), "a.parquet")
    expected = [[f"<tool_call>\n{json.dumps(one)}\n</tool_call>"] for one in calls]
    assert answers(prepare(name="a.parquet", model=model)) == expected


GOOD, BAD = assistant("Yes, it is"), assistant("Yes, it isn't")
PAIRS = {
    "strings": {"prompt": "Q", "chosen": GOOD["content"], "rejected": BAD["content"]},
    "messages": {"prompt": [user("Q")], "chosen": [GOOD], "rejected": [BAD]},
    "a mix": {"Prompt": "Q", "Chosen": [GOOD], "Rejected": BAD["content"]},
    "implicit": {"chosen": [user("Q"), GOOD], "rejected": [user("Q"), BAD]},
    "ultrafeedback": {"prompt": "Q", "chosen": [user("Q"), GOOD], "rejected": [user("Q"), BAD], "messages": CHAT},
    "orca": {"system": "", "question": "Q", "chosen": GOOD["content"], "rejected": BAD["content"]},
    "openai": {"input": {"messages": [user("Q")]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "sharegpt": {"conversations": [HUMAN], "chosen": {"from": "gpt", "value": GOOD["content"]}, "rejected": BAD},
    "hh-rlhf": {
        "chosen": f"\n\nHuman: Q\n\nAssistant: {GOOD['content']}",
        "rejected": f"\n\nHuman: Q\n\nAssistant: {BAD['content']}",
    },
    "a transcript as the prompt": {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": GOOD, "rejected": BAD},
}


@pytest.mark.parametrize("name", PAIRS)
def test_pair_layouts(prepare, name):
    prepared = prepare([PAIRS[name]], task="dpo")
    row = prepared.kept[0]
    assert turns(prepared) == [("user", "Q")]
    assert prepared.tokenizer.decode(row["chosen_ids"]) == GOOD["content"] + END
    assert prepared.tokenizer.decode(row["rejected_ids"]) == BAD["content"] + END
    assert row["length"] == len(row["prompt_ids"] + row["chosen_ids"] + row["rejected_ids"])


def test_an_implicit_prompt_is_every_turn_before_the_last(prepare):
    start = "\n\nHuman: Q0\n\nAssistant: A0\n\nHuman: Q1\n\nAssistant: "
    prepared = prepare([{"system": "S", "chosen": start + "yes", "rejected": start + "yet"}], task="dpo")
    assert turns(prepared) == [("system", "S"), ("user", "Q0"), ("assistant", "A0"), ("user", "Q1")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"ticket": "Q", "chosen": "A", "rejected": "B"}, "'ticket').\nFix: Name it with --columns prompt=COLUMN."),
        ({"topic": "T", "prompt": "Q", "first": "A", "second": "B"}, "--columns chosen=COLUMN rejected=COLUMN."),
        ({"chosen": "The sky is blue", "rejected": "The sky is green"}, "no column is known to hold the question"),
        ({"messages": CHAT}, "a chosen and a rejected answer"),
        ({"question": "Q", "answer": "A"}, "train it with sft"),
        (PAIRS["implicit"] | {"prompt": "Another question"}, "not the row's prompt"),
    ],
)
def test_a_pair_never_loses_its_question(refusal, row, expected):
    assert expected in refusal([row], task="dpo")
