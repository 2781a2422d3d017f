"""`eval` with sampled answers, and with several runs."""

import itertools
import json
import math
import re
from statistics import fmean
from types import SimpleNamespace

import pytest

from fa2_recipes import cli, kto
from fa2_recipes import eval as evaluate
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import intervals, metrics, result_tables, votes
from fa2_recipes.evaluation.metrics.metric import Attempt

SCORED = {"metric": "exact_match", "max_new_tokens": 3, "answers": None}


@pytest.mark.parametrize("scores", [[1, 0, 0, 1, 0, 0, 0], [0.5, -2, 3, 3, 0, 1, 0.25]])
def test_pass_at_k_is_the_mean_over_all_subsets(scores):
    for k in range(1, 8):
        assert votes.pass_at(k, scores) == pytest.approx(fmean(map(max, itertools.combinations(scores, k))))


@pytest.mark.parametrize(
    ("name", "reference", "replies", "wanted"),
    [
        ("number", "18", ["18", "So 18.0", "7", "#### 18", "7"], 1),
        ("number", "18", ["18", "It is 7.", "\\boxed{7}"], 0),
        ("number", "18", ["18", "no idea", "no idea", ""], 1),
        ("number", "18", ["18", "7", "9", "7.0", "18.0"], 0.5),
        ("number", "18", ["none", ""], 0),
        ("choice", "B", ["B", "copper", "A", "The answer is (B)", "A"], 1),
        ("choice", "B", ["B", "oak", "A."], 0),
        ("exact_match", "red", ["red", "red ", "blue"], 1),
    ],
)
def test_the_majority_is_of_results_and_not_of_spellings(name, reference, replies, wanted):
    question = SimpleNamespace(messages=[{"role": "user", "content": "A metal?\nA. oak\nB. copper"}])
    (metric,), attempts = metrics.load([name]), [Attempt(question, reference, reply) for reply in replies]
    assert votes.summed_up(metric, attempts, metric.score(attempts))[f"{name}_majority"] == wanted


def test_sampled_answers_give_the_mean_pass_at_k_and_the_vote(evaluated, command, routed):
    flags = SCORED | {"temperature": 1.3, "num_generations": 5}
    before = (routed / "held_out_scores.json").read_bytes()
    result = evaluated(routed, **flags)
    rows = [[one["reply"].strip() == row["reference"] for one in row["tuned"]["samples"]] for row in result["answers"]]
    found = {name: result["models"]["tuned"][name]["value"] for name in result["metrics"]}
    assert found.pop("exact_match_majority") > found["exact_match"]
    assert found == pytest.approx(
        {"exact_match": fmean(map(fmean, rows))}
        | {
            f"exact_match_pass@{k}": fmean(1 - math.comb(5 - sum(one), k) / math.comb(5, k) for one in rows)
            for k in (2, 4, 5)
        }
    )
    assert 0 < found["exact_match"] < found["exact_match_pass@5"]
    assert result["models"]["tuned"]["exact_match"]["rows"] == len(rows) == 20
    assert result["differences"]["base"]["exact_match_pass@2"]["low"] > 0
    assert evaluated(routed, **flags) == result != evaluated(routed, **flags, seed=1) | {"sampling": result["sampling"]}
    shown = command(evaluate, run=routed, **flags).out
    assert "5 answers at temperature 1.3" in shown and "Scores of 100 answers" in shown
    assert (routed / "held_out_scores.json").read_bytes() == before


@pytest.fixture(scope="module")
def other(run_of, tickets):
    """Trained a little on `tickets`, of which it held out other rows than `routed`."""
    return run_of("sft", data=tickets, seed=1, eval_fraction=0.5)


@pytest.mark.parametrize("with_data", [False, True])
def test_runs_are_compared_on_the_rows_that_none_trained_on(evaluated, capsys, routed, other, tickets, with_data):
    alone = [{row["where"]: row["tuned"] for row in evaluated(run, **SCORED)["answers"]} for run in (other, routed)]
    both = alone[0].keys() & alone[1].keys()
    flags = SCORED | {"data": tickets if with_data else None}
    result, (first, second) = evaluated([other, routed], **flags), map(str, (other, routed))
    assert {row["where"] for row in result["answers"]} == both and 2 < len(both) < len(alone[1])
    assert result["data"]["left_out"] == (80 if with_data else len(alone[0] | alone[1])) - len(both)
    scores = [[own[where]["scores"]["exact_match"] for where in both] for own in alone]
    assert result["differences"][second][first]["exact_match"] == pytest.approx(intervals.difference(*scores))
    assert result["differences"][first][second]["loss"]["low"] > 0
    renamed = json.dumps(result).replace(first, "weak").replace(second, "strong")
    result_tables.show_runs(json.loads(renamed))
    assert re.search(r"strong - weak +loss +-\d.* strong *\n", capsys.readouterr().out)


def test_the_loss_of_each_of_several_runs_is_its_own(evaluated, routed, other, rows_of):
    result = evaluated([other, routed], data=rows_of("sft"))
    for run in (other, routed):
        wanted = evaluated(run, data=rows_of("sft"))["models"]["tuned"]["loss"]["value"]
        assert result["models"][str(run)]["loss"]["value"] == pytest.approx(wanted, rel=1e-5)


def test_runs_of_different_recipes_are_compared_by_their_answers(evaluated, routed, run_of, tickets):
    runs = [routed, run_of("dpo")]
    result = evaluated(runs, data=tickets, **SCORED, num_generations=2)
    assert result["data"]["rows"] == 20 and list(result["models"][str(runs[1])]) == result["metrics"]
    with pytest.raises(InputError, match="no loss in common"):
        evaluated(runs, data=tickets)
    with pytest.raises(InputError, match="did not hold out the same rows"):
        evaluated(runs, **SCORED)


def test_runs_on_pairs_are_compared_by_their_accuracy(evaluated, run_of):
    runs = [run_of("dpo"), run_of("dpo", beta=0.5)]
    result = evaluated(runs)
    for run in runs:
        wanted = evaluated(run)["models"]["tuned"]["accuracy"]
        assert result["models"][str(run)]["accuracy"] == wanted | {"rows": 6}


def test_ktos_accuracy_is_the_share_of_pairs_that_are_ranked_right():
    from fa2_recipes.evaluation.figures.separation import Separation

    rewards, labels = [3, 1, 2, 2, 0, 1.5, -1], [True, True, True, False, False, False, False]
    rows = [{"prompt_ids": [3], "completion_ids": [4], "label": label} for label in labels]
    scorer = Separation(rows, {"beta": kto.Config.beta}, None)
    scorer.scores = {"tuned": rewards, "base": [0] * 7}
    assert scorer.against("tuned", "base")["accuracy"]["value"] == pytest.approx((4 + 2 + 3.5) / 12)


@pytest.mark.parametrize("words", ["a --num_generations 4", "a b --temperature 1", "a b --answers 3", "a a", ""])
def test_flags_that_could_not_take_effect_are_refused(words):
    with pytest.raises(InputError, match=r"Add --metric|twice|is empty"):
        cli.parse(evaluate.Config, ["--run", *words.split()])
