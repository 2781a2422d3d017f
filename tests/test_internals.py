"""Each private name of transformers' models that `internals` uses still exists, and no other file uses one."""

import ast
import inspect
import re
from pathlib import Path

import accelerate.accelerator
import pytest
from transformers import configuration_utils, modeling_layers, modeling_utils, trainer
from transformers.integrations import moe
from transformers.models.qwen3_vl import modeling_qwen3_vl

from fa2_recipes.inspection import internals


def private_names(path):
    nodes = list(ast.walk(ast.parse(Path(path).read_text())))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant) and str(node.value).isidentifier()}
    return {name for name in names if isinstance(name, str) and name.startswith("_") and not name.startswith("__")}


NAMES = private_names(internals.__file__)


@pytest.mark.parametrize("name", sorted(NAMES))
def test_each_name_exists(name):
    modules = (
        configuration_utils,
        modeling_layers,
        modeling_qwen3_vl,
        modeling_utils,
        moe,
        trainer,
        accelerate.accelerator,
    )
    assert any(re.search(rf"\b{name}\b", inspect.getsource(module)) for module in modules)


def test_no_other_file_uses_one():
    others = set(Path(internals.__file__).parents[1].rglob("*.py")) - {Path(internals.__file__)}
    assert len(NAMES) > 5
    assert {(path.name, name) for path in others for name in private_names(path) & NAMES} == set()
