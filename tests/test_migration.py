"""Runs that began under earlier defaults go on as they began, or say why they cannot. Never make the archive again.

The last release of format 2 wrote stored/format-2-defaults.tar.xz in /tmp/example, with `FLAGS` and `RUNS`. Each run is
finished and has its checkpoints. The `base` has 8,192 positions, and one row of long.jsonl has over 4,096 tokens.
"""

import json
import os
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import tiny
from test_stored import call

from fa2_recipes import dpo, grpo, kto, reward, sft
from fa2_recipes import eval as evaluation
from fa2_recipes.errors import InputError, Stopped
from fa2_recipes.stored import migration, records

FLAGS = dict(
    model="base", precision="fp32", batch_size=4, max_steps=4, save_steps=2, learning_rate=1e-2, lora_r=1,
    eval_fraction=0.25,
)  # fmt: skip
RUNS = {
    "scored": (sft, dict(data="chats.jsonl", method="lora", metric="exact_match")),
    "long": (sft, dict(data="long.jsonl")),
    "after-lora": (dpo, dict(data="pairs.jsonl", model=None, adapter="scored")),
    "rated": (sft, dict(data="rated.jsonl")),
    "margins": (reward, dict(data="margins.jsonl")),
    "labelled": (kto, dict(data="labelled.jsonl")),
    "sampled": (
        grpo, dict(data="prompts.jsonl", reward="rewards.py:longer", num_generations=2, max_completion_length=4)
    ),
}  # fmt: skip


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "stored/format-2-defaults.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def again(name, **changes):
    recipe, flags = RUNS[name]
    return tiny.run(recipe, **FLAGS | flags | {"output_dir": name} | changes)


def unfinish(name):
    """Makes the run one that was killed after its checkpoint of step 2. Returns the losses of all its steps."""
    shutil.rmtree(f"{name}/checkpoint-4")
    Path(name, "adapter_model.safetensors").unlink()
    path = Path(name, "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "running"}))
    return pytest.approx(tiny.Finished(Path(name)).series("loss"), rel=1e-3)


def contents(name):
    return {path: path.read_bytes() for path in Path(name).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("long", {"max_length": 4096}),
        pytest.param("scored", {"max_new_tokens": 256}, marks=pytest.mark.slow),
        ("after-lora", {"method": "qlora"}),
        ("labelled", {}),
    ],
)
def test_the_same_command_goes_on_with_the_defaults_that_the_run_began_with(name, kept, capsys):
    for _ in range(2):
        losses = unfinish(name)
        run = again(name)
        assert "going on after step 2" in capsys.readouterr().err and run.series("loss") == losses
        assert run.record["format_version"] == records.FORMAT_VERSION and run.record["kept_flags"] == kept
        assert kept.items() <= run.record["config"].items() and not run.record["end_token_ids"]
        assert run.record["rounds_dora_norms"]
    with pytest.raises(Stopped, match="already finished"):
        again(name)


@pytest.mark.slow
def test_the_default_folder_is_found_and_a_new_run_gets_todays_defaults():
    losses = unfinish("long")
    Path("runs").mkdir()
    Path("long").rename("runs/sft-base")
    call(sft, **FLAGS, data="long.jsonl")
    assert tiny.Finished(Path("runs/sft-base")).series("loss") == losses

    anew = again("long", output_dir="runs/sft-base", overwrite=True, max_steps=1)
    assert anew.record["data"]["lengths"]["max"] > 4096 and not anew.record["kept_flags"]
    assert not anew.record["rounds_dora_norms"]


def test_another_recipe_on_the_same_rows_takes_nothing_from_it():
    Path("runs").mkdir()
    Path("after-lora").rename("runs/dpo-base")
    call(reward, **FLAGS | dict(data="pairs.jsonl", model=None, adapter="scored", max_steps=1))
    assert records.read_run(Path("runs/reward-base"))["config"]["method"] == "lora"


def test_a_flag_that_is_given_is_not_overruled():
    unfinish("long")
    with pytest.raises(InputError, match="--max_length was 4096 and is now 5000"):
        again("long", max_length=5000)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rated", r"rows are now left out \(.*bad"),
        ("margins", "--columns margin=none"),
        ("sampled", "reward functions of your own"),
    ],
)
def test_a_run_that_would_change_says_why_and_how_to_go_on(name, cause):
    unfinish(name)
    before = contents(name)
    with pytest.raises(InputError, match=f"from an earlier release, and cannot go on: .*{cause}") as failure:
        again(name)
    assert contents(name) == before

    words = shlex.split(failure.value.fix.partition("further with ")[2])
    assert words[:2] == ["--adapter", f"{name}/checkpoint-2"]
    assert again(name, model=None, adapter=words[1], output_dir="next", max_steps=1).series("loss")


def test_a_finished_run_whose_rows_are_now_read_otherwise_stays_finished_until_they_are_edited():
    before = contents("rated")
    with pytest.raises(Stopped, match="already finished, by an earlier release") as stop:
        again("rated")
    assert stop.value.exit_code == 0 and contents("rated") == before
    os.utime("rated.jsonl", (0, Path("rated/run.json").stat().st_mtime + 1))
    with pytest.raises(InputError, match="cannot go on"):
        again("rated")


def test_a_question_about_a_column_names_the_run_that_began_without_it():
    losses, rows = unfinish("rated"), Path("rated.jsonl")
    rows.write_text(rows.read_text().replace('"bad"', "0").replace('"good"', "1"))
    with pytest.raises(InputError, match=r"(?s)--good_if label=any.*began the run in rated without that column"):
        again("rated")
    assert again("rated", good_if="label=any").series("loss") == losses


def test_without_its_margins_a_reward_run_goes_on_as_it_began():
    losses = unfinish("margins")
    assert again("margins", columns="margin=none").series("loss") == losses


def test_rows_that_were_added_are_not_blamed_on_the_release():
    unfinish("long")
    Path("long.jsonl").write_text(Path("long.jsonl").read_text() + '{"prompt": "cat", "completion": "red"}\n')
    with pytest.raises(InputError, match="holds another run: the data's rows or tokens differ"):
        again("long")


@pytest.mark.parametrize("name", ["long", "rated", "after-lora"])
def test_a_finished_run_scores_what_it_recorded(name, capsys):
    call(evaluation, run=name, answers=0, json=True)
    found, record = json.loads(capsys.readouterr().out)["models"]["tuned"], records.read_run(Path(name))
    assert found["loss"]["value"] == pytest.approx(record["results"]["eval_after"]["eval_loss"], rel=1e-4)
    assert migration.upgraded(record) == record
