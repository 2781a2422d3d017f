"""What each command says about a run folder that is missing, unfinished or damaged."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from fa2_recipes import chat, cli, merge, report
from fa2_recipes import eval as evaluate


def edit(name, **changes):
    return lambda run: (run / name).write_text(json.dumps(json.loads((run / name).read_text()) | changes))


def cut(name):
    return lambda run: (run / name).write_bytes((run / name).read_bytes()[:-40])


def remove(name):
    return lambda run: (run / name).unlink()


def drop_a_weight(run):
    weights = load_file(run / "adapter_model.safetensors")
    save_file({name: weight.clone() for name, weight in list(weights.items())[1:]}, run / "adapter_model.safetensors")


UNREADABLE = {
    "There is no folder": shutil.rmtree,
    "holds no run.json": remove("run.json"),
    "run.json is damaged": cut("run.json"),
    "from a later release": edit("run.json", format_version=99),
}
UNUSABLE = {
    "is still running, or was killed": edit("run.json", status="running"),
    "was interrupted": edit("run.json", status="interrupted"),
    "failed, so it has no trained model": edit("run.json", status="failed"),
    "lacks the recipe": edit("run.json", results={}),
    "which is gone": edit("run.json", base_model="/no/such/model", config={"method": "qlora"}),
    "has lost its adapter_model.safetensors": remove("adapter_model.safetensors"),
    "has lost its chat_template.jinja": remove("chat_template.jinja"),
    "adapter_model.safetensors is damaged": cut("adapter_model.safetensors"),
    "adapter_config.json is damaged": cut("adapter_config.json"),
    "tokenizer.json is damaged": cut("tokenizer.json"),
    "does not fit": edit("adapter_config.json", r=4),
    "only one of the two has": drop_a_weight,
}


@pytest.mark.parametrize("message", UNREADABLE | UNUSABLE)
def test_each_command_names_the_fault_and_leaves_nothing(run_of, tmp_path, capsys, message):
    run = shutil.copytree(run_of("sft"), tmp_path / "run")
    (UNREADABLE | UNUSABLE)[message](run)
    commands = {chat: ["--prompt", "cat"], evaluate: [], merge: ["--output_dir", str(tmp_path / "out")]}
    for module, flags in (commands | ({report: []} if message in UNREADABLE else {})).items():
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.run(module.main, module.Config, ["--run", str(run), *flags])
        said = capsys.readouterr().err
        assert ended.value.code == 2 and message in said and "Fix: " in said, module.__name__
    assert {path.name for path in tmp_path.iterdir()} <= {"run"}


def test_reports_and_refusals_need_no_torch(run_of, tmp_path):
    script = (
        "import sys; from fa2_recipes import chat, doctor, eval, merge, report\n"
        "from fa2_recipes.trained.saved import OpenFlags, SavedModel\n"
        "SavedModel(OpenFlags(run=sys.argv[1]))\n"
        "report.main(report.Config(run=(sys.argv[1],), output=sys.argv[2]))\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, run_of("sft"), tmp_path / "page.html"], check=True)
    assert "<svg" in (tmp_path / "page.html").read_text()
