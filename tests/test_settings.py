"""A setting takes effect, is refused before anything is lost, or is named as passed over."""

import pytest
import tiny
import trl

from fa2_recipes import cli, data, dpo, reward, sft
from fa2_recipes.errors import InputError
from fa2_recipes.runs import settings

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
        "optim_args=momentum=0.9",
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


@pytest.fixture
def built(flags_for, tmp_path):
    def built(recipe, words):
        config = cli.parse(recipe.Config, tiny.argv(**flags_for(recipe)) + words.split())
        own = dict(loss_type=list(config.loss_type), label_smoothing=config.label_smoothing) if recipe is dpo else {}
        rows = data.prepare(config, "sft" if recipe is sft else "dpo")
        return config, settings.build(config, tmp_path, TRL_CONFIGS[recipe], own, rows)

    return built


@pytest.mark.parametrize(
    ("recipe", "words", "more", "message"),
    [
        (dpo, "--label_smoothing 0.1", "--loss_type sigmoid robust", "sigmoid does not use --label_smoothing"),
        (sft, "--optim_args momentum=0.9", "--optim sgd", "does not read --optim_args momentum=0.9"),
    ],
)
def test_what_the_loss_or_the_optimizer_would_not_read_is_refused(built, recipe, words, more, message):
    with pytest.raises(InputError, match=message):
        settings.refuse_unread(TRL_CONFIGS[recipe](**built(recipe, words)[1]))
    settings.refuse_unread(TRL_CONFIGS[recipe](**built(recipe, f"{words} {more}")[1]))


@pytest.mark.parametrize(
    ("recipe", "words", "idle"),
    [
        (dpo, "--lora_dropout 0.1 --disable_dropout false", ""),
        (reward, "--lora_dropout 0.1", "lora_dropout"),
        (sft, "--lora_dropout 0.1 --lora_r 4", ""),
        (sft, "--method full --lora_r 4 --use_dora", "lora_r use_dora"),
        (sft, "--trainer_args dataloader_num_workers=2", "dataloader_num_workers"),
        (sft, "--max_new_tokens 8", "max_new_tokens"),
        (sft, "--max_new_tokens 8 --metric exact_match", ""),
    ],
)
def test_a_setting_for_a_part_that_the_run_lacks_is_named(built, capsys, recipe, words, idle):
    config, fields = built(recipe, words)
    capsys.readouterr()

    assert settings.pass_over(config, TRL_CONFIGS[recipe], fields) == idle.split()
    assert capsys.readouterr().err.rpartition(": ")[2].replace(",", "").split() == idle.split()


def test_a_typed_lora_flag_is_refused_if_the_run_will_have_another_adapter(train, tmp_path):
    start = str(train(sft, "start", method="lora", max_steps=1, lora_r=4, lora_target_modules="q_proj").folder)
    with pytest.raises(InputError, match="--lora_r cannot take effect: --adapter keeps"):
        train(dpo, adapter=start, lora_r=16)

    def check(words):
        settings.refuse_contradictions(cli.parse(sft.Config, ["--model", "m", *words.split()]))

    for words in ("--use_dora", "--lora_modules_to_save lm_head", "--lora_target_modules q_proj,v_proj"):
        for other in (f"--adapter {start}", "--method full"):
            with pytest.raises(InputError, match=f"{words.split()[0]} cannot take effect"):
                check(f"{other} {words}")
    check(f"--adapter {start} --lora_r 4 --lora_alpha 32 --lora_dropout 0 --lora_target_modules q_proj")
    (tmp_path / "lora.yaml").write_text("lora_r: 64")
    check(f"--config {tmp_path / 'lora.yaml'} --method full")


@pytest.mark.parametrize("flag", ["--adapter", "--chat_template", "--output_dir"])
def test_an_empty_name_is_refused(flag):
    with pytest.raises(InputError, match=f"{flag} is empty"):
        cli.parse(dpo.Config, ["--model", "m", flag, ""])


def test_it_changes_no_weight_and_stays_off_the_card(train):
    usual = dict(max_steps=2, method="lora", eval_fraction=0, weight_decay=0.125)
    plain, run = train(dpo, "plain", **usual), train(dpo, lora_dropout=0.25, **usual)

    card = (run.folder / "README.md").read_text()
    assert tiny.distance(run.weights, plain.weights) == 0 and "weight_decay=0.125" in card and "dropout" not in card
