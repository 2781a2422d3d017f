"""`preview`, `eval`, `chat` and the report show and play episodes as training does."""

import io
import json

import episode_tools
import pytest
import scripting
import tiny
from scripting import END, call
from transformers import AutoTokenizer

from fa2_recipes import chat, cli, grpo, preview
from fa2_recipes import eval as evaluate
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import open_run
from fa2_recipes.rollouts import worker

FILE = episode_tools.__file__
EQUIPPED = dict(tools=f"{FILE}:echo", environment=f"{FILE}:Counter")
TURNS = [call("increase", step=2) + END, call("echo", text="<b>hi</b>") + END, call("absent") + END, f"red{END}"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "counts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "Count.", "answer": "red", "start": at}) for at in range(6)))
    yield path
    worker.close()


def scripted(patch, model, turns_of=lambda _: TURNS):
    tokenizer = AutoTokenizer.from_pretrained(model)
    scripting.script(patch, lambda one: scripting.ids_of(tokenizer, turns_of(one)))


@pytest.fixture(scope="module")
def run(model_with, rows, tmp_path_factory):
    flags = dict(model=model_with("qwen2_5"), data=rows, output_dir=tmp_path_factory.mktemp("runs") / "run", **EQUIPPED)
    flags |= dict(method="lora", num_generations=2, batch_size=2, max_steps=1, eval_fraction=0.34, max_turns=4)
    with pytest.MonkeyPatch.context() as patch:
        scripted(patch, flags["model"], lambda one: TURNS[one.seed[-1] :])
        return tiny.run(grpo, **flags, max_completion_length=400, metric=f"{FILE}:total")


def said_by(command, capsys, **flags):
    capsys.readouterr()
    command.main(cli.parse(command.Config, tiny.argv(**flags)))
    return capsys.readouterr()


def test_preview_shows_the_tools_and_what_reset_adds(model_with, rows, capsys):
    flags = dict(model=model_with("qwen2_5"), data=rows, **EQUIPPED)
    first, second, *_ = map(json.loads, said_by(preview, capsys, task="grpo", json=True, **flags).out.splitlines())
    tools = [episode_tools.echo, episode_tools.Counter().increase]
    asked = [{"role": "user", "content": "Count. It starts at 1."}]
    tokenizer = AutoTokenizer.from_pretrained(flags["model"])
    assert second["prompt"] == tokenizer.apply_chat_template(asked, tools, add_generation_prompt=True, tokenize=False)
    assert first["prompt"] in said_by(preview, capsys, task="grpo", rows=1, **flags).out
    with pytest.raises(InputError, match="Give --task grpo"):
        said_by(preview, capsys, **flags)


@pytest.mark.slow
def test_the_report_shows_whole_episodes_as_text_and_plots_them(run):
    page = (run.folder / "report.html").read_text()
    for words in ("Turns in an episode", "Calls in an episode", "Share of calls that failed", "tool absent (failed)"):
        assert words in page
    assert "&lt;b&gt;hi" in page and "<b>hi" not in page and "It starts at" in page
    assert run.series("episodes/turns") == [3.5] and run.series("tools/failure_frequency") == [pytest.approx(2 / 5)]
    assert run.series("eval_total")[-1] == pytest.approx(10 * run.series("eval_reward")[-1])


@pytest.mark.slow
def test_eval_plays_each_row_with_each_model(run, monkeypatch, capsys):
    scripted(monkeypatch, run.record["base_model"], lambda one: TURNS if one.adapted else ["blue" + END])
    flags = dict(run=run.folder, json=True, metric=["exact_match", f"{FILE}:total"], **EQUIPPED)
    result = json.loads(said_by(evaluate, capsys, **flags).out)
    base, tuned = ({name: one["value"] for name, one in result["models"][side].items()} for side in ("base", "tuned"))
    assert (base["exact_match"], base["episode_turns"], base["episode_calls"]) == (0, 1, 0)
    assert (tuned["exact_match"], tuned["episode_turns"], tuned["episode_calls"], tuned["episode_failed_calls"]) == (
        1,
        4,
        3,
        1,
    )
    assert tuned["total"] == base["total"] + 2 == pytest.approx(10 * tuned["Counter"])
    assert len({row["tuned"]["episode"]["observation"] for row in result["answers"]}) == 2
    shown = said_by(evaluate, capsys, run=run.folder, max_turns=1, **EQUIPPED).out
    assert "Counter" in shown and "tool increase" in shown and "out of turns" in shown
    with pytest.raises(InputError, match=r"(?s)tasks of an environment.*--environment \S+:Counter"):
        said_by(evaluate, capsys, run=run.folder)
    given = dict(metric=episode_tools.total, tools=[episode_tools.echo], environment_factory=episode_tools.Counter)
    assert open_run(run.folder).evaluate(**given)["models"]["tuned"]["total"]["value"] == tuned["total"]


@pytest.mark.slow
def test_a_chat_keeps_its_environment_until_it_begins_anew(run, monkeypatch, capsys):
    prompts, tokenizer = [], AutoTokenizer.from_pretrained(run.folder)
    scripted(monkeypatch, run.folder, lambda one: prompts.append(tokenizer.decode(one.ids)) or TURNS[::3])
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n/new\nthree\n"))
    said = said_by(chat, capsys, run=run.folder, row="start=5", **EQUIPPED)
    assert [line.split()[-1] for line in said.err.splitlines() if line.startswith("tool increase")] == ["7", "9", "7"]
    assert said.out == f"{call('increase', step=2)}\nred\n" * 3
    second = next(prompt for prompt in prompts if "two" in prompt)
    assert "one It starts at 5." in second and "<tool_response>\n7\n" in second and "one It" not in prompts[-1]
