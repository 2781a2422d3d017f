"""The scheduler under random arrivals, pauses and ends, with a cache of plain numbers in place of a model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fa2_recipes.generation.requests import Request
from fa2_recipes.generation.scheduler import Scheduler

# Few kinds of token, so that prompts often begin alike.
tokens = st.lists(st.sampled_from([1, 1, 1, 1, 2]), min_size=1, max_size=10)
arrivals = st.tuples(st.just("add"), tokens, st.integers(1, 8), st.booleans(), st.booleans())
others = st.tuples(st.sampled_from(["resume", "end", "run", "run"]), st.integers(0, 9))


class Model:
    """A slot holds the tokens up to its own, as a key depends on them. So does a state."""

    def __init__(self, scheduler, has_states):
        self.scheduler, self.has_states, self.cache, self.states = scheduler, has_states, {}, {}

    def compute(self, held, position, is_reading):
        wanted = [(held.request.adapted, *held.request.ids[: at + 1]) for at in range(position + 1)]
        assert [self.cache[slot] for slot in held.slots[:position]] == wanted[:-1]
        assert is_reading or self.scheduler.slots.users[held.slots[position]] == 1, "a shared slot is written"
        assert not (self.has_states and position) or self.states[held.seat] == wanted[-2]
        self.cache[held.slots[position]] = self.states[held.seat] = wanted[-1]

    def run(self, steps, stop_after=99):
        work = self.scheduler.schedule(steps)
        assert work.running or not self.scheduler.waiting
        for held, start in work.reads:
            for position in range(start, held.computed):
                self.compute(held, position, is_reading=True)
        for source, target in work.copies:
            self.states[target] = self.states[source]
        for held in work.running:
            for step in range(steps):
                if not held.request.has_ended:
                    self.compute(held, len(held.request.ids) - 1, is_reading=False)
                    held.request.add([0 if step == stop_after else 1], [0.0], stops=[0])
        self.scheduler.update()
        return work


@settings(max_examples=300)
@given(st.lists(arrivals | others, max_size=40), st.integers(30, 200), st.integers(1, 5), st.booleans())
def test_each_request_sees_its_own_past_and_no_slot_leaks(events, slots, rows, has_states):
    scheduler, requests, dropped = Scheduler(slots, rows, has_states), [], set()
    model = Model(scheduler, has_states)
    for kind, *details in events:
        if kind == "add":
            prompt, limit, adapted, pauses = details
            requests += [Request(prompt, limit, adapted=adapted, pauses=pauses) for _ in range(1 + limit % 2)]
            for one in requests[-1 - limit % 2 :]:
                scheduler.add(one)
        elif kind == "run":
            assert len(model.run(1 + details[0] % 4, stop_after=details[0] // 2).running) <= rows
        elif requests and (one := requests[details[0] % len(requests)]) not in dropped:
            if kind == "end":
                scheduler.end(one)
                dropped.add(one)
            elif one.pauses and one.has_ended and len(one.ids) < 24:
                scheduler.resume(one, [2, 1], 4)
        held = [one.slots for one in (*scheduler.running, *scheduler.idle.values())]
        users = np.bincount(np.concatenate([np.empty(0, int), *held]), minlength=slots)
        assert (users == scheduler.slots.users).all() and scheduler.slots.free == (users == 0).sum()
    while model.run(3).running:
        pass

    assert all(one.has_ended for one in requests if one not in dropped)
    for one in requests:
        scheduler.end(one)
    assert sorted(scheduler.slots.take(slots)) == list(range(slots))


def test_a_full_cache_puts_the_newest_request_back():
    scheduler, requests = Scheduler(260, 2, has_states=False), [Request([at] * 5, 200) for at in (1, 2)]
    model, together = Model(scheduler, has_states=False), 0
    for one in requests:
        scheduler.add(one)
    while running := model.run(16).running:
        together += len(running) == 2
        assert running[0].request is requests[0] or requests[0].has_ended

    assert 5 < together < 13 and [len(one.drawn) for one in requests] == [200, 200]


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="needs 11 slots"):
        Scheduler(10, 1, has_states=False).add(Request([1] * 6, 6))
