"""Recipes called from a script or a notebook."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from datasets import Dataset

from fa2_recipes import cli, data, dpo, sft
from fa2_recipes.errors import InputError


def test_python_values_become_what_the_flags_give():
    config = dpo.Config(
        model=Path("m"),
        output_dir=Path("out"),
        method="QLoRA",
        fast="false",
        report_to="TensorBoard",
        loss_type=["IPO", "sft"],
        lora_target_modules="all-linear",
        lora_modules_to_save=None,
        batch_size=np.int64(4),
        max_steps=1e3,
        learning_rate="5e-6",
        columns={"prompt": "the question"},
        trainer_args={"loss_weights": [1, 0.5], "optim": "sgd", "tf32": False},
    )
    words = "--model m --output_dir out --fast false --report_to tensorboard --loss_type ipo sft --batch_size 4"
    words += " --max_steps 1000 --learning_rate 5e-6 --loss_weights 1 0.5 --optim sgd --tf32 false"

    assert repr(config) == repr(cli.parse(dpo.Config, [*words.split(), "--columns", "prompt=the question"]))
    assert dataclasses.replace(config) == config


@pytest.mark.parametrize(
    "wrong",
    [
        dict(method="4bit"),
        dict(method=None),
        dict(precision="bfloat16"),
        dict(loss_type="sigmiod"),
        dict(batch_size=2.5),
        dict(batch_size=True),
        dict(max_steps=float("inf")),
        dict(learning_rate="fast"),
        dict(overwrite="perhaps"),
        dict(revision=1.10),
        dict(model=object()),
        dict(trainer_args="weight_decay"),
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_value_is_refused_by_name(wrong):
    with pytest.raises(InputError, match=f"--{next(iter(wrong))} got"):
        dpo.Config(**{"model": "m"} | wrong)


def test_rows_in_memory_train_as_their_file_does_one_run_after_another(flags_for):
    def trained(name, rows, **changes):
        flags = flags_for(sft, name, data=rows, max_steps=1, method="lora") | changes
        sft.main(sft.Config(**flags))
        return tiny.Finished(flags["output_dir"])

    path = Path(flags_for(sft)["data"])
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    wanted = trained("path", path)
    other = trained("other", rows[::-1], precision="bf16", method="QLoRA")
    assert other.record["data"]["fingerprint"] != wanted.record["data"]["fingerprint"]
    assert any("4-bit" in row["check"] for row in other.record["audit"])

    for given in (rows, Dataset.from_list(rows), pd.DataFrame(rows)):
        run = trained(type(given).__name__, given)
        assert tiny.distance(run.weights, wanted.weights) == 0
        assert run.record["config"]["data"] == [f"<{type(given).__name__} of 24 rows>"]


def test_the_fields_that_a_copy_adds_are_left_alone():
    @dataclasses.dataclass(kw_only=True)
    class Config(sft.Config):
        beta: float = 0.0
        layers: int = 1
        notes: Path | None = None
        sizes: list[int] = dataclasses.field(default_factory=list)

    assert Config(model="m", layers="all").layers == "all"
    config = cli.parse(Config, ["--model", "m", "--notes", "a.txt", "--sizes", "1", "2", "--beta", "inf"])
    assert (config.notes, config.sizes, config.beta) == (Path("a.txt"), [1, 2], float("inf"))


def test_an_empty_list_is_not_taken_for_the_bundled_sample():
    with pytest.raises(InputError, match="data is an empty list"):
        sft.Config(model="m", data=[])


def test_fields_that_are_assigned_later_are_checked_too(flags_for):
    config = sft.Config(model=flags_for(sft)["model"])
    config.method, config.data = "LoRA", pd.DataFrame({"prompt": ["red"], "answer": ["cat"]})
    assert len(data.prepare(config, "sft").kept) == 1 and config.method == "lora"
    config.learning_rate = float("nan")
    with pytest.raises(InputError, match="learning_rate"):
        sft.main(config)
