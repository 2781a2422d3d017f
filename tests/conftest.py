import functools
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tiny")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_CACHE": CACHE.name}
if not torch.cuda.is_available():
    os.environ |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model of some family, made once."""
    import tiny

    return functools.cache(
        lambda family, **changes: tiny.save_model(tmp_path_factory.mktemp(family), family, **changes)
    )


@pytest.fixture(scope="session")
def rows_of(tmp_path_factory):
    import tiny

    folder = tmp_path_factory.mktemp("rows")
    return functools.cache(lambda task, count=24: tiny.save_rows(folder / f"{task}-{count}.jsonl", task, count))


@pytest.fixture
def flags_for(model_of, rows_of, tmp_path):
    """Flags for a short fp32 run of a recipe module on a tiny Llama."""

    def flags(recipe, name="run", **changes):
        task = next((name for name in ("sft", "kto") if name in recipe.__name__), "dpo")
        usual = dict(model=model_of("llama"), data=rows_of(task), precision="fp32", batch_size=6, max_steps=3)
        return usual | dict(output_dir=tmp_path / name, learning_rate=1e-3, eval_fraction=0.2) | changes

    return flags


@pytest.fixture
def train(flags_for):
    import tiny

    return lambda recipe, name="run", **changes: tiny.run(recipe, **flags_for(recipe, name, **changes))
