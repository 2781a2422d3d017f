"""`generate`: a row that is too large for the memory or for a reward model keeps its place, and the rest go on."""

import pytest
import torch
from generate_helpers import PETS, function, jsonl, rows_in

from fa2_recipes import generate
from fa2_recipes.errors import InputError
from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation.engine import Engine

LONG = {"id": 9, "prompt": "a cat " * 60}


@pytest.fixture
def answered(command, routed, tmp_path):
    def run(rows, output, **flags):
        source = jsonl(tmp_path / "in.jsonl", rows)
        said = command(generate, run=routed, data=source, output=tmp_path / output, **flags).err
        return rows_in(tmp_path / output), " ".join(said.split())

    return run


def limit_memory(monkeypatch, tokens):
    """As on a GPU that holds no text of more than so many tokens."""

    def limit(owner, name, lengths):
        real = getattr(owner, name)

        def limited(self, given, *args, **options):
            if max(lengths(given), default=0) > tokens:
                raise torch.OutOfMemoryError
            return real(self, given, *args, **options)

        monkeypatch.setattr(owner, name, limited)

    limit(Engine, "generate", lambda requests: (len(one.ids) for one in requests))
    limit(Forward, "log_probs", lambda rows: (row.length for row in rows))


@pytest.mark.parametrize("flags", [{"max_new_tokens": 4}, {"choices": ["red", "blue", "green"]}])
def test_rows_that_exhaust_the_memory_keep_their_places(answered, monkeypatch, flags):
    rows = [LONG, *PETS[:2], LONG | {"id": 8}, PETS[2]]
    limit_memory(monkeypatch, 100)
    found, said = answered(rows, "out.jsonl", **flags)
    assert [row["id"] for row in found] == [9, 0, 1, 8, 2]
    assert [row["answer"] for row in found] == [None, "red", "blue", None, "green"]
    assert "line 4" in found[3]["error"] and "do not fit in the GPU's memory" in found[3]["error"]
    assert "2 of 5 rows cannot be answered" in said


def test_no_row_is_blamed_when_the_memory_is_gone(answered, monkeypatch):
    limit_memory(monkeypatch, 0)
    with pytest.raises(InputError, match="ran out of the GPU's memory"):
        answered(PETS[:2], "out.jsonl", max_new_tokens=4)
    monkeypatch.undo()
    assert [row["answer"] for row in answered(PETS[:2], "out.jsonl", max_new_tokens=4)[0]] == ["red", "blue"]


def test_an_answer_that_a_reward_model_cannot_read_stays_without_a_score(answered, run_of, model_of, tmp_path):
    judge = run_of("reward", model=model_of("llama", max_position_embeddings=128))
    rows = [{"id": 9, "prompt": "a cat " * 80}, *PETS[:2]]
    flags = {"reward": [judge, function(tmp_path, "list(map(len, replies))")], "max_new_tokens": 4}
    found, said = answered(rows, "all.jsonl", **flags)
    assert found[0]["answer"] and found[0]["reward"] is None and "reads 128" in found[0]["error"]
    assert [(row["reward_score"], row["error"]) for row in found[1:]] == [(3, ""), (4, "")]
    assert "1 of 3 answers cannot be scored" in said
    assert [row["id"] for row in answered(rows, "best.jsonl", keep="best", **flags)[0]] == [0, 1]
