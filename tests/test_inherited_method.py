"""A run that goes on from --adapter holds the base as that adapter's run did, unless --method is given."""

import pytest
import tiny

from fa2_recipes import cli, dpo, plan, sft
from fa2_recipes.config.model import check_again


@pytest.fixture(scope="module")
def first(tmp_path_factory, model_of, rows_of):
    flags = dict(data=rows_of("sft"), precision="fp32", batch_size=6, max_steps=2, eval_fraction=0.2, save_steps=1)
    return tiny.run(sft, model=model_of("llama"), method="lora", output_dir=tmp_path_factory.mktemp("lora"), **flags)


def test_training_starts_at_the_loss_where_the_adapter_ended(first, train):
    second = train(sft, model=None, adapter=first.folder, max_steps=1, eval_on_start=True)
    assert second.record["config"]["method"] == "lora"
    assert second.series("eval_loss")[0] == pytest.approx(first.series("eval_loss")[-1], rel=1e-5)


def test_a_given_method_wins_and_a_checkpoint_counts_as_its_run(first):
    def method(**flags):
        return cli.parse(dpo.Config, tiny.argv(**flags)).method

    assert method(adapter=first.folder, method="qlora") == "qlora"
    assert method(adapter=first.folder / "checkpoint-2") == "lora"
    assert method(adapter=first.folder, strategy="zero3") == "lora"
    assert method(model="some/model") == "qlora"


def test_python_programs_inherit_it_too(first):
    assert sft.Config(adapter=str(first.folder)).method == "lora"
    assert sft.Config(adapter=str(first.folder), method="qlora").method == "qlora"
    config = sft.Config(model="some/model")
    config.adapter = str(first.folder)
    check_again(config)
    assert config.method == "lora"


def test_the_plan_agrees(first):
    def method(**flags):
        return plan._recipe(cli.parse(plan.Config, tiny.argv(adapter=first.folder, task="dpo", **flags))).method

    assert (method(), method(method="qlora")) == ("lora", "qlora")
