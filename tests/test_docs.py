"""The manual's commands parse, its links lead somewhere, it names every flag, and its first example works."""

import dataclasses
import importlib
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fa2_recipes import cli
from fa2_recipes.__main__ import COMMANDS
from fa2_recipes.sweeping import trials

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_FLAGS = sorted(COMMANDS.keys() - {"new", "sweep"})
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def script_of(page):
    blocks = [body for language, body in FENCED.findall(page.read_text()) if language in ("sh", "bash")]
    return "".join(blocks).replace("\\\n", " ")


def commands_in(page):
    """The name and the arguments of each of our commands in the page's shell blocks."""
    script = script_of(page)
    found = re.findall(r"(?:-m fa2_recipes\.|^fa2-recipes )(\w+)(.*?)(?: [|<>] .*)?$", script, re.MULTILINE)
    return [(name, shlex.split(words, comments=True)) for name, words in found if name != "new"]


def module_of(command):
    return importlib.import_module(f"fa2_recipes.{command}")


def test_every_command_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = [command for page in PAGES for command in commands_in(page)]
    assert len(commands) > 15
    for name, words in commands:
        # Another project's config is not in this repository, so only the flags beside it are read.
        if words[:1] == ["--config"] and words[1].startswith("alignment-handbook/"):
            words = words[2:]
        trials.parse(words) if name == "sweep" else cli.parse(module_of(name).Config, words)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_every_flag_is_named():
    named = set(re.findall(r"--(\w+)", " ".join(page.read_text() for page in PAGES)))
    flags = {field.name for command in WITH_FLAGS for field in dataclasses.fields(module_of(command).Config)}
    assert flags - named == set()


@pytest.mark.slow
def test_the_first_example_learns_its_task_and_answers_in_llama_cpp(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/first-model.md"
    commands = dict(commands_in(page))
    monkeypatch.chdir(tmp_path)
    Path("docs").symlink_to(page.parent)

    def run(name, *more):
        capsys.readouterr()
        module_of(name).main(cli.parse(module_of(name).Config, [*commands[name], *more]))
        return capsys.readouterr()

    run("sft")
    result = json.loads(run("eval", "--json").out)
    base, tuned = (result["models"][name]["exact_match"] for name in ("base", "tuned"))
    # Naming the most common team every time would score 11 of 30.
    assert tuned["low"] > max(base["high"], 11 / 30)

    if not (tools := os.environ.get("FA2_SERVING_TOOLS")):
        return
    Path("llama.cpp").symlink_to(Path(tools, "llama.cpp"))
    monkeypatch.setenv("PATH", f"{tools}/programs/bin", prepend=os.pathsep)
    run("export")
    (question,) = re.findall(r"^llama-cli .*", script_of(page), re.MULTILINE)
    said = subprocess.run(shlex.split(question), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    assert re.findall("billing|technical|shipping", said.stdout) == ["billing"]
