"""The memory that a part of a layer takes, and an estimate of it for the parts that stay stock."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from fa2_recipes.attention.delta import CHUNK, Heads
from fa2_recipes.fused.linear import Linear
from fa2_recipes.inspection.architecture import head_size, largest


@dataclass(frozen=True)
class Units:
    value: int
    """The bytes of a value in the compute dtype."""
    stream: int
    """Those of a value in the residual stream, which is fp32 if the embeddings train."""
    keys_per_token: float
    """Above 1 where sequences share a beginning, whose keys are then copied for each."""
    tiles: int = 1
    """As in `Context`."""


@dataclass(frozen=True)
class Sizes:
    """Bytes for each token."""

    kept: float
    """What the backward pass needs."""
    boundary: float
    """What stays of that if the part is recomputed."""
    working: float
    """What lives only during the part's backward pass."""
    offloadable: float = 0
    """What of the boundary can wait in the host's memory."""

    @staticmethod
    def of_layer(parts: list["Sizes"]) -> "Sizes":
        """By the time of a part's backward pass, the later parts have freed what they kept."""
        working = max(part.working - sum(later.kept for later in parts[at + 1 :]) for at, part in enumerate(parts))
        kept, boundary = sum(part.kept for part in parts), sum(part.boundary for part in parts)
        return Sizes(kept, boundary, working, sum(part.offloadable for part in parts))


def attention_grads(queries: int, keys: int, units: Units) -> float:
    """FlashAttention's backward pass: dq with its fp32 accumulator, and dk and dv for every query head."""
    return 4 * queries + units.value * (2 * queries + 2 * (queries + keys) * units.keys_per_token)


def delta_scan(heads: Heads, units: Units) -> tuple[float, float]:
    """What the convolution and TRL's scan keep, with their output, and what their backward pass adds to that."""
    keys, _, values = heads.widths
    state, keys_by_value = values * heads.key_size, heads.values * heads.key_size
    # The convolution's output, each chunk's triangular matrix, and the gates with their inputs.
    kept = units.value * (sum(heads.widths) + values + (CHUNK + 1) * heads.values) + 12 * heads.values
    # Each chunk has a state and its gradient. A segment, taken as 128 tokens, adds half a chunk and a state in fp32.
    states = 2 * units.value * state * (1 / CHUNK + 1 / 256) + 4 * state / 128
    return kept, states + units.value * (4 * values + 4 * keys_by_value + 3 * keys)


def stock_delta_net(config: Any, modules: Iterable[nn.Module], units: Units) -> Sizes:
    heads = Heads.of(config)
    (kept, working), values = delta_scan(heads, units), heads.widths[2]
    # The gated norm keeps three copies of its values in fp32, and two in the compute dtype.
    return _stock(config, modules, units, kept + units.value * (sum(heads.widths) + 2 * values) + 12 * values, working)


def stock_attention(config: Any, modules: Iterable[nn.Module], units: Units) -> Sizes:
    heads, size = largest(config, "num_attention_heads") or 1, head_size(config)
    queries, keys = heads * size, (largest(config, "num_key_value_heads") or heads) * size
    gathered = 2 * keys * units.keys_per_token if units.keys_per_token > 1 else 0
    kept = units.value * (2 * queries + 2 * keys + gathered)
    return _stock(config, modules, units, kept, attention_grads(queries, keys, units))


def stock_mlp(config: Any, modules: Iterable[nn.Module], units: Units) -> Sizes:
    inner, hidden = largest(config, "intermediate_size") or 4 * config.hidden_size, 0
    if experts := largest(config, "num_experts_per_tok"):
        # Each of a token's experts has its own copy of the input and of the output.
        inner, hidden = experts * (largest(config, "moe_intermediate_size") or inner), 2 * experts * config.hidden_size
    return _stock(config, modules, units, units.value * (4 * inner + hidden), units.value * (4 * inner + hidden))


def stock_layer(config: Any, model: nn.Module, units: Units) -> Sizes:
    """An average layer of `model`, recomputed as a whole."""
    mixer = stock_delta_net if getattr(config, "linear_num_value_heads", None) else stock_attention
    parts = Sizes.of_layer([mixer(config, (), units), stock_mlp(config, (), units)])
    boundary, dropped = units.stream * config.hidden_size, adapters(model.modules(), units) / config.num_hidden_layers
    return Sizes(parts.kept + dropped, boundary, parts.working, offloadable=boundary)


def _stock(config: Any, modules: Iterable[nn.Module], units: Units, kept: float, working: float) -> Sizes:
    """Adds the norm and the adapters to what a part's own arithmetic keeps."""
    hidden = config.hidden_size
    # A norm keeps its input in fp32, and more copies when its own weight trains.
    norm = (1.5 * units.value + (4 if units.stream == units.value else 11)) * hidden
    return Sizes(kept + norm + adapters(modules, units), units.stream * hidden, working + 12 * hidden)


def adapters(modules: Iterable[nn.Module], units: Units) -> float:
    """Dropout keeps its result and its mask, and DoRA two products."""
    total = 0
    for linear in (Linear(module) for module in modules if isinstance(module, LoraLayer)):
        total += (units.value + 1) * linear.halves[0].in_features if linear.rate else 0
        total += 2 * units.value * linear.halves[1].out_features if linear.magnitude is not None else 0
    return total
