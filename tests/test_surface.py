"""What released programs rely on. A name, a flag or a default may be added here, and never changed or removed."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import fa2_recipes

PACKAGE = Path(fa2_recipes.__file__).parent
SIGNATURES = {
    "cli:parse": "config_class, argv=None, description=None",
    "cli:run": "main, config_class, argv=None",
    "config:DataConfig": None,
    "config:TrainConfig": None,
    "data:Prepared": None,
    "data:prepare": "config, task",
    "errors:GuardError": "cause, fix=''",
    "errors:InputError": "cause, fix=''",
    "errors:RecipeError": "cause, fix=''",
    "fast:DPOTrainer": "model, args, *, recipe, **kwargs",
    "fast:RewardTrainer": "model, args, *, recipe, **kwargs",
    "fast:SFTTrainer": "model, args, *, recipe, **kwargs",
    "models:load": "config, dtype, *, reward=False",
    "precision:Audit": "*, strict=True, reference=None",
    "precision:autocast_args": "dtype",
    "precision:cast_frozen": "model, dtype",
    "precision:choose": "precision='auto'",
    "precision:fp32_trainable": "model",
    "precision:set_compute_dtype": "model, dtype",
    "runs:Run": "config, task, rows",
    "runs:Run.save": "self, trainer",
    "runs:Run.settings": "self, config_class, **own",
    "runs:Run.train": "self, trainer",
}
DATA = (
    "model adapter revision trust_remote_code=False data=() dataset_config dataset_split columns=() eval_data=() "
    "eval_split eval_fraction chat_template train_on=answers max_length skip_bad_rows=False allow_most_dropped=False "
    "seed=42"
)
TRAIN = DATA + (
    " output_dir overwrite=False method=qlora precision=auto attention=auto fast=True max_memory strategy=ddp "
    "batch_size=16 learning_rate num_train_epochs=1.0 max_steps=-1 save_steps report_to=() lora_r=16 lora_alpha=32 "
    "lora_dropout=0.0 lora_target_modules=('all-linear',) lora_modules_to_save=() trainer_args=()"
)
DPO = TRAIN + " beta=0.1 loss_type=('sigmoid',) label_smoothing=0.0"
FLAGS = {
    "sft": TRAIN,
    "dpo": DPO,
    "reward": TRAIN,
    "plan": DPO + " task=sft processes=1",
    "preview": DATA + " task=sft rows=3 json=False",
    "eval": "run data=() dataset_split columns answers=16 max_new_tokens=256 precision=auto json=False",
    "chat": "run prompt system compare=False max_new_tokens=512 temperature=0.0 precision=auto",
    "merge": "run output_dir dtype=auto",
    "report": "run output",
    "doctor": "explain",
}
# Imports point down this list only. The names on one line may use each other.
LAYERS = [
    "__main__ sft dpo reward new preview plan doctor eval chat merge report",
    "fast",
    "runs evaluation export reporting diagnosis",
    "inference",
    "objectives",
    "training",
    "execution",
    "fused parallel batching",
    "precision data attention models",
    "ops architecture records hardware processes hub",
    "cli config errors console __init__",
]


@pytest.mark.parametrize(("name", "signature"), [item for item in SIGNATURES.items() if item[1]])
def test_signatures(name, signature):
    module, path = name.split(":")
    found = importlib.import_module(f"fa2_recipes.{module}")
    for part in path.split("."):
        found = getattr(found, part)
    bare = [one.replace(annotation=one.empty) for one in inspect.signature(found).parameters.values()]
    assert str(inspect.Signature(bare)) == f"({signature})"


def test_nothing_else_is_public():
    modules = {path.with_suffix("").name: path for path in PACKAGE.glob("*.py")}
    modules |= {path.parent.name: path for path in PACKAGE.glob("*/__init__.py")}
    public = {
        f"{module}:{name}"
        for module in modules.keys() - {"__init__"}
        for name in getattr(importlib.import_module(f"fa2_recipes.{module}"), "__all__", ())
    }
    assert public == {name for name in SIGNATURES if "." not in name}


def test_prepared_rows_keep_their_fields():
    from fa2_recipes.data import Prepared

    assert {"train", "eval", "tokenizer", "summary"} <= {field.name for field in dataclasses.fields(Prepared)}


@pytest.mark.parametrize("command", FLAGS)
def test_flags_and_their_defaults(command):
    fields = dataclasses.fields(importlib.import_module(f"fa2_recipes.{command}").Config)
    found = {one.name if one.default in (None, dataclasses.MISSING) else f"{one.name}={one.default}" for one in fields}
    assert found == set(FLAGS[command].split())


def imports():
    """Each module's path in the package, with each name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(PACKAGE).with_suffix(""), prefix + alias.name) for alias in node.names)


def test_imports_point_down():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()} | {"__version__": 9}
    ours = [(path, name.split(".")[1]) for path, name in imports() if name.startswith("fa2_recipes.")]
    assert len(ours) > 100
    assert [(str(path), name) for path, name in ours if depth[name] < depth[path.parts[0]]] == []


@pytest.mark.parametrize(
    ("library", "home"), [("flash_attn", "attention/backends"), ("triton", "ops/"), ("deepspeed", "parallel/zero")]
)
def test_each_optional_library_has_one_home(library, home):
    users = {str(path) for path, name in imports() if name.split(".")[0] == library}
    assert users and all(user.startswith(home) for user in users)


@pytest.mark.parametrize("recipe", ["sft", "dpo", "reward"])
def test_a_recipe_is_one_page_and_imports_only_what_is_public(recipe):
    public = {"fa2_recipes." + name.replace(":", ".") for name in SIGNATURES}
    public |= {name.rpartition(".")[0] for name in public}
    assert {name for path, name in imports() if str(path) == recipe and name.startswith("fa2_recipes")} <= public
    assert len((PACKAGE / f"{recipe}.py").read_text().splitlines()) <= 85
