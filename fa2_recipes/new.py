"""Copy a recipe out, to edit and run from anywhere.

python -m fa2_recipes.new sft my_sft.py
"""

import argparse
import shlex
import sys
import typing
from importlib import metadata, resources
from pathlib import Path

from fa2_recipes import cli
from fa2_recipes.config import recipes
from fa2_recipes.errors import InputError
from fa2_recipes.terminal import console


def main(recipe: str, path: Path) -> None:
    if path.suffix != ".py":
        raise InputError(f"{path} is no Python file's name.", f"Write something like my_{recipe}.py.")
    if path.stem in {*sys.stdlib_module_names, *metadata.packages_distributions()}:
        raise InputError(f"Run by its path, {path} would hide the module {path.stem}.", f"Call it my_{recipe}.py.")
    command = f"python {shlex.quote(str(path))}"
    source = resources.files("fa2_recipes").joinpath(f"{recipe}.py").read_text(encoding="utf-8")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(source.replace(f"python -m fa2_recipes.{recipe}", f"python my_{recipe}.py"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", "Give another name.") from error
    console.say("copied", f"edit it, then run: {command} --model MODEL --data FILE")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=typing.get_args(recipes.Name))
    parser.add_argument("path", type=Path, help="the file to write; it must not exist yet")
    with cli.reporting():
        main(**vars(parser.parse_args()))
