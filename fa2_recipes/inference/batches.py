"""Groups prompts into the largest batches that memory allows.

A decoding step launches the same kernels for any number of rows, and on a GPU launching them takes most of its time.
So the rate of generation grows with the batch.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fa2_recipes import architecture, hardware, internals

# An estimate of where the GPU itself bounds a step, so that more rows only add padding.
MOST_ROWS = 1024


def free_memory() -> int:
    """The bytes that one batch may take, beside the tensors that exist already."""
    device = hardware.device()
    if device.type == "cpu":
        # A CPU gains little from large batches.
        return min(hardware.available_memory() // 8, 2**31)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * torch.cuda.mem_get_info(device)[1]
    return int(0.85 * (min(hardware.available_memory(), allowed) - torch.cuda.memory_allocated(device)))


def copy_bytes(model: Any) -> int:
    """What autocast will take for its half-precision copies of the trainable weights, which it keeps until it ends."""
    if not torch.is_autocast_enabled(hardware.device().type):
        return 0
    return sum(2 * weight.numel() for weight in model.parameters() if weight.requires_grad)


def row_bytes(model: Any, prompt_tokens: int, new_tokens: int) -> int:
    """An estimate of the peak memory for each row of a batch."""
    config, device = model.config.get_text_config(), hardware.device().type
    # After fp32 embeddings, as when all weights train, the rotated keys in the cache are fp32 under autocast too.
    is_wide = any(weight.dtype == torch.float32 for weight in model.get_input_embeddings().parameters())
    size = 2 if torch.is_autocast_enabled(device) and not is_wide else 4
    heads = architecture.largest(config, "num_attention_heads") or 1
    key_heads = architecture.largest(config, "num_key_value_heads") or heads
    # Two more layers' worth, as the cache is copied whenever it grows.
    cache = 2 * (config.num_hidden_layers + 2) * key_heads * architecture.head_size(config) * size
    # While the prompt is read: an MLP's products and their LoRA terms, and a mask or eager attention's scores.
    widest = max(architecture.largest(config, "intermediate_size") or 0, 4 * config.hidden_size)
    scores = prompt_tokens * (10 * heads if internals.attention_of(config) == "eager" else 1 + size)
    logits = 12 * config.vocab_size
    return (prompt_tokens + new_tokens) * cache + prompt_tokens * (6 * size * widest + scores) + logits


def next_size(model: Any, waiting: Sequence[tuple[int, int]], room: int) -> int:
    """How many rows make the next batch. `waiting` has each row's prompt length and token limit, longest first."""
    most = min(max(room // row_bytes(model, *waiting[0]), 1), MOST_ROWS)
    # A prompt near the model's last position has a lower limit, which must not cut its neighbours' answers.
    return sum(limit == waiting[0][1] for _, limit in waiting[:most])
