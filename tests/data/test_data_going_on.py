"""A run that goes on from another holds out rows that the earlier one has not trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fa2_recipes.data.pipeline import TRAINED_PROMPTS

ROWS = [{"question": f"Q{at}", "answer": "A"} for at in range(40)]


@pytest.mark.parametrize("start", ["run", "run/checkpoint-2"])
def test_the_earlier_runs_training_rows_are_held_out_last(prepare, chatml_folder, start):
    first = prepare(ROWS, eval_fraction=0.1)
    shutil.copytree(chatml_folder, start)
    np.save(Path("run", TRAINED_PROMPTS), first.trained_prompts)
    later = prepare(model=start, eval_fraction=0.1, seed=7)
    assert list(later.eval["line"]) == list(first.eval["line"])
