"""Each vendor's spelling of a row gives the tokens of OpenAI's."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import assistant, stock_model, system, user

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}
CITY = {"city": "Oslo"}
CALL = {"name": "weather", "arguments": CITY}
RESULT = '{"celsius": -3}'
BEFORE = [system("Be brief."), user("Coat?")]
AFTER = [{"role": "tool", "content": RESULT}, assistant("Yes.", reasoning_content="Cold.")]


def said(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


def chat(*between):
    return {"tools": [{"type": "function", "function": FUNCTION}], "messages": [*BEFORE, *between, *AFTER]}


AGENTS = {
    "a tool_call part": chat(said("assistant", {"type": "text", "text": "Wait."}, {"type": "tool_call", **CALL})),
    "a nested part": chat(said("assistant", "Wait.", {"type": "tool_call", "tool_call": CALL})),
    "a part with a value": chat(said("assistant", "Wait.", {"type": "tool_call", "value": json.dumps(CALL)})),
    "a tool_call role": chat(assistant("Wait."), {"role": "tool_call", "content": json.dumps(CALL)}),
    "a function_call role": chat(assistant("Wait."), {"from": "function_call", "value": json.dumps(CALL)}),
    "inline": chat(assistant(f"Wait.\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>")),
    "Responses": chat(assistant("Wait."), {"type": "function_call", "name": "weather", "arguments": json.dumps(CITY)}),
    "AI SDK": chat(said("assistant", "Wait.", {"type": "tool-call", "toolName": "weather", "input": CITY})),
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "weather", "description": "Tells it.", "input_schema": PARAMETERS}],
        "messages": [
            user("Coat?"),
            said("assistant", "Wait.", {"type": "tool_use", "id": "t1", "name": "weather", "input": CITY}),
            said("user", {"type": "tool_result", "tool_use_id": "t1", "content": RESULT}),
            said("assistant", {"type": "thinking", "thinking": "Cold.", "signature": "x"}, "Yes."),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "weather", "description": "Tells it.", "inputSchema": {"json": PARAMETERS}}}
            ]
        },
        "messages": [
            said("user", {"text": "Coat?"}),
            said("assistant", {"text": "Wait."}, {"toolUse": {"toolUseId": "t1", "name": "weather", "input": CITY}}),
            said("user", {"toolResult": {"toolUseId": "t1", "content": [{"json": json.loads(RESULT)}]}}),
            said("assistant", {"reasoningContent": {"reasoningText": {"text": "Cold."}}}, {"text": "Yes."}),
        ],
    },
    "Vertex": {
        "systemInstruction": said("system", {"text": "Be brief."}, key="parts"),
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            said("user", {"text": "Coat?"}, key="parts"),
            said("model", {"text": "Wait."}, {"functionCall": {"name": "weather", "args": CITY}}, key="parts"),
            said("user", {"functionResponse": {"name": "weather", "response": json.loads(RESULT)}}, key="parts"),
            said("model", {"text": "Cold.", "thought": True}, {"text": "Yes."}, key="parts"),
        ],
    },
}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_6", "gptoss", "glm4moe", "gemma4"])
def test_an_agents_turns_in_each_spelling(prepare, template):
    plain = chat(assistant("Wait.", tool_calls=[{"type": "function", "function": CALL}]))
    prepared = prepare([plain, *AGENTS.values()], model=stock_model(template))
    expected, *others = ((prepared.tokenizer.decode(row["input_ids"]), row["labels"]) for row in prepared.kept)
    assert dict(zip(AGENTS, others, strict=True)) == dict.fromkeys(AGENTS, expected)


def test_other_keys_for_the_role_and_the_text(prepare):
    chats = [
        [user("Q"), assistant("A")],
        [{"parts": [{"text": "Q"}]}, said("model", {"text": "A"}, key="parts")],
        [{"author": "user", "content": "Q"}, {"author": "assistant", "content": "A"}],
        [{"speaker": "User", "message": "Q"}, {"speaker": "Chatbot", "message": "A"}],
        [{"human": "Q", "assistant": "A", "author": "Kim"}],
    ]
    expected, *others = prepare([{"messages": one} for one in chats]).kept["labels"]
    assert others == [expected] * 4


def test_exchanges_without_roles(prepare):
    plain = {"messages": [*BEFORE, assistant("Yes."), user("Hat?"), assistant("No.")]}
    turns = [{"human": "Coat?", "assistant": "Yes."}, {"human": "Hat?", "assistant": "No."}]
    keys = [{"system": "Be brief.", "input": "Coat?", "output": "Yes."}, {"input": "Hat?", "output": "No."}]
    apart = [{key: text} for turn in turns for key, text in turn.items()]
    rows = [plain, {"conversation": keys}, *({"system": "Be brief.", "conversation": one} for one in (turns, apart))]
    expected, *others = prepare(rows).kept["labels"]
    assert others == [expected] * 3


VERTEX = [{"score": score, "completion": said("model", {"text": text}, key="parts")} for score, text in enumerate("BA")]
BEDROCK = [
    {"content": [{"text": text}], "preferenceLabel": label}
    for text, label in zip("AB", ["preferred", "non-preferred"], strict=True)
]
PAIRS = [
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"messages": [user("Q"), assistant("A")], "rejected_response": "B"},
    {"messages": [user("Q"), assistant("A")], "rejected": assistant("B")},
    {"messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
    {"prompt": "Q", "completion": "A", "rejected_completion": "B"},
    {"query": "Q", "response": "A", "rejected_response": "B"},
    {"contents": [said("user", {"text": "Q"}, key="parts")], "completions": VERTEX},
    {"messages": [said("user", {"text": "Q"}), {"role": "assistant", "candidates": BEDROCK}]},
]


def test_pairs_in_each_spelling(prepare):
    expected, *others = prepare(PAIRS, task="dpo").kept.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"])
    assert others == [expected] * len(others)


@pytest.mark.parametrize("row", PAIRS[-2:])
def test_a_vendors_pairs_in_parquet(prepare, row):

    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    assert prepare(name="a.parquet", task="dpo").fingerprint == prepare(PAIRS[:1], task="dpo").fingerprint
