"""Keeps packed rows apart in a model's gated delta nets, and picks their scan by running it."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from fa2_recipes.attention import delta
from fa2_recipes.attention.cached import CachedLayout
from fa2_recipes.attention.layout import Layout
from fa2_recipes.errors import first_line
from fa2_recipes.execution import route
from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.models import families
from fa2_recipes.models.families.description import DeltaNet
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console

# For each sequence of the probe: how many tokens it borrows from the one before, and how many are its own.
_SEQUENCES = ((0, 220), (150, 70), (152, 40), (70, 70), (0, 66), (0, 2))
_INPUTS = ("queries", "keys", "values", "filters", "decay", "writing strengths")
_RESULTS = ("outputs", *(f"gradients of the {name}" for name in _INPUTS))
# Rounding to half precision explains about a quarter of this.
_TOLERANCE = 0.03
_STOCK_FUNCTIONS = ("causal_conv1d_fn", "torch_chunk_gated_delta_rule")


class DeltaNets:
    """The described delta nets of a model, which may have none, and the scan that they take on packed rows."""

    def __init__(self, base: PreTrainedModel) -> None:
        self._config, family = base.config.get_text_config(), families.of(base.config)
        self.modules: dict[nn.Module, DeltaNet] = {}
        if family and family.delta_net and not base.is_remote_code():
            part = family.delta_net
            layers = (layer for layer in base.get_decoder().layers if family.mixer(layer) is part)
            # PEFT wraps one that trains whole, with copies. The reference runs another copy than the policy.
            inside = (module for layer in layers for module in layer.get_submodule(part.module).modules())
            self.modules = {module: part for module in inside if part.output in dict(module.named_children())}
        self.obstacle: str | None = "the kernels were not checked"
        """What keeps TRL's kernels out. The self-check decides."""

    def __str__(self) -> str:
        if self.obstacle:
            return f"transformers' PyTorch scan, on packed rows: {self.obstacle}"
        return "TRL's Triton kernels: they agree with the PyTorch scan here"

    @property
    def scan(self) -> delta.Scan:
        return delta.reference if self.obstacle else _kernels()

    def kernel_obstacle(self, dtype: torch.dtype) -> str | None:
        """Why the kernels cannot serve this model on this machine, or None."""
        if obstacle := _machine_obstacle(dtype):
            return obstacle
        return trial(delta.Heads.of(self._config), self._config.linear_conv_kernel_dim, dtype)

    def forwards(self) -> dict[nn.Module, Callable[..., Tensor]]:
        """For each delta net, a `forward` for packed rows that still calls its own projections and its norm."""
        return {module: functools.partial(self._forward, module, part) for module, part in self.modules.items()}

    def stock_in_pytorch(self) -> AbstractContextManager[None]:
        """Inside, the stock delta nets are a reference: they take no kernel of fla's, which TRL's are made from."""
        files = {sys.modules[type(module).__module__] for module in self.modules}
        plain = ((file, name, delta.in_pytorch(getattr(file, name))) for file in files for name in _STOCK_FUNCTIONS)
        return overridden(*((file, name, functools.partial(_recomputed, one)) for file, name, one in plain))

    def _forward(
        self, module: Any, part: DeltaNet, hidden_states: Tensor, *, packed_layout: Layout | CachedLayout, **_: Any
    ) -> Tensor:
        projected = [getattr(module, name)(hidden_states) for name in part.inputs]
        qkv, b, a, z = (one.squeeze(0) for one in (part.regroup(module, *projected) if part.regroup else projected))
        if torch.is_autocast_enabled(device := qkv.device.type):
            # A 4-bit layer answers in the dtype of its input, which is fp32 if the embeddings train.
            qkv, b = (one.to(torch.get_autocast_dtype(device)) for one in (qkv, b))
        filters, rates = module.conv1d.weight, (module.A_log, module.dt_bias)
        if isinstance(packed_layout, CachedLayout):
            with torch.autocast(device, enabled=False):
                out = packed_layout.scan(
                    module.layer_idx, [*(one.contiguous() for one in (qkv, b, a)), filters, *rates]
                )
        else:
            out = self.scan(qkv, filters, *delta.gates(b, a, *rates), delta.Heads.of(self._config), packed_layout)
        return getattr(module, part.output)(module.norm(out, z.view_as(out)).flatten(1).unsqueeze(0))


def _kernels() -> delta.Scan:
    from fa2_recipes.fused import delta_kernels

    return delta_kernels.scan


def _recomputed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Even on short rows, the PyTorch scans of all layers would hold gigabytes."""
    return checkpoint(functools.partial(function, **kwargs), *args, use_reentrant=False)


def _machine_obstacle(dtype: torch.dtype) -> str | None:
    if hardware.device().type != "cuda":
        return "the kernels need a GPU"
    if dtype == torch.float32:
        return "the kernels would round fp32 to TF32"
    obstacle = route.triton_obstacle()
    return obstacle and f"the kernels need Triton, and {obstacle}"


def trial(heads: delta.Heads, width: int, dtype: torch.dtype) -> str | None:
    """Runs both passes of the kernels beside the PyTorch scan, and says what went wrong, if anything.

    The kernels get their settings here, once for each shape of heads, so the run uses the code that was compared.
    """
    from fa2_recipes.fused import delta_rule
    from fa2_recipes.ops.compiling import compile_for
    from fa2_recipes.ops.dispatch import KERNEL_ERRORS

    if not (is_tuned := delta_rule.skip_tuning()):
        console.say("delta net", "tuning and checking TRL's kernels, which takes minutes until Triton has cached them")
    layout = probe()
    inputs, d_out = probe_inputs(heads, width, sum(layout.query_lengths), dtype)

    def results(scan: delta.Scan) -> list[Tensor]:
        qkv, weight, decay, beta = leaves = [one.detach().requires_grad_() for one in inputs]
        with torch.enable_grad():
            out = scan(qkv, weight, decay, beta, heads, layout)
        d_qkv, *others = torch.autograd.grad(out, leaves, d_out)
        return [one.detach().float() for one in (out, *heads.split(d_qkv), *others)]

    try:
        if is_tuned:
            compile_for(lambda: results(_kernels()))
        found = results(_kernels())
    except KERNEL_ERRORS as error:
        return f"the kernels fail here ({first_line(error)})"
    for name, ours, theirs in zip(_RESULTS, found, results(delta.reference), strict=True):
        if not (gap := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
            return f"the kernels failed their self-check, as their {name} are off by {gap:.1%}"
    return None


def probe() -> Layout:
    """Sequences of several chunks that branch at three depths, within a chunk and within the convolution's reach."""
    keys, total = [np.arange(0)], 0
    for borrowed, own in _SEQUENCES:
        keys.append(np.concatenate([keys[-1][:borrowed], np.arange(total, total + own)]))
        total += own
    return Layout([own for _, own in _SEQUENCES], keys[1:], hardware.device())


def probe_inputs(heads: delta.Heads, width: int, tokens: int, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
    """A scan's inputs, and a gradient for its output."""
    generator, channels = torch.Generator().manual_seed(0), sum(heads.widths)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(hardware.device())

    # From heads that remember whole sequences, so that a wrong state shows, to heads that soon forget.
    rates = torch.logspace(-3, -1, heads.values, device=hardware.device())
    decay, beta = -rates * normal(tokens, heads.values).abs(), normal(tokens, heads.values).sigmoid()
    qkv, weight = normal(tokens, channels), normal(channels, 1, width) / width**0.5
    return [qkv.to(dtype), weight.to(dtype), decay, beta.to(dtype)], normal(tokens, heads.values, heads.value_size).to(
        dtype
    )
