"""Tools, environments and rewards for the tests of episodes."""

import asyncio
import json
import os
import sqlite3
import time
from pathlib import Path


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def echo(text: str) -> str:
    """Echoes.

    Args:
        text: It.
    """
    await asyncio.sleep(0)
    return text


def do(what: str) -> str:
    """Misbehaves.

    Args:
        what: How.
    """
    while what == "spin":
        pass
    if what == "sleep":
        time.sleep(600)
    if what == "power":
        return str(9**9 ** len(what * 2))
    if what == "crash":
        os._exit(7)
    if what == "exit":
        raise SystemExit
    return {"long": "x" * 100, "surrogate": "a\ud800b", "blocks": [{"type": "text", "text": "hi"}]}[what]


async def stall(blocks: bool) -> str:
    """Never answers.

    Args:
        blocks: Whether it blocks the loop.
    """
    time.sleep(3 * blocks)
    await asyncio.sleep(600)


class Counter:
    """Is written for TRL. Its state lies in SQLite, which lets no other thread read it."""

    def reset(self, start=0, **_):
        self.base, self.total = sqlite3.connect(":memory:"), start
        return f" It starts at {start}."

    def increase(self, step: int) -> int:
        """Counts on.

        Args:
            step: By.
        """
        self.total += step
        return self.total

    def get_reward(self):
        return self.total / 10


class Ledger(Counter):
    def increase(self, step: int) -> int:
        """Counts on.

        Args:
            step: By.
        """
        (self.total,) = self.base.execute("select ? + ?", (self.total, step)).fetchone()
        return self.total

    def is_done(self):
        return self.total >= 10

    def turn_reward(self):
        return -1

    def close(self):
        self.base.close()


class Quiz:
    """Answers as the user, and notes in the file under $QUIZ_LOG when it is opened and closed."""

    def reset(self, level=0):
        self.level, self.heard = level, []
        self._note("open")

    async def user_turn(self, reply):
        self.heard.append(reply)
        accident = Path(os.environ.get("QUIZ_LOG", "none")).with_name("accident")
        if accident.exists() and len(self.heard) == 2:
            await self._suffer(accident.read_text())
        return f"Again {len(reply) + self.level}" if len(self.heard) < 3 else None

    def turn_reward(self):
        return sum(map(ord, self.heard[-1])) % 7

    def close(self):
        self._note("close")

    async def _suffer(self, accident):
        if accident == "fault":
            raise KeyError("lost")
        for process, number in json.loads(accident):
            os.kill({"run": os.getppid(), "worker": os.getpid()}[process], number)
        await asyncio.sleep(600)

    def _note(self, event):
        with Path(os.environ.get("QUIZ_LOG", os.devnull)).open("a") as log:
            log.write(f"{event}\n")


SEVERAL = {"count": Counter, "quiz": Quiz}


def total(environments, **_):
    return [float(one.total) for one in environments]


def heard(environments, completions):
    assert [len(one.heard) for one in environments] == [len(messages) // 2 + 1 for messages in completions]
    return [float(len("".join(one.heard))) for one in environments]


def wordy(completions, completion_ids, prompts, **_):
    """Reads all that TRL passes of an episode."""
    texts = (str([[one["role"], one["content"], one.get("tool_calls")] for one in some]) for some in completions)
    return [
        (sum(map(ord, text + prompt[-1]["content"])) + sum(ids)) % 11
        for text, ids, prompt in zip(texts, completion_ids, prompts, strict=True)
    ]
