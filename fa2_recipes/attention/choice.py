"""Picks the attention back end by running it, and explains each one that does not run."""

import functools
import importlib.util
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from fa2_recipes.attention.backends import BACKENDS, FLASH, Options, attend, unsupported
from fa2_recipes.attention.layout import Layout
from fa2_recipes.errors import InputError, first_line
from fa2_recipes.inspection import architecture, internals
from fa2_recipes.system import hardware

REBUILD = "pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir flash-attn"


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str

    @property
    def stock_name(self) -> str:
        """What transformers calls this back end, for padded rows."""
        return {"flash_attn": "flash_attention_2", "eager": "eager"}.get(self.backend, "sdpa")


def choose(requested: str, model: PreTrainedModel, dtype: torch.dtype, packed: bool) -> Choice:
    """The first back end that serves `model` here, or the `requested` one if it does. Needs no weights."""
    passed_over: list[str] = []
    for backend in BACKENDS if requested == "auto" else [requested]:
        obstacle = _model_obstacle(backend, model, packed) or kernel_obstacle(backend, dtype, *_needs(model))
        if obstacle is None:
            reason = "; ".join(dict.fromkeys(passed_over)) or "it imports and runs"
            return Choice(backend, reason if requested == "auto" else "as asked")
        passed_over.append(obstacle)
    raise InputError(f"--attention {requested} cannot be used: {passed_over[-1]}.", "Take --attention auto.")


def _needs(model: PreTrainedModel) -> tuple[int, Options]:
    config = model.config.get_text_config()
    dropout = architecture.largest(config, "attention_dropout") or architecture.largest(config, "attn_pdrop") or 0.0
    return architecture.head_size(config), Options(
        softcap=architecture.largest(config, "attn_logit_softcapping"), dropout=dropout
    )


def _model_obstacle(backend: str, model: PreTrainedModel, packed: bool) -> str | None:
    if backend != "eager" and any(getattr(module, "sinks", None) is not None for module in model.modules()):
        return "only eager attention has sinks"
    if packed or backend == "eager":
        return None
    if backend == "torch_flash":
        return "torch_flash serves packed rows only"
    return None if internals.supports(model, backend) else f"{type(model).__name__} does not support {backend}"


@functools.cache
def kernel_obstacle(backend: str, dtype: torch.dtype, head_size: int, options: Options) -> str | None:
    """Why `backend` cannot run on this machine, or None."""
    is_flash = backend in FLASH
    if is_flash and hardware.device().type != "cuda":
        return "FlashAttention needs a GPU"
    if is_flash and dtype == torch.float32:
        return "FlashAttention has no fp32"
    if is_flash and torch.cuda.get_device_capability(hardware.device()) < (8, 0):
        return "FlashAttention-2 needs an Ampere GPU or a later one"
    if missing := unsupported(backend, options):
        return f"{backend} has no {missing}"
    return trial(backend, dtype, head_size, options) if is_flash else None


def trial(backend: str, dtype: torch.dtype, head_size: int, options: Options) -> str | None:
    """Runs a small forward and backward pass beside eager attention, and says what went wrong, if anything."""
    if backend == "flash_attn" and importlib.util.find_spec("flash_attn") is None:
        return "flash-attn is not installed"
    device = hardware.device()
    layout = Layout([9, 4], [np.arange(9), np.r_[:5, 9:13]], device)
    results = []
    with hardware.same_random_state(), torch.enable_grad():
        inputs = [torch.randn(13, heads, head_size, device=device, dtype=dtype).requires_grad_() for heads in (4, 2, 2)]
        query, key, value = inputs
        for name in (backend, "eager"):
            try:
                output = attend(name, query, key, value, layout, options)
                gradients = torch.autograd.grad(output.float().square().sum(), inputs)
            except (ImportError, OSError) as error:
                return (
                    f"{backend} is installed but does not load ({first_line(error)}), which mostly means that it was "
                    f"built for another PyTorch or CUDA; `{REBUILD}` builds it for this one"
                )
            except (RuntimeError, TypeError, ValueError, AttributeError) as error:
                return f"{backend} fails on heads of size {head_size} ({first_line(error)})"
            results.append(torch.cat([tensor.detach().float().flatten() for tensor in (output, *gradients)]))
    error_share = float((results[0] - results[1]).norm() / results[1].norm())
    return None if options.dropout or error_share < 0.05 else f"{backend} gives wrong results on this machine"
