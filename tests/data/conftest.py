from pathlib import Path

import pytest
from data_helpers import jsonl, make_model

from fa2_recipes import data
from fa2_recipes.config import DataConfig
from fa2_recipes.errors import InputError


@pytest.fixture(scope="session")
def chatml_folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("chatml"))


@pytest.fixture(autouse=True)
def own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / ".cache"))


@pytest.fixture
def prepare(chatml_folder):
    """Writes rows, text or bytes to the file `name`, and prepares it. Without content, `name` is there already."""

    def run(content=None, name="rows.jsonl", task="sft", **flags):
        if content is not None:
            content = jsonl(content) if isinstance(content, list) else content
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return data.prepare(DataConfig(**{"model": chatml_folder, "data": (name,)} | flags), task)

    return run


@pytest.fixture
def refusal(prepare):
    """The message with which `prepare` refuses."""

    def run(*arguments, **flags):
        with pytest.raises(InputError) as caught:
            prepare(*arguments, **flags)
        assert caught.value.fix
        return str(caught.value)

    return run
