"""A column named `split` says which rows train."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from data_helpers import answers, exchanges, jsonl

from fa2_recipes import data
from fa2_recipes.config import DataConfig
from fa2_recipes.stored import migration

SPLITS = ("test", "train", " Validation", "train", "TEST")


def rows_of(splits, column="split"):
    return [{"prompt": f"question {at}", "answer": f"{at}", column: split} for at, split in enumerate(splits)]


def kept(prepared):
    return "".join(answer[0] for _, answer in exchanges(prepared))


def saved(kind):
    """What --data takes for the rows of `SPLITS`, stored in one way."""
    rows = rows_of(SPLITS, "Split" if kind == "csv" else "split")
    table = datasets.Dataset.from_list(rows)
    Path("set").mkdir()
    writers = {
        "jsonl": lambda path: path.write_text(jsonl(rows)),
        "json": lambda path: path.write_text(json.dumps({"data": rows})),
        "csv": lambda path: pd.DataFrame(rows).to_csv(path, index=False),
        "parquet": lambda path: table.class_encode_column("split").to_parquet(path),
        "saved": datasets.DatasetDict(train=table).save_to_disk,
    }
    if kind in writers:
        writers[kind](path := Path("set", f"rows.{kind}"))
        return str(path)
    Path("set/rows.jsonl").write_text(jsonl(rows))
    return {"folder": "set", "glob": "set/*.jsonl", "frame": pd.DataFrame(rows), "data set": table}[kind]


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "saved", "folder", "glob", "frame", "data set"])
def test_held_out_rows_do_not_train_and_the_flags_choose_by_the_column(prepare, refusal, kind, capsys):
    given = saved(kind)
    assert kept(prepare(data=given)) == "13"
    assert "3 rows of other splits" in capsys.readouterr().err
    assert kept(prepare(data=given, dataset_split="test")) == "04"
    both = prepare(data=given, eval_split="test")
    assert (kept(both), len(both.eval), both.summary["overlap"]) == ("13", 2, 0)
    assert len(prepare(data=given, eval_data=given).eval) == 1
    assert kept(prepare(data=given, columns=["split=none"])) == "01234"
    assert "It has: test, train, validation" in refusal(data=given, eval_split="dev")


@pytest.mark.parametrize(
    ("splits", "flags", "wanted"),
    [
        (("test", "test"), {}, "01"),
        (("chat", "math"), {}, "01"),
        (("chat", "math"), {"dataset_split": "train"}, "01"),
        (("chat", "math"), {"dataset_split": "math"}, "1"),
        ((None, "test", ""), {}, "02"),
        ((None, "test", ""), {"dataset_split": "test"}, "1"),
        (("a", "Mine", "b"), {"eval_split": "Mine"}, "02"),
        ((0, 1, 2), {"eval_split": "1"}, "02"),
        (("train", "test"), {"good_if": ["split=test"]}, "1"),
    ],
)
def test_which_rows_train(prepare, splits, flags, wanted):
    assert kept(prepare(rows_of(splits), **flags)) == wanted


def test_pairs_are_chosen_alike_and_a_broken_row_is_still_named(prepare, refusal):
    pairs = [{"prompt": split, "chosen": "yes", "rejected": "no", "split": split} for split in ("train", "val")]
    assert len(prepare(pairs, task="dpo").train) == 1
    assert "line 6" in refusal(jsonl(rows_of(SPLITS)) + '{"prompt": \n', dataset_split="test")


def test_the_column_may_have_another_role_and_no_other_column_has_this_one(prepare, refusal):
    rows = [{"prompt": f"question {at}", "split": split} for at, split in enumerate(("train", "test"))]
    assert len(answers(prepare(rows, columns=["answer=split"]))) == 2
    assert "Only a column named split" in refusal(rows_of(SPLITS, "part"), columns=["split=part"])


def test_the_column_also_divides_a_sources_training_split_and_no_other(prepare):
    rows = rows_of(SPLITS)
    table = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=table, test=table).save_to_disk("two")
    Path("two.json").write_text(json.dumps({"train": rows, "test": rows}))
    Path("files").mkdir()
    for split in ("train", "test"):
        Path(f"files/{split}.jsonl").write_text(jsonl(rows))
    for name in ("two", "two.json", "files"):
        assert kept(prepare(name=name)) == kept(prepare(name=name, dataset_split="train")) == "13"
        assert kept(prepare(name=name, dataset_split="test")) == "01234"


@pytest.mark.parametrize("given", [("set",), ("set/*",), ("set/0.jsonl", "set/1.jsonl", "set/2.jsonl")])
def test_a_shard_that_has_only_held_out_rows_does_not_train(prepare, refusal, given):
    def save(splits):
        for at, row in enumerate(rows_of(splits)):
            Path(f"set/{at}.jsonl").write_text(jsonl([row]))

    Path("set").mkdir()
    save(("train", "test", "train"))
    assert kept(found := prepare(data=given)) == "02" and not found.summary["warnings"]
    assert kept(prepare(data=given, dataset_split="test")) == "1"
    assert "marks no row for training" in refusal(data=given, dataset_split="dev")
    assert len(prepare(data=given, eval_split="test").eval) == 1
    save(("test", "test", "test"))
    assert "marks no row for training" in refusal(data=given)
    assert kept(prepare(data=given, dataset_split="test")) == "012"


def test_a_folder_whose_only_file_is_named_train_is_still_divided(prepare):
    Path("set").mkdir()
    Path("set/train.jsonl").write_text(jsonl(rows_of(SPLITS)))
    assert kept(prepare(name="set")) == kept(prepare(name="set", dataset_split="train")) == "13"
    assert kept(prepare(name="set", dataset_split="test")) == "04"


def test_a_changed_split_is_not_taken_from_the_cache(prepare):
    for splits, wanted in ((("train", "test"), "0"), (("test", "train"), "1")):
        assert kept(prepare(data=datasets.Dataset.from_list(rows_of(splits)))) == wanted


def test_a_run_of_an_earlier_release_has_all_its_rows(chatml_folder):
    config = DataConfig(model=chatml_folder, data=saved("parquet"))
    config.ignored_columns = migration.ignored_columns({"format_version": 2, "data": {}})
    assert kept(data.prepare(config, "sft")) == "01234"
