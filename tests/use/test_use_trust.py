"""Another person's folder runs no code unless the caller allows it, and what is allowed is named first."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from jobs import needs_deepspeed

from fa2_recipes import chat, export, merge, sft
from fa2_recipes import eval as evaluate
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import open_run
from fa2_recipes.parallel import files, zero
from fa2_recipes.stored import records

TOKENIZER = """
from transformers import PreTrainedTokenizerFast

from .helper import MARK


class Theirs(PreTrainedTokenizerFast):
    pass
"""


class Marking:
    """Unpickling it makes a file."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def add_code(folder, mark):
    """Gives the tokenizer in `folder` a class of its own. Importing that makes the file `mark`."""
    (folder / "theirs.py").write_text(TOKENIZER)
    (folder / "helper.py").write_text(f"MARK = open({str(mark)!r}, 'w').close()\n")
    settings = {"auto_map": {"AutoTokenizer": [None, "theirs.Theirs"]}}
    edit(folder / "tokenizer_config.json", lambda config: config.update(settings))


@pytest.fixture
def theirs(run_of, tmp_path):
    """A run with code in its folder, whose record claims that the code is trusted."""
    folder = shutil.copytree(run_of("sft", method="lora"), tmp_path / "theirs")
    add_code(folder, tmp_path / "ran")
    edit(folder / records.RUN, lambda record: record["config"].update(trust_remote_code=True))
    return folder


def test_no_command_takes_trust_from_the_folder(theirs, command, tmp_path):
    out = tmp_path / "out"
    calls = [(chat, {"prompt": "cat"}), (evaluate, {}), (merge, {"output_dir": out})]
    for module, flags in [*calls, (export, {"output_dir": out, "format": "adapter"})]:
        with pytest.raises(InputError, match=r"theirs/theirs.py(.|\n)*--trust_remote_code"):
            command(module, run=theirs, **flags)
    with pytest.raises(InputError, match="--trust_remote_code"):
        open_run(theirs)
    assert not (tmp_path / "ran").exists()


def test_a_config_file_grants_trust_and_each_file_is_named(theirs, command, tmp_path):
    (tmp_path / "mine.yaml").write_text("trust_remote_code: true\n")
    printed = command(chat, run=theirs, config=tmp_path / "mine.yaml", prompt="cat", max_new_tokens=1).err
    assert f"imports {theirs / 'theirs.py'}" in printed and f"imports {theirs / 'helper.py'}" in printed
    assert (tmp_path / "ran").exists()


def test_training_names_the_code_of_its_adapter(theirs, train, capsys):
    train(sft, model=None, adapter=theirs, method="lora", trust_remote_code=True, max_steps=1)
    assert f"imports {theirs / 'helper.py'}" in capsys.readouterr().err


def test_a_run_whose_model_has_no_code_opens_whatever_it_was_trained_with(run_of, tmp_path):
    folder = shutil.copytree(run_of("sft", method="lora"), tmp_path / "run")
    wanted = open_run(folder).score("the cat", "red")
    edit(folder / records.RUN, lambda record: record["config"].update(trust_remote_code=True))
    assert open_run(folder).score("the cat", "red") == wanted


def test_code_that_was_not_trusted_is_not_handed_on_and_a_stored_metric_is_not_run(theirs, command, tmp_path):
    stored = dict(trust_remote_code=False, metric=[f"{theirs}/helper.py:MARK"], reward=[f"{theirs}/helper.py:MARK"])
    edit(theirs / records.RUN, lambda record: record["config"].update(stored))
    command(evaluate, run=theirs, answers=1, max_new_tokens=1)
    command(merge, run=theirs, output_dir=tmp_path / "out")
    assert "auto_map" not in json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_index_of_a_sharded_checkpoint_runs_no_code(tmp_path):
    weight = torch.randn(3, 2)
    dcp.save({f"{files.WEIGHT_PREFIX}head": weight}, checkpoint_id=tmp_path / files.SHARDS, no_dist=True)
    assert torch.equal(files.read_weights(tmp_path)["head"], weight)
    (tmp_path / files.SHARDS / ".metadata").write_bytes(pickle.dumps(Marking(tmp_path / "ran")))
    for read in (files.read_weights, lambda folder: files.load_shards({"weights.head": weight}, folder)):
        with pytest.raises(InputError, match="would call pathlib"):
            read(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_shards_of_deepspeed_run_no_code(tmp_path):
    needs_deepspeed("zero2")
    torch.save({"state": torch.ones(2)}, tmp_path / "plain.pt")
    zero._require_plain_data(tmp_path / "plain.pt")
    torch.save({"state": Marking(tmp_path / "ran")}, tmp_path / "theirs.pt")
    with pytest.raises(InputError, match="might run code"):
        zero._require_plain_data(tmp_path / "theirs.pt")
    assert not (tmp_path / "ran").exists()


def test_a_base_with_its_own_class_is_not_opened_as_the_stock_one(run_of, model_of, command, tmp_path):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    (base / "own.py").write_text("import transformers\n\nclass Own(transformers.LlamaForCausalLM):\n    pass\n")
    edit(base / "config.json", lambda config: config.update(auto_map={"AutoModelForCausalLM": "own.Own"}))
    flags = dict(run=run_of("sft", model=base, method="lora", trust_remote_code=True), output_dir=tmp_path / "out")
    with pytest.raises(InputError, match=r"base/own.py(.|\n)*--trust_remote_code"):
        command(merge, **flags)
    assert f"imports {base / 'own.py'}" in command(merge, trust_remote_code=True, **flags).err
    assert (tmp_path / "out/own.py").read_text() == (base / "own.py").read_text()
