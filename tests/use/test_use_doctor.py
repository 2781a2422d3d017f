import io
import os
import re
from pathlib import Path

import pytest
import torch

from fa2_recipes import doctor
from fa2_recipes.diagnosis import checks, known
from fa2_recipes.errors import GuardError, InputError

SEGFAULT = "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)"


@pytest.fixture
def break_library(tmp_path, monkeypatch):
    """Puts a broken package of that name first on the path of doctor's child process."""

    def install(name, code):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])))

    return install


def test_the_probes_go_on_after_one_that_crashes(break_library, capsys):
    break_library("trl", SEGFAULT)
    with pytest.raises(GuardError, match="these failed: libraries"):
        doctor.main(doctor.Config())
    printed = capsys.readouterr().out
    statuses = dict(re.findall(r"^(\w+) +(ok|absent|FAILED) ", printed, re.MULTILINE))
    assert list(statuses) == ["versions", *checks.PROBES]
    assert [statuses[name] for name in ("torch", "bitsandbytes", "triton", "eager", "sdpa")] == ["ok"] * 5
    assert re.search(
        r"libraries +FAILED +it crashed the process \(Segmentation fault.*\n +Fix: +Run `pip check`", printed
    )


@pytest.mark.parametrize(
    ("code", "found"),
    [
        (SEGFAULT, "it crashed the process"),
        ("print('noise'); raise ImportError('libcudnn.so.9: cannot open\\nmore')", "ImportError: libcudnn.so.9"),
        ("import time; time.sleep(60)", "had not finished after 2 s"),
    ],
    ids=["segfault", "error", "hang"],
)
def test_a_broken_torch_is_reported_with_its_fix(break_library, code, found):
    break_library("torch", code)
    first, *rest = checks.probe_all(seconds=2 if "sleep" in code else 60)
    assert (first.name, first.status) == ("torch", "FAILED") and found in first.found and "pytorch.org" in first.fix
    assert {check.found for check in rest} == {"not tried, since torch failed"}


@pytest.mark.parametrize("one", known.KNOWN, ids=lambda one: one.title)
def test_each_known_text_has_one_meaning_and_its_place_in_the_manual(one):
    manual = " ".join((Path(__file__).parents[2] / "docs/errors.md").read_text().split())
    section = re.split("##+ ", manual.partition(f"### {one.title} ")[2])[0]
    assert one.cause in section and one.fix in section
    assert (manual.index(f"### {one.title} ") > manual.index("## Harmless")) == one.harmless
    for text in one.texts:
        assert text in section
        assert known.explain("RuntimeError: \x1b[1m" + text.upper().replace(" ", "\n  ")) == [one]


def test_the_manual_lists_nothing_that_doctor_does_not_know():
    manual = (Path(__file__).parents[2] / "docs/errors.md").read_text()
    assert re.findall("^### (.*)", manual, re.MULTILINE) == [one.title for one in known.KNOWN]


@pytest.mark.parametrize(
    ("action", "title"),
    [
        (lambda: torch.nn.Linear(4, 4)(torch.ones(2, 4).bfloat16()), "A layer got the wrong dtype"),
        (lambda: torch.ones(2, 4) @ torch.ones(4, 2).bfloat16(), "A layer got the wrong dtype"),
        (lambda: torch.ones(1).sum().backward(), "Nothing is trainable"),
        (
            lambda: torch.nn.functional.scaled_dot_product_attention(
                *torch.ones(2, 1, 2, 4), torch.ones(1, 2, 4).half()
            ),
            "Attention got mixed dtypes",
        ),
    ],
)
def test_the_errors_that_torch_really_raises_are_known(action, title):
    with pytest.raises(RuntimeError) as raised:
        action()
    assert [one.title for one in known.explain(str(raised.value))] == [title]


def test_a_log_is_explained_errors_first_and_unknown_text_is_not_guessed_at(command, monkeypatch):
    log = b"\xff Casting fp32 inputs back to torch.bfloat16\nValueError: Attempting to unscale FP16 gradients."
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log)))
    assert re.findall("^(needs a fix|harmless)", command(doctor, explain="-").out, re.M) == ["needs a fix", "harmless"]
    with pytest.raises(InputError, match="none of the errors"):
        command(doctor, explain="KeyError: 'fp16'")
