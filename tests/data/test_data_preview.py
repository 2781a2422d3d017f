import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from data_helpers import END, assistant, jsonl, stock_model, user

from fa2_recipes import cli, preview

DOCS = Path(__file__).parents[2] / "docs" / "data.md"


@pytest.fixture
def show(chatml_folder, capsys):
    def run(rows, *flags):
        Path("rows.jsonl").write_text(jsonl(rows), encoding="utf-8")
        cli.run(preview.main, preview.Config, ["--model", chatml_folder, "--data", "rows.jsonl", *flags])
        return capsys.readouterr().out

    return run


def test_json_gives_every_kept_row_in_file_order(show, prepare):
    rows = [{"messages": [user(f"Q{at}"), assistant("A"), user("More"), assistant(f"B{at}")]} for at in range(40)]
    shown = [json.loads(line) for line in show(rows, "--json", "true").splitlines()]
    assert [row["line"] for row in shown] == list(range(1, 41))
    assert list(shown[7]) == ["line", "ids", "text", "trained"]
    assert shown[7]["trained"] == [f"A{END}", f"B7{END}"]
    assert all(shown[row["line"] - 1]["ids"] == row["input_ids"] for row in prepare().train)


def test_pairs(show):
    rows = [{"prompt": "Q", "chosen": "A longer one", "rejected": "B"}]
    shown = json.loads(show(rows, "--task", "dpo", "--json"))
    assert shown.pop("prompt").endswith(f"user\nQ{END}\n<|im_start|>assistant\n")
    assert shown == {"line": 1, "chosen": f"A longer one{END}", "rejected": f"B{END}"}
    assert "the longer one in 100% of the pairs" in show(rows, "--task", "dpo")


def test_trained_tokens_are_marked_and_users_text_stays_text(show, monkeypatch):
    rows = [{"question": "[red]Q\x1b[2J", "answer": "A"}, {"question": "Q", "answer": ""}]
    shown = show(rows)
    assert f"[[A{END}]]" in shown and "[red]Q\\x1b[2J" in shown
    assert re.search(r"dropped: empty answer +1", shown) and "Lengths" in shown
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert f"\x1b[1;32mA{END}\x1b[0m" in show(rows)


def test_bad_input_exits_with_2(show, capsys):
    with pytest.raises(SystemExit) as stop:
        show([{"foo": 1}])
    assert (stop.value.code, capsys.readouterr().out) == (2, "")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fa2_recipes.preview", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--skip_bad_rows" in done.stdout
    assert not re.search(r"\| +(torch|transformers|datasets|pyarrow)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(("heading", "task"), [("## SFT layouts", "sft"), ("## Pair layouts", "dpo")])
def test_the_documented_examples_are_read(prepare, heading, task):
    section = DOCS.read_text(encoding="utf-8").split(heading)[1].split("\n## ")[0]
    examples = [json.loads(block) for block in re.findall(r"```json\n(.*?)```", section, re.DOTALL)]
    assert len(examples) >= 7
    # One of them calls a tool, so the template must write calls.
    assert prepare(examples, task=task, model=stock_model("qwen3")).summary["kept"] == len(examples)
