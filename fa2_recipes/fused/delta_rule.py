"""A gated delta net's scan by TRL's Triton kernels, with launches that suit the card and the fused blocks."""

import functools
from typing import Any

import torch
from torch import Tensor
from trl.kernels import tree_gated_delta_rule as stock

from fa2_recipes.attention.delta import CHUNK
from fa2_recipes.ops import head_sums

# The fastest of TRL's settings for each large kernel, on an H100 with 11,000 tokens and heads of 128.
HOPPER_SETTINGS = {
    "chunk_local_cumsum_scalar_kernel": {"num_warps": 2},
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel": {"BK": 64, "num_warps": 1},
    "recompute_w_u_fwd_kernel": {"num_warps": 4, "num_stages": 3},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 64, "num_warps": 4, "num_stages": 2},
    "chunk_fwd_kernel_o": {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 3},
    "chunk_bwd_kernel_dv_local": {"num_warps": 2, "num_stages": 2},
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 2},
    "chunk_bwd_kernel_dqkwg": {"num_warps": 4, "num_stages": 2},
    "prepare_wy_repr_bwd_kernel": {"num_warps": 4, "num_stages": 3},
}


def tuners() -> dict[str, Any]:
    """Triton's autotuner of each kernel in `HOPPER_SETTINGS`."""
    kernels = {name: getattr(stock, name) for name in HOPPER_SETTINGS}
    return {name: kernel if hasattr(kernel, "configs") else kernel.fn for name, kernel in kernels.items()}


def skip_tuning() -> bool:
    """On Hopper, gives TRL's kernels `HOPPER_SETTINGS`. Returns whether none is left to tune itself."""
    for name, tuner in tuners().items() if stock.IS_NVIDIA_HOPPER else ():
        wanted = HOPPER_SETTINGS[name].items()
        tuner.configs = [one for one in tuner.configs if wanted <= one.all_kwargs().items()] or tuner.configs
    return all(len(tuner.configs) == 1 for tuner in tuners().values())


@functools.cache
def widest_blocks() -> tuple[int, int]:
    """Of a head, as TRL has them: in two kernels of the backward pass, and in its last. Asking the driver is slow."""
    ada, ampere, hopper = map(stock.check_shared_mem, ("ada", "ampere", "hopper"))
    return 128 if hopper else 64 if ada else 32, 64 if ampere else 32


class Rule(stock.TreeGatedDeltaRule):
    """Takes queries and keys of length 1.

    TRL's own backward pass adds the heads' gradients in four slow passes. On Hopper it also refuses every Triton that
    miscompiles one kernel for some size of head. Here the self-check decides, for the model's own heads.
    """

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        (q, _, k, _, v, g, beta, solved), d_out, tree = ctx.saved_tensors, d_out.contiguous(), ctx.tree
        (_, tokens, heads, key_size), (value_heads, value_size) = k.shape, v.shape[2:]
        where = {"cu_seqlens": tree["tree_cu_seqlens_q"], "chunk_indices": tree["tree_chunk_indices"]}
        grid = len(where["chunk_indices"]), value_heads
        common = where | {"k": k, "g": g, "T": tokens, "H": heads, "HV": value_heads, "K": key_size, "V": value_size}
        common |= {"BT": CHUNK, "enable_fp_fusion": False}
        sizes = {"BK": max(1 << (key_size - 1).bit_length(), 16), "BV": max(1 << (value_size - 1).bit_length(), 16)}
        blocks, last_blocks = ({name: min(size, most) for name, size in sizes.items()} for most in widest_blocks())
        w, u = stock.recompute_w_u_fwd(k, v, beta, solved, g, **where)
        states, written = stock.forward_states(k, w, u, g, tree)
        # `u` is read no more, and takes the gradient that each chunk gives its own values.
        stock.chunk_bwd_kernel_dv_local[grid](q=q, do=d_out, dv=u, scale=ctx.scale, **common, **blocks)
        d_states, d_written = stock.backward_states(q, k, w, g, d_out, u, tree, ctx.scale)
        # For each value head: the queries' gradient, and the two terms of the keys'.
        parts, d_w, pieces = k.new_empty(3, tokens, value_heads, key_size), w, -(-key_size // blocks["BK"])
        d_gates, d_v, d_beta = g.new_empty(pieces + 1, *g.shape[1:]), u, torch.empty_like(beta)
        stock.chunk_bwd_kernel_dqkwg[(pieces, *grid)](
            q=q, v=written, h=states, do=d_out, dh=d_states, dv=d_written, dq=parts[0], dk=parts[1], dw=d_w,
            dg=d_gates[1:], scale=ctx.scale, B=1, USE_W=True, **common, **blocks,
        )  # fmt: skip
        stock.prepare_wy_repr_bwd_kernel[grid](
            v=v, beta=beta, A=solved, dw=d_w, du=d_written, dk=parts[2], dv=d_v, db=d_beta, dg=d_gates[0],
            **common, **last_blocks,
        )  # fmt: skip
        d_q, d_k, parts = torch.empty_like(q), torch.empty_like(k), parts.unflatten(2, (heads, -1))
        head_sums.add_up(parts[:1], d_q[0])
        head_sums.add_up(parts[1:], d_k[0])
        d_g = stock.chunk_local_cumsum_scalar(d_gates.sum(0, keepdim=True), reverse=True, **where)
        return d_q, d_k, d_v, d_g, d_beta, None, None, None
