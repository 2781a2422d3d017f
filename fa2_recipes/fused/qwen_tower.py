"""Runs the vision towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5 with one attention call a layer, and no wait for the host.

The stock tower keeps the control flow. Without flash-attn it would attend to each window of each image in turn.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers import vision_utils
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

from fa2_recipes.attention.backends import attend_within
from fa2_recipes.attention.layout import upload
from fa2_recipes.fused.block import Forwards
from fa2_recipes.fused.projection import ALIGNMENT
from fa2_recipes.ops import glu, rms_norm, rotary


def precomputed(tower: Any, grid: Tensor, device: torch.device) -> dict[str, Any]:
    """What the tower would derive from `grid` on the device, derived on the host and given as its arguments."""
    config, merge = tower.config, tower.spatial_merge_size
    found = {
        "position_ids": vision_utils.get_vision_position_ids(grid, merge),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
    }
    longest = {"max_seqlen": int(found["cu_seqlens"].diff().max())}
    if hasattr(tower, "window_size"):
        windows = vision_utils.get_vision_window_index(grid, merge, tower.window_size, config.patch_size)
        found["window_index"], found["cu_window_seqlens"] = windows
        longest["max_window_seqlen"] = int(windows[1].diff().max())
    else:
        settings = tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        corners = vision_utils.get_vision_interpolation_indices_and_weights(grid, *settings)
        found["interp_indices"], found["interp_weights"] = corners
    return {name: upload(values.contiguous().numpy(), device) for name, values in found.items()} | longest


def forwards(tower: Any, has_adapter: bool) -> Forwards:
    """What stands in for the tower's modules. With an adapter, the linear layers and the norms stay stock."""
    found: Forwards = {tower.patch_embed: partial(_embed, tower.patch_embed.proj)}
    for block in tower.blocks:
        found[block.attn] = partial(_attend, block.attn, has_adapter)
        if not has_adapter and hasattr(block.mlp, "gate_proj") and tower.config.hidden_act == "silu":
            found |= {norm: partial(_norm, norm) for norm in (block.norm1, block.norm2)}
            found[block.mlp] = _GatedMlp(block.mlp)
    return found


def _embed(convolution: Any, patches: Tensor) -> Tensor:
    """The convolution's kernel is as large as a patch, so it is a linear layer."""
    return linear(patches.to(convolution.weight.dtype), convolution.weight.flatten(1), convolution.bias)


def _attend(
    module: Any,
    has_adapter: bool,
    x: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    max_seqlen: int,
    **_: Any,
) -> Tensor:
    states, heads = module.qkv(x).unflatten(1, (-1, module.head_dim)), module.num_heads
    query, key, value = states.split(heads, dim=1)
    if has_adapter:
        query, key = apply_rotary_pos_emb_vision(query, key, *position_embeddings)
    else:
        cos, sin = (table[:, : module.head_dim // 2].float() for table in position_embeddings)
        angles = rotary.Angles(cos, sin)
        rotary.forward(states[:, : 2 * heads], angles, None, states[:, : 2 * heads])
    return module.proj(attend_within(query, key, value, cu_seqlens, max_seqlen).flatten(1))


def _norm(module: Any, x: Tensor) -> Tensor:
    rms_norm.forward(x, rms_norm.Norm(module.weight, module.variance_epsilon), out := torch.empty_like(x))
    return out


class _GatedMlp:
    """Qwen2.5-VL's frozen MLP. Its width of 3,420 is no multiple of 8, which rules out the fast matrix products.

    So gate and up are joined and padded with zeros. The module's weights become views of these, and take no more room.
    """

    def __init__(self, mlp: Any) -> None:
        width, inputs = mlp.down_proj.in_features, (mlp.gate_proj, mlp.up_proj)
        spare = -width % ALIGNMENT
        self._weight = torch.cat([pad(layer.weight, (0, 0, 0, spare)) for layer in inputs])
        self._bias = torch.cat([pad(layer.bias, (0, spare)) for layer in inputs])
        self._down: nn.Linear = mlp.down_proj
        self._down_weight = pad(self._down.weight, (0, spare))
        for layer, rows in zip(inputs, self._weight.chunk(2), strict=True):
            layer.weight.data = rows[:width]
        self._down.weight.data = self._down_weight[:, :width]

    def __call__(self, x: Tensor) -> Tensor:
        gated = x.new_empty(len(x), self._down_weight.size(1))
        glu.forward(linear(x, self._weight, self._bias), gated)
        return linear(gated, self._down_weight, self._down.bias)
