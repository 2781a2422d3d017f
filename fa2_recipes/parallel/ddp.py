"""DistributedDataParallel: each process holds the whole model. This is also the strategy of a single process."""

from contextlib import AbstractContextManager, nullcontext

from accelerate import Accelerator
from torch import nn

from fa2_recipes.parallel.strategy import Strategy


class Ddp(Strategy):
    name = "ddp"

    def micro_batch(self, model: nn.Module, accelerator: Accelerator, is_last: bool) -> AbstractContextManager[None]:
        # The gradients are averaged once a step.
        return nullcontext() if is_last else accelerator.no_sync(model)
