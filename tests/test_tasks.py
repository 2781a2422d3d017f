"""The tasks that `new` copies out: their rows, their rewards and tools, and a step of each as it is shipped."""

import json
import runpy
import sqlite3
import sys
import time
from pathlib import Path

import pytest
import tiny
import trl

from fa2_recipes import cli, grpo, new
from fa2_recipes.errors import InputError
from fa2_recipes.tasks import countdown, guessing, shop


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        *((text, 1) for text in ("(8 - 2) * 5 / 3", " 5/3*\n(8-2) ", "-(2 - 8) / (3 / 5)")),
        *((text, 0.1) for text in ("8 + 2", "8 + 2 + 5 - 5", "8 + 2 + 3 + 5", "(8 - 2) * 5 // 3", "8 ** 5 ** 3 ** 2")),
        *((text, 0.1) for text in ("8 / (5 - 3 - 2)", "8 2 5 3", "8(2)(5)(3)", "(" * 500, "9" * 5000, "", "10")),
        ("open('ran', 'w') and (8 - 2) * 5 / 3", 0.1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_countdown_pays_for_exact_arithmetic_with_each_number_once(answer, score):
    replies = [f"<answer>1</answer> No. <answer>{answer}</answer>", answer]
    assert countdown.solved(replies, [[2, 3, 5, 8]] * 2, [10] * 2) == [score, 0]


def test_each_puzzle_has_a_solution_and_none_is_repeated():
    rows = list(countdown.puzzles(300))
    assert all(countdown.is_solution(row["solution"], row["nums"], row["target"]) for row in rows)
    assert len({(row["target"], *sorted(row["nums"])) for row in rows}) == 300
    assert {len(row["nums"]) for row in rows} == {3, 4}


def test_the_shops_answers_are_what_its_tool_finds():
    answers = {row["prompt"]: row["answer"] for row in shop.questions()}
    sql = "SELECT SUM(o.quantity * p.price) FROM orders o JOIN products p ON p.id = o.product_id WHERE month = 3 AND "
    sql += "o.customer_id IN (SELECT id FROM customers WHERE city LIKE 'oslo');"
    assert shop.query(sql) == answers["How much did the customers in Oslo spend in month 3?"]
    assert shop.query("SELECT id FROM orders").splitlines()[19:] == ["20", "(and more rows)"]
    assert "orders" in shop.query("SELECT name FROM sqlite_master") and len(answers) > 500


@pytest.mark.parametrize(
    "sql",
    [
        *("DELETE FROM orders", "DROP TABLE orders", "SELECT 1; DELETE FROM orders", "CREATE TEMP TABLE t (a)"),
        *("ATTACH 'other.db' AS other", "VACUUM INTO 'other.db'", "PRAGMA writable_schema = 1"),
        *("SELECT load_extension('other')", "SELECT zeroblob(1e9)", f"SELECT '{'a' * 1000}'"),
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
        "SELECT a.id FROM orders a, orders b, orders c ORDER BY a.month * b.month * c.month",
        f"WITH a(x) AS (SELECT '{'a' * 600}') SELECT x || x FROM a",
    ],
    ids=lambda sql: sql[:30],
)
def test_the_shops_tool_only_reads_and_is_bounded(sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    began = time.process_time()
    with pytest.raises(sqlite3.Error):
        shop.query(sql)
    assert time.process_time() - began < 1 and not list(tmp_path.iterdir())
    assert shop.query("SELECT count(*) FROM orders") == "2000"


def test_halving_wins_every_game_and_a_list_of_guesses_does_not():
    for row in guessing.games():
        game, hint, turns = guessing.Guessing(), "", 0
        game.reset(row["secret"])
        low, high = (int(word.strip(".")) for word in row["prompt"].split()[8:11:2])
        assert game.user_turn(f"{row['secret']} or 0") == "Reply with one number." and game.turn_reward() < 0
        while hint is not None:
            guess, turns = (low + high) // 2, turns + 1
            hint = game.user_turn(f"{guess}.")
            low, high = (guess + 1, high) if hint == "Higher." else (low, guess - 1)
        assert turns <= 6 and game.turn_reward() == 1


def test_a_copy_replaces_no_file(tmp_path):
    (tmp_path / "shop.py").write_text("mine")
    with pytest.raises(InputError, match=r"shop\.py exists"):
        new.main("shop", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "name", [name if name == "countdown" else pytest.param(name, marks=pytest.mark.slow) for name in new.TASKS]
)
def test_each_task_trains_as_it_is_copied(name, model_of, tmp_path, monkeypatch, capsys):
    new.main(name, tmp_path / "my task")
    said = " ".join(capsys.readouterr().err.split())
    assert said.endswith(f"python -m fa2_recipes.grpo --config {name}.yaml")
    monkeypatch.chdir(tmp_path / "my task")
    flags = dict(config=f"{name}.yaml", model=model_of("llama", max_position_embeddings=4096), precision="fp32")
    flags |= dict(max_steps=1, batch_size=4, num_generations=2, max_completion_length=48, method="lora", fast=False)
    if name == "shop":
        flags["chat_template"] = Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja"
    if name == "gsm8k":
        rows = ({"question": f"What is {n} + 1?", "answer": f"<<{n}+1={n + 1}>>\n#### {n + 1}"} for n in range(9))
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        Path("gsm8k.yaml").write_text(Path("gsm8k.yaml").read_text().replace("dataset_config: main\n", ""))
        flags["data"] = "rows.jsonl"
    else:
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *["--count", "9"] * (name == "countdown")])
        runpy.run_path(f"{name}.py", run_name="__main__")
    grpo.main(cli.parse(grpo.Config, tiny.argv(**flags, eval_fraction=0)))
    run = tiny.Finished(Path("runs", name))
    reward = {"countdown": "solved", "gsm8k": "math", "shop": "number", "guessing": "Guessing"}[name]
    assert len(run.series(f"rewards/{reward}/mean")) == 1
