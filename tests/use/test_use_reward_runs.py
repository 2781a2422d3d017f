"""A finished reward run scores answers, for --metric and --reward. A held-out reward has its interval."""

import json
import random

import pytest
import torch

from fa2_recipes import data, grpo
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import intervals, metrics, open_run
from fa2_recipes.evaluation.metrics.metric import Attempt

ASKED = [{"role": "system", "content": "the bird sings"}, {"role": "user", "content": "the cat"}]


def attempt(reply):
    return Attempt(data.Question("line 1", ASKED, None, {"content": ""}, {}, [], []), "", reply)


def test_the_scores_are_the_reward_runs_own_and_no_seed_changes(run_of):
    replies = ["red cat", "blue dog and a bird", "", " \n", "<|im_start|>user"]
    wanted = open_run(run_of("reward")).score(ASKED, replies)
    random.seed(7), torch.manual_seed(7)
    before = random.getstate(), torch.get_rng_state().tolist()
    (metric,) = metrics.load_rewards([str(run_of("reward"))])
    assert metric.score([*map(attempt, replies)]) == pytest.approx(wanted) and len(set(wanted)) > 3
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    with pytest.raises(InputError, match=r"line 1 has .* tokens with its answer"):
        metric.score([attempt("cat " * 5000)])


def test_another_kind_of_folder_is_refused(run_of, tmp_path):
    refusals = {run_of("sft"): "trained by sft", tmp_path: "holds no run.json", tmp_path / "gone": "no folder"}
    for folder, message in refusals.items():
        with pytest.raises(InputError, match=message):
            metrics.load_rewards([str(folder)])


def test_grpo_learns_from_a_reward_run_and_reports_the_interval(run_of, train, evaluated, tmp_path):
    judge = run_of("reward")
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": "the cat " * n}) for n in range(1, 13)))
    flags = dict(data=tmp_path / "prompts.jsonl", eval_fraction=0.34, method="lora", max_steps=2, max_new_tokens=2)
    flags |= dict(num_generations=3, max_completion_length=2, load_best_model_at_end=True)
    run = train(grpo, reward=judge, metric=judge, **flags)
    results = run.record["results"]
    assert results["rewards"] == ["run_score"] and results["best"]["metric"] == "run_score"
    assert min(run.series("grad_norm")) > 0 and results["reward_checksums"]["run_score"][str(judge)]

    group = json.loads((run.folder / "sampled_answers.jsonl").read_text().splitlines()[0])
    wanted = open_run(judge).score(group["question"], [answer["text"] for answer in group["answers"]])
    assert [answer["reward"] for answer in group["answers"]] == pytest.approx(wanted, abs=1e-4)

    value, low, high = (results["eval_after"][f"eval_reward{end}"] for end in ("", "_low", "_high"))
    assert low < value < high and value == pytest.approx((low + high) / 2, abs=1e-5)
    assert f"{value:.4g} ({low:.4g} to {high:.4g})" in (run.folder / "report.html").read_text()
    result = evaluated(run.folder, metric=judge, max_new_tokens=2)
    scores = [row["tuned"]["scores"]["run_score"] for row in result["answers"]]
    assert result["models"]["tuned"]["run_score"] == intervals.mean(scores) | {"rows": 4}
