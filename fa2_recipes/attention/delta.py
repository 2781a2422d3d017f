"""The token mixing of a gated delta net on packed rows: a short causal convolution, and then the recurrent scan.

Both read a token's own sequence only. `reference` needs nothing but PyTorch; `fused/delta_kernels.py` is the fast form.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu, softplus
from torch.utils.checkpoint import checkpoint

from fa2_recipes.attention.layout import Layout, upload
from fa2_recipes.attention.tree import Tree

CHUNK = 64
"""The tokens that a scan takes at once."""
# The PyTorch scan holds some twenty fp32 copies of its values, so a call gets only this many tokens.
_MOST_TOKENS = 2048


class Heads(NamedTuple):
    """The numbers of key heads and of value heads, and their sizes. The queries have the keys' shape."""

    keys: int
    values: int
    key_size: int
    value_size: int

    @staticmethod
    def of(config: Any) -> "Heads":
        counts = config.linear_num_key_heads, config.linear_num_value_heads
        return Heads(*counts, config.linear_key_head_dim, config.linear_value_head_dim)

    @property
    def widths(self) -> list[int]:
        """Those of the queries, the keys and the values."""
        return [self.keys * self.key_size, self.keys * self.key_size, self.values * self.value_size]

    def split(self, qkv: Tensor) -> list[Tensor]:
        parts, sizes = qkv.split(self.widths, dim=-1), (self.key_size, self.key_size, self.value_size)
        return [part.unflatten(-1, (-1, size)) for part, size in zip(parts, sizes, strict=True)]


Scan = Callable[..., Tensor]
"""As `reference`."""


def gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """From the two narrow projections: the log of the state's decay, in fp32, and how strongly a token writes."""
    return -a_log.float().exp() * softplus(a.float() + dt_bias), b.sigmoid()


def reference(
    qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor, heads: Heads, layout: Layout, overwrite: bool = False
) -> Tensor:
    """Runs transformers' PyTorch scan on batches of segments, each from its parent's final state.

    `qkv` is `[tokens, channels]`, the convolution's `weight` `[channels, 1, width]`, and the gates `[tokens, value
    heads]`. Returns `[tokens, value heads, value size]`. The backward pass computes each batch again. With
    `overwrite`, a scan may turn `qkv` into its own gradient.
    """
    plan = _plan(layout, weight.size(2))
    # Index -1 finds a row of zeros. With gates of zero, padding leaves the state as it is.
    inputs = (pad(values, (0, 0, 0, 1))[plan.tokens].split(plan.sizes) for values in (qkv, decay, beta))
    states: dict[int, Tensor] = {}
    outputs = []
    for segments, *flat in zip(plan.batches, *inputs, strict=True):
        batch = [values.unflatten(0, (len(segments), -1)) for values in flat]
        initial = [states[plan.parents[one]] for one in segments if plan.parents[one] >= 0]
        out, final = checkpoint(_mix, heads, weight, *batch, *initial, use_reentrant=False, preserve_rng_state=False)
        outputs.append(out.flatten(0, 1))
        states |= {one: state for one, state in zip(segments, final, strict=True) if one in plan.parents}
    return torch.cat(outputs)[plan.places]


@functools.cache
def in_pytorch(function: Any) -> Callable[..., Any]:
    """A function of transformers, without the wrappers that hand it over to another library, or warn."""
    if isinstance(function, torch.nn.Module):
        # Where `kernels` is installed, it has made a module around the function.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _mix(heads: Heads, weight: Tensor, qkv: Tensor, decay: Tensor, beta: Tensor, *states: Tensor) -> Any:
    """Each row begins with the tokens that only the convolution reads."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    before, initial = weight.size(2) - 1, torch.stack(states) if states else None
    with torch.autocast(qkv.device.type, enabled=False):
        mixed = silu(conv1d(qkv.mT.float(), weight.float(), groups=len(weight))).mT
        out, final = in_pytorch(torch_chunk_gated_delta_rule)(
            *(*heads.split(mixed), decay[:, before:], beta[:, before:]),
            initial_state=initial,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    return out.to(qkv.dtype), final


class _Plan(NamedTuple):
    parents: list[int]
    batches: list[list[int]]
    """Segments of one depth and one number of chunks. Parents come before their children."""
    tokens: Tensor
    """The tokens of the batches' padded rows, end to end."""
    sizes: list[int]
    """How many of those each batch has."""
    places: Tensor
    """Where each token lies in the batches' outputs."""


@functools.lru_cache(maxsize=1)
def _plan(layout: Layout, width: int) -> _Plan:
    tree = Tree(layout, _MOST_TOKENS)
    kinds = list(zip(tree.depths, -(-tree.lengths // CHUNK), strict=True))
    batches = []
    for (_, chunks), alike in itertools.groupby(sorted(range(len(kinds)), key=kinds.__getitem__), kinds.__getitem__):
        segments, count = list(alike), max(_MOST_TOKENS // (chunks * CHUNK), 1)
        batches += [segments[start : start + count] for start in range(0, len(segments), count)]
    windows, inputs, outputs = tree.windows(width), [], []
    for batch in batches:
        starts, lengths = tree.offsets[batch], tree.lengths[batch, None]
        steps = np.arange(lengths.max())
        own = np.where(steps < lengths, starts[:, None] + steps, -1)
        inputs.append(np.hstack([windows[starts, :0:-1], own]).ravel())
        outputs.append(own.ravel())
    places = np.argsort(np.concatenate(outputs))[-len(windows) :]
    tokens, sizes = upload(np.concatenate(inputs), layout.device), [len(one) for one in inputs]
    return _Plan(tree.parents.tolist(), batches, tokens, sizes, upload(places, layout.device))
