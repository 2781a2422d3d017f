"""A gated delta net's convolution and scan by TRL's Triton kernels, which take a tree of segments."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.kernels.tree_gated_delta_rule import TreeConv1d, TreeGatedDeltaRule, tree_plan

from fa2_recipes.attention.delta import CHUNK, Heads
from fa2_recipes.attention.layout import Layout, upload
from fa2_recipes.attention.tree import Tree
from fa2_recipes.ops import rms_norm, rotary

# What transformers adds to the squared length of a query or a key.
_EPS = 1e-6
# A launch has a program for each segment and head, and CUDA allows 65,535 on that axis.
_MOST_SEGMENTS = 512


def scan(qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor, heads: Heads, layout: Layout) -> Tensor:
    """As `attention.delta.reference`."""
    plan, windows = _plan(layout, weight.size(2))
    # Autograd undoes these views with views. For an index it would fill a new tensor.
    mixed = TreeConv1d.apply(qkv.T.unsqueeze(0), weight.squeeze(1), None, windows, plan["tree_cu_seqlens_q"], True, 1)
    inputs = (one.unsqueeze(0) for one in (*_Split.apply(mixed.squeeze(0).T, heads), decay, beta))
    return TreeGatedDeltaRule.apply(*inputs, plan, heads.key_size**-0.5, False).squeeze(0)


class _Split(torch.autograd.Function):
    """Contiguous queries, keys and values, the first two of length 1.

    TRL would copy them first, and then tune its own norm again for each new range of token counts.
    """

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, heads: Heads) -> tuple[Tensor, ...]:
        ctx.save_for_backward(mixed)
        ctx.heads, (*sources, value) = heads, heads.split(mixed)
        results = [source.new_empty(source.shape) for source in sources]
        for source, result in zip(sources, results, strict=True):
            rotary.forward(source, None, _unit_length(heads.key_size, mixed.device), result)
        return *results, value.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        heads, (mixed,) = ctx.heads, ctx.saved_tensors
        d_mixed = torch.empty_like(mixed)
        *targets, d_value = heads.split(d_mixed)
        for grad, source, target in zip(grads, heads.split(mixed), targets, strict=False):
            rotary.backward(grad.contiguous(), source, None, _unit_length(heads.key_size, mixed.device), target)
        d_value.copy_(grads[2])
        return d_mixed, None


@functools.cache
def _unit_length(size: int, device: torch.device) -> rms_norm.Norm:
    """The RMS norm that gives a vector the length 1."""
    return rms_norm.Norm(torch.full((size,), size**-0.5, dtype=torch.float32, device=device), _EPS / size)


@functools.lru_cache(maxsize=1)
def _plan(layout: Layout, width: int) -> tuple[dict[str, Any], Tensor]:
    """The kernels' indices, for all layers. They are made on the host: on a GPU, that would wait for its queue."""
    tree = Tree(layout)
    plan = tree_plan(
        {
            "tree_cu_seqlens_q": torch.from_numpy(tree.offsets).int(),
            "tree_segment_parents": torch.from_numpy(tree.parents),
            "tree_segment_depths": torch.from_numpy(tree.depths),
            "tree_level_sizes": np.bincount(tree.depths).tolist(),
            "tree_n_chunks": int((-(-tree.lengths // CHUNK)).sum()),
        }
    )
    launches = (part for level in plan.pop("tree_levels") for part in level.split(_MOST_SEGMENTS))
    levels = [upload(part.numpy(), layout.device) for part in launches]
    on_device = {name: upload(values.numpy(), layout.device) for name, values in plan.items()}
    return on_device | {"tree_levels": levels}, upload(tree.windows(width).astype(np.int32), layout.device)
