import functools
import json
import random

import pytest
import tiny

from fa2_recipes import cli, dpo, reward, sft

RECIPES = {"sft": sft, "dpo": dpo, "reward": reward}


@pytest.fixture(scope="session")
def run_of(tmp_path_factory, model_of, rows_of):
    """The folder of a short, finished run on a tiny model, trained once. Copy it before changing it."""

    @functools.cache
    def trained(task, family="llama", **changes):
        flags = dict(
            model=None if "adapter" in changes else model_of(family),
            data=rows_of("sft" if task == "sft" else "dpo"),
            output_dir=tmp_path_factory.mktemp(task) / "run",
            precision="fp32",
            batch_size=6,
            max_steps=3,
            learning_rate=3e-3,
            eval_fraction=0.25,
        )
        changes = {name: list(value) if isinstance(value, tuple) else value for name, value in changes.items()}
        return tiny.run(RECIPES[task], **flags | changes).folder

    return trained


@pytest.fixture
def command(capsys):
    """Runs a command module in this process, and returns what it printed. Its errors are raised."""

    def run(module, **flags):
        config = cli.parse(module.Config, tiny.argv(**flags))
        capsys.readouterr()
        module.main(config)
        return capsys.readouterr()

    return run


@pytest.fixture
def evaluated(command):
    from fa2_recipes import eval as evaluate

    return lambda run, **flags: json.loads(command(evaluate, run=run, json=True, **{"answers": 0} | flags).out)


@pytest.fixture(scope="session")
def tickets(tmp_path_factory):
    """A CSV file of model-written rows that a tiny model can learn: the last word decides the colour."""
    rng, colours = random.Random(0), {"cat": "red", "dog": "blue", "bird": "green"}
    animals = rng.choices(list(colours), k=80)
    lines = [
        f"{' '.join(rng.choices(tiny.WORDS[6:], k=4))} {one},{colours[one]},{at}" for at, one in enumerate(animals)
    ]
    path = tmp_path_factory.mktemp("tickets") / "tickets.csv"
    path.write_text("\n".join(["prompt,answer,number", *lines]) + "\n")
    return path


@pytest.fixture(scope="session")
def routed(run_of, tickets):
    """A run that has learnt `tickets`, and was scored in training."""
    flags = dict(method="full", max_steps=24, batch_size=8, metric=("exact_match",), max_new_tokens=3)
    return run_of("sft", data=tickets, **flags)
