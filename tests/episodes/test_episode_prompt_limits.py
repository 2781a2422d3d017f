"""--max_prompt_length and --max_length bound the prompt as the model sees it, with its tools."""

import json

import episode_tools
import pytest
import scripting
import tiny
from episode_tools import Counter, Quiz, add

from fa2_recipes import cli, data, grpo, preview
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation.training_rows import prepared_again
from fa2_recipes.rollouts import worker
from fa2_recipes.runs import count_tools
from fa2_recipes.runs.rewards import RowRewards
from fa2_recipes.trained.saved import SavedModel

ROWS = [{"prompt": "red " * count + "cat", "answer": "red"} for count in range(6)]
ADD = f"{episode_tools.__file__}:add"


@pytest.fixture
def flags(model_with, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    yield dict(model=model_with("qwen2_5"), data=str(tmp_path / "rows.jsonl"))
    worker.close()


def length_of(row, tools):
    asked = [{"role": "user", "content": row["prompt"]}]
    return len(
        scripting.tokenizer_of("qwen2_5").apply_chat_template(asked, tools, add_generation_prompt=True).input_ids
    )


@pytest.mark.parametrize(("flag", "spare"), [("max_prompt_length", 0), ("max_length", 1)])
def test_rows_are_chosen_with_their_tools(flags, capsys, flag, spare):
    flags |= {flag: length_of(ROWS[3], [add]) + spare}
    config = grpo.Config(**flags)
    count_tools(config, [add])
    rows = data.prepare(config, "grpo")
    assert list(rows.kept["line"]) == [1, 2, 3, 4] and "with its tools" in capsys.readouterr().err
    RowRewards(["contains"], rows, config).equip([add], None)

    uncounted = grpo.Config(**flags)
    with pytest.raises(InputError, match=f"(?s){length_of(ROWS[-1], [add])} tokens, and --{flag}.*count_tools"):
        RowRewards(["contains"], data.prepare(uncounted, "grpo"), uncounted).equip([add], None)


def test_a_row_counts_only_the_tools_of_its_own_environment(flags):
    rows = [row | {"environment": name} for row in ROWS[:2] for name in ("counter", "quiz")]
    config = grpo.Config(**flags | dict(data=rows, max_prompt_length=length_of(ROWS[0], [Counter().increase])))
    count_tools(config, environment={"counter": Counter, "quiz": Quiz})
    assert list(data.prepare(config, "grpo").kept["line"]) == [1, 2, 4]


def test_what_reset_adds_may_not_pass_the_limit(play):
    with pytest.raises(InputError, match=r"rows line 1 has \d+ tokens, and --max_length allows 9"):
        play([[scripting.END]], environment=Counter, rules=dict(prompt_limit=(9, "--max_length")))


@pytest.mark.slow
def test_a_run_and_its_preview_and_evaluation_take_the_same_rows(flags, tmp_path, capsys):
    flags |= dict(tools=ADD, max_prompt_length=length_of(ROWS[3], [add]), eval_fraction=0.25)
    preview.main(cli.parse(preview.Config, tiny.argv(**flags, task="grpo", json=True)))
    assert len(capsys.readouterr().out.splitlines()) == 4
    own = dict(reward="contains", num_generations=2, batch_size=2, max_steps=1, max_completion_length=2, method="lora")
    run = tiny.run(grpo, **flags, **own, output_dir=tmp_path / "run")
    again = prepared_again(SavedModel(OpenFlags(run=str(run.folder))))
    assert run.record["data"]["kept"] == 4 and again.fingerprint == run.record["data"]["fingerprint"]
