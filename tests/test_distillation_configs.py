"""A config for one of TRL's two distillation trainers gets that trainer's loss and sampling."""

import pytest
from trl import DistillationConfig
from trl.experimental.gkd import GKDConfig

from fa2_recipes import cli, distill, plan, preview
from fa2_recipes.errors import InputError


@pytest.fixture
def parse(tmp_path):
    def parse(text, flags="", command=distill):
        text = "model_name_or_path: m\nteacher_model_name_or_path: big\n" + text.replace("; ", "\n")
        (tmp_path / "trl.yaml").write_text(text)
        return cli.parse(command.Config, ["--config", str(tmp_path / "trl.yaml"), *flags.split()])

    return parse


def loss_of(config):
    return config.beta, config.lmbda, config.max_completion_length, config.temperature


@pytest.mark.parametrize(
    ("text", "flags", "wanted"),
    [
        ("", "", (DistillationConfig.beta, 1, DistillationConfig.max_completion_length, 1)),
        ("beta: 0; temperature: 2", "--lmbda 0.25 --max_completion_length 9", (0, 0.25, 9, 2)),
        ("", "--metric number --max_new_tokens 8", (1, 1, 512, 1)),
        ("seq_kd: false", "", (GKDConfig.beta, GKDConfig.lmbda, GKDConfig.max_new_tokens, 1)),
        ("max_new_tokens: 64; temperature: 1.0", "", (0.5, 0.5, 64, 1)),
        ("lmbda: 0; temperature: 0.9", "", (0.5, 0, 128, 1)),
        ("lmbda: 1; temperature: 0.9", "--temperature 1", (0.5, 1, 128, 1)),
    ],
)
def test_what_the_file_leaves_out_is_as_in_trl(parse, text, flags, wanted):
    config = parse(text, flags)
    assert (config.teacher, loss_of(config)) == ("big", wanted)
    assert ("disable_dropout=true" in config.trainer_args) == (wanted[0] == 0.5)


def test_flags_count_as_a_file_does_and_our_own_name_keeps_our_defaults(parse, capsys):
    def typed(words):
        return loss_of(cli.parse(distill.Config, f"--model m {words}".split()))

    assert typed("--teacher big") == (0.5, None, 256, 1)
    assert typed("--teacher_model_name_or_path big --max_new_tokens 64") == (0.5, 0.5, 64, 1)
    assert "as in TRL's GKDTrainer; the student samples at a temperature of 1" in capsys.readouterr().err
    assert (parse("", "--teacher other").teacher, parse("", "--task distill", plan).beta) == ("other", 1)
    assert parse("max_new_tokens: 64", "--task distill", preview).model == "m"


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("lmbda: 0.5; temperature: 0.9", "", "GKDTrainer only samples at it"),
        ("seq_kd: true", "", "seq_kd is refused"),
        ("", "--max_new_tokens 64", "give --max_completion_length"),
        ("", '--teacher_model_name_or_path {"a":"b"}', "several teachers"),
    ],
)
def test_what_would_train_otherwise_is_refused(parse, text, flags, cause):
    with pytest.raises(InputError, match=cause):
        parse(text, flags)
