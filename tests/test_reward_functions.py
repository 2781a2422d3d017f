"""A user's function gets what TRL would give it, and a run shows what its rewards did."""

import asyncio
import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import trl
from datasets import Dataset
from trl import rewards as trl_rewards

from fa2_recipes import data, grpo
from fa2_recipes import eval as evaluate
from fa2_recipes.errors import GuardError, InputError, Stopped
from fa2_recipes.evaluation import grading, kept, metrics
from fa2_recipes.evaluation.metrics import functions
from fa2_recipes.generation.answering import Answer
from fa2_recipes.objectives import rollouts
from fa2_recipes.terminal import meter

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the cat"}]
THOUGHT, CUT = "<think>\nred?\n</think>\n\nblue", "<think>\nred, or"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    return tokenizer


@pytest.fixture
def attempts(tokenizer):
    """A whole answer with reasoning, and one that was cut off."""

    def make(is_chat=True, **columns):
        question = data.Question("rows line 1", ASKED, None, {"content": "blue"}, columns, [], [], is_chat=is_chat)
        stop = data.stop_token_ids(tokenizer)[0]
        written = [[*tokenizer.encode(THOUGHT, add_special_tokens=False), stop]]
        written += [tokenizer.encode(CUT, add_special_tokens=False)]
        return grading.attempts(tokenizer, [question] * 2, [Answer.of(tokenizer, ids, [stop]) for ids in written])

    return make


def given(attempts):
    calls = []
    metrics.load([lambda **keywords: calls.append(keywords) or [0, 0]])[0].score(attempts)
    (keywords,) = calls
    return keywords


def test_chat_rows_give_messages_and_text_rows_give_text(attempts, tokenizer):
    chat, text = given(attempts()), given(attempts(is_chat=False))
    assert chat["completions"] == [[{"role": "assistant", "content": one}] for one in (THOUGHT, CUT)]
    assert (chat["prompts"], text["prompts"], text["completions"]) == ([ASKED] * 2, ["the cat"] * 2, [THOUGHT, CUT])
    assert chat["replies"] == text["replies"] == ["blue", ""]
    assert tokenizer.batch_decode(chat["completion_ids"]) == [f"{THOUGHT}<|im_end|>", CUT]


@pytest.mark.parametrize(("prompt", "is_chat"), [(ASKED, True), ("the cat", False)])
def test_the_cells_of_a_row_that_an_earlier_release_kept_tell_whether_it_is_a_chat(attempts, tmp_path, prompt, is_chat):
    fields = vars(attempts(prompt=prompt)[0].question)
    earlier = SimpleNamespace(**{name: fields[name] for name in fields.keys() - {"accepted", "unused", "is_chat"}})
    kept.write(tmp_path, Dataset.from_list([{"line": 1}]), [earlier])
    assert kept.read(tmp_path)[1][0].is_chat is is_chat


def test_trls_own_functions_score_as_in_trl(attempts):
    tried = attempts()
    length = len(tried[0].ids)
    own = [trl_rewards.think_format_reward, trl_rewards.get_soft_overlong_punishment(length, 2)]
    assert [metric.score(tried) for metric in metrics.load(own)] == [[1, 0], [-1, 0]]


def test_a_function_for_the_other_kind_of_rows_is_told_which_it_gets(attempts):
    with pytest.raises(InputError, match=r"(?s)string indices.*prompts are text, and so are its completions"):
        metrics.load([trl_rewards.think_format_reward])[0].score(attempts(is_chat=False))


def test_no_column_is_lost_to_a_keyword(attempts, capsys):
    found = given(attempts(references=["a book"], completions=3, log_metric="no"))
    assert found["references"] == [["a book"]] * 2 and found["completions"][0][0]["content"] == THOUGHT
    assert (found["completions_column"], found["log_metric_column"]) == ([3, 3], ["no", "no"])
    said = capsys.readouterr().err
    assert "'completions' as completions_column" in said and "'references' as references" in said


MEETING = """
import asyncio
here, there = asyncio.Event(), asyncio.Event()

async def meet(mine, other):
    mine.set()
    await asyncio.wait_for(other.wait(), 5)
    other.clear()
    import late_neighbour
    return [late_neighbour.SCORE, id(asyncio.get_running_loop())]

async def one():
    return await meet(here, there)

async def two():
    return await meet(there, here)
"""


def test_async_functions_run_side_by_side_on_one_loop_beside_their_neighbours(attempts, tmp_path):
    (tmp_path / "meeting.py").write_text(MEETING)
    (tmp_path / "late_neighbour.py").write_text("SCORE = 4")
    loaded = metrics.load([f"{tmp_path}/meeting.py:{name}" for name in ("one", "two")])
    scores = [tuple(one.scores) for _ in range(2) for one in functions.score_all(loaded, attempts())]
    assert len(set(scores)) == 1 and scores[0][0] == 4


def test_a_task_that_exits_does_not_stop_the_loop(attempts):
    async def leave():
        raise SystemExit(1)

    async def spawn():
        return await asyncio.create_task(leave())

    with pytest.raises(InputError, match="SystemExit"):
        metrics.load([spawn])[0].score(attempts())


def test_a_function_may_use_alarms_and_spawned_processes(attempts, tmp_path, capfd):
    (tmp_path / "spawning.py").write_text(
        "import multiprocessing, signal\n"
        "def half(n): return n / 2\n"
        "def score():\n"
        "    print('noise', signal.signal(signal.SIGALRM, print))\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.map(half, [1, 3])\n"
    )
    functions.worker.close()  # The next one writes to the files that this test captures.
    assert metrics.load([f"{tmp_path}/spawning.py:score"])[0].score(attempts()) == [0.5, 1.5]
    functions.worker.close()
    out, err = capfd.readouterr()
    assert "noise" in err and not out


@pytest.fixture
def train_with(train, tmp_path):
    """Trains on a reward with this body."""
    rows = ({"prompt": [{"role": "user", "content": word}]} for word in tiny.WORDS[:6])
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(*lines, **changes):
        head = "def own(completions, completion_ids, trainer_state, log_metric, log_extra, **_):"
        (tmp_path / "own.py").write_text("\n    ".join([head, *lines]))
        flags = dict(data=tmp_path / "prompts.jsonl", reward=f"{tmp_path}/own.py:own", method="lora", fast=False)
        flags |= dict(num_generations=3, max_completion_length=2, max_steps=2, eval_fraction=0)
        return train(grpo, **flags | changes)

    return run


VARIED = "return [ids[0] % 5 for ids in completion_ids]"


def test_a_run_shows_its_plan_its_steps_and_its_samples(train_with, capsys, monkeypatch):
    monkeypatch.setattr(meter, "SECONDS_BETWEEN_LINES", 0.002)
    run = train_with(
        "log_metric('seen', trainer_state.global_step), log_metric('seen', trainer_state.max_steps)",
        "log_metric('loss', 77)",
        "log_extra('role', [one[0]['role'] for one in completions])",
        VARIED,
        reward_weights=2,
        log_completions=True,
    )
    assert run.series("seen") == [1, 1.5] and run.series("logged/loss") == [77, 77] and 77 not in run.series("loss")
    said = capsys.readouterr().err
    assert "2, each of 2 prompts with a group of 3 answers of up to 2 tokens; learning rate 0.001" in said
    for step, mean in enumerate(run.series("rewards/own/mean"), 1):
        assert f"{step}/2: reward {2 * mean:.4f} (own {mean:.4g}), mean length 2 tokens, 100% cut off" in said
    for words in ("own (weight 2)", "% of 6 answers", "Step 2, ", "advantage", "too few", "eval --run", "report.html"):
        assert words in said
    answers = json.loads((run.folder / "sampled_answers.jsonl").read_text().splitlines()[0])["answers"]
    best = max(answers, key=lambda one: one["reward"])
    assert (best["tokens"], best["rewards"], best["extra"]) == (2, {"own": best["reward"] / 2}, {"role": "assistant"})
    assert best["advantage"] > 0 and sum(one["advantage"] for one in answers) == pytest.approx(0, abs=1e-9)


def test_a_signal_ends_the_sampling_and_an_edited_reward_is_marked(train_with, monkeypatch, capfd, tmp_path):
    real, answered = rollouts.generate, []

    def generate(*args, **kwargs):
        if answered:
            os.kill(os.getpid(), signal.SIGINT)
            assert "got SIGINT" in capfd.readouterr().err
        answered.append(real(*args, **kwargs))
        return answered[-1]

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="stopped after step 1"):
        patch.setattr(rollouts, "generate", generate)
        train_with(VARIED)
    assert len(answered) == 1

    run = train_with(VARIED.replace("5", "7"))
    assert "own.py was edited since step 1" in capfd.readouterr().err
    assert "The reward was edited at step 2" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("body", "changes", "cause"),
    [
        (VARIED, dict(mask_truncated_completions=True), "was cut off"),
        ("return [None] * len(completions)", dict(eval_fraction=0.3, load_best_model_at_end=True), "gave None"),
    ],
    ids=["masked", "unscored"],
)
def test_a_run_in_which_no_answer_counted_fails(train_with, tmp_path, body, changes, cause):
    with pytest.raises(GuardError, match=f"trained nothing: .*{cause}"):
        train_with(body, **changes)
    record = tiny.Finished(tmp_path / "run").record
    assert record["status"] == "failed"
    assert [row["found"] for row in record["audit"] if not row["ok"]] == ["0 of 28 tensors"]


def test_a_run_whose_rewards_all_tie_is_not_finished_but_opens(train_with, capsys):
    run = train_with("return [0.1] * 6", max_steps=5, beta=0.1, num_generations=6)
    said = capsys.readouterr().err
    assert run.series("grad_norm") == [0] * 5 and run.record["status"] == "untrained"
    assert "Most groups have equal rewards" in said and "trained nothing" in said and "\nfinished" not in said
    assert "The run trained nothing" in (run.folder / "report.html").read_text()
    evaluate.main(evaluate.Config(run=str(run.folder), data=tuple(run.record["config"]["data"]), max_new_tokens=1))
    assert "trained nothing" in capsys.readouterr().err
