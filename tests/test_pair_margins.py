"""A reward model's loss takes each pair's margin, as TRL's does."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from torch.nn.functional import softplus

from fa2_recipes import dpo, reward
from fa2_recipes.errors import InputError


@pytest.fixture
def with_margins(rows_of, tmp_path):
    def write(margins):
        rows = map(json.loads, Path(rows_of("dpo")).read_text().splitlines())
        lines = (json.dumps(row | {"margin": margin}) + "\n" for row, margin in zip(rows, margins, strict=False))
        (tmp_path / "pairs.jsonl").write_text("".join(lines))
        return {"data": tmp_path / "pairs.jsonl", "eval_fraction": 0, "method": "lora"}

    return write


@pytest.mark.parametrize("fast", [True, False])
def test_each_pair_has_its_own_margin(flags_for, with_margins, fast):
    trainer = tiny.trainer_of(reward, **flags_for(reward, fast=fast, **with_margins([3.0, "0.5", None, -1, 2, 0])))
    rows = list(trainer.train_dataset)

    def score(row, side):
        return trainer.model(input_ids=torch.tensor([row["prompt_ids"] + row[side]])).logits.item()

    leads = torch.tensor([score(row, "chosen_ids") - score(row, "rejected_ids") for row in rows])
    wanted = softplus(torch.tensor([3, 0.5, 0, -1, 2, 0]) - leads).mean()
    assert tiny.step_of(trainer)[0] == pytest.approx(float(wanted), abs=1e-4)


def test_a_margin_that_is_no_number_stops_only_a_reward_model(flags_for, with_margins):
    flags = with_margins([1, "wide"])
    with pytest.raises(InputError, match="line 2 is not a number"):
        tiny.trainer_of(reward, **flags_for(reward, **flags))
    assert len(tiny.trainer_of(dpo, **flags_for(dpo, **flags)).train_dataset) == 2
