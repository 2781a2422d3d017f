"""`plan` reads its flags as the planned recipe does."""

import pytest

from fa2_recipes import plan
from fa2_recipes.errors import InputError


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(task="kto", batch_size=1), "estimates the KL divergence"),
        (dict(task="kto", loss_type="hinge"), "Give one of: kto, apo_zero_unpaired"),
        (dict(task="dpo", loss_type="kto"), "--loss_type got 'kto'"),
        (dict(task="grpo", loss_type="ipo"), "Give one of: dapo"),
    ],
)
def test_it_refuses_what_the_recipe_would(flags, words):
    with pytest.raises(InputError, match=words):
        plan.main(plan.Config(model="never-loaded", **flags))


def test_fields_that_are_assigned_later_count(model_of, rows_of, capsys):
    usual, later = dict(model=model_of("llama"), data=rows_of("dpo"), task="dpo"), dict(loss_type="ipo", processes="2")
    plan.main(plan.Config(**usual, **later))
    wanted, config = capsys.readouterr().out.partition("Memory per GPU")[2], plan.Config(**usual)
    vars(config).update(later)
    plan.main(config)
    assert capsys.readouterr().out.partition("Memory per GPU")[2] == wanted and "GiB" in wanted

    config.processes = 0
    with pytest.raises(InputError, match="--processes is 0"):
        plan.main(config)


@pytest.mark.parametrize("flags", [dict(task="reward", beta=0.3), dict(num_generations=4)], ids=str)
def test_it_refuses_the_flags_of_another_recipe(flags):
    with pytest.raises(InputError, match=f"which has no --{list(flags)[-1]}"):
        plan.main(plan.Config(model="never-loaded", **flags))
