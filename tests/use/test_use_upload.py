"""--push_to_hub, through the real client and against a local stand-in for the Hub."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in_hub
from huggingface_hub import constants

from fa2_recipes import export, merge, sft
from fa2_recipes.config.upload_flags import UploadFlags
from fa2_recipes.errors import GuardError, InputError, Stopped
from fa2_recipes.export import published, upload

TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
ADAPTER = {"README.md", "adapter_config.json", "adapter_model.safetensors", *TOKENIZER}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with stand_in_hub.serving(monkeypatch, tmp_path) as server:
        yield server


def assert_holds(repository, folder, names):
    """The files are those of `folder`, but for the path of the base."""
    held, local = dict(repository["files"]), {name: (folder / name).read_bytes() for name in names}
    if (name := "adapter_config.json") in names:
        assert json.loads(held.pop(name)) == json.loads(local.pop(name)) | {"base_model_name_or_path": None}
    assert held == local


def test_a_recipe_uploads_the_model_and_no_rows(hub, train, rows_of, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.py").write_text("# The user's own file.")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(Path(rows_of("sft")).read_text().replace("the bird sings", "a secret sentence"))
    run = train(sft, data=rows, push_to_hub=True, save_steps=2, metric="exact_match", max_new_tokens=2)

    assert hub.repositories["me/run"]["private"]
    assert_holds(hub.repositories["me/run"], run.folder, ADAPTER)
    assert "a secret sentence" in rows.read_text()
    assert not any(b"secret" in content for content in hub.repositories["me/run"]["files"].values())


def test_a_failed_upload_keeps_the_run_and_the_same_command_tries_again(hub, train, tmp_path):
    hub.refuses_commits = True
    with pytest.raises(GuardError, match="Nothing is lost") as failure:
        train(sft, push_to_hub=True, max_steps=1)
    again = shlex.split(failure.value.fix.partition("run: ")[2])
    assert again[:4] == ["hf", "upload", "me/run", str(tmp_path / "run/.upload")]
    assert {word.removeprefix("--include=") for word in again[4:]} == {"--private", *ADAPTER}

    hub.refuses_commits = False
    with pytest.raises(Stopped, match="already finished"):
        train(sft, push_to_hub=True, max_steps=1)
    assert_holds(hub.repositories["me/run"], tmp_path / "run", ADAPTER)
    assert not (tmp_path / "run/.upload").exists()


def test_a_merged_model_takes_the_place_of_an_exported_adapter(hub, run_of, command, tmp_path):
    flags = dict(run=run_of("sft", method="lora"), push_to_hub=True, hub_model_id="team/router", hub_private_repo=False)
    command(export, format="adapter", output_dir=tmp_path / "adapter", **flags)
    assert not hub.repositories["team/router"]["private"]
    assert_holds(hub.repositories["team/router"], tmp_path / "adapter", {*ADAPTER, "generation_config.json"})

    command(merge, output_dir=tmp_path / "merged", **flags)
    assert_holds(
        hub.repositories["team/router"], tmp_path / "merged", [p.name for p in (tmp_path / "merged").iterdir()]
    )


@pytest.mark.parametrize(
    ("token", "name", "cause"),
    [
        ("", None, "there is none"),
        ("hf_expired", None, "refuses the token"),
        ("hf_read", None, "may only read"),
        ("hf_write", "others/model", "refuses the token for others/model"),
        ("hf_write", "others/public", "belongs to another account"),
        ("hf_write", "public", "exists and is public"),
        ("hf_write", "my model", "cannot name a repository"),
    ],
)
def test_what_would_stop_the_upload_is_refused_before_any_work(
    hub, train, run_of, command, monkeypatch, tmp_path, token, name, cause
):
    hub.repositories |= {f"{owner}/public": {"private": False, "files": {}} for owner in ("me", "others")}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=cause):
        command(merge, run=run_of("sft"), output_dir=tmp_path / "out", push_to_hub=True, hub_model_id=name)
    with pytest.raises(InputError, match=cause):
        train(sft, push_to_hub=True, hub_model_id=name)
    assert not list(tmp_path.iterdir()) and len(hub.repositories) == 2


def test_a_hub_that_is_out_of_reach_is_named(run_of, command, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="Cannot reach the Hub"):
        command(merge, run=run_of("sft"), output_dir=tmp_path / "out", push_to_hub=True)


def holding(**files):
    return {"private": True, "files": {name.replace("__", "."): text.encode() for name, text in files.items()}}


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin", "q4/model.gguf"])
def test_another_models_repository_is_replaced_only_if_it_is_named(hub, train, run_of, command, tmp_path, weights):
    hub.repositories["me/run"] = holding(README__md="theirs", **{weights: "theirs"})
    before = dict(hub.repositories["me/run"]["files"])
    with pytest.raises(InputError, match=f"me/run holds weights that this run did not put there .{weights}"):
        train(sft, push_to_hub=True)
    with pytest.raises(InputError, match="--hub_model_id me/run"):
        command(merge, run=run_of("sft"), output_dir=tmp_path / "run", push_to_hub=True)
    assert hub.repositories["me/run"]["files"] == before and not list(tmp_path.iterdir())


def test_an_upload_leaves_nothing_that_would_be_loaded_with_it_and_says_so(hub, train, capsys):
    stale = ["model.safetensors", "pytorch_model.bin", "config.json", "tokenizer.model", "added_tokens.json"]
    stale += ["special_tokens_map.json", "chat_template.json", "additional_chat_templates/tool_use.jinja"]
    others = ["LICENSE", "handler.py", "model-q4.gguf", "models/old/model.safetensors", "tokenizer_notes.md"]
    hub.repositories["me/run"] = holding(**dict.fromkeys([*stale, *others, "README.md"], "theirs"))
    train(sft, push_to_hub=True, hub_model_id="run", max_steps=1)

    assert hub.repositories["me/run"]["files"].keys() == {*ADAPTER, *others}
    said = capsys.readouterr().err
    assert "replaced README.md" in said and f"removed {', '.join(stale)}" in said


def test_a_run_replaces_its_own_upload_and_no_other(hub, train, tmp_path):
    flags = dict(push_to_hub=True, save_steps=1)
    train(sft, max_steps=1, **flags)
    files = hub.repositories["me/run"]["files"]
    files["README.md"] += b"\nThe licence, added on the Hub."
    train(sft, max_steps=2, **flags)
    assert files["adapter_model.safetensors"] == (tmp_path / "run/adapter_model.safetensors").read_bytes()
    assert files["README.md"].endswith(b"added on the Hub.")

    # After --overwrite, the Hub would hold the only copy of the earlier run.
    with pytest.raises(InputError, match="did not put there"):
        train(sft, max_steps=2, overwrite=True, **flags)
    files["adapter_model.safetensors"] = b"a colleague's"
    with pytest.raises(InputError, match="did not put there"):
        train(sft, max_steps=3, **flags)


def test_a_model_that_is_merged_again_replaces_its_own_upload(hub, run_of, command, tmp_path):
    flags = dict(run=shutil.copytree(run_of("sft"), tmp_path / "run"), output_dir=tmp_path / "out", push_to_hub=True)
    command(merge, **flags)
    shutil.rmtree(tmp_path / "out")
    assert "replaced README.md" in command(merge, **flags).err


def test_equal_weights_need_no_record_of_their_upload(hub, train, tmp_path):
    train(sft, push_to_hub=True, max_steps=1)
    (tmp_path / "run/.uploads.json").unlink()
    with pytest.raises(Stopped, match="already finished"):
        train(sft, push_to_hub=True, max_steps=1)


def test_weights_that_arrive_during_the_work_are_not_replaced(hub, run_of, tmp_path):
    folder = shutil.copytree(run_of("sft"), tmp_path / "run")
    target = upload.prepare(UploadFlags(push_to_hub=True), folder)
    hub.repositories["me/run"] = holding(adapter_model__safetensors="another run's")
    with pytest.raises(GuardError, match="meanwhile got other weights") as failure:
        upload.push(target, folder)
    assert "hf upload OWNER/NAME" in failure.value.fix and len(hub.repositories["me/run"]["files"]) == 1


def test_nothing_that_is_uploaded_holds_a_row_or_a_folder(
    hub, train, command, model_of, rows_of, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    private = Path("Acme Hidden/my hidden files")
    shutil.copytree(model_of("llama"), private / "base")
    broken = {"messages": [{"role": "hidden cell", "content": "a"}, {"role": "assistant", "content": "b"}]}
    (private / "rows.jsonl").write_text(Path(rows_of("sft")).read_text() + json.dumps(broken) + "\n")
    (private / "score.py").write_text("def fine(completions, **_):\n    return [1.0] * len(completions)\n")
    flags = dict(model=private / "base", data=private / "rows.jsonl", skip_bad_rows=True, method="lora", max_steps=1)
    flags |= dict(chat_template=(private / "base/chat_template.jinja").resolve(), push_to_hub=True)
    run = train(sft, metric=f"{private}/score.py:fine", max_new_tokens=1, **flags)
    command(merge, run="run", output_dir="merged", push_to_hub=True)
    command(export, run="run", format="adapter", output_dir="adapter", push_to_hub=True)

    assert "hidden cell" in (run.folder / "report.html").read_text() and len(hub.repositories) == 3
    for repository in hub.repositories.values():
        for content in repository["files"].values():
            assert not re.search(rb"(?i)acme|hidden (cell|files)|" + tmp_path.name.encode(), content)
        assert b"| Source | rows.jsonl |" in repository["files"]["README.md"]


def test_a_base_on_the_hub_stays_named(tmp_path):
    config = {"base_model_name_or_path": "Qwen/Qwen3-4B", "corda_config": {"cache_file": "/home/me/a.pt"}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    uploaded = json.loads(published.files(tmp_path, None)["adapter_config.json"])
    assert uploaded == config | {"corda_config": {"cache_file": None}}


@pytest.mark.parametrize("status", [402, 403])
def test_the_hubs_whole_reason_is_given(hub, run_of, command, tmp_path, status):
    flags = dict(run=run_of("sft", method="lora"), format="adapter", push_to_hub=True)
    hub.faults = {"/repos/create": (status, "No room.\nUpgrade your plan")}
    with pytest.raises(InputError, match=f"No room. Upgrade your plan .HTTP {status}"):
        command(export, output_dir=tmp_path / "one", **flags)
    hub.faults = {"/commit/main": (status, "No room.\nUpgrade your plan")}
    with pytest.raises(GuardError, match=f"No room. Upgrade your plan .HTTP {status}"):
        command(export, output_dir=tmp_path / "two", **flags)


@pytest.mark.slow
def test_the_printed_retry_makes_the_same_commit(hub, train, tmp_path):
    hub.repositories["me/run"] = holding(model__safetensors="old", added_tokens__json="old", LICENSE="stays")
    hub.refuses_commits = True
    with pytest.raises(GuardError, match="Storage limit reached") as failure:
        train(sft, push_to_hub=True, hub_model_id="run", max_steps=1)
    hub.refuses_commits = False
    program, *words = shlex.split(failure.value.fix.partition("run: ")[2])
    subprocess.run([Path(sys.executable).with_name(program), *words], check=True)

    assert hub.repositories["me/run"]["files"].pop("LICENSE") == b"stays"
    assert_holds(hub.repositories["me/run"], tmp_path / "run", ADAPTER)
