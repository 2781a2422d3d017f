"""Fetching a model from a local stand-in for the Hub, which refuses or breaks off."""

import time
from pathlib import Path

import pytest
import stand_in_hub

from fa2_recipes import sft
from fa2_recipes.errors import InputError


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, model_of):
    with stand_in_hub.serving(monkeypatch, tmp_path) as server:
        files = {path.name: path.read_bytes() for path in Path(model_of("llama")).iterdir()}
        server.repositories["team/base"] = {"private": True, "files": files}
        # The client waits between its tries.
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        yield server


@pytest.mark.parametrize("file", ["config.json", "chat_template.jinja", "model.safetensors"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("breaks", "The download of team/base broke off"),
        ((402, "Pay the bill"), r"refuses to give team/base: Pay the bill \(HTTP 402\)"),
        ((403, "Not in this token's scope"), r"refuses to give team/base: Not in this token's scope \(HTTP 403\)"),
    ],
)
def test_a_file_that_does_not_arrive_is_not_taken_for_an_absent_one(hub, train, file, fault, cause):
    hub.faults = {f"/{file}": fault}
    with pytest.raises(InputError, match=cause) as failure:
        train(sft, model="team/base")
    assert "spelling" not in failure.value.fix


def test_a_revoked_token_is_named_and_a_wrong_name_is_not_blamed_on_it(train, monkeypatch):
    with pytest.raises(InputError, match="neither a folder nor a repository"):
        train(sft, model="team/bsae")
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    with pytest.raises(InputError, match=r"refuses the token.*Invalid credentials \(HTTP 401\)"):
        train(sft, model="team/base")


def test_the_same_command_works_once_the_download_does(hub, train):
    hub.faults = {"/model.safetensors": "breaks"}
    with pytest.raises(InputError, match="broke off"):
        train(sft, model="team/base", max_steps=1)
    hub.faults = {}
    assert train(sft, model="team/base", max_steps=1).record["base_identity"] == stand_in_hub.COMMIT


def test_a_mirrors_bare_404_means_that_a_file_is_absent(hub, train):
    hub.faults = {"/model.safetensors.index.json": (404, "Not found")}
    assert train(sft, model="team/base", max_steps=1).record["status"] == "finished"
