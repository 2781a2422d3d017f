"""The flags and keys of TRL's scripts."""

import dataclasses

import pytest
import tiny
import trl
import yaml
from trl.experimental.gkd import GKDConfig

from fa2_recipes import cli, distill, dpo, grpo, kto, plan, reward, sft
from fa2_recipes.config import TrainConfig, recipes, trl_fields
from fa2_recipes.errors import InputError

TRL_CONFIGS = {sft: trl.SFTConfig, dpo: trl.DPOConfig, kto: trl.KTOConfig, reward: trl.RewardConfig}
TRL_CONFIGS |= {grpo: trl.GRPOConfig, distill: trl.DistillationConfig}
SCRIPT_ARGUMENTS = (trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig)


@pytest.fixture
def parse(tmp_path):
    def parse(text, flags="", recipe=sft):
        (tmp_path / "trl.yaml").write_text("model_name_or_path: m\n" + text.replace("; ", "\n"))
        return cli.parse(recipe.Config, ["--config", str(tmp_path / "trl.yaml"), *flags.split()])

    return parse


def names(*classes):
    return {field.name for one in classes for field in dataclasses.fields(one) if field.init}


@pytest.mark.parametrize("recipe", TRL_CONFIGS)
def test_every_field_of_the_installed_trl_is_known(recipe):
    ours = names(recipe.Config)
    theirs = {name for name in names(TRL_CONFIGS[recipe], *SCRIPT_ARGUMENTS) if not name.startswith("vllm_")}
    assert theirs <= ours | trl_fields.known(ours) | trl_fields.RENAMED.keys()
    assert not theirs & recipes.foreign_fields(recipe.Config.recipe_objective) - ours


@pytest.mark.parametrize("stated", [{"objective": "dpo"}, {}])
def test_a_copied_recipe_takes_trls_fields_whichever_flags_it_keeps(stated):
    @dataclasses.dataclass(kw_only=True)
    class Config(TrainConfig, **stated):
        beta: float = 0.1

    words = ["--model", "m", "--data", "d", "--ld_alpha", "0.5"]
    assert cli.parse(Config, words).trainer_args == ("ld_alpha=0.5",)
    with pytest.raises(InputError, match="belongs to the dpo recipe"):
        cli.parse(sft.Config, words)


def test_plan_takes_the_fields_of_every_recipe():
    words = ["--model", "m", "--data", "d", "--ld_alpha", "0.5", "--top_p", "0.9"]
    assert cli.parse(plan.Config, words).trainer_args == ("ld_alpha=0.5", "top_p=0.9")


def test_each_listed_field_exists_and_has_one_fate():
    tables = (trl_fields.DECIDED, trl_fields.UNSUPPORTED, trl_fields.UNUSED, trl_fields.FORWARDED)
    listed = [name for table in tables for name in table]
    assert len(listed) == len(set(listed)) and set(listed) <= names(*TRL_CONFIGS.values(), GKDConfig, *SCRIPT_ARGUMENTS)


@pytest.mark.parametrize("recipe", TRL_CONFIGS)
def test_a_file_that_spells_out_all_of_trls_defaults_runs(recipe, flags_for, model_of, tmp_path):
    fields = [field for one in (TRL_CONFIGS[recipe], *SCRIPT_ARGUMENTS) for field in dataclasses.fields(one)]
    defaults = {
        field.name: field.default for field in fields if field.init and field.default is not dataclasses.MISSING
    }
    (tmp_path / "trl.yaml").write_text(yaml.safe_dump(defaults))
    flags = flags_for(recipe, config=tmp_path / "trl.yaml", max_length=128, batch_size=None, precision=None)
    if recipe is grpo:
        flags |= dict(data=None, max_completion_length=8)
    if recipe is distill:
        flags |= dict(data=None, max_completion_length=8, teacher=model_of("qwen3"))
    trainer = tiny.trainer_of(recipe, **flags)

    assert (trainer.recipe.method, trainer.recipe.batch_size, trainer.args.lr_scheduler_type) == ("full", 8, "linear")


def test_a_trl_config_trains_as_it_says(flags_for, tmp_path, capsys):
    (tmp_path / "trl.yaml").write_text(
        "use_peft: true\nlora_r: 4\nper_device_train_batch_size: 3\ngradient_accumulation_steps: 2\n"
        "num_train_epochs: 1\nlearning_rate: 1.0e-3\nlr_scheduler_type: Linear\nwarmup_steps: 0\neval_strategy: no\n"
        "gradient_checkpointing: true\npacking: true\nlogging_steps: 50\nreport_to: none\npush_to_hub: false\n"
    )
    usual = {
        name: value for name, value in flags_for(sft).items() if name in ("model", "data", "output_dir", "precision")
    }
    run = tiny.run(sft, config=tmp_path / "trl.yaml", **usual)

    # All 24 rows train, six to a step.
    assert run.series("learning_rate") == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert run.record["config"]["method"] == "lora" and not run.series("eval_loss")
    assert "itself: gradient_checkpointing, packing, logging_steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "flags", "wanted"),
    [
        ("per_device_train_batch_size: 2", "--gradient_accumulation_steps 5", dict(batch_size=10)),
        ("gradient_accumulation_steps: 2", "", dict(batch_size=16)),
        ("per_device_train_batch_size: 2", "--batch_size 7", dict(batch_size=7)),
        ("batch_size: 7", "--per_device_train_batch_size 2", dict(batch_size=2)),
        ("batch_size: 2; per_device_train_batch_size: 2", "", dict(batch_size=2)),
        ("use_peft: true; load_in_4bit: true", "", dict(method="qlora")),
        ("use_peft: true; load_in_4bit: true", "--load_in_4bit false", dict(method="lora")),
        ("use_peft: true; load_in_4bit: true", "--method FULL", dict(method="full")),
        ("use_peft: false", "", dict(method="full")),
        ("", "--use_peft", dict(method="lora")),
        ("method: qlora", "--use_peft", dict(method="qlora")),
        ("dtype: float32; bf16: true", "", dict(precision="bf16")),
        ("dtype: BFloat16", "", dict(precision="bf16")),
        ("dtype: auto; fp16: false", "", dict(precision="auto")),
        ("bf16: false; fp16: true", "", dict(precision="fp16")),
        ("bf16: false", "", dict(precision="fp32")),
        ("bf16: true", "--precision fp32", dict(precision="fp32")),
        ("attn_implementation: Eager", "", dict(attention="eager")),
        ("attn_implementation: kernels-community/flash-attn2", "", dict(attention="auto")),
        ("fsdp: full_shard auto_wrap; fsdp_config: {a: 1}", "", dict(strategy="fsdp")),
        ("assistant_only_loss: true; completion_only_loss: false", "", dict(train_on="answers")),
        ("completion_only_loss: false", "", dict(train_on="all")),
        ("dataset_text_field: body; model_revision: 1.10", "", dict(columns=("text=body",), revision="1.10")),
        ("dataset_test_split: test; eval_strategy: epoch", "", dict(eval_split="test")),
        ("dataset_test_split: dev; eval_strategy: no", "", dict(eval_split=None, eval_fraction=0)),
        ("eval_strategy: no", "--eval_fraction 0.1", dict(eval_fraction=0.1, trainer_args=("eval_strategy=no",))),
        ("optim: sgd", "--trainer_args optim=adafactor", dict(trainer_args=("optim=adafactor",))),
        ("trainer_args: {optim: sgd}", "--optim adafactor --tf32", dict(trainer_args=("optim=adafactor", "tf32=true"))),
        ("lr_scheduler_kwargs: {min_lr: 1.0e-6}", "", dict(trainer_args=('lr_scheduler_kwargs={"min_lr": 1e-06}',))),
        ("lr_scheduler_kwargs: {min_lr: 1e-6}", "", dict(trainer_args=('lr_scheduler_kwargs={"min_lr": 1e-6}',))),
        ("hub_revision: trial; push_to_hub: yes", "--push_to_hub false", dict(push_to_hub=False)),
        ("load_in_8bit: true", "--load_in_8bit false", dict(method="qlora")),
        ("", "--trainer_args greater_is_better=false", dict(greater_is_better=False)),
    ],
)
def test_what_trls_fields_become(parse, text, flags, wanted):
    config = parse(text, flags)
    assert {name: getattr(config, name) for name in wanted} == wanted


def test_the_batch_counts_every_process(parse, monkeypatch):
    assert parse("per_device_train_batch_size: 2", "--processes 8", plan).batch_size == 16
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert parse("per_device_train_batch_size: 2; gradient_accumulation_steps: 3").batch_size == 24


def test_a_list_field_takes_several_words(parse):
    assert parse("loss_type: [ipo, sft]", "--loss_weights 1 0.5", dpo).trainer_args == ("loss_weights=[1, 0.5]",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype: bfloat16; bf16: false", "round away"),
        ("dtype: float16; fp16: false", "round away"),
        ("bf16_full_eval: true", "round away"),
        ("bf16: true; fp16: true", "both true"),
        ("dtype: int8", "--dtype got 'int8'"),
        ("use_peft: false; load_in_4bit: true", "load_in_4bit needs use_peft"),
        ("use_peft: maybe", "--use_peft true or"),
        ("method: full; use_peft: true", "--method is full, but from use_peft=true it would be lora"),
        ("batch_size: 4; per_device_train_batch_size: 2", "--batch_size is 4"),
        ("gradient_accumulation_steps: 0", "--gradient_accumulation_steps is 0"),
        ("attn_implementation: spda", "Give sdpa"),
        ("bnb_4bit_quant_type: fp4", "NF4"),
        ("deepspeed: ds.json", "--strategy zero2"),
        ("resume_from_checkpoint: old/checkpoint-5", "use --adapter"),
        ("hub_revision: trial; push_to_hub: yes", "uploads to the main branch"),
        ("weight_decay: .nan", "weight_decay is NaN"),
    ],
)
def test_what_cannot_be_done_is_refused(parse, text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_all_unknown_and_refused_names_come_in_one_message(parse):
    text = "wieght_decay: 0; cutoff_len: 9; warmup_ratio: 2; bf16: true; fp16: true; seed: few;"
    text += " beta: 0.1; colour: red; hub_token: hf_secret"
    with pytest.raises(InputError) as refusal:
        parse(text, "--lr 1 --load_in_8bit")
    lines = str(refusal.value).splitlines()

    assert lines[0] == "10 settings cannot be used:" and "hf_secret" not in str(refusal.value)
    for name, hint in {
        "--lr": "Use --learning_rate.",
        "wieght_decay": "Did you mean weight_decay?",
        "cutoff_len": "Use max_length.",
        "warmup_ratio": "from 0 to 1",
        "fp16": "--precision",
        "seed": "whole number",
        "'beta'": "dpo recipe",
        "colour": "--help lists",
        "hub_token": "HF_TOKEN",
        "load_in_8bit": "--method qlora",
    }.items():
        assert any(name in line and hint in line for line in lines), name


def test_a_copied_recipes_own_field_comes_before_trls(parse):
    class mine:
        @dataclasses.dataclass(kw_only=True)
        class Config(sft.Config):
            packing: int = 0
            weight_decay: float = 0.0

    config = parse("packing: 3; weight_decay: 0.5", recipe=mine)
    assert (config.packing, config.weight_decay, config.trainer_args) == (3, 0.5, ())


def test_no_before_a_switch_turns_it_off(parse):
    config = parse("", "--no_remove_unused_columns --no-disable-dropout --no_fast", dpo)
    assert (config.trainer_args, config.fast) == (("disable_dropout=false",), False)
