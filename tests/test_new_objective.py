"""An objective that is added to a copy of the package, as docs/architecture.md says, gets every command."""

import json
import os
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import tiny

import fa2_recipes
from fa2_recipes.config import objective, recipes
from fa2_recipes.data.shapes import SHAPES

PACKAGE = Path(fa2_recipes.__file__).parent
MANUAL = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
SCORE_HEAD = """
from fa2_recipes.config.objective import Objective
from fa2_recipes.objectives.reward import RewardTrainer

OBJECTIVE = Objective("rank", rows="dpo", head="score")

class RankTrainer(RewardTrainer):
    objective = OBJECTIVE
"""
# One process for all commands, as each import of TRL takes seconds.
DRIVER = """
import json, runpy, sys
for command, *words in json.loads(sys.argv[1]):
    print(f"=== {command}", flush=True)
    sys.argv = [command, *words]
    runpy.run_module(f"fa2_recipes.{command}", run_name="__main__")
"""


def test_the_types_of_the_flags_name_every_recipe_and_shape():
    assert typing.get_args(recipes.Name) == tuple(recipes.RECIPES)
    assert typing.get_args(objective.Rows) == tuple(SHAPES)


def add_rank(package, like):
    """Writes the objective's file and its recipe, and names it in config/recipes.py."""
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.partition("## Add an objective")[2], re.DOTALL)
    (package / "objectives/rank.py").write_text(SCORE_HEAD if like == "reward" else example.replace("\n   ", "\n")[3:])
    recipe = re.sub(r"\b(DPO|ReferenceFree|Reward)Trainer", "RankTrainer", (package / f"{like}.py").read_text())
    recipe = recipe.replace("fa2_recipes.fast", "fa2_recipes.objectives.rank")
    (package / "rank.py").write_text(recipe.replace(f'Run(config, "{like}"', 'Run(config, "rank"'))
    entry = f'"rank": Recipe("Ranking by a hinge", "rank answers", "dpo", has_score_head={like == "reward"}),'
    table = (package / "config/recipes.py").read_text().replace("Name = Literal[", 'Name = Literal["rank", ')
    (package / "config/recipes.py").write_text(table.replace("RECIPES = {", "RECIPES = {" + entry))


@pytest.mark.slow
@pytest.mark.parametrize("like", ["dpo", "reward"])
def test_two_files_and_an_entry_are_enough(model_of, rows_of, tmp_path, like):
    add_rank(shutil.copytree(PACKAGE, tmp_path / "fa2_recipes"), like)
    given = dict(model=model_of("llama"), data=rows_of("dpo"), precision="fp32", batch_size=6, eval_fraction=0.2)
    commands = [
        ["plan", *tiny.argv(task="rank", **given)],
        ["rank", *tiny.argv(output_dir="run", max_steps=6, learning_rate=1e-3, **given)],
        ["eval", *tiny.argv(run="run", max_new_tokens=2, json=True)],
        ["merge", *tiny.argv(run="run", output_dir="merged")],
        ["new", "rank", "mine.py"],
    ]
    if like == "dpo":
        commands += [["chat", *tiny.argv(run="run", prompt="the bird", max_new_tokens=2)]]
        commands += [["export", *tiny.argv(run="run", format="adapter", output_dir="served", allow_failed_check=True)]]
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, json.dumps(commands)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    printed = dict(part.split("\n", 1) for part in done.stdout.split("=== ")[1:])
    run, result = tiny.Finished(tmp_path / "run"), json.loads(printed["eval"])

    assert list(printed) == [command[0] for command in commands] and "Memory per GPU" in printed["plan"]
    assert run.record["results"]["objective"] == result["task"] == "rank"
    assert run.record["results"]["execution"]["path"] == "fused"
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0]
    assert ("log_prob_chosen" in result["models"]["tuned"]) == (like == "dpo") and "margin" in result["models"]["tuned"]
    assert "Ranking by a hinge" in (tmp_path / "run/report.html").read_text()
    kind = "ForCausalLM" if like == "dpo" else "ForSequenceClassification"
    assert all(kind in (tmp_path / name).read_text() for name in ("merged/config.json", "run/README.md"))
    assert "RankTrainer" in (tmp_path / "mine.py").read_text()
