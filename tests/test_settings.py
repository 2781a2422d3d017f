"""A setting takes effect, is refused before anything is lost, or is warned of."""

import pytest
import tiny
import trl

from fa2_recipes import cli, data, dpo, reward, sft
from fa2_recipes.errors import InputError
from fa2_recipes.runs import no_effect, settings

TRL_CONFIGS = {sft: trl.SFTConfig, dpo: trl.DPOConfig, reward: trl.RewardConfig}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    "words",
    [
        *("--beta nan", "--beta inf", "--beta -1", "--label_smoothing 1.5", "--label_smoothing nan"),
        *("--label_smoothing 0.5 --loss_type robust", "--label_smoothing 0 --loss_type exo_pair", "--save_steps 2.5"),
        *("--weight_decay -1", "--adam_beta1 1", "--adam_epsilon 0", "--max_grad_norm nan", "--warmup_steps inf"),
        *("--ld_alpha 2", "--loss_weights nan", "--discopop_tau 0", "--eval_steps -1", "--lora_dropout nan"),
    ],
)
def test_a_senseless_number_is_refused_with_the_flags(words):
    with pytest.raises(InputError, match=f"{words.split()[0][2:]} is "):
        cli.parse(dpo.Config, ["--model", "m", *words.split()])


def test_overwrite_removes_nothing_for_settings_that_would_fail(train):
    folder = train(dpo, max_steps=1, method="lora").folder
    before = contents(folder)
    for words in (
        "adam_beta2=999",
        "optim=sgd optim_args=momentum=-1",
        "optim=sgd optim_args=nesterov=true",
        "optim_args=nonsense",
        'lr_scheduler_kwargs={"cycles":2}',
        'lr_scheduler_kwargs={"num_cycles":"two"}',
        'lr_scheduler_type=polynomial lr_scheduler_kwargs={"lr_end":1}',
        'lr_scheduler_type=cosine_with_min_lr lr_scheduler_kwargs={"min_lr_rate":-1}',
        "lr_scheduler_type=reduce_lr_on_plateau metric_for_best_model=nothing",
        "f_divergence_type=kl",
        "loss_weights=[1,2]",
        "log_level=loud",
        "data_seed=-1",
    ):
        with pytest.raises(InputError):
            train(dpo, max_steps=1, method="lora", overwrite=True, trainer_args=words.split())
        assert contents(folder) == before, words


@pytest.mark.parametrize(
    ("recipe", "words", "idle"),
    [
        (dpo, "", ""),
        (dpo, "--label_smoothing 0.1", "label_smoothing"),
        (dpo, "--label_smoothing 0.1 --loss_type sigmoid robust", ""),
        (dpo, "--discopop_tau 0.1 --f_alpha_divergence_coef 0.1", "discopop_tau f_alpha_divergence_coef"),
        (dpo, "--lora_dropout 0.1", "lora_dropout"),
        (dpo, "--lora_dropout 0.1 --disable_dropout false", ""),
        (reward, "--lora_dropout 0.1", "lora_dropout"),
        (sft, "--lora_dropout 0.1 --lora_r 4 --adam_beta2 0.9 --warmup_steps 1 --save_steps 2", ""),
        (sft, "--method full --lora_r 4 --use_dora", "lora_r use_dora"),
        (sft, "--method full --lora_r 16 --lora_dropout 0", "lora_r"),
        (sft, "--optim_args momentum=0.9", "optim_args"),
        (sft, "--optim_args momentum=0.9 --optim sgd", ""),
        (sft, "--optim adafactor --adam_beta1 0.8", "adam_beta1"),
        (sft, "--lr_scheduler_type constant --warmup_steps 2", "warmup_steps"),
        (sft, "--lr_scheduler_type constant --warmup_steps 0 --eval_strategy no --eval_delay 0", ""),
        (sft, "--eval_strategy no --eval_delay 2", "eval_delay"),
        (sft, "--num_train_epochs 2 --eval_strategy epoch --eval_steps 2", "eval_steps num_train_epochs"),
        (sft, "--max_new_tokens 8 --pad_to_multiple_of 8 --data_seed 1", "max_new_tokens pad_to_multiple_of"),
        (sft, "--pad_to_multiple_of 8 --fast false --data_seed 1 --train_sampling_strategy sequential", "data_seed"),
        (sft, "--trainer_args dataloader_num_workers=2", "dataloader_num_workers"),
    ],
)
def test_exactly_the_settings_without_effect_are_warned_of(flags_for, tmp_path, capsys, recipe, words, idle):
    config = cli.parse(recipe.Config, tiny.argv(**flags_for(recipe)) + words.split())
    own = dict(loss_type=list(config.loss_type), label_smoothing=config.label_smoothing) if recipe is dpo else {}
    rows = data.prepare(config, "sft" if recipe is sft else "dpo")
    fields = settings.build(config, tmp_path, TRL_CONFIGS[recipe], own, rows)
    capsys.readouterr()

    assert no_effect.warn(config, TRL_CONFIGS[recipe], fields) == idle.split()
    said = capsys.readouterr().err
    assert all(f"--{name}" in said for name in idle.split()) and ("no effect" in said) == bool(idle)


def test_they_change_no_weight_and_stay_off_the_card(train, capsys):
    usual = dict(max_steps=2, method="lora", eval_fraction=0, weight_decay=0.125)
    plain = train(dpo, "plain", **usual)
    assert "no effect" not in capsys.readouterr().err
    run = train(dpo, label_smoothing=0.25, lora_dropout=0.25, optim_args="momentum=0.25", **usual)

    assert capsys.readouterr().err.count("no effect") == 3 and tiny.distance(run.weights, plain.weights) == 0
    card = (run.folder / "README.md").read_text()
    assert "weight_decay=0.125" in card and not any(name in card for name in ("smoothing", "dropout", "momentum"))
