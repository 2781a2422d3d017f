"""One attention over a `Layout`, from each kernel. The only module that imports flash-attn."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

from fa2_recipes.attention.layout import Layout

FLASH = ("flash_attn", "torch_flash")


@dataclass(frozen=True)
class Options:
    scale: float | None = None
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """One more score for each head, which takes its share of the softmax and has no value."""
    is_causal: bool = True


def attend(backend: str, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    """Takes and returns `[tokens, heads, head size]`. Keys and values may have fewer heads."""
    if torch.is_autocast_enabled(device := query.device.type):
        # Trainable fp32 embeddings or norms make q and k fp32, and autocast does not cast for outside kernels.
        query, key, value = (states.to(torch.get_autocast_dtype(device)) for states in (query, key, value))
    return attend_gathered(backend, query, layout.gather(key), layout.gather(value), layout, options)


def attend_gathered(
    backend: str, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options
) -> Tensor:
    """For keys and values that are laid out by segment already."""
    if missing := unsupported(backend, options):
        raise NotImplementedError(f"{backend} has no {missing}")
    out = BACKENDS[backend](query, key, value, layout, options)
    if (runs := layout.both_ways(options.window)) is None:
        return out
    # FlashAttention takes no mask, so the queries that also see ahead are computed again, by a call that is not causal.
    places, apart = runs.apart
    states = query.index_select(0, places), key.index_select(0, apart.index), value.index_select(0, apart.index)
    return out.index_copy(0, places, BACKENDS[backend](*states, apart, replace(options, is_causal=False)))


def attend_with_logsumexp(
    backend: str, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options
) -> tuple[Tensor, Tensor]:
    """From a FlashAttention kernel: what `attend_gathered` gives, and the softmax's logsumexp as `[heads, tokens]`."""
    if backend == "flash_attn":
        return _flash_attn(query, key, value, layout, options, return_attn_probs=True)[:2]
    from torch.nn.attention.varlen import AuxRequest

    return _torch_flash(query, key, value, layout, options, return_aux=AuxRequest(lse=True))


def attend_within(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """A vision tower's attention: each token sees all of its segment, and `offsets` says where the segments begin."""
    if query.is_cuda and query.itemsize == 2 and torch.cuda.get_device_capability(query.device) >= (8, 0):
        return _varlen_attn()(query, key, value, offsets, offsets, longest, longest)
    lengths = offsets.diff().tolist()
    segments = zip(*(states.transpose(0, 1)[None].split(lengths, dim=2) for states in (query, key, value)), strict=True)
    return torch.cat([scaled_dot_product_attention(*states)[0].transpose(0, 1) for states in segments])


def unsupported(backend: str, options: Options) -> str | None:
    if options.sinks is not None and backend != "eager":
        return "attention sinks"
    if options.softcap and backend in ("torch_flash", "sdpa"):
        return "soft-capping"
    return "attention dropout" if options.dropout and backend == "torch_flash" else None


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options, **more: Any) -> Any:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        *(query, key, value, layout.query_offsets, layout.key_offsets, layout.longest_query, layout.longest_key),
        dropout_p=options.dropout,
        softmax_scale=options.scale,
        causal=options.is_causal,
        window_size=_window(layout, options),
        softcap=options.softcap or 0.0,
        **more,
    )


def _torch_flash(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options, **more: Any) -> Any:
    return _varlen_attn()(
        *(query, key, value, layout.query_offsets, layout.key_offsets, layout.longest_query, layout.longest_key),
        scale=options.scale,
        window_size=_window(layout, options),
        **more,
    )


@functools.cache
def _varlen_attn() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn

    # PyTorch 2.11 takes fewer key heads as they come; later versions want to be told.
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        return functools.partial(varlen_attn, enable_gqa=True)
    return varlen_attn


def _window(layout: Layout, options: Options) -> tuple[int, int]:
    back = options.window - 1 if options.window and options.window < layout.longest_key else -1
    return back, 0 if options.is_causal else -1


def _by_segment(
    kernel: Callable[[Tensor, Tensor, Tensor, Options], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    options: Options,
) -> Tensor:
    """One call a segment, so that memory grows with the longest row and not with the square of the micro-batch."""
    groups = query.size(1) // key.size(1)
    keys, values = (states.repeat_interleave(groups, dim=1).split(layout.key_lengths) for states in (key, value))
    outputs = [
        kernel(q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None], options)[0].transpose(0, 1)
        for q, k, v in zip(query.split(layout.query_lengths), keys, values, strict=True)
    ]
    return torch.cat(outputs)


def _visible(query: Tensor, key: Tensor, options: Options) -> Tensor:
    queries, keys = query.size(2), key.size(2)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    mask = mask.tril(keys - queries) if options.is_causal else mask
    return mask.triu(keys - queries - options.window + 1) if options.window else mask


def _sdpa(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    square = options.is_causal and query.size(2) == key.size(2) and (options.window or key.size(2)) >= key.size(2)
    mask = None if square else _visible(query, key, options)
    return scaled_dot_product_attention(query, key, value, mask, options.dropout, square, scale=options.scale)


def _eager(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    scores = query @ key.mT * (options.scale or query.size(-1) ** -0.5)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.masked_fill(~_visible(query, key, options), -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.size(2)]
    return dropout(weights.to(value.dtype), options.dropout) @ value


BACKENDS: dict[str, Callable[[Tensor, Tensor, Tensor, Layout, Options], Tensor]] = {
    "flash_attn": _flash_attn,
    "torch_flash": _torch_flash,
    "sdpa": functools.partial(_by_segment, _sdpa),
    "eager": functools.partial(_by_segment, _eager),
}
