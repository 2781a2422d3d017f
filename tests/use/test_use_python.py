"""`open_run`, and the methods that released programs rely on."""

import pytest
import torch

from fa2_recipes import chat
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import open_run
from fa2_recipes.stored import records

CHAT = [{"role": "user", "content": "the a over near dog"}]


def test_a_run_generates_and_scores(routed, command):
    tuned, text = open_run(routed), CHAT[0]["content"]
    answer = tuned.generate(text)
    assert answer == "blue" == command(chat, run=routed, prompt=text).out.strip()
    assert tuned.generate(CHAT) == answer and tuned.generate([text, CHAT]) == [answer] * 2 and tuned.generate([]) == []
    assert tuned.generate(text, base=True, max_new_tokens=3) != answer
    right, wrong = tuned.score(text, ["blue", "red"])
    assert 0 > right > wrong and tuned.score(CHAT, "blue") == pytest.approx(right, abs=1e-4)

    def blue(completions):
        return [one == "blue" for one in completions]

    rows = [{"ticket": text, "colour": "red"}]
    result = tuned.evaluate(
        rows, metric=[blue, "contains"], columns=dict(prompt="ticket", answer="colour"), max_new_tokens=3
    )
    figures = result["models"]["tuned"]
    assert (figures["blue"]["value"], figures["contains"]["value"]) == (1, 0)
    assert figures["loss"]["value"] == pytest.approx(-wrong / 2, abs=1e-4)
    recorded = records.read_run(routed)["results"]["eval_after"]["eval_loss"]
    assert tuned.evaluate()["models"]["tuned"]["loss"]["value"] == pytest.approx(recorded, abs=1e-4)
    with pytest.raises(InputError, match="512 positions"):
        tuned.generate("cat " * 600)


def test_a_reward_model_scores_and_writes_nothing(run_of):
    model = open_run(run_of("reward"))
    chosen, rejected = model.score("the cat", ["red dog", "blue dog"])
    pair = [{"prompt": "the cat", "chosen": "red dog", "rejected": "blue dog"}]
    assert model.evaluate(pair)["models"]["tuned"]["margin"]["value"] == pytest.approx(chosen - rejected, abs=1e-5)
    with pytest.raises(InputError, match="writes no text"):
        model.generate("the cat")


def test_opening_a_run_leaves_the_callers_seed_alone(routed):
    before = torch.manual_seed(1234).get_state()
    open_run(routed).generate("the bird", max_new_tokens=2, base=True)
    assert torch.get_rng_state().equal(before)
