"""What released programs rely on. A name, a flag or a default may be added here, and never changed or removed."""

import ast
import dataclasses
import functools
import graphlib
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import fa2_recipes

PACKAGE = Path(fa2_recipes.__file__).parent
SIGNATURES = {
    "batching:MicroBatch": "rows, weight=1.0",
    "batching:MicroBatch.values": "self, name, label_mask",
    "batching:Row": None,
    "batching:Step": "rows, batches",
    "batching:Step.row_share": "self, batch",
    "batching:Step.token_share": "self, batch, sides=(0,)",
    "batching:TokenSequence": "ids, mask, values=<factory>, media=()",
    "cli:parse": "config_class, argv=None, description=None",
    "cli:run": "main, config_class, argv=None",
    "config:DataConfig": None,
    "config:EpisodeFlags": None,
    "config:GroupFlags": None,
    "config:Objective": None,
    "config:TrainConfig": None,
    "data:Prepared": None,
    "data:prepare": "config, task",
    "errors:GuardError": "cause, fix=''",
    "errors:InputError": "cause, fix=''",
    "errors:RecipeError": "cause, fix=''",
    "evaluation:open_run": "run, **flags",
    "fast:DPOTrainer": "model, args, *, recipe, **kwargs",
    "fast:DistillationTrainer": "model, args, *, teacher, recipe, **kwargs",
    "fast:GRPOTrainer": "model, args, *, recipe, **kwargs",
    "fast:KTOTrainer": "model, args, *, recipe, **kwargs",
    "fast:PairTrainer": "model, args, *, recipe, **kwargs",
    "fast:ReferenceFreeTrainer": "model, args, *, recipe, **kwargs",
    "fast:RewardTrainer": "model, args, *, recipe, **kwargs",
    "fast:SFTTrainer": "model, args, *, recipe, **kwargs",
    "fast:SFTTrainer.scores": "self, model, batch",
    "fast:SFTTrainer.share_of_loss": "self, model, step, batch",
    "fast:Teacher": "config, rows",
    "fast:Teacher.loading": "self, dtype",
    "models:load": "config, dtype, *, reward=False",
    "precision:Audit": "*, strict=True, reference=None",
    "precision:autocast_args": "dtype",
    "precision:cast_frozen": "model, dtype",
    "precision:choose": "precision='auto'",
    "precision:fp32_trainable": "model",
    "precision:set_compute_dtype": "model, dtype",
    "runs:count_tools": "config, tools=(), environment=None",
    "runs:Run": "config, task, rows, teacher=None",
    "runs:Run.rewards": "self, given",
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
    " output_dir overwrite=False method=auto precision=auto attention=auto fast=True max_memory strategy=ddp "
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
    "eval": "run data=() dataset_split columns answers=16 max_new_tokens precision=auto json=False",
    "chat": "run prompt system compare=False max_new_tokens=512 temperature=0.0 precision=auto",
    "merge": "run output_dir dtype=auto",
    "report": "run output",
    "doctor": "explain",
}
# The flags added since the first release.
MORE_DATA = (
    "data_weights=() encoding chat_template_kwargs=() special_tokens=() good_if=() system_prompt max_prompt_length"
    " image_root max_pixels"
)
UPLOAD = "push_to_hub=False hub_model_id hub_private_repo=True"
MORE_TRAIN = f"{MORE_DATA} {UPLOAD}" + (
    " allow_changed_base=False use_dora=False use_rslora=False lora_expert_r frozen_products train_vision=False"
    " metric=() max_new_tokens load_best_model_at_end "
    "metric_for_best_model greater_is_better early_stopping_patience"
)
OPENING = "model allow_changed_base=False load_in_4bit trust_remote_code=False"
SAMPLING = "num_generations=1 temperature top_p top_k min_p repetition_penalty seed=42"
SIMPO = "simpo_gamma=0.5 cpo_alpha=0.0"
WEIGHTS = "desirable_weight undesirable_weight"
GROUPS = "reward=() reward_weights=() num_generations=8 max_completion_length=256 temperature=1.0 reward_timeout=1200.0"
EXPLORING = "advantage=grpo max_refills=0 exploration=0.05"
OWN_GRPO = f"beta=0.0 loss_type=dapo {EXPLORING}"
EPISODES = "tools=() environment max_turns max_turn_length tool_timeout max_tool_output"
TEACHER = "teacher teacher_revision teacher_load_in_4bit lmbda"
MORE_FLAGS = {
    "distill": f"{TRAIN} {MORE_TRAIN} {TEACHER} beta=0.5 temperature=1.0 max_completion_length=256",
    **dict.fromkeys(("sft", "reward"), MORE_TRAIN),
    "dpo": f"{MORE_TRAIN} {SIMPO}",
    "plan": f"{MORE_TRAIN} {SIMPO} {WEIGHTS} {TEACHER} {GROUPS} {EPISODES} {EXPLORING}",
    "kto": f"{TRAIN} {MORE_TRAIN} {WEIGHTS} beta=0.1 loss_type=kto",
    "grpo": f"{TRAIN.replace('size=16', 'size=64')} {MORE_TRAIN} {GROUPS} {EPISODES} {OWN_GRPO}",
    "preview": f"{MORE_DATA} {EPISODES}",
    "eval": f"{OPENING} {SAMPLING} {EPISODES} metric=() encoding good_if image_root",
    "generate": f"run {OPENING} {SAMPLING} revision precision=auto data=() output= overwrite=False dataset_config "
    "dataset_split encoding columns good_if system_prompt chat_template chat_template_kwargs=() max_new_tokens "
    "choices=() reward=() reward_weights=() keep=all min_reward image_root max_pixels",
    "chat": f"{OPENING} {EPISODES} chat_template_kwargs=() image=() row=()",
    "merge": f"{OPENING} {UPLOAD}",
    "export": f"run output_dir format quantize llama_cpp allow_failed_check=False {OPENING} {UPLOAD}",
}
# A module imports from its own line and from the lines below it.
LAYERS = [
    "__main__ sft dpo kto grpo distill reward sweep new preview plan doctor eval generate chat merge report",
    "fast sweeping",
    "runs evaluation bulk export reporting diagnosis",
    "objectives",
    "rollouts",
    "trained",
    "training generation",
    "execution",
    "fused batching",
    "models",
    "parallel",
    "precision attention data",
    "ops lookup inspection system",
    "stored tasks",
    "cli config errors terminal __init__",
]


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


@pytest.mark.parametrize(("name", "signature"), [item for item in SIGNATURES.items() if item[1]])
def test_signatures(name, signature):
    module, path = name.split(":")
    found = importlib.import_module(f"fa2_recipes.{module}")
    for part in path.split("."):
        found = getattr(found, part)
    assert bare_signature(found) == f"({signature})"


def test_nothing_else_is_public():
    modules = {path.with_suffix("").name: path for path in PACKAGE.glob("*.py")}
    modules |= {path.parent.name: path for path in PACKAGE.glob("*/__init__.py")}
    public = {
        f"{module}:{name}"
        for module in modules.keys() - {"__init__"}
        for name in getattr(importlib.import_module(f"fa2_recipes.{module}"), "__all__", ())
    }
    assert public == {name for name in SIGNATURES if "." not in name}


def test_an_opened_run_keeps_its_methods():
    from fa2_recipes.evaluation.trained_model import TrainedModel

    methods = {name: bare_signature(value) for name, value in vars(TrainedModel).items() if not name.startswith("_")}
    assert methods == {
        "generate": "(self, prompts, *, max_new_tokens=256, temperature=0.0, tools=None, images=None, base=False)",
        "score": "(self, prompts, answers, *, images=None, base=False)",
        "evaluate": "(self, data=None, *, metric=(), columns=None, image_root=None, max_new_tokens=None, "
        "tools=(), environment_factory=None)",
    }


def test_prepared_rows_keep_their_fields():
    from fa2_recipes.data import Prepared

    assert {"train", "eval", "tokenizer", "summary"} <= {field.name for field in dataclasses.fields(Prepared)}


def test_rows_and_objectives_keep_their_fields():
    from fa2_recipes.batching import Row
    from fa2_recipes.config import Objective

    names = "name rows head title needs_reference prepare flags check mean_over"
    assert set(names.split()) <= {field.name for field in dataclasses.fields(Objective)}
    assert {"sequences", "weight", "values"} <= {field.name for field in dataclasses.fields(Row)}


@pytest.mark.parametrize("command", FLAGS | MORE_FLAGS)
def test_flags_and_their_defaults(command):
    fields = dataclasses.fields(importlib.import_module(f"fa2_recipes.{command}").Config)
    found = {one.name if one.default in (None, dataclasses.MISSING) else f"{one.name}={one.default}" for one in fields}
    assert found == {*FLAGS.get(command, "").split(), *MORE_FLAGS.get(command, "").split()}


@functools.cache
def imports():
    """Each module's path in the package, with each name that it imports, inside functions too."""
    found = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found += [(path.relative_to(PACKAGE).with_suffix(""), prefix + alias.name) for alias in node.names]
    return found


def module_of(name):
    """The path of the module that a dotted name is, or is defined in."""
    parts = name.split(".")[1:]
    for path in (Path(*parts), Path(*parts, "__init__"), Path(*parts[:-1]), Path(*parts[:-1], "__init__")):
        if (PACKAGE / f"{path}.py").is_file():
            return path
    raise AssertionError(f"{name} is imported, but does not exist")


def inner_imports():
    return [(path, module_of(name)) for path, name in imports() if name.startswith("fa2_recipes.")]


def test_imports_point_down():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    assert depth.keys() == {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")}
    assert len(inner_imports()) > 100
    assert [f"{a} imports {b}" for a, b in inner_imports() if depth[b.parts[0]] < depth[a.parts[0]]] == []


@pytest.mark.parametrize("depth", [1, 2, 3], ids=["packages", "subpackages", "modules"])
def test_no_imports_form_a_circle(depth):
    graph = graphlib.TopologicalSorter()
    for pair in inner_imports():
        importer, imported = ("/".join(path.parts[:depth]) for path in pair)
        if importer != imported:
            graph.add(importer, imported)
    graph.prepare()  # raises CycleError, with the circle


def test_one_name_has_one_meaning():
    files = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]
    nodes = (node for path in files for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef))
    names = [path.name for path in files] + [node.name for node in nodes if node.name[0] != "_"]
    # Each command has a Config.
    assert {name for name in names if names.count(name) > 1} == {"Config"}


def test_the_commands_parse_their_flags_without_torch():
    modules = ", ".join(f"fa2_recipes.{command}" for command in FLAGS | MORE_FLAGS)
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "fa2_recipes.sft" in loaded and not {"torch", "transformers", "datasets", "pandas"} & set(loaded)


@pytest.mark.parametrize(
    ("library", "home"), [("flash_attn", "attention/backends"), ("triton", "ops/"), ("deepspeed", "parallel/zero")]
)
def test_each_optional_library_has_one_home(library, home):
    users = {str(path) for path, name in imports() if name.split(".")[0] == library}
    assert users and all(user.startswith(home) for user in users)


@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto", "grpo", "distill", "reward"])
def test_a_recipe_is_one_page_and_imports_only_what_is_public(recipe):
    public = {"fa2_recipes." + name.replace(":", ".") for name in SIGNATURES}
    public |= {name.rpartition(".")[0] for name in public}
    assert {name for path, name in imports() if str(path) == recipe and name.startswith("fa2_recipes")} <= public
    assert len((PACKAGE / f"{recipe}.py").read_text().splitlines()) <= 85
