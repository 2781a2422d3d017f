"""Rows for KTO: a prompt, an answer and a label."""

import pytest


def read(prepared):
    decode = prepared.tokenizer.decode
    return [(decode(row["completion_ids"]).removesuffix("<|im_end|>"), row["label"]) for row in prepared.kept]


def rows(*labels):
    return [{"prompt": f"Q{at}", "completion": "A", "label": label} for at, label in enumerate(labels)]


def said(role, content):
    return {"role": role, "content": content}


def test_labels_are_read_as_people_write_them(prepare):
    words = [True, False, 1, 0, 1.0, 0.0, "TRUE", "False", "1", "0", " Yes", "no", "good", "Bad", "thumbs_up", "👎"]
    assert [label for _, label in read(prepare(rows(*words), task="kto"))] == [True, False] * 8


@pytest.mark.parametrize("label", [2, -1, 0.5, "maybe", [True]])
def test_another_label_is_refused_with_its_line(refusal, label):
    assert "line 2: 'label' is" in refusal(rows(True, label), task="kto")


def test_an_unrated_row_is_dropped_and_counted(prepare):
    prepared = prepare("Question,Answer,Feedback\nQ,A,good\nQ,B,\nQ,C,bad\n", "a.csv", task="kto")
    assert read(prepared) == [("A", True), ("C", False)] and prepared.summary["dropped"]["no label"]["count"] == 1


EARLIER = [said("user", "P"), said("assistant", "Z"), said("user", "Q")]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": EARLIER, "completion": [said("assistant", "A")], "label": False}, ()),
        ({"messages": [*EARLIER, said("assistant", "A")], "kto_tag": False}, ()),
        ({"messages": EARLIER, "response": "A", "label": "no", "feedback": "too short"}, ()),
        ({"prompt": EARLIER, "label": "A", "liked": 0}, ("answer=label", "label=liked")),
    ],
)
def test_each_layout_scores_the_last_answer_behind_the_prompt_of_a_pair(prepare, row, columns):
    prepared = prepare([row], task="kto", columns=columns)
    pair = prepare([{"prompt": EARLIER, "chosen": "B", "rejected": "A"}], task="dpo").kept[0]
    assert read(prepared) == [("A", False)]
    assert [prepared.kept[0][name] for name in ("prompt_ids", "completion_ids")] == [
        pair[name] for name in ("prompt_ids", "rejected_ids")
    ]


def test_a_pair_gives_two_rows_that_are_held_out_together(prepare):
    prepared = prepare([{"prompt": f"Q{at}", "chosen": "A", "rejected": "B"} for at in range(20)], task="kto")
    assert read(prepared) == [("A", True), ("B", False)] * 20
    assert list(prepared.eval["label"]) == [True, False] and len(set(prepared.eval["line"])) == 1


def test_a_changed_label_changes_the_fingerprint(prepare):
    assert prepare(rows(1, 0), task="kto").fingerprint != prepare(rows(0, 1), task="kto").fingerprint


def test_only_good_answers_are_references_for_a_metric(prepare):
    prepared = prepare(rows(1, 0, 1), task="kto")
    assert [one.messages[-1]["content"] for one in prepared.questions(prepared.kept)] == ["Q0", "Q2"]


@pytest.mark.parametrize(
    ("good", "bad", "weights", "warning"),
    [(8, 2, (1, 4), "unbalanced"), (2, 5, (2.5, 1), "unbalanced"), (5, 4, (1, 1), None), (3, 0, (1, 1), "Every row")],
)
def test_the_smaller_class_is_weighed_up(prepare, good, bad, weights, warning):
    summary = prepare(rows(*[1] * good, *[0] * bad), task="kto").summary
    assert tuple(summary["labels"].values()) == (good, bad, *weights)
    assert [warning in line for line in summary["warnings"]] == [True] * bool(warning)


@pytest.mark.parametrize("labels", [(True, False), ("yes", "no"), ("good", "bad")])
def test_sft_and_dpo_point_to_kto(prepare, refusal, labels):
    assert ["kto learns" in line for line in prepare(rows(*labels)).summary["warnings"]] == [True]
    assert "with kto" in refusal(rows(*labels), task="dpo")


def test_rows_without_labels_are_pointed_to_sft(refusal):
    message = refusal([{"prompt": "Q", "answer": "A", "lable": 1}], task="kto")
    assert "--columns label=lable" in message and "with sft" in message
