import json
import math
import random
import shutil

import pytest
import tiny

from fa2_recipes import eval as evaluate
from fa2_recipes import sft
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import intervals, kept
from fa2_recipes.stored import records


def value(result, model, figure):
    return result["models"][model][figure]["value"]


def changed_copy(run, folder, **flags):
    shutil.copytree(run, folder)
    record = records.read_run(folder)
    record["config"] |= flags
    records.write_run(folder, record)
    return folder


@pytest.mark.parametrize(
    ("task", "flags"), [("sft", {}), ("sft", {"method": "full"}), ("sft", {"train_on": "all"}), ("reward", {})], ids=str
)
def test_the_losses_are_those_that_training_measured_before_and_after(run_of, evaluated, task, flags):
    run = run_of(task, **flags)
    result, recorded = evaluated(run, answers=2, max_new_tokens=3), records.read_run(run)["results"]
    assert value(result, "base", "loss") == pytest.approx(recorded["eval_before"]["eval_loss"], abs=1e-4)
    assert value(result, "tuned", "loss") == pytest.approx(recorded["eval_after"]["eval_loss"], abs=1e-4)
    assert result["data"] == {"source": "the rows that the run held out", "rows": 6, "as_in_training": True}
    if task == "reward":
        assert value(result, "tuned", "accuracy") == pytest.approx(recorded["eval_after"]["eval_accuracy"])
        assert not result["answers"]
    else:
        assert value(result, "tuned", "perplexity") == pytest.approx(math.exp(value(result, "tuned", "loss")))
        assert [sample["prompt"].endswith("<|im_start|>assistant\n") for sample in result["answers"]] == [True, True]
        ended = [sample["tuned"]["ended"] for sample in result["answers"]]
        assert value(result, "tuned", "ends_by_itself") == sum(ended) / 2


@pytest.mark.parametrize("reference", ["base", "start"])
def test_the_dpo_margin_is_against_the_runs_own_reference(run_of, evaluated, reference):
    run = run_of("dpo", adapter=run_of("sft")) if reference == "start" else run_of("dpo", beta=0.3)
    result, recorded = evaluated(run), records.read_run(run)["results"]["eval_after"]
    assert result["reference"] == reference
    for ours, theirs in {"margin": "rewards/margins", "accuracy": "rewards/accuracies", "loss": "loss"}.items():
        assert value(result, "tuned", ours) == pytest.approx(recorded[f"eval_{theirs}"], abs=1e-4)
    assert value(result, "tuned", "log_prob_chosen") == pytest.approx(recorded["eval_logps/chosen"], abs=1e-3)


@pytest.mark.parametrize("fate", ["has changed since", "cannot be found"])
def test_no_margin_is_given_against_another_reference(run_of, command, tmp_path, fate):
    other = run_of("dpo", beta=0.3) if "changed" in fate else tmp_path / "gone"
    run = changed_copy(run_of("dpo", adapter=run_of("sft")), tmp_path / "run", adapter=str(other))
    printed = command(evaluate, run=run, answers=0, json=True)
    result = json.loads(printed.out)
    assert fate in printed.err
    assert result["reference"] is None and "margin" not in result["models"]["tuned"]


def test_the_data_is_needed_only_if_the_kept_rows_are_damaged(run_of, command, evaluated, tmp_path, capsys):
    run = changed_copy(run_of("sft"), tmp_path / "run", data=[str(tmp_path / "rows.jsonl")], own_flag=1)
    assert evaluated(run)["models"] == evaluated(run_of("sft"))["models"]
    (run / kept.QUESTIONS).write_bytes((run / kept.QUESTIONS).read_bytes()[:-9])
    with pytest.raises(InputError, match=r"own data cannot be read(.|\n)*--data"):
        command(evaluate, run=run)
    assert "is gone or damaged" in capsys.readouterr().err
    tiny.save_rows(tmp_path / "rows.jsonl", "sft", seed=1)
    printed = command(evaluate, run=run, answers=0, json=True)
    assert "The data has changed" in printed.err
    assert json.loads(printed.out)["data"]["as_in_training"] is False


def test_relative_paths_are_found_from_another_working_folder(model_of, evaluated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_rows("rows.jsonl", "sft")
    flags = dict(model=model_of("llama"), precision="fp32", max_steps=1, eval_fraction=0.25)
    tiny.run(sft, data="rows.jsonl", output_dir="runs/one", **flags)
    monkeypatch.chdir(tmp_path / "runs")
    (tmp_path / "runs/one" / kept.TOKENS).unlink()
    assert evaluated("one")["data"]["as_in_training"]


def test_other_data_is_scored_whole_and_its_text_stays_text(run_of, command, tmp_path):
    rows = [{"ticket": f"\x1b[31m[bold]cat {n}[/bold]", "reply": "red"} for n in range(5)]
    (tmp_path / "other.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = dict(data=tmp_path / "other.jsonl", columns=["prompt=ticket", "answer=reply"], max_new_tokens=3)
    shown = command(evaluate, run=run_of("sft"), **flags).out
    assert "Rows scored: 5." in shown and "perplexity" in shown
    assert "\\x1b[31m[bold]cat 0[/bold]" in shown and "\x1b" not in shown


def test_a_split_column_chooses_rows_only_when_asked(run_of, command, tmp_path):
    rows = [{"prompt": f"cat {n}", "answer": "red", "split": "test" if n < 2 else "train"} for n in range(5)]
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = dict(run=run_of("sft"), data=tmp_path / "all.jsonl", answers=0)
    assert "Rows scored: 5." in command(evaluate, **flags).out
    assert "Rows scored: 2." in command(evaluate, dataset_split="test", **flags).out


def test_a_run_that_held_nothing_out_needs_data(run_of, command, tmp_path):
    run = shutil.copytree(run_of("sft"), tmp_path / "run")
    record = records.read_run(run)
    records.write_run(run, record | {"data": record["data"] | {"eval": 0}})
    with pytest.raises(InputError, match="held out no rows"):
        command(evaluate, run=run)


def test_the_intervals_are_wilsons_and_students():
    assert intervals.share([True] * 8 + [False] * 2) == pytest.approx(
        {"value": 0.8, "low": 0.4902, "high": 0.9433}, abs=1e-4
    )
    assert intervals.share([True] * 4)["low"] == pytest.approx(0.5101, abs=1e-4)
    assert intervals.mean([1, 2, 3])["high"] == pytest.approx(2 + 4.303 / 3**0.5)
    assert intervals.mean([-1, 1] * 3)["high"] == pytest.approx(2.571 / 5**0.5, rel=2e-3)
    assert intervals.mean([7]) == {"value": 7}


def test_the_paired_interval_covers_the_true_difference():
    rng = random.Random(0)
    for better, worse, count in [(0.3, 0.05, 24), (0.02, 0.0, 24), (0.1, 0.1, 200)]:
        samples = [
            rng.choices([(0, 1), (1, 0), (1, 1)], [better, worse, 1 - better - worse], k=count) for _ in range(400)
        ]
        found = [intervals.difference(*zip(*sample, strict=True)) for sample in samples]
        assert sum(one["low"] <= better - worse <= one["high"] for one in found) >= 0.93 * 400
    # 5/12 ± 1.96 * sqrt((7/12 - (5/12)**2) / 12)
    wanted = {"value": 0.5, "low": 0.0545, "high": 0.7788, "better": 5, "worse": 0}
    assert intervals.difference([0] * 5 + [1] * 5, [1] * 10) == pytest.approx(wanted, abs=1e-4)
    assert intervals.difference([1, 2, 3], [2, 4, 6])["high"] == pytest.approx(2 + 4.303 / 3**0.5)


def test_a_metric_scores_every_held_out_row_of_both_models(routed, command, tmp_path):
    run = shutil.copytree(routed, tmp_path / "run")
    result = json.loads(command(evaluate, run=run, metric=["exact_match", "contains"], max_new_tokens=3, json=True).out)
    rows, recorded = result["answers"], records.read_run(run)["results"]
    assert len(rows) == 20 and {row["reference"] for row in rows} == {"red", "blue", "green"}
    right = {name: [row[name]["text"].strip() == row["reference"] for row in rows] for name in ("base", "tuned")}
    for name, when in (("base", "eval_before"), ("tuned", "eval_after")):
        assert [row[name]["scores"]["exact_match"] for row in rows] == right[name]
        assert value(result, name, "exact_match") == sum(right[name]) / 20 == recorded[when]["eval_exact_match"]
        table = result["confusion"][name]
        assert sum(table["counts"][at][at] for at in range(3)) == sum(right[name])
        assert list(map(sum, table["counts"])) == [[row["reference"] for row in rows].count(x) for x in table["labels"]]
    gain = result["differences"]["base"]["exact_match"]
    assert gain["low"] > 0 and gain["better"] - gain["worse"] == sum(right["tuned"]) - sum(right["base"])
    page = (run / "report.html").read_text()
    assert f"Got better in exact_match: {gain['better']}" in page and "<dt>contains</dt>" in page
    assert "tickets.csv line" in page and "tickets.csv line" not in (run / "README.md").read_text()


def test_the_tables_show_the_score_and_a_checkpoint_changes_no_report(run_of, tickets, command):
    run = run_of("sft", data=tickets, save_steps=3)
    printed = command(evaluate, run=run / "checkpoint-3", metric="exact_match", max_new_tokens=1)
    assert all(words in printed.out for words in ("tuned - base", "0 worse", "What tuned answered", "(other)"))
    assert "longer than --max_new_tokens 1" in printed.err and not (run / "held_out_scores.json").exists()


def test_a_function_gets_the_rows_columns_and_its_errors_name_the_row(routed, evaluated, tmp_path):
    run = shutil.copytree(routed, tmp_path / "run")
    (tmp_path / "mine.py").write_text(
        "def accuracy(prompts, completions, references, number, **_):\n"
        "    print('this is not JSON')\n"
        "    return [int(one) / 2 for one in number]\n"
        "def broken(number):\n"
        "    return [1 / (one != number[-1] or len(number) < 2 and one != LAST) for one in number]\n"
    )
    rows = evaluated(run, metric=f"{tmp_path}/mine.py:accuracy", max_new_tokens=1)["answers"]
    assert [f"line {2 * row['tuned']['scores']['accuracy'] + 2:.0f}" for row in rows] == [
        row["where"].partition("csv ")[2] for row in rows
    ]
    with (tmp_path / "mine.py").open("a") as file:
        file.write(f"LAST = '{2 * rows[-1]['tuned']['scores']['accuracy']:.0f}'\n")
    with pytest.raises(
        InputError, match=rf"mine.py:broken fails on {rows[-1]['where']},.*ZeroDivision.*mine.py line 5"
    ):
        evaluated(run, metric=f"{tmp_path}/mine.py:broken", max_new_tokens=1)


def test_pairs_are_scored_against_the_chosen_answer(run_of, evaluated, tmp_path):
    run = shutil.copytree(run_of("dpo", adapter=run_of("sft")), tmp_path / "run")
    result = evaluated(run, metric="contains", max_new_tokens=2)
    assert all(row["reference"].startswith("red") for row in result["answers"]) and len(result["answers"]) == 6
    assert result["differences"].keys() == {"base", "start"} and not result["confusion"]


@pytest.mark.parametrize(
    ("task", "metric", "message"),
    [
        ("sft", "exactmatch", "Did you mean exact_match"),
        ("sft", "number", "needs references that hold a number"),
        ("sft", "tool_call", "needs references that hold a tool call"),
        ("reward", "contains", "a reward model writes none"),
    ],
)
def test_a_metric_that_cannot_apply_is_refused(run_of, evaluated, task, metric, message):
    with pytest.raises(InputError, match=message):
        evaluated(run_of(task), metric=metric)


def test_an_adapter_from_elsewhere_is_scored_on_named_data(run_of, tickets, evaluated, tmp_path):
    run = run_of("sft", data=tickets, save_steps=3)
    for path in run.glob("adapter_*"):
        shutil.copy(path, tmp_path)
    with pytest.raises(InputError, match=r"no held-out rows.\n.*--data"):
        evaluated(tmp_path)
    flags = dict(data=tiny.save_rows(tmp_path / "new.jsonl", "sft", 8), metric="contains", max_new_tokens=2)
    assert (
        evaluated(tmp_path, load_in_4bit=True, **flags)["models"] == evaluated(run / "checkpoint-3", **flags)["models"]
    )
