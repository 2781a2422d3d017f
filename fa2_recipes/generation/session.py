"""The engine while its cache exists. Requests come, pause and go between its rounds."""

from collections.abc import Sequence
from itertools import islice

from fa2_recipes.execution.forward import Forward
from fa2_recipes.generation.decoding_step import MOST_STEPS
from fa2_recipes.generation.requests import Request, Sampling
from fa2_recipes.generation.runner import SIZES, Runner
from fa2_recipes.generation.scheduler import Scheduler
from fa2_recipes.system import hardware

# Past this many rows, a CPU's products get no faster.
_CPU_ROWS = 128


class Session(Scheduler):
    """A scheduler with a runner and a cache. Its sizes follow from the memory budget and from the `expected` requests.

    No key outlives it, so none that an earlier adapter made is ever read.
    """

    def __init__(
        self, forward: Forward, runner: Runner, sampling: Sampling, expected: Sequence[Request], share: float
    ) -> None:
        shape, room, on_gpu = runner.store.shape, int(share * forward.room()), hardware.device().type == "cuda"
        vocabulary = forward.base.config.get_text_config().vocab_size
        # Filters sort the logits, which takes several copies of them.
        per_row = shape.nbytes(0, 1) + forward.bytes_per_token + vocabulary * (48 if sampling.filters else 12)
        rows = max(min(int(share * min(len(expected), SIZES[-1] if on_gpu else _CPU_ROWS)), room // 4 // per_row), 1)
        self.capacity = max(min(forward.capacity, room // 4 // forward.bytes_per_token), 64)
        left = room - rows * per_row - self.capacity * forward.bytes_per_token
        longest = max(len(one.ids) + one.left for one in expected)
        shared = sum(
            len(one.ids) - 1 for one, before in zip(expected[1:], expected, strict=False) if _alike(one, before)
        )
        wanted = min(sum(len(one.ids) + 2 * one.left for one in expected) - shared, 2 * rows * longest)
        slots = max(min(wanted, left // max(shape.nbytes(1, 0), 1)), longest)
        super().__init__(slots, rows, has_states=bool(shape.per_request))
        self._forward, self._runner, self._sampling = forward, runner, sampling
        self.steps = MOST_STEPS if on_gpu else 1
        """The most decoding steps in a round. On a GPU they run without the host."""
        runner.store.allocate(slots, rows)

    def advance(self) -> list[Request]:
        """Runs one round. Returns the requests that got tokens, which are none once all have ended or paused."""
        work = self.schedule(self.steps)
        if work.reads:
            unread = [image for held, start in work.reads for image in held.request.media if image.stop > start]
            coming = [image for one in islice(self.waiting, self._rows) for image in one.media]
            self._forward.expect_images(unread + coming)
        if work.running:
            self._runner.read(work, self.capacity)
            steps = min(self.steps, max(held.request.left for held in work.running))
            self._runner.decode(work, self.slots.users, self._sampling, steps)
            self.update()
        return [held.request for held in work.running]


def _alike(one: Request, other: Request) -> bool:
    return one.adapted == other.adapted and one.ids == other.ids and one.media == other.media
