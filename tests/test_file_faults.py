"""A full disk under standard output, and loops of symbolic links, end each command with a cause and a fix."""

import runpy
import sys
from pathlib import Path

import pytest

from fa2_recipes import cli


def exit_code(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["fa2-recipes", *map(str, words)])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("fa2_recipes", run_name="__main__")
    return ending.value.code


@pytest.mark.parametrize("buffering", [1, 2**20])
@pytest.mark.parametrize("words", ["--version", "--help", "preview", "preview --json", "plan"])
def test_a_result_that_cannot_be_written_is_a_failure(monkeypatch, capsys, model_of, words, buffering):
    # Closing the file flushes it, as Python does at exit.
    with Path("/dev/full").open("w", buffering=buffering) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert exit_code(patch, *words.split(), "--model", model_of("llama")) == 3
    assert "Cannot write the output: No space left on device" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "sft --model loop",
        "dpo --model base --data loop/rows.jsonl",
        "sft --model base --output_dir loop/run",
        "kto --adapter loop",
        "preview --model base --chat_template loop",
        "eval --run loop",
        "chat --run loop",
        "merge --run base --output_dir loop",
        "export --run loop --format adapter --output_dir out",
        "report --run base loop",
    ],
)
def test_a_loop_of_links_is_named(monkeypatch, capsys, tmp_path, words):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("back")
    Path("back").symlink_to("loop")
    assert exit_code(monkeypatch, *words.split()) == 2
    assert "leads into a loop of symbolic links" in capsys.readouterr().err


def test_so_is_one_that_no_flag_names(capsys, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(SystemExit, match="2"), cli.reporting():
        (tmp_path / "loop").resolve().read_bytes()
    assert f"{tmp_path}/loop leads into a loop" in capsys.readouterr().err
