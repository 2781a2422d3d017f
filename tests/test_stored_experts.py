"""Format 1 runs on mixtures of experts score, merge and resume as they trained. Never make the archive again.

Release 0.1.0 wrote stored/format-1-experts.tar.xz in /srv/example, with `FLAGS`. For each family it holds a `base`, the
rows, a `finished` QLoRA run with its checkpoints, and what that release's `eval --json` printed for it. Those runs have
dense experts. Their routers have an adapter, and are 4-bit where they are linear layers. Qwen3.5's keys are those of
the text model alone.
"""

import json
import tarfile
from pathlib import Path

import pytest
import tiny
from jobs import rewound
from test_stored import call

from fa2_recipes import eval as evaluation
from fa2_recipes import merge, sft

FLAGS = dict(
    model="base", data="chats.jsonl", precision="fp32", batch_size=4, max_steps=4, save_steps=2, learning_rate=1e-2,
    lora_r=1, eval_fraction=0.25,
)  # fmt: skip
# A run's eval_loss includes the routers' balancing loss, and that of `eval` does not.
SHORT = FLAGS | dict(max_steps=1, router_aux_loss_coef=0)


@pytest.fixture(params=["qwen3_moe", *(pytest.param(f, marks=pytest.mark.slow) for f in ("qwen3_5_moe", "gemma4_moe"))])
def old(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "stored/format-1-experts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / request.param)
    run = tiny.Finished(Path("finished"))
    assert run.record["format_version"] == 1
    return run


def released_score():
    return pytest.approx(json.loads(Path("eval.json").read_text())["models"]["tuned"]["loss"]["value"], rel=2e-5)


def score(run, capsys):
    capsys.readouterr()
    call(evaluation, run=run, answers=0, json=True)
    return json.loads(capsys.readouterr().out)["models"]["tuned"]["loss"]["value"]


def test_it_scores_and_merges_as_it_trained(old, capsys):
    assert score("finished", capsys) == released_score()
    call(merge, run="finished", output_dir="merged", dtype="fp32")
    merged = tiny.run(sft, output_dir="next", **SHORT | dict(model="merged", method="lora"))
    assert merged.series("eval_loss")[0] == released_score()


def test_it_goes_on_as_if_unbroken_and_stays_of_its_kind(old, capsys):
    rewound("finished", "again", 2)
    run = tiny.run(sft, output_dir="again", **FLAGS)

    assert "going on after step 2" in capsys.readouterr().err and run.record["format_version"] > 1
    for name in ("loss", "grad_norm", "eval_loss"):
        assert run.series(name) == pytest.approx(old.series(name), rel=1e-4)
    assert score("again", capsys) == released_score()
    rewound("again", "twice", 2)
    assert tiny.run(sft, output_dir="twice", **FLAGS).series("loss") == pytest.approx(old.series("loss"), rel=1e-4)


def test_its_adapter_keeps_its_base_and_starting_anew_does_not(old, capsys):
    further = tiny.run(sft, output_dir="further", adapter="finished", **SHORT)
    assert further.series("eval_loss")[0] == released_score()
    assert score("further", capsys) == pytest.approx(further.series("eval_loss")[-1], rel=2e-5)

    anew = tiny.run(sft, output_dir="finished", overwrite=True, **SHORT)
    assert not anew.record["old_experts"] and "quantized to NF4" in capsys.readouterr().err
