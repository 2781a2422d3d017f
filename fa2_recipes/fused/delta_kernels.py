"""A gated delta net's scan by TRL's Triton kernels, which take a tree of segments, and its convolution by ours."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.kernels.tree_gated_delta_rule import tree_plan

from fa2_recipes.attention.delta import CHUNK, Heads
from fa2_recipes.attention.layout import Layout, upload
from fa2_recipes.attention.tree import Tree
from fa2_recipes.fused.delta_rule import Rule
from fa2_recipes.ops import short_conv, short_conv_input
from fa2_recipes.ops.short_conv_input import Reads

# A launch has a program for each segment and head, and CUDA allows 65,535 on that axis.
_MOST_SEGMENTS = 512


def scan(
    qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor, heads: Heads, layout: Layout, overwrite: bool = False
) -> Tensor:
    """As `attention.delta.reference`."""
    plan, reads = _plan(layout, weight.size(2))
    parts = _Convolution.apply(qkv, weight.squeeze(1), heads, reads, overwrite)
    # Autograd undoes these views with views. For an index it would fill a new tensor.
    inputs = (one.unsqueeze(0) for one in (*parts, decay, beta))
    return Rule.apply(*inputs, plan, heads.key_size**-0.5, False).squeeze(0)


class _Convolution(torch.autograd.Function):
    """Gives the scan's queries, keys and values in one pass. TRL's convolution would need three more."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, weight: Tensor, heads: Heads, reads: Reads, overwrite: bool
    ) -> tuple[Tensor, ...]:
        qkv = qkv if qkv.stride(1) == 1 else qkv.contiguous()
        ctx.save_for_backward(qkv, weight)
        ctx.reads, ctx.overwrite = reads, overwrite
        parts = tuple(qkv.new_empty(part.shape) for part in heads.split(qkv))
        short_conv.forward(qkv, weight, reads.windows, parts)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, weight), parts = ctx.saved_tensors, [grad.contiguous() for grad in grads]
        d_sums, d_qkv = qkv.new_empty(qkv.shape), qkv.detach() if ctx.overwrite else qkv.new_empty(qkv.shape)
        d_weight = short_conv.backward(qkv, weight, ctx.reads.windows, parts, d_sums, ctx.needs_input_grad[1])
        short_conv_input.fill(d_sums, weight, ctx.reads, d_qkv)
        return d_qkv, d_weight, None, None, None


@functools.lru_cache(maxsize=1)
def _plan(layout: Layout, width: int) -> tuple[dict[str, Any], Reads]:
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
    reads = Reads(*(upload(one, layout.device) for one in short_conv_input.indices(tree.windows(width))))
    return on_device | {"tree_levels": levels}, reads
