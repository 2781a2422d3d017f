"""A run goes on only with the references and the margins that it began with. Neither is among its tokens."""

import dataclasses

import pytest

from fa2_recipes import data, dpo, grpo, reward
from fa2_recipes.runs import comparison
from fa2_recipes.stored import migration

PAIR = {"prompt": "the cat", "chosen": "red", "rejected": "a dog"}


@pytest.fixture
def changes(model_of):
    def between(recipe, task, before, now):
        configs = [recipe.Config(model=model_of("llama"), **flags) for flags in (before, now)]
        records = []
        for config in configs:
            rows = data.prepare(config, task)
            record = {"task": recipe.__name__.rpartition(".")[2], "config": dataclasses.asdict(config)}
            record["format_version"] = migration.FORMAT_VERSION
            records.append(
                record | {"data": rows.summary | {"fingerprint": rows.fingerprint}, "adapter_checksum": None}
            )
        return " ".join(comparison.changes(*records, configs[1]))

    return between


def test_another_column_of_references_is_named(changes):
    rows = {"data": [{"problem": "the cat", "solution": "red, of 4", "final_answer": "red"}]}
    assert "read with --columns answer=solution," in changes(grpo, "grpo", rows | {"columns": "answer=solution"}, rows)
    assert not changes(grpo, "grpo", rows | {"columns": "answer=final_answer"}, rows)


def test_margins_matter_only_to_a_reward_model(changes):
    without, given = {"data": [PAIR]}, {"data": [PAIR | {"margin": 1}]}
    assert "margins differ" in changes(reward, "dpo", without, given)
    assert not changes(reward, "dpo", without, given | {"columns": "margin=none"})
    assert not changes(dpo, "dpo", without, given)
