"""--push_to_hub, through the real client and against a local stand-in for the Hub."""

import shlex
import threading
from pathlib import Path

import pytest
import stand_in_hub
from huggingface_hub import constants

from fa2_recipes import export, merge, sft
from fa2_recipes.errors import GuardError, InputError, Stopped

TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
ADAPTER = {"README.md", "adapter_config.json", "adapter_model.safetensors", *TOKENIZER}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Every test here talks to this server alone, with a token that only it knows."""
    with stand_in_hub.Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = dict(ENDPOINT=server.url, HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False)
        for name, value in (settings | {"HF_TOKEN_PATH": str(tmp_path / "no-token")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_write")
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        yield server
        server.shutdown()


def assert_holds(repository, folder, names):
    assert repository["files"] == {name: (folder / name).read_bytes() for name in names}


def test_a_recipe_uploads_the_model_and_no_rows(hub, train, rows_of, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.py").write_text("# The user's own file.")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(Path(rows_of("sft")).read_text().replace("the bird sings", "a secret sentence"))
    run = train(sft, data=rows, push_to_hub=True, save_steps=2, metric="exact_match", max_new_tokens=2)

    assert hub.repositories["me/run"]["private"]
    assert_holds(hub.repositories["me/run"], run.folder, ADAPTER)
    assert not any(b"secret" in content for content in hub.repositories["me/run"]["files"].values())


def test_a_failed_upload_keeps_the_run_and_the_same_command_tries_again(hub, train, tmp_path):
    hub.refuses_commits = True
    with pytest.raises(GuardError, match="Nothing is lost") as failure:
        train(sft, push_to_hub=True, max_steps=1)
    again = shlex.split(failure.value.fix.partition("run: ")[2])
    assert again[:4] == ["hf", "upload", "me/run", str(tmp_path / "run")]
    assert {word.removeprefix("--include=") for word in again[4:]} == ADAPTER

    hub.refuses_commits = False
    with pytest.raises(Stopped, match="already finished"):
        train(sft, push_to_hub=True, max_steps=1)
    assert_holds(hub.repositories["me/run"], tmp_path / "run", ADAPTER)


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
