"""A gated delta net's scan by TRL's Triton kernels, which take a tree of segments, and its convolution by ours."""

import functools
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from trl.kernels import tree_gated_delta_rule
from trl.kernels.tree_gated_delta_rule import TreeGatedDeltaRule, tree_plan

from fa2_recipes.attention.delta import CHUNK, Heads
from fa2_recipes.attention.layout import Layout, upload
from fa2_recipes.attention.tree import Tree
from fa2_recipes.ops import short_conv, short_conv_input
from fa2_recipes.ops.short_conv_input import Reads

# A launch has a program for each segment and head, and CUDA allows 65,535 on that axis.
_MOST_SEGMENTS = 512
# The fastest of TRL's settings for each large kernel, on an H100 with 11,000 tokens and heads of 128.
HOPPER_SETTINGS = {
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel": {"BK": 64, "num_warps": 1},
    "recompute_w_u_fwd_kernel": {"num_warps": 4, "num_stages": 3},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 64, "num_warps": 4, "num_stages": 2},
    "chunk_fwd_kernel_o": {"BK": 64},
    "chunk_bwd_kernel_dv_local": {"num_warps": 2, "num_stages": 2},
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 2},
    "chunk_bwd_kernel_dqkwg": {"num_warps": 4, "num_stages": 2},
    "prepare_wy_repr_bwd_kernel": {"num_warps": 4, "num_stages": 3},
}


def skip_tuning() -> bool:
    """On Hopper, gives TRL's kernels `HOPPER_SETTINGS` and returns True. Elsewhere they tune themselves."""
    if tree_gated_delta_rule.IS_NVIDIA_HOPPER:
        for name, wanted in HOPPER_SETTINGS.items():
            kernel = getattr(tree_gated_delta_rule, name)
            kernel.configs = [
                one for one in kernel.configs if wanted.items() <= one.all_kwargs().items()
            ] or kernel.configs
    return tree_gated_delta_rule.IS_NVIDIA_HOPPER


def scan(qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor, heads: Heads, layout: Layout) -> Tensor:
    """As `attention.delta.reference`."""
    plan, reads = _plan(layout, weight.size(2))
    # Autograd undoes these views with views. For an index it would fill a new tensor.
    inputs = (one.unsqueeze(0) for one in (*_Convolution.apply(qkv, weight.squeeze(1), heads, reads), decay, beta))
    return _Rule.apply(*inputs, plan, heads.key_size**-0.5, False).squeeze(0)


class _Rule(TreeGatedDeltaRule):
    """TRL's scan, with two names of its module replaced for the backward pass."""

    _REPLACED: ClassVar[dict[str, Any]] = {
        # On Hopper, TRL refuses every Triton that miscompiles this pass for some size of head. Here the self-check
        # decides: it has compared this very kernel with the PyTorch scan, for the model's own heads.
        "TRITON_ABOVE_3_7_1": True,
        # It asks the driver, which takes a millisecond, three times in each layer.
        "check_shared_mem": functools.cache(tree_gated_delta_rule.check_shared_mem),
    }

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        names = vars(tree_gated_delta_rule)
        own = {name: names[name] for name in _Rule._REPLACED}
        names.update(_Rule._REPLACED)
        try:
            return TreeGatedDeltaRule.backward(ctx, d_out)
        finally:
            names.update(own)


class _Convolution(torch.autograd.Function):
    """Gives the scan's queries, keys and values in one pass. TRL's convolution would need three more."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, weight: Tensor, heads: Heads, reads: Reads) -> tuple[Tensor, ...]:
        qkv = qkv if qkv.stride(1) == 1 else qkv.contiguous()
        ctx.save_for_backward(qkv, weight)
        ctx.reads, parts = reads, tuple(qkv.new_empty(part.shape) for part in heads.split(qkv))
        short_conv.forward(qkv, weight, reads.windows, parts)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, weight), parts = ctx.saved_tensors, [grad.contiguous() for grad in grads]
        d_sums, d_qkv = qkv.new_empty(qkv.shape), qkv.new_empty(qkv.shape)
        d_weight = short_conv.backward(qkv, weight, ctx.reads.windows, parts, d_sums, ctx.needs_input_grad[1])
        short_conv_input.fill(d_sums, weight, ctx.reads, d_qkv)
        return d_qkv, d_weight, None, None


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
