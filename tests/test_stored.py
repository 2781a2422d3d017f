"""Run folders that earlier releases wrote open whole. Never make an archive again: add one for each new format.

Each archive in stored/ was written in another folder by its release, with `FLAGS`, from `tiny`'s model and rows. It
holds the `base`, the rows, a `finished` SFT run, a DPO run `interrupted` after step 2, and the losses of that run
unbroken. From format 2 on it also has that DPO run as two processes left it under FSDP, in `sharded`.
The base's widths are multiples of 64: bitsandbytes dequantizes others differently from one CPU to the next.
"""

import json
import tarfile
from pathlib import Path

import pytest
import tiny
from jobs import launch

from fa2_recipes import cli, dpo, merge, report
from fa2_recipes import eval as evaluation
from fa2_recipes.stored import records

FLAGS = dict(
    model="base", precision="fp32", batch_size=4, max_steps=6, learning_rate=1e-2, lora_r=2, eval_fraction=0.25
)


FORMATS = range(1, records.FORMAT_VERSION + 1)


def unpack(number, folder):
    """The paths in the archive stay as they were written, as in a project that was copied from another machine."""
    with tarfile.open(Path(__file__).parent / "stored" / f"format-{number}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    assert records.read_run(folder / "finished")["format_version"] == number


@pytest.fixture(params=FORMATS, ids="format-{}".format)
def unpacked(request, tmp_path, monkeypatch):
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def call(command, **flags):
    command.main(cli.parse(command.Config, tiny.argv(**flags)))


def test_an_interrupted_run_goes_on_as_if_unbroken(unpacked, capsys):
    run = tiny.run(dpo, data="pairs.jsonl", output_dir="interrupted", **FLAGS)

    assert "going on after step 2" in capsys.readouterr().err and run.record["status"] == "finished"
    assert run.series("loss") == pytest.approx(json.loads(Path("unbroken-losses.json").read_text()), rel=1e-3)
    assert run.record["format_version"] == records.FORMAT_VERSION


@pytest.mark.slow
def test_a_run_interrupted_under_fsdp_goes_on_as_if_unbroken(tmp_path):
    for number in FORMATS:
        unpack(number, tmp_path / str(number))
    # In format 1, FSDP wrote the files that one process writes.
    record = records.read_run((tmp_path / "1/interrupted").rename(tmp_path / "1/sharded"))
    record["config"]["strategy"] = "fsdp"
    records.write_run(tmp_path / "1/sharded", record)
    flags = FLAGS | dict(data="pairs.jsonl", output_dir="sharded", strategy="fsdp")
    begun = [tiny.Finished(tmp_path / f"{number}/sharded").series("seconds") for number in FORMATS]
    launch(tmp_path, [dict(recipe=dpo.__name__, flags=flags, folder=tmp_path / str(number)) for number in FORMATS], 2)

    for number, seconds in zip(FORMATS, begun, strict=True):
        run, losses = tiny.Finished(tmp_path / f"{number}/sharded"), tmp_path / f"{number}/unbroken-losses.json"
        assert run.series("seconds")[:2] == seconds
        assert run.series("loss") == pytest.approx(json.loads(losses.read_text()), rel=1e-3)


def test_a_finished_run_scores_what_it_recorded(unpacked, capsys):
    call(evaluation, run="finished", answers=0, json=True)

    found, recorded = json.loads(capsys.readouterr().out)["models"], records.read_run(Path("finished"))["results"]
    assert found["base"]["loss"]["value"] == pytest.approx(recorded["eval_before"]["eval_loss"], rel=1e-4)
    assert found["tuned"]["loss"]["value"] == pytest.approx(recorded["eval_after"]["eval_loss"], rel=1e-4)


def test_a_finished_run_is_reported_merged_and_gone_on_from(unpacked):
    call(report, run="finished", output="again.html")
    call(merge, run="finished", output_dir="merged")
    run = tiny.run(dpo, data="pairs.jsonl", output_dir="next", **FLAGS | dict(model=None, adapter="finished"))

    assert "chats.jsonl" in Path("again.html").read_text() and Path("merged/model.safetensors").exists()
    assert run.record["status"] == "finished" and run.weights.keys() == tiny.Finished(Path("finished")).weights.keys()
