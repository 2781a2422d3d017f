"""Whatever a model calls and a tool does, the episode gets a message. A fault of the environment stops all."""

import sqlite3
import threading
import time

import episode_tools
import numpy as np
import pytest
from episode_tools import Ledger, Quiz, add, do, echo, stall
from scripting import END, call, question

from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.errors import InputError
from fa2_recipes.generation import reading
from fa2_recipes.rollouts import hosting
from fa2_recipes.rollouts.episodes import NO_ROOM, TURNS
from fa2_recipes.rollouts.equipment import Equipment

FILE = episode_tools.__file__
OVERDUE = "{'error': 'The tool gave no result in 0.3 s.'}"


def results(episode):
    return [one["content"] for one in episode.messages if one["role"] == "tool"]


def test_each_failure_is_a_message_and_is_counted(play):
    failing = {
        call("reset"): "Tool reset not found.",
        call("__class__"): "Tool __class__ not found.",
        call("add", a=1): "missing 1 required positional argument",
        call("do", what="other"): "'other'",
        call("do", what="exit"): "SystemExit",
        call("do", what="spin"): OVERDUE,
        call("stall", blocks=False): OVERDUE,
        "<tool_call>\n{bad}\n</tool_call>": "cannot be read",
        '<tool_call>\n{"name": "add", "arguments": [1]}\n</tool_call>': "not an object",
        "<tool_call>\n[]\n</tool_call>": "cannot be read",
        call("echo", text="\ud800"): "no valid text",
        "So </tool_call>": "not in the form of a call",
    }
    scripts = [[turn + END, call("increase", step=1) + END, END] for turn in failing]
    episodes = play(scripts, [add, do, stall], Ledger, tool_timeout=0.3)
    for episode, message in zip(episodes, failing.values(), strict=True):
        assert message in results(episode)[0] and results(episode)[1] == "1"
        assert (episode.turns, episode.calls, episode.failed_calls) == (3, 2, 1)
    assert not hosting.ENVIRONMENTS


def test_results_keep_the_order_of_the_calls_and_are_cut(play):
    calls = [call("echo", text="a"), *(call("do", what=what) for what in ("long", "surrogate", "blocks"))]
    (episode,) = play([["\n".join(calls) + END, END]], [echo, do], max_tool_output=5)
    assert results(episode) == ["a", "xxxxx\n[95 more characters are left out]", "a?b", "hi"]


def test_an_episode_that_waits_keeps_its_cache_and_holds_up_no_other(play, monkeypatch):
    others_ended, read, passes = threading.Event(), [], reading.passes

    def wait() -> bool:
        """Waits."""
        return others_ended.wait(20)

    def last() -> None:
        """Ends."""
        others_ended.set()

    def counting(reads, *arguments):
        read.extend(held.computed - start for held, start in reads if held.request.pauses)
        return passes(reads, *arguments)

    monkeypatch.setattr(reading, "passes", counting)
    scripts = [[call("wait") + END, END], [call("add", a=1, b=1) + END, call("last") + END, END]]
    waiting, other = play(scripts, [wait, add, last])
    assert results(waiting) == ["True"] and results(other) == ["2", "None"]
    # The shared prompt, and then each result with the token before it, but for the last.
    appended = sum(len(one.sequence.answer) - len(one.drawn) for one in (waiting, other))
    assert sum(read) == len(waiting.sequence.prompt) - 1 + appended


def test_an_environment_ends_its_episode_and_rewards_each_turn(play):
    turns = [call("increase", step=4) + END] * 5
    rows = [question(start=start) for start in (7, 2, -50)]
    done, longer, bounded = play([turns] * 3, environment=Ledger, rows=rows, max_turns=3)
    assert [(one.turns, one.limit) for one in (done, longer, bounded)] == [(1, ""), (2, ""), (3, TURNS)]
    assert [one.reward for one in (done, longer, bounded)] == pytest.approx([1.1 - 1, 1.0 - 2, -3.8 - 3])
    assert longer.prompt[-1]["content"] == "What now? It starts at 2." and longer.sequence.mask[-1]


def test_a_result_that_does_not_fit_ends_the_episode(play):
    (episode,) = play([[call("do", what="long") + END]], [do], tokens=100)
    assert episode.limit == NO_ROOM and len(episode.sequence.answer) == len(episode.drawn) and not results(episode)


def test_each_row_takes_the_environment_that_it_names(play):
    rows = [question(environment="count", start=3), question(environment="quiz")]
    counted, asked = play([[END] * 3] * 2, environment=episode_tools.SEVERAL, rows=rows)
    assert (counted.environment, counted.turns, counted.reward) == ("Counter", 1, 0.3)
    assert (asked.environment, asked.turns) == ("Quiz", 3) and len(asked.sequence.prompt) < 200
    with pytest.raises(InputError, match="names the environment 'other'"):
        play([[END]], environment=episode_tools.SEVERAL, rows=[question(environment="other")])


@pytest.mark.parametrize(
    ("method", "body", "said"),
    [
        ("reset", lambda self, level=0: Quiz.reset(self) or 1 / 0, r"fails in reset: ZeroDivisionError.*line \d+"),
        ("user_turn", lambda self, reply: 5, "gave 5 in user_turn"),
        ("turn_reward", lambda self: float("nan"), "gave nan in turn_reward"),
        ("get_reward", lambda self: "high", "gave 'high' in get_reward"),
        ("is_done", lambda self: np.ones(2), "gave an unusable value: ValueError"),
        ("close", lambda self: Quiz.close(self) or {}["a"], "fails in close: KeyError"),
    ],
)
def test_a_fault_of_the_environment_stops_and_closes_all(play, monkeypatch, tmp_path, method, body, said):
    monkeypatch.setenv("QUIZ_LOG", str(tmp_path / "log"))
    with pytest.raises(InputError, match=f"The environment Broken {said}"):
        play([[END] * 3] * 4, environment=type("Broken", (Quiz,), {method: body, "__module__": __name__}))
    events = (tmp_path / "log").read_text().split()
    assert events.count("close") >= events.count("open") > 0 and not hosting.ENVIRONMENTS


def test_a_connection_of_another_thread_is_the_users_fault_and_not_the_models(play):
    base = sqlite3.connect(":memory:")

    def query() -> list:
        """Asks."""
        return base.execute("select 1").fetchall()

    with pytest.raises(InputError, match="check_same_thread"):
        play([[call("query") + END]], [query])


def test_what_cannot_be_offered_is_refused():
    class Door:
        def reset(self): ...

        def close(self, which: int) -> None:
            """Shuts.

            Args:
                which: One.
            """

    assert Equipment([], lambda: Door(), EpisodeFlags()).offers[None].schemas[0]["function"]["name"] == "close"
    for tools, environment, flags, said in [
        ([lambda x: x], None, {}, "cannot be described"),
        ([add, f"{FILE}:add"], None, {}, "Two tools are called add"),
        ([add, f"{FILE}:ad"], None, {}, "Did you mean add"),
        ([Door], None, {}, "is not a function"),
        ([], dict, {}, "has no method reset"),
        ([], Quiz, {"tool_timeout": 5}, "--tool_timeout bounds episodes, and the model has no tools"),
    ]:
        with pytest.raises(InputError, match=said):
            Equipment(tools, environment, EpisodeFlags(**flags))


@pytest.mark.slow
def test_an_async_tool_that_blocks_the_loop_fails_alone(play):
    (episode,) = play(
        [[call("stall", blocks=True) + END, call("echo", text="a") + END, END]], [stall, echo], tool_timeout=0.3
    )
    assert results(episode) == [OVERDUE, "a"]


@pytest.mark.slow
@pytest.mark.parametrize(("what", "said"), [("sleep", OVERDUE), ("power", OVERDUE), ("crash", "The tool crashed.")])
def test_a_tool_from_a_file_that_hangs_or_crashes_its_process_fails_alone(play, what, said):
    began, scripts = time.monotonic(), [[call("do", what=what) + END, END], [call("add", a=1, b=2) + END, END]]
    hung, other = play(scripts, [f"{FILE}:do", f"{FILE}:add"], tool_timeout=0.3)
    assert said in results(hung)[0] and results(other) == ["3"] and time.monotonic() - began < 60
