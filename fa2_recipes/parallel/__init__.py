"""The strategies by which several processes share a run. Each is one file, and no other file tests their names."""

from fa2_recipes.parallel.ddp import Ddp
from fa2_recipes.parallel.fsdp import Fsdp
from fa2_recipes.parallel.strategy import Strategy
from fa2_recipes.parallel.zero import Zero2, Zero3

_STRATEGIES: dict[str, type[Strategy]] = {kind.name: kind for kind in (Ddp, Fsdp, Zero2, Zero3)}


def named(name: str) -> Strategy:
    """A new object of the strategy that `--strategy` names. Making one starts nothing and needs no DeepSpeed."""
    return _STRATEGIES[name]()
