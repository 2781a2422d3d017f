"""`eval` keeps training rows out of its figures, leaves room for the references, and loses no stored scores."""

import json
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import tiny
from datasets import Dataset
from pyarrow import parquet
from test_stored import FLAGS, FORMATS, unpack

from fa2_recipes import eval as evaluate
from fa2_recipes import sft
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import held_out, kept
from fa2_recipes.reporting.scores import SCORES
from fa2_recipes.stored import records
from fa2_recipes.terminal import meter
from fa2_recipes.trained.saved import SavedModel

BRIEF = dict(metric="exact_match", max_new_tokens=3)
NEW = ["owl one cat,red,0", "owl two dog,green,1", "owl three bird,green,2"]


def csv(path, lines):
    path.write_text("\n".join(["prompt,answer,number", *lines]) + "\n")
    return path


def without_hashes(folder):
    """Makes the held-out rows as an earlier release stored them."""
    parquet.write_table(parquet.read_table(folder / kept.TOKENS).drop_columns(held_out.KEY), folder / kept.TOKENS)


@pytest.fixture
def run(routed, tmp_path):
    return shutil.copytree(routed, tmp_path / "run")


@pytest.fixture
def trained_lines(routed, tickets):
    held = {row["where"] for row in json.loads((routed / SCORES).read_text())["answers"]}
    numbered = list(enumerate(tickets.read_text().splitlines(), 1))[1:]
    return [line for number, line in numbered if f"{tickets} line {number}" not in held]


def test_training_rows_are_scored_apart(run, trained_lines, evaluated, command, tmp_path):
    known = trained_lines[:5]
    new, old, both = (
        evaluated(run, data=csv(tmp_path / "rows.csv", lines), **BRIEF) for lines in (NEW, known, known + NEW)
    )
    assert (both["data"]["rows"], both["training_rows"]["rows"]) == (3, 5)
    for name, figure in ((name, figure) for name in ("base", "tuned") for figure in ("loss", "exact_match")):
        assert both["models"][name][figure] == pytest.approx(new["models"][name][figure])
        assert both["training_rows"]["models"][name][figure] == pytest.approx(old["models"][name][figure])
    assert [row.get("trained", False) for row in both["answers"]] == [False] * 3 + [True] * 5
    assert "Scores of 5 answers to training rows" in (run / "report.html").read_text()
    shown = command(evaluate, run=run, data=tmp_path / "rows.csv", **BRIEF).out
    assert all(words in shown for words in ("scored apart: 5", "Other rows scored: 3", "Scores of 3 answers,"))


def test_a_file_of_training_rows_has_that_name_and_replaces_no_held_out_score(run, trained_lines, command, tmp_path):
    before = (run / SCORES).read_text()
    rows = csv(tmp_path / "rows.csv", [line.upper() for line in trained_lines[:4]])
    shown = command(evaluate, run=run, data=rows, **BRIEF).out
    assert "Training rows scored: 4" in shown and "4 answers to training rows" in shown
    assert (run / SCORES).read_text() == before
    (run / SCORES).unlink()
    command(evaluate, run=run, data=rows, **BRIEF)
    assert "<dt>exact_match on training rows</dt>" in (run / "report.html").read_text()


@pytest.mark.parametrize("number", FORMATS)
def test_rows_of_a_stored_run_count_also_for_a_run_that_goes_on_from_it(number, evaluated, tmp_path, monkeypatch):
    unpack(number, tmp_path)
    monkeypatch.chdir(tmp_path)
    counts = records.read_run(tmp_path / "finished")["data"]
    result = evaluated("finished", data="chats.jsonl")
    assert (result["data"]["rows"], result["training_rows"]["rows"]) == (counts["eval"], counts["train"])
    other = csv(tmp_path / "other.csv", NEW)
    flags = dict(model=None, adapter="finished", max_steps=1, eval_fraction=None)
    tiny.run(sft, data=other, eval_data="chats.jsonl", output_dir="next", **FLAGS | flags)
    (tmp_path / "chats.jsonl").unlink()
    result = evaluated("next")
    assert (result["data"]["rows"], result["training_rows"]["rows"]) == (counts["eval"], counts["train"])
    without_hashes(tmp_path / "next")
    assert evaluated("next")["training_rows"] == result["training_rows"]


def test_a_list_of_references_in_an_earlier_releases_copy_is_still_a_list(run):
    without_hashes(run)
    rows, questions = kept.read(run)
    listed = dict(reference={"content": '["red", "é"]'}, columns={"answer": ["red", "é"]})
    fields = {name: value for name, value in vars(questions[0]).items() if name not in ("accepted", "unused")}
    kept.write(run, Dataset.from_list(rows), [SimpleNamespace(**fields | listed)])
    assert held_out.of_run(SavedModel(OpenFlags(run=str(run))), []).questions[0].accepted == ["red", "é"]


def test_the_default_limit_leaves_room_for_the_references(model_of, train, evaluated, tmp_path):
    (tmp_path / "tokens.py").write_text("def tokens(completion_ids):\n    return list(map(len, completion_ids))")
    held = csv(tmp_path / "held.csv", [f"owl cat,{'red ' * 200}blue,0"])
    model = model_of("llama", max_position_embeddings=2048, num_hidden_layers=1)
    flags = dict(data=csv(tmp_path / "rows.csv", NEW), eval_data=held, eval_fraction=None, max_steps=1, method="full")
    run = train(sft, model=model, metric=f"{tmp_path}/tokens.py:tokens", learning_rate=1e-6, **flags)
    assert run.series("eval_tokens")[0] > 300
    record = records.read_run(run.folder)
    records.write_run(run.folder, record | {"config": record["config"] | {"max_completion_length": 270}})
    result = evaluated(run.folder, data=csv(tmp_path / "short.csv", ["owl cat,red,0"]), answers=1)
    assert result["models"]["base"]["answer_tokens"]["value"] == 270


@pytest.mark.parametrize("blocked", ["report.html", SCORES])
def test_an_eval_that_cannot_write_leaves_the_old_scores(run, command, blocked):
    before = {name: (run / name).read_text() for name in (SCORES, "report.html")}
    (run / f".{blocked}.partial").mkdir()
    assert "are not added" in command(evaluate, run=run, metric="contains", max_new_tokens=1).err
    assert {name: (run / name).read_text() for name in before} == before


def test_a_metric_that_names_a_lost_column_is_refused(run, evaluated, tmp_path):
    record = records.read_run(run)
    records.write_run(run, record | {"config": record["config"] | {"data": [str(tmp_path / "gone.csv")]}})
    (tmp_path / "own.py").write_text(
        "def any_column(completions, **columns):\n    return [1] * len(completions)\n"
        "def named(completions, number=None):\n    return [1] * len(completions)\n"
    )
    assert len(evaluated(run, metric=f"{tmp_path}/own.py:any_column", max_new_tokens=1)["answers"]) == 20
    with pytest.raises(InputError, match="kept no copy of number"):
        evaluated(run, metric=f"{tmp_path}/own.py:named", max_new_tokens=1)


def test_progress_goes_into_a_pipe_also_while_nothing_calls_back(monkeypatch, capsys):
    monkeypatch.setattr(meter, "SECONDS_BETWEEN_LINES", 0.02)
    with meter.showing("tuned", 8) as show:
        show(6)
        time.sleep(0.3)
    assert "25% of 8 answers" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_shows_progress_in_a_pipe_and_ends_at_the_first_ctrl_c(run_of, tickets, model_of, tmp_path):
    model = model_of("llama", max_position_embeddings=2**16)
    run = shutil.copytree(run_of("sft", model=model, max_steps=1, learning_rate=1e-6), tmp_path / "run")
    script = (
        # A background job of a shell ignores SIGINT, and so would this child of one.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from fa2_recipes import cli, eval; from fa2_recipes.terminal import meter; "
        "meter.SECONDS_BETWEEN_LINES = 1; cli.run(eval.main, eval.Config)"
    )
    flags = tiny.argv(run=run, data=tickets, metric="contains", max_new_tokens=60_000)
    with subprocess.Popen([sys.executable, "-c", script, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("answers after" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 130 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert not (run / SCORES).exists()
