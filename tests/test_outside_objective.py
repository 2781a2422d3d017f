"""An objective in one file outside the package, as docs/architecture.md shows it, gets all that ours get."""

import json
import os
import re
import runpy
import signal
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from fa2_recipes import chat, cli, data, dpo, grpo, merge, sft
from fa2_recipes import eval as evaluate
from fa2_recipes.config import objective, recipes
from fa2_recipes.data.shapes import SHAPES
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.stored import records

MANUAL = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", MANUAL.partition("## Add an objective")[2], re.DOTALL)
HINGE = """
        scores = self.scores(model, batch)
        chosen, rejected = {}.chunk(2)
        return (1 - chosen + rejected).relu().mean() * step.row_share(batch), {{}}
"""


def recipe_in(path, source):
    path.write_text(source)
    return SimpleNamespace(**runpy.run_path(str(path)))


def printed_by(command, capsys, **flags):
    capsys.readouterr()
    command.main(cli.parse(command.Config, tiny.argv(**flags)))
    return capsys.readouterr().out


def test_the_types_of_the_flags_name_every_recipe_and_shape():
    assert typing.get_args(recipes.Name) == tuple(one.name for one in recipes.OBJECTIVES.values() if not one.variant_of)
    assert typing.get_args(objective.Rows) == tuple(SHAPES)


def weighted_loss(flags):
    """The example's loss on the held-out rows before training, by transformers alone."""
    rows = data.prepare(cli.parse(sft.Config, tiny.argv(**flags)), "sft").eval
    model, terms = AutoModelForCausalLM.from_pretrained(flags["model"]), []
    for row in rows:
        labels, logits = torch.tensor(row["labels"][1:]), model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]
        terms.append(losses * 0.9 ** torch.arange(len(losses)))
    return torch.cat(terms).mean().item()


def test_the_example_trains_resumes_and_opens_without_its_file(flags_for, tmp_path, capsys):
    early, flags = recipe_in(tmp_path / "early.py", EXAMPLE), flags_for(sft, "whole", method="lora", max_steps=4)
    with pytest.raises(InputError, match="--decay is 2"):
        cli.parse(early.Config, tiny.argv(decay=2, **flags))
    whole = tiny.run(early, **flags)
    assert whole.record["results"]["execution"]["path"] == "fused"
    assert whole.series("eval_loss")[0] == pytest.approx(weighted_loss(flags), rel=1e-5)
    assert whole.series("eval_loss")[-1] < whole.series("eval_loss")[0]

    def stop_in_step_2(trainer, model, step):
        if trainer.model.training and trainer.state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    folder = flags["output_dir"] = tmp_path / "broken"
    early.EarlyTrainer.prepare_step = stop_in_step_2
    with pytest.raises(Stopped):
        tiny.run(early, **flags)
    assert len(tiny.Finished(folder).series("loss")) == 2
    resumed = tiny.run(recipe_in(tmp_path / "early.py", EXAMPLE), **flags)
    assert resumed.series("loss") == whole.series("loss") and tiny.distance(resumed.weights, whole.weights) == 0

    (tmp_path / "early.py").unlink()
    result = json.loads(printed_by(evaluate, capsys, run=folder, answers=0, json=True))
    assert result["task"] == "early" and result["models"]["tuned"]["loss"] != result["models"]["base"]["loss"]
    assert printed_by(chat, capsys, run=folder, prompt="the bird", max_new_tokens=2)
    printed_by(merge, capsys, run=folder, output_dir=tmp_path / "merged")
    for page in (folder / "report.html", folder / "README.md", tmp_path / "merged/README.md"):
        assert "Early tokens first (LoRA" in page.read_text()


@pytest.mark.parametrize("head", ["tokens", "score"])
def test_an_objective_on_pairs_opens_with_its_head(head, flags_for, rows_of, tmp_path, capsys):
    is_score = head == "score"
    source = re.sub(r"EARLY = .*", f'EARLY = Objective("rank", rows="dpo", head="{head}")', EXAMPLE)
    measure = 'scores["logits"].flatten()' if is_score else 'scores["log_probs"].sum(1)'
    source = re.sub(r"\n +scores = .*?\{\}\n", HINGE.format(measure), source, flags=re.DOTALL)
    source = source.replace("SFTTrainer", "RewardTrainer" if is_score else "PairTrainer")
    source = source.replace("SFTConfig", "RewardConfig" if is_score else "DPOConfig")
    source = source.replace("load(config, dtype)", f"load(config, dtype, reward={is_score})")
    flags = flags_for(sft, data=rows_of("dpo"), method="lora", max_steps=1)
    with pytest.raises(InputError, match="reads dpo rows, and the run got sft rows"):
        tiny.run(recipe_in(tmp_path / "rank.py", source), **flags | {"data": rows_of("sft")})
    run = tiny.run(recipe_in(tmp_path / "rank.py", source.replace('"sft"', '"dpo"')), **flags)

    result = json.loads(printed_by(evaluate, capsys, run=run.folder, answers=0, json=True))
    assert result["task"] == "rank" and "margin" in result["models"]["tuned"]
    assert ("log_prob_chosen" in result["models"]["tuned"]) != is_score
    assert ("ForSequenceClassification" in (run.folder / "README.md").read_text()) == is_score


def test_a_changed_copy_of_grpos_description_still_samples_as_the_flags_say(flags_for, rows_of, tmp_path):
    own = 'dataclasses.replace(fast.GRPOTrainer.objective, name="mine", title="My own GRPO")'
    source = Path(grpo.__file__).read_text().replace('objective="grpo"', f"objective={own}")
    mine = recipe_in(tmp_path / "mine.py", f"import dataclasses\nfrom fa2_recipes import fast\n{source}")
    flags = flags_for(sft, method="lora", max_steps=1, eval_fraction=0, reward="contains", max_completion_length=3)
    with pytest.raises(InputError, match="whole groups of --num_generations 8"):
        tiny.run(mine, **flags)
    run = tiny.run(mine, **flags, num_generations=2)

    (group,) = records.read_steps(run.folder / "sampled_answers.jsonl")
    assert len(group["answers"]) == 2 and run.series("completions/max_length") == [3]
    assert "My own GRPO (LoRA" in (run.folder / "report.html").read_text()


def test_a_trainer_that_names_its_own_objective_works_in_an_earlier_copy_of_dpo(flags_for, tmp_path, capsys):
    trainer = f"""
from fa2_recipes.config.objective import Objective
from fa2_recipes.objectives.pairs import PairTrainer

class RankTrainer(PairTrainer):
    objective = Objective("rank", rows="dpo")

    def share_of_loss(self, model, step, batch):{HINGE.format('scores["log_probs"].sum(1)')}
"""
    source = (Path(__file__).parent / "released_recipes/my_dpo.py").read_text()
    source = source.replace("= DPOTrainer(", "= RankTrainer(").replace('Run(config, "dpo"', 'Run(config, "rank"')
    run = tiny.run(recipe_in(tmp_path / "rank.py", trainer + source), **flags_for(dpo, method="lora", max_steps=1))

    assert run.record["objective"] == {"title": "rank", "rows": "dpo", "head": "tokens"}
    assert json.loads(printed_by(evaluate, capsys, run=run.folder, answers=0, json=True))["task"] == "rank"
