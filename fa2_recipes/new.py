"""Copy a recipe out, to edit and run from anywhere.

python -m fa2_recipes.new sft my_sft.py
python -m fa2_recipes.new countdown my_countdown
"""

import argparse
import os
import re
import shlex
import sys
import typing
from importlib import metadata, resources
from pathlib import Path

from fa2_recipes import cli
from fa2_recipes.config import recipes
from fa2_recipes.errors import InputError, refusing
from fa2_recipes.terminal import console

_FILES = resources.files("fa2_recipes.tasks")
TASKS = sorted(file.name.removesuffix(".yaml") for file in _FILES.iterdir() if file.name.endswith(".yaml"))


def main(recipe: str, path: Path) -> None:
    (_copy_task if recipe in TASKS else _copy_recipe)(recipe, path)


def _copy_task(name: str, folder: Path) -> None:
    """A task is a config and, for most, a program. The config's first lines are the commands that run it."""
    sources = [file for file in _FILES.iterdir() if file.name in (f"{name}.yaml", f"{name}.py")]
    if folder.suffix in (".py", ".yaml"):
        raise InputError(f"{name} is copied into a folder, and {folder} is a file's name.", f"Write my_{name}.")
    if taken := [str(folder / file.name) for file in sources if os.path.lexists(folder / file.name)]:
        raise InputError(f"{taken[0]} exists already.", "Give another folder.")
    for file in sources:
        _write(folder / file.name, file.read_text(encoding="utf-8"))
    commands = re.findall("^# (python .*)", _FILES.joinpath(f"{name}.yaml").read_text(encoding="utf-8"), re.MULTILINE)
    console.say("copied", f"run: {' && '.join([f'cd {shlex.quote(str(folder.absolute()))}', *commands])}")


def _copy_recipe(recipe: str, path: Path) -> None:
    if path.suffix != ".py":
        raise InputError(f"{path} is no Python file's name.", f"Write something like my_{recipe}.py.")
    if path.stem in {*sys.stdlib_module_names, *metadata.packages_distributions()}:
        raise InputError(f"Run by its path, {path} would hide the module {path.stem}.", f"Call it my_{recipe}.py.")
    command = f"python {shlex.quote(str(path))}"
    source = resources.files("fa2_recipes").joinpath(f"{recipe}.py").read_text(encoding="utf-8")
    _write(path, source.replace(f"python -m fa2_recipes.{recipe}", f"python my_{recipe}.py"))
    console.say("copied", f"edit it, then run: {command} --model MODEL --data FILE")


def _write(path: Path, text: str) -> None:
    with refusing(f"Cannot write {path}", "Give another name."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=[*typing.get_args(recipes.Name), *TASKS])
    parser.add_argument("path", type=Path, help="the new file, or for a task of GRPO its folder")
    with cli.reporting():
        main(**vars(parser.parse_args()))
