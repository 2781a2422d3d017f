"""The commands as users start them: flags, YAML files, copies, and an installed wheel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from fa2_recipes import cli, dpo, new, plan, sft
from fa2_recipes.__main__ import COMMANDS
from fa2_recipes.errors import InputError
from fa2_recipes.terminal import console

ROOT = Path(__file__).parents[1]


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=200, **options)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_heavy_library(command):
    ended = python("-X", "importtime", "-m", "fa2_recipes", command, "--help")

    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == 0 and "usage" in ended.stdout
    assert "yaml" in imported and not imported & {"torch", "transformers", "datasets"}


def test_flags_may_be_spelt_in_several_ways():
    words = "--model_name_or_path m --dataset-name a b --lora-r=4 --overwrite --fast FALSE --max_steps -1 --beta 5e-2"
    config = cli.parse(dpo.Config, words.split())

    assert (config.model, config.data, config.lora_r, config.max_steps, config.beta) == ("m", ("a", "b"), 4, -1, 0.05)
    assert config.overwrite is True and config.fast is False


def test_yaml_holds_the_same_keys_and_flags_win(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "model: m\nlearning_rate: 5e-6\nbatch-size: 4\nfast: no\ndata: one file.csv\nloss_type: [ipo, sft]\n"
        "columns: {prompt: ticket}\ntrainer_args: {loss_weights: [1, 0.5], optim: sgd}\n"
    )
    config = cli.parse(dpo.Config, ["--batch_size", "8", "--config", str(path)])

    assert (config.learning_rate, config.batch_size, config.fast, config.data) == (5e-6, 8, False, ("one file.csv",))
    assert config.loss_type == ("ipo", "sft") and config.columns == ("prompt=ticket",)
    assert config.trainer_args == ("loss_weights=[1, 0.5]", "optim=sgd")


@pytest.mark.parametrize(
    ("text", "message"),
    [("modle: m", r"'modle'(?s:.*)Did you mean model\?"), ("a: [", "not valid YAML"), ("- a", "holds no keys")],
)
def test_a_bad_yaml_file_is_explained(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        cli.parse(sft.Config, ["--config", str(tmp_path / "recipe.yaml")])


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_each_yaml_recipe_parses_for_the_command_in_its_first_line(path):
    command = path.read_text().splitlines()[0]
    recipe = sft if "fa2_recipes.sft" in command else dpo

    assert command.endswith(f"-m {recipe.__name__} --config recipes/{path.name}")
    assert cli.parse(recipe.Config, ["--config", str(path)]).output_dir.startswith("runs/")


def test_trainer_args_reach_trl_with_their_types(flags_for):
    extra = ["weight_decay=1e-1", "run_name=007", "optim=adafactor", "eval_on_start=False", "ld_alpha=None"]
    args = tiny.trainer_of(dpo, **flags_for(dpo, trainer_args=extra)).args

    assert (args.weight_decay, args.run_name, args.optim, args.eval_on_start) == (0.1, "007", "adafactor", False)
    assert args.ld_alpha is None


def test_text_cannot_steer_the_terminal(capsys):
    console.say("data", "[bold]\x1b[2J\x07 :smile:")
    assert "[bold]\\x1b[2J\\x07 :smile:" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "message"), [("mine.py", "File exists"), ("trl.py", "would hide the module trl")])
def test_new_replaces_and_hides_nothing(tmp_path, name, message):
    (tmp_path / "mine.py").write_text("mine")
    with pytest.raises(InputError, match=message):
        new.main("sft", tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_plan_needs_only_the_config_and_spends_the_budget(tmp_path, rows_of, capsys):
    folder = Path(tiny.save_model(tmp_path / "model"))
    (folder / "model.safetensors").unlink()
    shape = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32, head_dim=128)
    config = json.loads((folder / "config.json").read_text()) | shape | dict(num_key_value_heads=8, vocab_size=128256)
    (folder / "config.json").write_text(json.dumps(config))

    def planned(budget):
        cli.run(
            plan.main, plan.Config, tiny.argv(model=folder, data=rows_of("sft", 256), batch_size=200, max_memory=budget)
        )
        return " ".join(capsys.readouterr().out.split())

    # 6.98e9 weights in 4 bits, 1.05e9 in bf16, and 41.9e6 in fp32.
    assert "weights 5.47 GiB" in (roomy := planned("80GiB"))
    assert "0 of 32 layers recomputed, 32 kept dequantized" in roomy
    assert "32 of 32 layers recomputed" in planned("7.5GiB")
    with pytest.raises(SystemExit):
        planned("5GiB")
    assert "does not fit in 5.00 GiB. It needs about 6." in capsys.readouterr().err


def test_a_copied_recipe_with_a_new_flag_runs_offline_on_an_installed_wheel(tmp_path, model_of):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fa2_recipes", source / "fa2_recipes", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    assert built.returncode == 0, built.stderr
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    # Where DeepSpeed is installed, accelerate imports it, and it warns on stdout unless its accelerator is named.
    variables = {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu"}
    options = dict(cwd=tmp_path, env=os.environ | variables)

    assert python("-m", "fa2_recipes", "new", "dpo", "mine.py", **options).returncode == 0
    recipe = (tmp_path / "mine.py").read_text().replace("    beta: float", "    decay: float = 0.0\n    beta: float")
    recipe = recipe.replace(
        "        run.save(", "        print(trainer.args.weight_decay, cli.__file__)\n        run.save("
    )
    (tmp_path / "mine.py").write_text(
        recipe.replace("beta=config.beta,", "beta=config.beta, weight_decay=config.decay,")
    )
    ended = python("mine.py", "--model", model_of("llama"), "--decay", 0.25, "--output_dir", "run", **options)

    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.split() == ["0.25", str(tmp_path / "site/fa2_recipes/cli.py")]
    assert "bundled sample" in ended.stderr and "warn" not in ended.stderr.lower()
    assert tiny.Finished(tmp_path / "run").record["config"]["decay"] == 0.25 and (tmp_path / "run/report.html").exists()


def test_lists_add_up_and_keys_are_replaced_one_by_one(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "model: ~/m\ndata: old\ntrainer_args: a=1 b=2\nlora_target_modules: q_proj v_proj"
    )
    words = [
        "--config",
        str(tmp_path / "recipe.yaml"),
        *["--data", "x", "--data", "y", "--trainer_args", "b=3", "--trainer_args", "c=4"],
    ]
    config = cli.parse(sft.Config, words)

    assert (config.model, config.data, config.lora_target_modules) == (
        str(Path.home() / "m"),
        ("x", "y"),
        ("q_proj", "v_proj"),
    )
    assert cli.key_values("trainer_args", config.trainer_args) == {"a": "1", "b": "3", "c": "4"}
