import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from data_helpers import answers, assistant, jsonl, make_model, user
from hypothesis import given
from hypothesis import strategies as st

from fa2_recipes import data
from fa2_recipes.config import DataConfig
from fa2_recipes.data import cache, split
from fa2_recipes.errors import InputError


def numbered(count, start=0):
    return [{"question": f"Q{at}", "answer": f"A{at}"} for at in range(start, start + count)]


def dropped(prepared):
    lines = prepared.summary["dropped"].items()
    return {reason: [int(place.split()[-1]) for place in entry["first"]] for reason, entry in lines}


def test_rows_that_cannot_teach_are_counted_by_reason(prepare, capsys):
    useless = [
        {"question": "Q", "answer": " "},
        {"question": "Q", "answer": None},
        {"question": "", "answer": "A"},
        {"messages": [user("Q")]},
        {"messages": [user("Q"), assistant("A", weight=0)]},
        {"question": "x" * 300, "answer": "A"},
    ]
    prepared = prepare([*useless, {"question": "Q", "answer": "x" * 300}, *numbered(5)], max_length=128)
    assert dropped(prepared) == {
        "empty answer": [1, 2],
        "empty question": [3],
        "no answer": [4],
        "every answer is marked as not to be trained": [5],
        "nothing to train on within --max_length": [6],
    }
    summary = json.loads(json.dumps(prepared.summary))
    assert (summary["read"], summary["kept"], summary["cut"], summary["lengths"]["max"]) == (12, 6, 1, 128)
    assert sum(one["rows"] for one in summary["lengths"]["histogram"]) == 6
    assert len(prepared.kept[0]["labels"]) == prepared.kept[0]["length"] == 128
    assert "2 rows dropped, empty answer: rows.jsonl line 1, 2" in capsys.readouterr().err


def test_pairs_that_cannot_teach(prepare):
    cases = [("Q", "A", "A "), ("Q", "A", ""), ("x" * 300, "A", "B"), ("Q", "x" * 300 + "A", "x" * 300 + "B")]
    cases += [("Q", "x" * 300, "B"), ("Q", "A", "xx"), ("Q", "A", "xxx"), ("Q", "A", "B")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), case, strict=True)) for case in cases]
    rows.append({"chosen": [user("Q"), assistant("A")], "rejected": [user("Other"), assistant("B")]})
    prepared = prepare(rows, task="dpo", max_length=128, allow_most_dropped=True)
    assert dropped(prepared) == {
        "chosen equals rejected": [1],
        "empty answer": [2],
        "nothing to train on within --max_length": [3],
        "no difference within --max_length": [4],
        "chosen and rejected differ before the last answer": [9],
    }
    assert len(prepared.kept[0]["prompt_ids"] + prepared.kept[0]["chosen_ids"]) == 128
    assert (prepared.summary["cut"], prepared.summary["chosen_longer"]) == (1, 0.25)


def test_a_huge_answer_is_cut_like_any_other(prepare):
    long, huge = (prepare([{"question": "Q", "answer": "the " * count}], max_length=128) for count in (500, 2_000_000))
    assert (huge.fingerprint, huge.summary["cut"]) == (long.fingerprint, 1)


def test_skip_bad_rows(prepare, refusal):
    content = jsonl(numbered(2)) + "{oops\n" + jsonl([{"qestion": "Q"}, *numbered(1)])
    assert "--skip_bad_rows" in refusal(content)
    prepared = prepare(content, skip_bad_rows=True)
    assert (dropped(prepared), list(prepared.kept["line"])) == ({"broken": [3, 4]}, [1, 2, 5])


def test_losing_over_half_needs_a_flag(prepare, refusal):
    empty = [{"question": "Q", "answer": ""}]
    assert len(prepare(numbered(2) + empty * 2).train) == 2
    assert "--allow_most_dropped" in refusal(numbered(2) + empty * 3)
    assert len(prepare(allow_most_dropped=True).train) == 2
    assert "All rows" in refusal(empty, allow_most_dropped=True)


def test_max_length_is_the_models_limit(prepare, refusal, tmp_path):
    short = make_model(tmp_path / "short", max_position_embeddings=200)
    assert [prepare(numbered(1), **flags).summary["max_length"] for flags in ({}, {"model": short})] == [8192, 200]
    assert "200 positions" in refusal(model=short, max_length=201)


def test_the_held_out_rows_share_no_prompt_with_the_others(prepare):
    rows = numbered(40) + [{"question": f" q{at} ", "answer": "Again"} for at in range(40)]
    prepared = prepare(rows, eval_fraction=0.25)
    train, held = ({(line - 1) % 40 for line in part["line"]} for part in (prepared.train, prepared.eval))
    assert (len(prepared.train), len(prepared.eval), train & held) == (60, 20, set())
    assert prepared.train[[59, 0]]["line"] == [max(prepared.train["line"]), min(prepared.train["line"])]
    assert list(prepare(eval_fraction=0.25, seed=1).eval["line"]) != list(prepared.eval["line"])
    assert len(prepare().eval) == 4
    assert prepare(eval_fraction=0).eval is None
    assert prepare(numbered(19)).eval is None


@given(st.lists(st.integers(0, 30), min_size=1), st.none() | st.floats(0, 0.99), st.integers(0, 2**32 - 1))
def test_any_split_leaves_rows_to_train_on_and_ignores_their_order(keys, fraction, seed):
    questions = np.array(keys, np.uint64)
    mask = split.held_out(questions, fraction, seed)
    assert not mask.all() and not set(questions[mask]) & set(questions[~mask])
    assert (split.held_out(questions[::-1], fraction, seed) == mask[::-1]).all()


def test_only_the_automatic_share_is_capped():
    questions = np.arange(20_000, dtype=np.uint64)
    assert [split.held_out(questions, fraction, 0).sum() for fraction in (None, 0.05)] == [500, 1000]


def test_overlap_with_eval_data_is_left_out(prepare):
    Path("held.jsonl").write_text(jsonl(numbered(4, start=8)))
    prepared = prepare(numbered(10), eval_data=("held.jsonl",))
    assert (len(prepared.train), len(prepared.eval), prepared.summary["overlap"]) == (10, 2, 2)
    assert "2 of the 4 rows" in prepared.summary["warnings"][0]
    assert prepared.where(prepared.eval[1]) == "held.jsonl line 4"


@pytest.mark.parametrize(
    "flags",
    [
        {"eval_fraction": 1},
        {"eval_fraction": float("nan")},
        {"eval_fraction": 0.1, "eval_data": ("a",)},
        {"max_length": 1},
        {"columns": ("prompt",)},
        {"seed": -1},
    ],
)
def test_bad_flags(flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags))}"):
        DataConfig(model="m", **flags)


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_without_data_the_bundled_sample_is_used_and_named(prepare, capsys, task):
    summary = prepare(data=(), task=task).summary
    assert summary["sample"] and summary["kept"] == summary["read"]
    assert "bundled sample" in capsys.readouterr().err


def test_the_public_names():
    assert data.__all__ == ["Prepared", "prepare"]


def test_the_fingerprint_follows_the_tokens_and_not_the_file(prepare):
    rows = numbered(3)
    first = prepare(rows).fingerprint
    assert prepare(json.dumps(rows), "other.json").fingerprint == first
    changed = [prepare(rows[::-1]), prepare(rows[:2]), prepare(rows, train_on="all"), prepare(rows, eval_fraction=0.3)]
    assert len({first, *(prepared.fingerprint for prepared in changed)}) == 5


def entries():
    return {path: path.stat().st_mtime_ns for path in cache.home().glob("*/rows.arrow")}


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(prepare, tmp_path):
    rows = [*numbered(3), {"question": "Q", "answer": ""}]
    prepare(rows)
    before = entries()
    again = prepare(rows, "renamed.jsonl", seed=1, eval_fraction=0.5)
    assert entries() == before
    assert again.summary["dropped"]["empty answer"]["first"] == ["renamed.jsonl line 4"]

    times = Path("rows.jsonl").stat()
    Path("rows.jsonl").write_text(jsonl(rows).replace("A0", "B0"))
    os.utime("rows.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert answers(prepare())[0] == ["B0"]
    prepare(max_length=500)
    prepare(chat_template="none")
    prepare(model=make_model(tmp_path / "model", "qwen3"), chat_template="none")
    assert len(entries()) == 5


@pytest.mark.parametrize("name", ["rows.arrow", "facts.json"])
def test_a_damaged_entry_is_made_again(prepare, name):
    first = prepare(numbered(3)).fingerprint
    path = next(cache.home().glob(f"*/{name}"))
    os.truncate(path, path.stat().st_size // 2)
    assert prepare().fingerprint == first


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_writer_leaves_nothing_that_is_read(prepare):
    first = prepare(numbered(3)).fingerprint
    (path,) = entries()
    path.unlink()

    def die(partial):
        partial.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            cache.fetch(path.parent.name, die)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert prepare().fingerprint == first
    assert not list(cache.home().glob("*.partial"))


def test_of_several_at_once_only_one_writes(prepare):
    prepare(numbered(3))
    (path,) = entries()
    writes = []

    def write(partial):
        writes.append(partial.write_bytes(path.read_bytes()))
        return {}

    with ThreadPoolExecutor(4) as pool:
        sizes = list(pool.map(lambda _: len(cache.fetch("entry", write)[0]), range(4)))
    assert (sizes, len(writes)) == ([3] * 4, 1)


def test_a_full_disk_is_explained_and_leaves_no_entry(prepare, refusal):
    resource = pytest.importorskip("resource")
    Path("rows.jsonl").write_text(jsonl(numbered(3000)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        message = refusal()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "HF_DATASETS_CACHE" in message
    assert not [path for path in cache.home().iterdir() if path.is_dir()]
