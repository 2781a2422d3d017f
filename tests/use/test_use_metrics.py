"""What each metric counts as right."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from fa2_recipes import data
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import metrics
from fa2_recipes.evaluation.grading import Grader
from fa2_recipes.evaluation.metrics.metric import Attempt
from fa2_recipes.generation.answering import Answer

ASKED = [{"role": "user", "content": "the cat"}]


def attempt(reply, reference, line=1, **columns):
    question = data.Question(f"rows line {line}", ASKED, None, {"content": reference}, columns, [], [])
    return Attempt(question, reference, reply)


def score(metric, reply, reference):
    return metrics.load([metric])[0].score([attempt(reply, reference)])[0]


CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
CASES = {
    "exact_match": [
        (" billing\n", "billing", 1), ("Billing", "billing", 0), ("billing.", "billing", 0), ("e\u0301", "é", 1),
    ],
    "contains": [
        ("It is New\nYork.", "new york", 1), ("unsafe", "safe", 0), ("142", "42", 0), ("**42**", "42", 1),
        ("答案是北京。", "北京", 1), ("是Paris的", "Paris", 1), ("axb", "a.b", 0), ("use c++17", "C++", 1),
        ("a", " ", None),
    ],
    "number": [
        ("So she pays $1,234.50.", "5 * 3 = <<5*3=15>>15\n#### 1234.5", 1), ("18, not 17", "18", 0), ("none", "3", 0),
        ("pages 3-4", "4", 1), ("it is -4", "4", 0), ("\N{MINUS SIGN}4", "-4", 1), ("loses -$5", "-5", 1),
        ("of 1,2,3", "3", 1), ("1,2345", "1.2345", 1), ("about .5", "1/2", 1), (r"\boxed{\frac{3}{4}}", "0.75", 1),
        (r"\boxed{12{,}000}", "12000", 1), ("1e3", "1000", 1), ("It ends.5 are left", "5", 1), ("3", "three", None),
        ("10000000000000000001", "10000000000000000000", 0), ("9" * 5000, "9", 0), ("5/0", "0", 0),
    ],
    "json": [
        (' {"b": [1.0], "a": null}', '{"a":null,"b":[1]}', 1), ('{"a": true}', '{"a": 1}', 0), ("[2, 1]", "[1, 2]", 0),
        ('{"a": "1"}', '{"a": 1}', 0), ('```json\n{}\n```', "{}", 0), ("{'a': 1}", '{"a": 1}', 0), ("", "null", 0),
        ("[" * 100_000, "[]", 0), ("NaN", "NaN", None), ("{}", "words", None),
    ],
    "tool_call": [
        ('Sure. {"arguments": {"b": 2, "a": 1}, "name": "add"}', CALL, 1), (CALL.replace("2", '"2"'), CALL, 0),
        (CALL.replace("add", "sum"), CALL, 0), (CALL * 2, CALL, 0), (CALL[:-14], CALL, 0), ("No.", CALL, 0),
        ('[TOOL_CALLS] [{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": 2}", "id": "x"}]', CALL, 1),
        ("I cannot.", "No tool fits.", 1), (CALL, "No tool fits.", 0),
    ],
}  # fmt: skip


@pytest.mark.parametrize("metric", CASES)
def test_built_in_metrics(metric):
    assert [(reply[:50], wanted) for reply, to, wanted in CASES[metric] if score(metric, reply, to) != wanted] == []


def test_json_also_counts_the_valid_answers():
    _, valid = metrics.load(["json"])
    assert valid.name == "json_valid" and valid.score([attempt("[2]", "[1]"), attempt("[1", "[1]")]) == [1, 0]


PIECES = st.sampled_from([*'{}[]",:-./ 1e٣', "<tool_call>", "</tool_call>", '"name"', '"arguments"', "<function=f>"])


@settings(max_examples=60)
@given(st.lists(PIECES | st.text(max_size=2), max_size=12).map("".join))
def test_any_text_is_scored_and_matches_itself(text):
    for metric in metrics.BUILT_IN:
        assert score(metric, text, text) in (1, None) and score(metric, text, CALL) in (0, None)


def calls(*pairs):
    made = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in pairs]
    return {"role": "assistant", "content": "", "tool_calls": made}


@pytest.mark.parametrize(
    "family",
    ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "mistral_medium_3_5", "gptoss", "gemma4", "glm4moe"],
)
def test_calls_are_read_in_each_familys_spelling(family):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{family}.jinja").read_text()
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.add_tokens(sorted({*re.findall(r"<\|\w+\|>", tokenizer.chat_template)}), special_tokens=True)
    reference = calls(("find", {"city": "Oslo", "days": 3}))
    question = data.Question("line 1", ASKED, None, reference, {}, *data.answer_ids(tokenizer, ASKED, reference))
    grader = Grader(tokenizer, [question], metrics.load(["tool_call"]))

    def scored(answer):
        ids = data.answer_ids(tokenizer, ASKED, answer)[1]
        return grader.grade([Answer.of(tokenizer, ids[:-1], [])])[0]["scores"]["tool_call"]

    assert scored(calls(("find", {"days": 3, "city": "Oslo"}))) == 1
    wrong = [("find", {"city": "Oslo", "days": 4}), ("find", {"city": "Oslo"}), ("seek", {"city": "Oslo", "days": 3})]
    assert [scored(calls(call)) for call in wrong] + [scored("Oslo")] == [0] * 4


def test_reasoning_is_not_scored():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    grader = Grader(tokenizer, [attempt("", "red").question], metrics.load(["exact_match", "contains"]))
    texts = ["<think>\nblue?\n</think>\n\nred", "<think>\nred?\n</think>\n\nblue", "<think>\nred, or"]
    found = [grader.grade([Answer(text, [], ended="</" in text)])[0]["scores"] for text in texts]
    assert [list(scores.values()) for scores in found] == [[1, 1], [0, 0], [0, 0]]


ATTEMPTS = [attempt("", "red", 1, team="a"), attempt("red", "red", 2), attempt("blue", "red", 3, prompts="cell")]


async def awaited(completions, references):
    return [one == other for one, other in zip(completions, references, strict=True)]


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (awaited, [0, 1, 0]),
        (lambda completions, **_: np.array([len(text) for text in completions]), [0, 3, 4]),
        (lambda completions, **_: (len(text) for text in completions), [0, 3, 4]),
        (lambda prompts: list(map(len, prompts)), [7, 7, 7]),
        (lambda team: [name and 0.5 for name in team], [0.5, None, None]),
    ],
)
def test_a_function_gets_the_keywords_that_it_takes(function, wanted):
    assert metrics.load([function])[0].score(ATTEMPTS) == wanted


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1], "a list of 1 for 3 answers"),
        (lambda completions: 0.5, "gave 0.5 for 3 answers"),
        (lambda completions: [1, "1", 1], "gave '1' for rows line 2"),
        (lambda completions: [1, 1, float("nan")], "gave nan for rows line 3"),
        (lambda completions, solution: [], "missing a required argument: 'solution'.*team"),
        (lambda completions: [1 / (len(text) - 4) for text in completions], "line 3, whose answer is 'blue': ZeroDiv"),
        (lambda completions: [json.loads(f'"{text}"')["a"] + text for text in completions], "line 1.*string indices"),
    ],
)
def test_a_function_that_misbehaves_is_named(function, message):
    with pytest.raises(InputError, match=f"The metric <lambda>.*{message}"):
        metrics.load([function])[0].score(ATTEMPTS)


def test_files_are_imported_beside_their_neighbours_or_refused(tmp_path):
    (tmp_path / "neighbour_of_a_metric.py").write_text("ONE = 1")
    (tmp_path / "a b.py").write_text("from neighbour_of_a_metric import ONE\nloss = ones = lambda **_: [ONE] * 3")
    (tmp_path / "bad.py").write_text("\nimport no_such_module")
    assert metrics.load([f"{tmp_path}/a b.py:ones"])[0].score(ATTEMPTS) == [1, 1, 1]
    refusals = {
        "a b.py:one": "Did you mean ones",
        "a b.py:loss": "taken by another figure",
        "a b.py": "FILE.py:FUNCTION",
        "gone.py:ones": "not a Python file",
        "bad.py:ones": "no_such_module.*bad.py line 2",
    }
    for name, message in refusals.items():
        with pytest.raises(InputError, match=message):
            metrics.load([f"{tmp_path}/{name}"])
