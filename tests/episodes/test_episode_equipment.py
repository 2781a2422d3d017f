"""Tools count in a run's plan, and code in a form that the run cannot use is taken or refused, never passed over."""

import asyncio
import functools
import shutil
import signal

import episode_tools
import pytest
import tiny
from scripting import END, call
from transformers import AutoTokenizer

from fa2_recipes import cli, grpo, plan
from fa2_recipes.errors import InputError
from fa2_recipes.execution import memory
from fa2_recipes.rollouts import worker

ASKED = [{"role": "user", "content": "Count."}]


@pytest.mark.parametrize("command", [grpo, plan], ids=["grpo", "plan"])
def test_the_plan_and_the_models_positions_count_the_tools(model_with, flags_for, monkeypatch, tmp_path, command):
    (tmp_path / "rows.csv").write_text("prompt,answer\nCount.,1\n")
    flags = dict(model=model_with("qwen2_5"), data=tmp_path / "rows.csv", reward="number", method="lora")
    flags |= dict(tools=f"{episode_tools.__file__}:add", num_generations=2, batch_size=2, max_steps=1, eval_fraction=0)
    tokenizer = AutoTokenizer.from_pretrained(flags["model"])
    prompt = len(tokenizer.apply_chat_template(ASKED, [episode_tools.add], add_generation_prompt=True)["input_ids"])
    planned, measure = [], memory.measure
    monkeypatch.setattr(memory, "measure", lambda *given: planned.append(given[5].most(1)) or measure(*given))

    def start(tokens):
        own = dict(max_completion_length=tokens, max_memory="8GiB", **{"task": "grpo"} if command is plan else {})
        command.main(cli.parse(command.Config, tiny.argv(**flags_for(grpo, f"run{tokens}", **flags, **own))))

    start(3)
    assert planned[-1] == prompt + 2  # The last token is only predicted.
    with pytest.raises(InputError, match=rf"{prompt:,} tokens with its tools[\s\S]*length {4096 - prompt} or less"):
        start(4097 - prompt)
    worker.close()


def needy(what: str) -> str:
    """Was written for the main thread.

    Args:
        what: Its need.
    """
    if what == "alarm":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    if what == "loop":
        return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "done"))
    raise ValueError(what)


@pytest.mark.parametrize(("what", "fix"), [("alarm", "--tool_timeout"), ("loop", "asyncio.run")])
def test_a_tool_that_needs_the_main_thread_is_not_the_models_fault(play, what, fix):
    with pytest.raises(InputError, match=fix):
        play([[call("needy", what=what) + END]], [needy])


def test_an_error_that_repeats_the_models_words_stops_nothing(play):
    (episode,) = play([[call("needy", what="signal only works in main thread") + END, END]], [needy])
    assert (episode.turns, episode.failed_calls) == (2, 1)


@pytest.mark.parametrize("kind", [staticmethod, classmethod])
def test_static_and_class_methods_are_hooks(play, kind):
    hooks = dict(reset=lambda *_: " Go.", get_reward=lambda *_: 2, user_turn=lambda *_: "More", is_done=lambda *_: True)
    made = type("Fixed", (), {name: kind(one) for name, one in hooks.items()} | {"close": staticmethod(lambda: None)})
    (episode,) = play([[END, END]], environment=made)
    assert (episode.observation, episode.reward, episode.turns) == (" Go.", 2, 1)


def test_a_hook_that_is_a_property_is_refused_unless_the_class_is_trls(play):
    ended = {"is_done": property(lambda _: True)}
    with pytest.raises(InputError, match=r"Own\.is_done is no method"):
        play([[END]], environment=type("Own", (episode_tools.Quiz,), ended))
    (episode,) = play([[call("increase", step=1) + END, END]], environment=type("TRL", (episode_tools.Counter,), ended))
    assert episode.turns == 2


def test_a_factory_may_make_an_object_that_only_closes_after_reset(play, tmp_path):
    class Scratch:
        def __init__(self, root):
            self.root, self.folder = root, None

        def reset(self):
            self.folder = self.root / "scratch"
            self.folder.mkdir()

        def close(self):
            shutil.rmtree(self.folder)

    (episode,) = play([[END]], environment=functools.partial(Scratch, tmp_path))
    assert episode.environment == "Scratch" and not (tmp_path / "scratch").exists()
    with pytest.raises(InputError, match="dict of environments is empty"):
        play([[END]], environment={})
