"""The bytes that training takes, counted from a model's shapes. Needs no weights and no GPU."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fa2_recipes.architecture import base_of, head_size, largest

Path = Literal["fused", "packed", "padded"]

# Two weights a byte, and a byte of scale for each 64.
_NF4_BYTES = 0.5 + 1 / 64
# cuBLAS's workspaces and the many small tensors.
_SUNDRIES = 100 * 2**20


@dataclass(frozen=True)
class Footprint:
    layers: int
    weights: int
    """The frozen and the trainable weights."""
    state: int
    """Gradients and Adam's two moments."""
    scratch: int
    """Buffers whose size does not follow the tokens."""
    cacheable: int
    """One layer's weights, ready for the fused products. 0 on the other paths."""
    kept: int
    """Per token and layer: the activations that the backward pass needs."""
    boundary: int
    """Per token and layer: the input from which they can be recomputed."""
    working: int
    """Per token: what lives only during one layer's backward pass."""
    head: int
    """Per token: what lives only while the head runs."""
    layer_weights: int
    """The number of weights in one layer."""

    def need(self, tokens: int, recomputed: int, cached: int = 0, offload: bool = False) -> int:
        """The peak for one micro-batch. The first layers are recomputed, so the kept ones are freed before that."""
        stored = (self.layers - recomputed) * self.kept + min(recomputed, 2 if offload else recomputed) * self.boundary
        working = max(self.working + self.kept * (recomputed == self.layers), self.head)
        # The layers that are not cached share one layer's buffers.
        buffers = min(cached + 1, self.layers) * self.cacheable
        return self.weights + self.state + self.scratch + buffers + tokens * (stored + working)


def measure(
    model: nn.Module,
    *,
    path: Path,
    dtype: torch.dtype,
    quantized: bool,
    keys_per_token: float = 1.0,
    copies: int = 0,
    weight_shards: int = 1,
    state_shards: int = 1,
) -> Footprint:
    """`model` holds its adapter, and may be on the meta device. `copies` counts more copies of what trains."""
    config, unit = base_of(model).config.get_text_config(), dtype.itemsize
    layers, hidden, vocabulary = config.num_hidden_layers, config.hidden_size, config.vocab_size
    heads, width = largest(config, "num_attention_heads") or 1, head_size(config)
    queries, keys = heads * width, (largest(config, "num_key_value_heads") or heads) * width
    inner = _inner_width(config)

    trainable = sum(_count(weight) for weight in model.parameters() if weight.requires_grad)
    frozen = sum(_count(weight) for weight in model.parameters() if not weight.requires_grad)
    linear = [
        _count(module.weight)
        for module in model.modules()
        if isinstance(module, nn.Linear | Conv1D) and not module.weight.requires_grad
        if _count(module.weight) != vocabulary * hidden
    ]
    in_4_bits = sum(linear) if quantized else 0
    weights = in_4_bits * _NF4_BYTES + (frozen - in_4_bits) * unit + 4 * trainable
    gathered = 2 * keys * keys_per_token if keys_per_token > 1 else 0
    # Attention's backward pass: dq with its fp32 accumulator, and dk and dv for every query head.
    attention = 4 * queries + unit * (2 * queries + 2 * (queries + keys) * keys_per_token)

    if path == "fused":
        kept = unit * (4 * hidden + 2 * queries + 2 * keys + gathered + 2 * inner + 256)
        kept += unit * (queries + keys) if config.model_type == "qwen3" else 0
        # Those gradients are then copied into buffers that exist already.
        attention += unit * (queries + 2 * keys + gathered)
        # SwiGLU's backward pass has 1.4 bytes of partial sums for each of its values.
        working = max(unit * (inner + 2 * hidden) + 1.4 * inner, attention - unit * 2 * inner)
        head = unit * (vocabulary // 4 + 4 * hidden)
        # A micro-batch's gradients exist beside the sum of the earlier ones.
        scratch, cacheable = 4.0 * trainable, 1.05 * unit * sum(linear) / layers
    else:
        # Norms keep their input in fp32, and more copies when their own weights train.
        kept = unit * (3 * hidden + 2 * queries + 2 * keys + gathered + 4 * inner) + (8 if frozen else 22) * hidden
        head = 16 * hidden
        working = max(unit * 4 * inner, attention) + 12 * hidden
        # Autocast's copies of what trains, a dequantized weight, and the tiles of TRL's head.
        scratch = unit * (trainable * (unit < 4) + 2 * max(linear, default=0) + 2**12 * min(vocabulary, 2**15))
        # A trainable head's gradient is made apart, and then added.
        scratch += 4 * vocabulary * hidden if trainable >= vocabulary * hidden else 0
        cacheable = 0
    if weight_shards > 1:
        # The embeddings, the head and two layers are whole at a time.
        scratch = scratch / weight_shards + 4 * 2 * vocabulary * hidden + 2 * weights / layers
    return Footprint(
        layers=layers,
        weights=int(weights / weight_shards) + 4 * trainable * copies,
        state=12 * trainable // state_shards,
        scratch=int(scratch) + _SUNDRIES,
        cacheable=int(cacheable),
        kept=int(kept),
        boundary=hidden * (4 if frozen == 0 else unit),
        working=int(working),
        head=head,
        layer_weights=max(frozen + trainable - vocabulary * hidden, 1) // layers + 1,
    )


def _count(weight: torch.Tensor) -> int:
    quantized = getattr(weight, "quant_state", None)
    return quantized.shape.numel() if quantized else getattr(weight, "ds_numel", weight.numel())


def _inner_width(config: Any) -> int:
    dense = largest(config, "intermediate_size") or 4 * config.hidden_size
    experts = largest(config, "num_experts_per_tok")
    return experts * (largest(config, "moe_intermediate_size") or dense) if experts else dense
