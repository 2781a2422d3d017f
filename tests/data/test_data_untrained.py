"""What a row marks as not to be trained stays out of the loss."""

import pytest
from data_helpers import answers, assistant, user

OFF = [("weight", 0), ("loss", False), ("loss_weight", 0), ("loss_weight", 0.0), ("loss_mask", 0), ("train", False)]
OFF += [("trainable", "False"), ("masked", True), ("mask", True), ("Step Loss Mask", 0), ("label", False)]
OFF += [("ignore_loss", 1), ("training", "no"), ("is_trainable", False), ("mask_loss", "yes")]
OFF += [("train_on_turn", False), ("do_not_train", True)]
ON = [("weight", 1.0), ("loss", True), ("loss_mask", 1), ("masked", False), ("train", None), ("train", "yes")]


def chat(**keys):
    return {"messages": [user("Q"), assistant("First", **keys), user("Again"), assistant("Second")]}


def test_each_key_keeps_an_answer_out_of_the_loss(prepare):
    prepared = prepare([chat(**{key: value}) for key, value in OFF + ON])
    assert answers(prepared) == [["Second"]] * len(OFF) + [["First", "Second"]] * len(ON)
    assert prepared.summary["warnings"] == []


@pytest.mark.parametrize("train_on", ["turns", "all"])
def test_a_mask_holds_whatever_else_is_trained(prepare, train_on):
    trained = "".join(answers(prepare([chat(loss=False)], train_on=train_on))[0])
    assert "First" not in trained and "Second" in trained and ("Again" in trained) == (train_on == "all")


def test_a_mask_in_sharegpt_in_an_exchange_and_on_a_part(prepare):
    said = [("human", "Q", None), ("gpt", "First", False), ("human", "Again", None), ("gpt", "Second", True)]
    rows = [
        {"conversations": [{"from": who, "value": text, "loss": loss} for who, text, loss in said]},
        {"conversation": [{"human": "Q", "assistant": "First", "loss": False}, {"human": "Q", "assistant": "Second"}]},
        chat() | {"messages": [user("Q"), assistant([{"type": "text", "text": "First", "train": False}])]},
    ]
    rows[2]["messages"] += [user("Again"), assistant("Second")]
    assert answers(prepare(rows)) == [["Second"]] * 3


def test_a_masked_last_answer_is_left_out(prepare):
    last = {"messages": [user("Q"), assistant("First"), user("Again"), assistant("Second", loss=False)]}
    prepared = prepare([last, chat(), {"messages": [user("Q"), assistant("Only", loss=False)]}])
    assert answers(prepared) == [["First"], ["First", "Second"]]
    assert list(prepared.summary["dropped"]) == ["every answer is marked as not to be trained"]


def test_a_list_beside_the_messages_masks_them_one_by_one(prepare):
    rows = [chat() | {"loss_mask": [0, 0, 0, 1]}, chat() | {"train": [False, True]}, chat() | {"masked": [1, 0]}]
    assert answers(prepare(rows)) == [["Second"]] * 3


@pytest.mark.parametrize(("key", "value"), [("loss_weight", 0.5), ("train", "later"), ("skip_in_training", True)])
def test_a_value_that_does_not_decide_is_refused(prepare, refusal, key, value):
    assert f"--good_if {key}=any" in refusal([chat(**{key: value})])
    assert answers(prepare(good_if=(f"{key}=any",))) == [["First", "Second"]]


def test_a_list_of_another_length_is_refused(refusal):
    assert "has 3 values" in refusal([chat() | {"loss_mask": [0, 1, 1]}])


@pytest.mark.parametrize("rows", [[chat(mask=0), chat(mask=1)], [chat() | {"mask": [at, 1]} for at in (0, 1)]])
def test_a_mask_of_0_and_1_means_what_the_flag_says(prepare, refusal, rows):
    assert "--good_if mask=1 or --good_if mask=0" in refusal(rows, skip_bad_rows=True)
    assert answers(prepare(good_if=("mask=1",))) == [["Second"], ["First", "Second"]]
    assert answers(prepare(good_if=("mask=0",)))[0][0] == "First"


def test_a_turn_with_a_thumb_down_is_only_context(prepare):
    assert answers(prepare([chat(label="bad"), chat(feedback="thumbs_down")])) == [["Second"]] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"prompt": "Q", "completion": text, "label": text != "B"} for text in "ABC"]),
        ("b.jsonl", [{"messages": [user("Q"), assistant(text)], "kto_tag": text != "B"} for text in "ABC"]),
        ("c.jsonl", [{"prompt": "Q", "completion": text, "weight": int(text != "B")} for text in "ABC"]),
        ("a.csv", "prompt,completion,Label\nQ,A,TRUE\nQ,B,FALSE\nQ,C,TRUE\n"),
    ],
)
def test_a_thumbs_down_row_is_dropped_and_counted(prepare, name, content):
    prepared = prepare(content, name)
    assert answers(prepared) == [["A"], ["C"]]
    assert [entry["count"] for entry in prepared.summary["dropped"].values()] == [1]


def test_a_label_that_is_the_answer_drops_nothing(prepare):
    assert answers(prepare([{"prompt": "Q", "label": False}], columns=("answer=label",))) == [["false"]]


def test_unknown_message_keys_are_listed(prepare, capsys):
    assert prepare([chat(rating=5)]).summary["sources"][0]["unused_keys"] == ["rating"]
    assert "rating (in messages)" in " ".join(capsys.readouterr().err.split())
