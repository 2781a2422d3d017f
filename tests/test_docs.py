"""The manual's commands parse, its links lead somewhere, and it names every flag."""

import dataclasses
import importlib
import re
import shlex
from pathlib import Path

import pytest

from fa2_recipes import cli
from fa2_recipes.__main__ import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_FLAGS = sorted(COMMANDS.keys() - {"new"})
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def commands_in(page):
    """The name and the arguments of each of our commands in the page's shell blocks."""
    blocks = [body for language, body in FENCED.findall(page.read_text()) if language == "sh"]
    script = "".join(blocks).replace("\\\n", " ")
    found = re.findall(r"(?:-m fa2_recipes\.|^fa2-recipes )(\w+)(.*?)(?: [|>] .*)?$", script, re.MULTILINE)
    return [(name, shlex.split(words, comments=True)) for name, words in found if name != "new"]


def module_of(command):
    return importlib.import_module(f"fa2_recipes.{command}")


def test_every_command_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = [command for page in PAGES for command in commands_in(page)]
    assert len(commands) > 15
    for name, words in commands:
        cli.parse(module_of(name).Config, words)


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
