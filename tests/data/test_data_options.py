"""Windows of raw text, --data_weights, --special_tokens, --chat_template_kwargs and --train_on turns."""

from collections import Counter
from pathlib import Path

import pytest
from data_helpers import END, answers, assistant, jsonl, make_model, stock_model, user

from fa2_recipes import data
from fa2_recipes.config import DataConfig


def texts(prepared):
    return [prepared.tokenizer.decode(ids) for ids in prepared.kept["input_ids"]]


def numbered(name, count):
    return [{"prompt": f"{name} {number}", "answer": name} for number in range(count)]


@pytest.mark.parametrize("style", ["smollm2", "llama3"])
@pytest.mark.parametrize("max_length", [2, 16, 17])
def test_windows_train_each_token_of_raw_text_once(prepare, tmp_path, style, max_length):
    rows, model = [{"text": " ".join(map(str, range(40)))}], make_model(tmp_path / style, style)
    whole, cut = prepare(rows, model=model), prepare(rows, model=model, max_length=max_length)
    assert [label for labels in cut.kept["labels"] for label in labels[1:]] == whole.kept[0]["labels"][1:]
    assert max(cut.kept["length"]) == max_length and cut.summary["cut"] == 0
    assert cut.summary["divided"]["windows"]["made"] == len(cut.kept)
    if style == "llama3":
        assert {ids[0] for ids in cut.kept["input_ids"]} == {cut.tokenizer.bos_token_id}


def test_the_windows_of_a_text_stay_on_one_side_of_the_split(prepare):
    prepared = prepare([{"text": f"{number} word" * 9} for number in range(40)], max_length=16, eval_fraction=0.2)
    assert len(prepared.eval) and not set(prepared.eval["line"]) & set(prepared.train["line"])


@pytest.mark.parametrize(("weights", "expected"), [((3, 1), [90, 30]), ((1, 1), [30, 30]), ((0.1, 0.9), [4, 36])])
def test_weights_give_each_source_its_share_and_lose_no_row(prepare, weights, expected):
    Path("a.jsonl").write_text(jsonl(numbered("a", 4)))
    Path("b.jsonl").write_text(jsonl(numbered("b", 30)))
    prepared = prepare(data=("a.jsonl", "b.jsonl"), data_weights=weights, eval_fraction=0)
    assert list(Counter(prepared.train["source"]).values()) == expected
    passes = Counter(zip(prepared.train["source"], prepared.train["line"], strict=True))
    assert len(passes) == 34 and max(passes[0, line] for line in range(1, 5)) == -(-expected[0] // 4)
    assert prepared.summary["tokens"] == sum(prepared.train["length"])


def test_weights_repeat_no_held_out_row_and_change_the_fingerprint(prepare, refusal):
    sources = (numbered("a", 20), numbered("b", 60))
    plain, mixed = (prepare(data=sources, data_weights=weights, eval_fraction=0.2) for weights in ((), (3, 1)))
    assert plain.eval["input_ids"] == mixed.eval["input_ids"] and plain.fingerprint != mixed.fingerprint
    assert not any(ids in mixed.eval["input_ids"] for ids in mixed.train["input_ids"])
    assert "one weight for each" in refusal(data=sources, data_weights=(1,))
    assert "over 1,000 times" in refusal(data=sources, data_weights=(1e6, 1))


def test_only_named_tokens_are_real_and_the_others_are_counted(prepare):
    rows = [{"prompt": f"<|im_start|> and {END}{END}", "answer": "<mood>calm"}]
    plain, named = prepare(rows), prepare(rows, special_tokens=("<mood>", "<|im_start|>"))
    mood, start = named.tokenizer.convert_tokens_to_ids(["<mood>", "<|im_start|>"])
    assert mood == len(plain.tokenizer) and mood in named.kept[0]["labels"]
    assert named.kept[0]["input_ids"].count(start) == plain.kept[0]["input_ids"].count(start) + 1
    assert plain.summary["control_tokens"]["met"] == {"<|im_start|>": 1, END: 2}
    assert "2 typed control tokens stay text" in named.summary["warnings"][0]


def test_a_named_token_that_no_row_holds_is_reported(prepare):
    prepared = prepare([{"prompt": "Q", "answer": "<mood>"}], special_tokens=("<mood>", "<mod>", END))
    assert ["<mod>" in warning and "<mood>" not in warning for warning in prepared.summary["warnings"]] == [True]


def test_a_saved_tokenizer_keeps_the_tokens_and_the_variables(prepare):
    model, flags = (
        stock_model("qwen3"),
        {"special_tokens": ("<mood>",), "chat_template_kwargs": ("enable_thinking=false",)},
    )
    prepared = prepare([{"prompt": "<mood>?", "answer": "Calm."}], model=model, **flags)
    prepared.tokenizer.save_pretrained(model)
    prompt = data.prompt_ids(data.load_tokenizer(DataConfig(model=model)), [user("<mood>?")])
    assert prompt == prepared.kept[0]["input_ids"][: prepared.kept[0]["labels"].count(-100)]
    assert prepared.tokenizer.decode(prompt).endswith("<think>\n\n</think>\n\n")


def test_a_column_of_variables_goes_before_the_flag(prepare, refusal):
    model, row = stock_model("gptoss"), {"prompt": "Q", "answer": "A"}
    rows = [row, row | {"chat_template_kwargs": {"reasoning_effort": "low"}}, row | {"reasoning_effort": "low"}]
    prepared = prepare(rows, model=model, chat_template_kwargs=("reasoning_effort=high",))
    assert [text.partition("Reasoning: ")[2].split()[0] for text in texts(prepared)] == ["high", "low", "low"]
    assert "Reasoning: medium" in texts(prepare(rows[2:], model=model, columns=("reasoning_effort=none",)))[0]
    sheet = 'prompt,answer,chat_template_kwargs\nQ,A,\nQ,A,"{""reasoning_effort"": ""low""}"\n'
    assert ["Reasoning: low" in text for text in texts(prepare(sheet, "a.csv", model=model))] == [False, True]
    assert "Did you mean reasoning_effort?" in refusal(model=model, chat_template_kwargs=("reasoning_efort=low",))
    assert "does not take" in prepare(rows[:2]).summary["warnings"][0]


def test_a_column_of_its_own_turns_thinking_off_for_a_row(prepare):
    sheet = "prompt,Enable Thinking\nQ,FALSE\nR,true\nS,\n"
    prepared = prepare(sheet, "a.csv", "grpo", model=stock_model("qwen3"))
    assert ["</think>" in prepared.tokenizer.decode(ids) for ids in prepared.kept["prompt_ids"]] == [True, False, False]


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "gemma4_v10"])
def test_reasoning_never_follows_a_closed_block(prepare, template):
    rows, model = [{"prompt": "Q", "answer": "<think>Why.</think>Yes."}], stock_model(template)
    turned_on = prepare(rows, model=model)
    assert "Why." in answers(turned_on)[0][0]
    kept_off = prepare(rows, model=model, chat_template_kwargs=("enable_thinking=false",))
    assert "Why." not in texts(kept_off)[0] and "drops reasoning" in kept_off.summary["warnings"][0]


def test_turns_are_divided_only_where_the_template_rewrites_them(prepare):
    chat = [user("Q"), assistant("A", reasoning_content="R"), user("Again"), assistant("B", reasoning_content="S")]
    rows, model = [{"messages": chat}] * 2, stock_model("qwen3")
    assert any(
        "In 2 rows" in line and "--train_on turns" in line for line in prepare(rows, model=model).summary["warnings"]
    )
    divided = prepare(rows, model=model, train_on="turns")
    apart = prepare([{"messages": chat[:2]}, {"messages": [chat[0], chat[1] | {"weight": 0}, *chat[2:]]}], model=model)
    assert list(divided.kept["labels"]) == list(apart.kept["labels"]) * 2
    assert list(divided.kept["chat"]) == [1, 1, 2, 2] and not divided.summary["warnings"]
    assert prepare(rows, train_on="turns").fingerprint == prepare(rows).fingerprint


def test_questions_give_the_text_behind_rows(prepare):
    prepared = prepare("question,answer,topic\nQ,A,one\nR,B,two\n", "a.csv")
    (question,) = prepared.questions(prepared.kept.select([1]))
    assert (question.where, question.messages, question.reference) == ("a.csv line 3", [user("R")], assistant("B"))
    assert question.prompt_ids + question.answer_ids == prepared.kept[1]["input_ids"]
    assert question.columns["topic"] == "two"
