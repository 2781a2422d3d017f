"""A reward that has the accidents named by $ACCIDENT in the step after $ACCIDENT_AFTER, and else scores as usual."""

import asyncio
import ctypes
import itertools
import multiprocessing
import os
import random
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

TURN = asyncio.Semaphore(1)


def share_of_letters(text):
    return sum(map(str.islower, text)) / max(len(text), 1)


def is_due(state, accident):
    return accident in os.environ["ACCIDENT"].split() and state.global_step == int(os.environ["ACCIDENT_AFTER"])


def tell_the_test():
    Path(os.environ["ACCIDENT_MARK"]).write_text(str(os.getpid()))


def plain(completions, trainer_state):
    scores = [share_of_letters(text) + random.random() / 10 for text in completions]
    if is_due(trainer_state, "pool"):
        with multiprocessing.Pool(2) as pool:
            assert pool.map(share_of_letters, completions) == list(map(share_of_letters, completions))
            pool.apply_async(time.sleep, (600,))
            time.sleep(0.2)
    if is_due(trainer_state, "chdir"):
        os.chdir("/")
    if is_due(trainer_state, "checker"):
        checker = subprocess.Popen(["sleep", "600"])
        tell_the_test()
        with suppress(BaseException):
            checker.wait()
        return [0] * len(scores)
    if is_due(trainer_state, "system"):
        os.system(f"echo {os.getpid()} > $ACCIDENT_MARK; sleep 600")
        return [0] * len(scores)
    if is_due(trainer_state, "stubborn"):
        tell_the_test()
        while True:
            with suppress(BaseException):
                time.sleep(600)
    if is_due(trainer_state, "native"):
        tell_the_test()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sum(itertools.repeat(0))
    if is_due(trainer_state, "regex"):
        re.fullmatch("(a+)+b", "a" * 99)
    if is_due(trainer_state, "interrupt"):
        raise KeyboardInterrupt
    if is_due(trainer_state, "crash"):
        ctypes.CDLL(None)._exit(7)
    if is_due(trainer_state, "huge"):
        scores[0] = 1e30
    return scores


async def awaited(completion_ids, trainer_state):
    async def score(ids):
        async with TURN:
            await asyncio.sleep(0)
        return ids[0] % 3

    if is_due(trainer_state, "cancel"):
        raise asyncio.CancelledError
    if is_due(trainer_state, "silent"):
        await asyncio.Event().wait()
    return await asyncio.gather(*map(score, completion_ids))
