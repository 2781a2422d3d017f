"""The trainers extend private methods of TRL and transformers. A renamed one would silently never be called."""

import ast
import importlib
import inspect
import typing
from pathlib import Path

import pytest

import fa2_recipes
from fa2_recipes.config import recipes

NAMES = [{"distill": "distillation"}.get(name, name) for name in typing.get_args(recipes.Name)]
TRAINERS = [
    kind
    for name in NAMES
    for kind in vars(importlib.import_module(f"fa2_recipes.objectives.{name}_trainer")).values()
    if inspect.isclass(kind) and kind.__module__.endswith(f".{name}_trainer") and hasattr(kind, "training_step")
]


def is_ours(kind):
    return kind.__module__.startswith("fa2_recipes.")


def methods(ours):
    """Each method of the trainers' classes that are ours, or of those that are the libraries'."""
    kinds = {kind for trainer in TRAINERS for kind in trainer.__mro__ if is_ours(kind) == ours}
    return [(kind, name, value) for kind in kinds for name, value in vars(kind).items() if inspect.isfunction(value)]


def test_each_override_exists_on_a_parent_and_takes_its_arguments():
    overrides = [(name, method) for _, name, method in methods(ours=True) if getattr(method, "__override__", False)]
    assert len(overrides) > 15 and len(TRAINERS) == len(NAMES)
    for name, method in overrides:
        parents = [value for _, other, value in methods(ours=False) if other == name]
        assert parents, f"no trainer of TRL or transformers has {name}"
        for parent in parents:
            inspect.signature(method).bind_partial(*inspect.getfullargspec(inspect.unwrap(parent)).args)


def test_no_private_method_is_replaced_by_accident():
    theirs = {name for _, name, _ in methods(ours=False) if name.startswith("_") and not name.startswith("__")}
    unmarked = {name for _, name, method in methods(ours=True) if not getattr(method, "__override__", False)}
    assert unmarked & theirs == set()


@pytest.mark.parametrize("name", ["_metrics", "_n_gpu", "_prepare_inputs"])
def test_each_private_name_that_is_read_or_set_exists(name):
    for trainer in TRAINERS:
        sources = (inspect.getsource(inspect.getmodule(kind)) for kind in trainer.__mro__[:-1] if not is_ours(kind))
        assert any(f".{name}" in source for source in sources), trainer


def test_only_training_uses_the_private_names_of_the_trainers():
    private = {name for _, name, _ in methods(ours=False) if name.startswith("_") and not name.startswith("__")}
    private |= {"_metrics", "_n_gpu"}
    package = Path(fa2_recipes.__file__).parent
    paths = [*(package / "objectives").glob("*.py"), *(package / "runs").glob("*.py")]
    used = {
        (path.name, node.attr)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private
    }
    assert len(paths) > 8 and used <= {("reward.py", "_prepare_inputs")}
