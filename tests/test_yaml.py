"""YAML files as people type, save and paste them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fa2_recipes import cli, dpo, sft
from fa2_recipes.errors import InputError

CLEAN = "model: m\nmethod: lora\nlearning_rate: 5e-6  # café\ndata:\n  - a b.csv\ntrainer_args:\n  weight_decay: 0.1\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "recipe.yaml"

    def read(content, recipe=sft):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli.parse(recipe.Config, ["--config", str(path)])

    return read


@pytest.mark.parametrize(
    "content",
    [
        f"```yaml\n{CLEAN}```\n",
        f"\n```\n{CLEAN}```".replace("\n", "\r\n"),
        f"# Mine\n~~~yaml\n{CLEAN}~~~\n",
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n\t\n"),
        CLEAN.replace(": ", ":\u00a0"),
        CLEAN.replace(":", "\u00a0:"),
        CLEAN.replace("  ", "\u00a0\u00a0").replace("\n", "\u00a0\n"),
        CLEAN.replace("lora", "LoRA").replace("5e-6", "'5e-6'"),
        CLEAN.replace("\n", "\r"),
        f"---\n{CLEAN}revision:\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_a_variant_gives_the_clean_files_result(read, content):
    wanted = dict(model="m", method="lora", learning_rate=5e-6, data="a b.csv", trainer_args="weight_decay=0.1")
    assert read(content) == sft.Config(**wanted)


@settings(max_examples=30)
@given(st.from_regex(r"[0-9][0-9_.:ex-]{0,9}[0-9]|no|Yes|off|true|2025-01-02|2025-13-45|\.inf", fullmatch=True))
def test_text_stays_as_typed(read, text):
    config = read(f"model: {text}\noutput_dir: {text}\ndata: [{text}]\ncolumns: {{prompt: {text}}}\nrun_name: {text}")

    assert (config.model, config.output_dir, config.data) == (text, text, (text,))
    assert (config.columns, config.trainer_args) == ((f"prompt={text}",), (f"run_name={text}",))


def test_numbers_and_booleans_are_read_as_people_write_them(read):
    config = read("model: m\nmax_steps: 1_000\nseed: 010\nlora_alpha: 16.0\nmax_length: 1e3\nfast: Off\nsave_steps: .5")
    found = (config.max_steps, config.seed, config.lora_alpha, config.max_length, config.fast, config.save_steps)
    assert found == (1000, 10, 16, 1000, False, 0.5)


def test_trainer_args_keep_the_spelling_that_stored_runs_have(read):
    config = read("model: m\ntrainer_args: {weight_decay: 1.0e-2, tf32: yes, loss_weights: [0.50], ld_alpha: ~}", dpo)
    assert config.trainer_args == ("weight_decay=0.01", "tf32=true", "loss_weights=[0.5]", "ld_alpha=null")


def test_a_key_left_without_a_value_is_warned_of(read, capsys):
    assert read("model: m\nmethod:\nrevision: null").method == "qlora"
    said = capsys.readouterr().err
    assert "'method' on line 2 has no value" in said and "revision" not in said


def test_anchors_and_merged_keys_work(read):
    config = read("<<: {model: &name m, seed: 1}\nseed: 2\noutput_dir: *name")
    assert (config.model, config.seed, config.output_dir) == ("m", 2, "m")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: m\nseed: 1\nseed: 2", r"line 3 .* 'seed' is repeated from line 2"),
        ("model: m\ntrainer_args:\n  optim: sgd\n  optim: adagrad", r"line 4 .* 'optim' is repeated"),
        ("model: m\nmodel_name_or_path: n", "'model_name_or_path' .* repeats 'model'"),
        ("model: m\nmax_steps: 1\nmax-steps: 2", "repeats 'max_steps'"),
        ("model: m\noptim: sgd\ntrainer_args: {optim: adafactor}", "optim is given twice"),
        ("```yaml\nmodel: m\nseed: [\n```", "line 4 is not valid YAML"),
        ("model: m\ndata:\n\t- a", "line 3 is not valid YAML(?s:.*)indent with spaces"),
        ("model: m\nmethod: lora.", r"--method got 'lora\.'(?s:.*)Did you mean lora\?"),
        ("model: m\nlearning_rate: 0,001", "--learning_rate got '0,001'"),
        ("model: m\nbatch_size: yes", "--batch_size got"),
        ("model: {name: m}", "model got the keys name"),
        ("model: m\ndata: [[a]]", "List plain values"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("model: m # café".encode("cp1252"), "not UTF-8"),
    ],
)
def test_what_is_ambiguous_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_missing_colon_is_placed_on_its_own_line(read):
    with pytest.raises(InputError, match="line 2 "):
        read("model: m\nlora_r = 8\n\nseed: 1\n")


def test_a_strategy_of_false_is_no(read):
    assert read("model: m\nsave_strategy: false\n").trainer_args == ("save_strategy=no",)
