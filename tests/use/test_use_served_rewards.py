"""A server that gets a chat as text gives the scores that the run gives."""

import shutil

import pytest
import tiny
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fa2_recipes import merge
from fa2_recipes.data.tokens import scored
from fa2_recipes.errors import GuardError
from fa2_recipes.evaluation import open_run

ANSWERS = ["red cat", "blue dog runs"]


def served(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, use_kernels=False)
    chats = [[{"role": "user", "content": "the bird"}, {"role": "assistant", "content": one}] for one in ANSWERS]
    return [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats]


def test_a_run_of_all_weights_is_served_as_it_is(run_of):
    run = run_of("reward", method="full")
    assert served(run) == pytest.approx(open_run(str(run)).score("the bird", ANSWERS), abs=1e-4)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_merged_model_scores_as_its_run(run_of, command, tmp_path, is_old):
    wanted = open_run(str(run_of("reward"))).score("the bird", ANSWERS)
    run = shutil.copytree(run_of("reward"), tmp_path / "run")
    if is_old:  # Earlier releases saved the model's own template.
        (run / "chat_template.jinja").write_text(tiny.CHATML)
        assert open_run(str(run)).score("the bird", ANSWERS) == wanted
    command(merge, run=run, output_dir=tmp_path / "merged")
    assert served(tmp_path / "merged") == pytest.approx(wanted, abs=1e-4)


def test_the_check_reads_what_a_server_reads(run_of, command, tmp_path, monkeypatch):
    run = run_of("reward")
    monkeypatch.setattr(scored, "tokenizer_for_servers", lambda tokenizer: tokenizer)
    with pytest.raises(GuardError, match="not the run's model"):
        command(merge, run=run, output_dir=tmp_path / "merged")
