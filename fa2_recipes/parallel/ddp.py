"""DistributedDataParallel: each process holds the whole model. This is also the strategy of a single process."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from accelerate import Accelerator
from torch import nn

from fa2_recipes.parallel.strategy import Strategy


class Ddp(Strategy):
    name = "ddp"

    @contextmanager
    def micro_batch(self, model: nn.Module, accelerator: Accelerator, is_last: bool) -> Iterator[None]:
        # The gradients are averaged once a step.
        with nullcontext() if is_last else accelerator.no_sync(model):
            yield
