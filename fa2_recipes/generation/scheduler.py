"""Decides which requests wait, run, pause or end, and which slots of the cache each one holds. It has no tensors."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fa2_recipes.generation.requests import Request
from fa2_recipes.generation.slots import Slots

# A new request must leave each running one room for so many tokens, or it would soon be put back.
_HEADROOM = 64
_LEAST_SHARED = 4


@dataclass(eq=False)
class Holding:
    """A request's part of the cache."""

    request: Request
    seat: int
    """Where its delta nets' states lie."""
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """That of each of its tokens, and then those that are set aside for the next ones."""
    computed: int = 0
    """How many of its first tokens the cache holds."""


@dataclass
class Round:
    """The work until the scheduler is asked again, in the order in which it must be done."""

    reads: list[tuple[Holding, int]] = field(default_factory=list)
    """Those whose tokens must be read, and from which on. The last token is left to the first decoding step."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Seats whose states are copied, and to where."""
    running: list[Holding] = field(default_factory=list)


class Scheduler:
    """Requests run in the order of their arrival. When the cache is full the newest is put back, and read again later.

    Args:
        slots: The tokens that the cache holds.
        rows: The most requests that run at a time.
        has_states: Whether the model has delta nets. Their states cannot be cut, so only whole prompts are shared. And
            a paused request keeps one of the `rows` seats.
    """

    def __init__(self, slots: int, rows: int, has_states: bool) -> None:
        self.slots, self._rows, self._has_states = Slots(slots), rows, has_states
        self.waiting: deque[Request] = deque()
        self.running: list[Holding] = []
        self.idle: dict[Request, Holding] = {}
        """What paused requests hold, until they run again."""
        self._seats = list(range(rows))

    def add(self, request: Request) -> None:
        self._require_room(request)
        if not request.has_ended:
            self.waiting.append(request)

    def resume(self, request: Request, tokens: Sequence[int], limit: int) -> None:
        """A paused request gets more tokens, and may draw `limit` after them. It goes before those that wait."""
        request.go_on(tokens, limit)
        self._require_room(request)
        if not request.has_ended:
            self.waiting.appendleft(request)

    def end(self, request: Request) -> None:
        """Drops a request, whether it waits, runs or pauses."""
        if request in self.waiting:
            self.waiting.remove(request)
        for held in [one for one in (*self.running, *self.idle.values()) if one.request is request]:
            self._release(held)

    def schedule(self, steps: int) -> Round:
        """Sets slots aside for `steps` more tokens of each request that can run."""
        work = Round()
        if self._extend(steps):
            headroom = sum(min(held.request.left, _HEADROOM) for held in self.running)
            while self.waiting and len(self.running) < self._rows:
                if self._admit(self.waiting[0], steps, headroom, work):
                    headroom += min(self.waiting.popleft().left, _HEADROOM)
                elif self.running:
                    break
                else:
                    self._release(next(held for held in self.idle.values() if held.request is not self.waiting[0]))
        work.running = list(self.running)
        return work

    def update(self) -> None:
        """After a round: the requests that have ended leave or pause."""
        for held in list(self.running):
            held.computed = len(held.request.ids) - 1
            if held.request.has_ended and held.request.pauses:
                self.slots.release(held.slots[held.computed :])
                held.slots, self.idle[held.request] = held.slots[: held.computed], held
                self.running.remove(held)
            elif held.request.has_ended:
                self._release(held)

    def _extend(self, steps: int) -> bool:
        """Gives the running requests their next slots. False if one had to be put back for that."""
        count = len(self.running)
        while sum(_missing(held.request, len(held.slots), steps) for held in self.running) > self.slots.free:
            victim = next(iter(self.idle.values()), self.running[-1])
            if victim.request not in self.idle:
                self.waiting.appendleft(victim.request)
            self._release(victim)
        for held in self.running:
            held.slots = np.append(held.slots, self.slots.take(_missing(held.request, len(held.slots), steps)))
        return len(self.running) == count

    def _admit(self, request: Request, steps: int, headroom: int, work: Round) -> bool:
        held = self.idle.get(request)
        donor, known = (None, held.computed) if held else self._donor(request)
        missing = _missing(request, known, steps)
        if missing + headroom > self.slots.free or (self._has_states and not (held or self._seats)):
            return False
        held = self.idle.pop(request, None) or Holding(request, self._seats.pop() if self._has_states else -1)
        if donor:
            held.slots = self.slots.share(donor.slots[:known])
            work.copies += [(donor.seat, held.seat)] if self._has_states else []
        held.slots, held.computed = np.append(held.slots, self.slots.take(missing)), len(request.ids) - 1
        if not (donor and known == held.computed):
            work.reads.append((held, known))
        self.running.append(held)
        return True

    def _donor(self, request: Request) -> tuple[Holding | None, int]:
        """The newest running request, if this one can share its first tokens, and how many.

        Keys belong to the weights that made them, so requests with and without the adapter share nothing.
        """
        donor = next((held for held in reversed(self.running) if held.request.adapted == request.adapted), None)
        if donor is None:
            return None, 0
        # The tokens of two images of one size are equal.
        unlike = {*donor.request.media} ^ {*request.media}
        count = min(donor.computed, len(request.ids) - 1, *(image.start for image in unlike))
        if donor.request.ids[:count] != request.ids[:count]:
            count = int(np.flatnonzero(np.array(donor.request.ids[:count]) != request.ids[:count])[0])
        is_whole = count == donor.computed == len(request.ids) - 1
        return (donor, count) if count >= _LEAST_SHARED and (is_whole or not self._has_states) else (None, 0)

    def _release(self, held: Holding) -> None:
        self.slots.release(held.slots)
        if self._has_states:
            self._seats.append(held.seat)
        if self.idle.pop(held.request, None) is None:
            self.running.remove(held)

    def _require_room(self, request: Request) -> None:
        if (needed := len(request.ids) - 1 + request.left) > len(self.slots.users):
            raise ValueError(f"a request needs {needed} slots, and the cache has {len(self.slots.users)}")


def _missing(request: Request, held: int, steps: int) -> int:
    """The slots that a request lacks for `steps` more tokens. The last token that is drawn needs none."""
    return max(len(request.ids) - 1 + min(steps, request.left) - held, 0)
