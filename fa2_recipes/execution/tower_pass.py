"""Runs a described vision tower and its projector on the processor's tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from fa2_recipes.errors import GuardError, first_line
from fa2_recipes.execution import route
from fa2_recipes.execution.image_reader import Pixels
from fa2_recipes.inspection import architecture, internals
from fa2_recipes.models import vision_tower
from fa2_recipes.models.families.description import Vision
from fa2_recipes.precision.policy import without_input_copies
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console

# By the bytes of a value: how far the fused tower's features may lie from the stock ones, against their size.
_TOLERANCE = {4: 1e-3, 2: 0.15}
# The towers read these on the host.
_SIZES = ("image_grid_thw", "image_sizes")


class TowerPass:
    """Loads the tower of `base`, unless that is attached. Without `fast`, only stock modules run."""

    def __init__(self, base: Any, vision: Vision, dtype: torch.dtype, fast: bool) -> None:
        self._base, self._dtype, self._device = base, dtype, hardware.device()
        self._is_attached, self._feeds_fp16 = vision_tower.is_attached(base), dtype == torch.float16
        self.holder = base.base_model if self._is_attached else vision_tower.read(base, dtype, self._device)
        self._parts = torch.nn.ModuleList(getattr(self.holder, name) for name in vision.modules)
        self._may_fuse = fast and vision.is_qwen_tower and not route.triton_obstacle()
        self._forwards: dict[torch.nn.Module, Callable[..., Any]] = {}
        self._unmerged: dict[torch.nn.Module, Callable[..., Any]] = {}
        if vision.bare_matrix and isinstance(projector := self._parts[-1], ParamWrapper):
            self._unmerged[projector] = partial(_beside_matrix, projector, vision.bare_matrix[1])
        if self._is_attached:
            # A tower has several patches for each token, so one that trains always recomputes its layers.
            for layer in self._parts.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    internals.set_checkpointing(layer, True, self._checkpoint)

    def __call__(self, images: list[Pixels]) -> list[Tensor]:
        """For each image `[tokens, hidden]`, or `[tokens, 1 + deep layers, hidden]`. They must fit in one call."""
        if self._may_fuse:
            self._may_fuse = False
            self._fuse(images[0])
        found = self._encode(images)
        while self._feeds_fp16 and not torch.cat(found).half().isfinite().all():
            if self._dtype == torch.float32:
                cause = "The vision tower gives features that fp16 cannot hold."
                raise GuardError(cause, "Take --precision fp32, or a GPU with bf16.")
            self._widen()
            found = self._encode(images)
        return found

    def _encode(self, images: list[Pixels]) -> list[Tensor]:
        inputs: dict[str, Any] = {}
        for name in images[0]:
            device = "cpu" if name in _SIZES and self._forwards else self._device
            inputs[name] = torch.cat([one[name].to(device, non_blocking=True) for one in images])
        if self._forwards:
            from fa2_recipes.fused import qwen_tower

            inputs |= qwen_tower.precomputed(self._parts[0], inputs["image_grid_thw"], self._device)
        # A frozen tower has one dtype, and autocast would only add fp32 copies around its norms.
        mixed = self._is_attached and self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype if mixed else None, enabled=mixed), self._running():
            output = self.holder.get_image_features(**inputs, return_dict=True)
        if deep := output.get("deepstack_features"):
            return [torch.stack(layers, dim=1) for layers in zip(output.pooler_output, *deep, strict=True)]
        # Gemma 3 answers with one tensor for each crop, and the images of a call have equally many.
        parts, count = list(output.pooler_output), len(output.pooler_output) // len(images)
        return [torch.cat(parts[at : at + count]) for at in range(0, len(parts), count)] if count > 1 else parts

    @contextmanager
    def _running(self) -> Iterator[None]:
        with architecture.replaced_forwards(self._forwards | self._unmerged), without_input_copies(self._parts):
            yield

    def _checkpoint(self, function: Callable[..., Any], *args: Any) -> Any:
        return checkpoint(partial(self._recomputable, function), *args, use_reentrant=False)

    def _recomputable(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._running():
            return function(*args)

    @torch.no_grad()
    def _fuse(self, image: Pixels) -> None:
        """Takes the fused tower, if it gives the stock tower's features for `image`."""
        from fa2_recipes.fused import qwen_tower
        from fa2_recipes.ops.dispatch import KERNEL_ERRORS

        with hardware.same_random_state():
            [wanted] = self([image])
        self._forwards = qwen_tower.forwards(self._parts[0], self._is_attached)
        try:
            with hardware.same_random_state():
                [found] = self._encode([image])
            gap = float((found.float() - wanted.float()).norm() / wanted.float().norm())
            fault = None if gap <= _TOLERANCE[self._dtype.itemsize] else f"its features are off by {gap:.1%}"
        except torch.OutOfMemoryError:
            self._may_fuse, self._forwards = True, {}
            raise
        except KERNEL_ERRORS as error:
            fault = first_line(error)
        if fault:
            self._forwards = {}
            console.warn(f"the fused vision tower failed its self-check, as {fault}; the stock modules run")

    def _widen(self) -> None:
        """From now on the tower computes in fp32."""
        console.say("images", "the vision tower overflows fp16, so it computes in fp32")
        self._dtype = torch.float32
        for weight in self._parts.parameters():
            weight.data = weight.data.float()
        if self._is_attached:
            internals.keep_in_fp32(self._base, vision_tower.prefixes(self._base))
        if self._forwards:
            from fa2_recipes.fused import qwen_tower

            self._forwards = qwen_tower.forwards(self._parts[0], self._is_attached)


def _beside_matrix(wrapper: Any, source: str, x: Tensor) -> Tensor:
    """LoRA on a projector's bare matrix. PEFT would add it to the matrix in 16 bits, which rounds a young one away."""
    projector, seen = wrapper.get_base_layer(), []
    with projector.get_submodule(source).register_forward_hook(lambda _, __, output: seen.append(output)):
        features = projector(x)
    return features if wrapper.disable_adapters else features + seen[0] @ wrapper.get_delta_weight("default")
