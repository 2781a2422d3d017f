"""Replays a decoding step as a CUDA graph. Launched one by one, its small kernels leave the GPU idle most of the time.

transformers' `generate` still runs the loop and reads the prompt. The first step after that runs both ways, and the
graph takes over only if the logits agree.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, Cache, DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from fa2_recipes import architecture, console, hardware, internals
from fa2_recipes.errors import first_line

_ATTENTION = "fa2_recipes_decoding"
# Recording takes about as long as four steps.
_LEAST_STEPS = 16
# By the bytes of a value in the arithmetic: how far the logits may differ, against their spread.
_TOLERANCE = {4: 1e-3, 2: 0.1}
_CHANGING = ("input_ids", "position_ids")


def suits(steps: int) -> bool:
    return hardware.device().type == "cuda" and steps >= _LEAST_STEPS


@contextmanager
def decoding(model: nn.Module, steps: int) -> Iterator[None]:
    """Wraps one call of `generate`, on whole weights and for up to `steps` tokens."""
    base = architecture.base_of(model)
    stock, calls, fixed = base.forward, 0, None

    @functools.wraps(stock)
    def forward(*args: Any, **inputs: Any) -> Any:
        nonlocal calls, fixed
        if fixed is not None:
            return CausalLMOutputWithPast(logits=fixed(inputs))
        outputs, calls = stock(*args, **inputs), calls + 1
        if calls == 2 and not args and _is_plain(base, inputs, steps):
            fixed = _Step(base, stock, inputs, steps).checked(outputs.logits)
        return outputs

    with architecture.replaced_forwards({base: forward}):
        yield


def _is_plain(base: Any, inputs: dict[str, Any], steps: int) -> bool:
    """Whether each layer's query sees all earlier tokens up to the last step, with a softmax and nothing else."""
    cache: Any = inputs.get("cache")
    tensors = {name for name, value in inputs.items() if torch.is_tensor(value)}
    if type(cache) is not DynamicCache or tensors - {"attention_mask"} != set(_CHANGING):
        return False
    is_eager = internals.attention_of(base.config.get_text_config()) == "eager"
    if is_eager or base.is_remote_code() or not base.is_backend_compatible():
        return False
    last = cache.get_seq_length() + steps
    return all(
        layer.is_initialized
        and (type(layer) is DynamicLayer or (type(layer) is DynamicSlidingWindowLayer and last < layer.sliding_window))
        for layer in cache.layers
    )


class _Step:
    """A decoding step whose tensors keep their shapes and their places in memory."""

    def __init__(self, base: Any, stock: Callable[..., Any], inputs: dict[str, Any], steps: int) -> None:
        """`stock` has just run on `inputs`. Their token gets a second slot, so that the stock cache stays as it is."""
        cache, self._config = inputs["cache"], base.config.get_text_config()
        length = cache.get_seq_length()
        # SDPA would copy a mask whose rows are not aligned.
        room = steps + -(length + steps) % 16
        self._slot = torch.full((1,), length, device=hardware.device())
        layers = [_FixedLayer(layer, room, self._slot) for layer in cache.layers]
        values, mask = layers[0].values, inputs.get("attention_mask")
        seen = values.new_ones(len(values), length) if mask is None else mask.to(values.dtype)
        # The mask has the dtype of the arithmetic. On a GPU, autocast takes a logarithm in fp32.
        device = values.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype
        self._mask = pad(seen[:, :-1], (0, room + 1)).log().to(dtype)[:, None, None]
        self._inputs = {name: inputs[name].clone() for name in _CHANGING}
        own = {"cache": Cache(layers=layers), "attention_mask": None, "decoding_mask": self._mask}
        self._stock = functools.partial(stock, **inputs | self._inputs | own)

    def checked(self, wanted: Tensor) -> "_Step | None":
        """Records the step. None if the model cannot be recorded, or if the logits are not the `wanted` ones."""
        try:
            self._replay, self._logits = _recorded(self._compute)
        except (RuntimeError, KeyError) as error:
            _say_once(f"recording one fails ({first_line(error)[:100]})")
            return None
        self._replay()
        gap = (self._logits.float() - wanted.float()).square().mean().sqrt() / wanted.float().std(-1).mean()
        if gap <= _TOLERANCE[self._mask.element_size()]:
            return self
        _say_once("a recorded one gives other logits")
        return None

    def __call__(self, inputs: dict[str, Any]) -> Tensor:
        """The next call overwrites the logits."""
        for name, values in self._inputs.items():
            values.copy_(inputs[name])
        self._slot.add_(1)
        self._replay()
        return self._logits

    def _compute(self) -> Tensor:
        self._mask.index_fill_(3, self._slot, 0)
        AttentionInterface.register(_ATTENTION, _attend)
        with internals.using_attention(self._config, _ATTENTION):
            return self._stock().logits


class _FixedLayer(DynamicLayer):
    """Has `room` for more tokens, and writes each at `slot`. The layer that it is made from keeps only a view."""

    def __init__(self, layer: Any, room: int, slot: Tensor) -> None:
        super().__init__()
        self.keys, self.values = (pad(states, (0, 0, 0, room)) for states in (layer.keys, layer.values))
        layer.keys, layer.values = self.keys[:, :, :-room], self.values[:, :, :-room]
        self.is_initialized, self._slot = True, slot

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self._slot, keys), self.values.index_copy_(2, self._slot, values)


@functools.cache
def _say_once(reason: str) -> None:
    console.say("generation", f"the decoding steps are not replayed, which is slower: {reason}")


def _attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> tuple[Tensor, None]:
    """The heads that share a key head are taken as its queries. With a mask, SDPA would copy the cache for each."""
    grouped = query.reshape(len(query), key.size(1), -1, query.size(3))
    out = scaled_dot_product_attention(grouped, key, value, options["decoding_mask"], scale=options.get("scaling"))
    return out.reshape(len(query), 1, query.size(1), -1), None


def _recorded(compute: Callable[[], Tensor]) -> tuple[Callable[[], object], Tensor]:
    """A function that does `compute`'s work again, and the tensor that gets the result."""
    before, graph = torch.cuda.get_sync_debug_mode(), torch.cuda.CUDAGraph()
    # A model that reads a value on the host cannot be recorded. Here that raises, and leaves CUDA in order.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            compute()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    # Other threads, such as NCCL's, may go on using the GPU.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = compute()
    return graph.replay, result
