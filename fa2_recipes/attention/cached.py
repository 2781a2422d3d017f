"""What the layers that mix tokens ask of a forward pass that generates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from fa2_recipes.attention.backends import Options


class CachedLayout(ABC):
    """Takes the place of a `Layout` when the tokens go on from earlier ones, which a cache remembers."""

    is_decoding: bool
    """Whether each request brings one token. The fused blocks then take their decoding form."""
    adapted: bool | Tensor
    """Whether the adapter counts: for all tokens, or as a column with 1 or 0 for each."""

    @abstractmethod
    def attend(
        self, layer: Hashable, query: Tensor, key_value: Tensor, options: Options, packed: Callable[..., Tensor]
    ) -> Tensor:
        """Stores the tokens' keys and values under `layer`, and returns attention's output.

        `packed` is the layer's usual attention, which takes queries, keys with values, a `Layout` and the options.
        """

    @abstractmethod
    def scan(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        """Advances a delta net's states. `inputs` are its `qkv`, `b`, `a`, filters, `A_log` and `dt_bias`."""
