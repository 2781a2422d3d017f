import functools

import pytest
import scripting

from fa2_recipes.rollouts import worker


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """The folder of a tiny model with one of TRL's templates."""
    return functools.cache(lambda *kind: scripting.save_model(tmp_path_factory.mktemp("model"), *kind))


@pytest.fixture(scope="session")
def table_with(model_with):
    return functools.cache(lambda *kind, **settings: scripting.Table(model_with(*kind), **settings))


@pytest.fixture
def play(table_with, monkeypatch):
    yield functools.partial(table_with("qwen2_5").play, monkeypatch)
    worker.close()
