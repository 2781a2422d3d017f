"""Each answer is scored for what it said, on its own copy of its row."""

import runpy

import numpy as np
import pytest
from episode_tools import Ledger, add
from scripting import END, call, question

from fa2_recipes.batching.sequences import Media, Row, TokenSequence
from fa2_recipes.evaluation import grading, metrics
from fa2_recipes.evaluation.metrics.metric import Attempt
from fa2_recipes.objectives.rounds import SampledRound
from fa2_recipes.rollouts import worker

OWN = """
class Deck:
    def reset(self, cards):
        return f" {cards.pop()}"

def drawn(cards, prompts):
    return [one.pop() + len(prompt.pop()) for one, prompt in zip(cards, prompts)]
"""


@pytest.fixture(params=["file", "object"])
def own(request, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    scope = runpy.run_path(str(tmp_path / "own.py"))
    yield scope.get if request.param == "object" else f"{tmp_path}/own.py:{{}}".format
    worker.close()


def test_an_environment_may_change_its_row(play, own):
    row = question(cards=[1, 2, 3])
    episodes = play([[END]] * 3, environment=own("Deck"), rows=[row] * 3)
    assert [one.observation for one in episodes] == [" 3"] * 3 and row.columns == {"cards": [1, 2, 3]}


def test_a_reward_may_change_its_columns_and_prompts(own):
    row = question(cards=[1, 2, 3])
    row.is_chat = True
    (reward,) = metrics.load_rewards([own("drawn")], False)
    assert reward.score([Attempt(row, "", "")] * 3) == [5] * 3 and row.columns == {"cards": [1, 2, 3]}


def test_a_call_at_which_a_limit_ends_the_episode_is_no_answer(play, table_with):
    def scores(reference, names, turn, **given):
        row = question()
        row.reference["content"] = reference
        attempts = grading.attempts(table_with("qwen2_5").tokenizer, [row], play([[turn + END]], **given))
        return [one.score(attempts)[0] for one in metrics.load_rewards(names, False)]

    asks, limited = call("add", a=2, b=12), dict(tools=[add], max_turns=1)
    assert scores("12", ["number", "contains"], asks, **limited) == [0, 0]
    assert scores("12", ["number"], asks, tools=[add], tokens=len(asks) - 20) == [0]
    assert scores("12", ["number"], "It is 12.", **limited) == [1]
    assert scores(asks, ["tool_call"], asks, **limited) == [1]
    assert scores("In words.", ["tool_call"], asks, **limited) == [0]
    # Here the environment takes the call as the answer.
    assert scores("12", ["number"], call("increase", step=12), environment=Ledger) == [1]


def test_a_resumed_round_has_its_images_behind_the_tools(tmp_path):
    def row(start):
        return Row([TokenSequence.of(np.arange(20), [1], [Media(start, 4, "digest", "image")])], group=0)

    SampledRound([[row(9)]], {}).save(tmp_path)
    (resumed,) = SampledRound.load(tmp_path).with_media([row(2)]).rows
    assert [(one.start, one.length, one.content) for one in resumed.sequences[0].media] == [(9, 4, "image")]
