"""Which path a model takes. `plan` and the trainers both ask here, and it needs no weights."""

import importlib.util
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from fa2_recipes import parallel
from fa2_recipes.attention.interface import packing_obstacle
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import TOKENS, Head, Objective
from fa2_recipes.errors import InputError
from fa2_recipes.fused import coverage
from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.models import families, overflow
from fa2_recipes.system import hardware

if TYPE_CHECKING:
    from fa2_recipes.fused.fused_model import FusedModel

_NAMES = {"fused": "packed rows, fused blocks", "packed": "packed rows", "padded": "stock TRL, padded rows"}


@dataclass(frozen=True)
class ForwardSettings:
    """What a forward pass is asked for. Most fields are flags of a recipe, and the defaults suit a trained model."""

    head: Head = TOKENS
    temperature: float = 1.0
    fast: bool = True
    attention: str = "auto"
    strategy: str = "ddp"
    frozen_products: str | None = None
    has_trl_head: bool = False
    """Whether a trainer has added TRL's fused head to the model. It spares whole logits where ours does not serve."""
    router_logits: bool = False
    """Whether the scores include the routers' balancing loss."""
    images: bool = False
    """Whether some rows have images. A `Forward` also finds that out by itself."""

    @classmethod
    def of(
        cls, config: TrainConfig, objective: Objective, router_logits: bool = False, images: bool = False
    ) -> "ForwardSettings":
        flags = config.fast, config.attention, config.strategy, config.frozen_products
        return cls(objective.head, objective.temperature, *flags, objective.head.writes_text, router_logits, images)


@dataclass(frozen=True)
class Route:
    path: Literal["fused", "packed", "padded"]
    reason: str
    fuses_head: bool = False
    fp8: bool = False
    """Whether the frozen products run in FP8."""

    def __str__(self) -> str:
        return f"{_NAMES[self.path]}{', frozen products in FP8' * self.fp8}: {self.reason}"


def choose(model: nn.Module, settings: ForwardSettings, dtype: torch.dtype = torch.bfloat16) -> Route:
    """The fastest path that covers the model. FP8 has no plainer path, so it is refused if that one does not."""
    base = base_of(model)
    route, family = _fastest(base, settings, dtype), families.of(base.config)
    if settings.frozen_products is None:
        return route
    if route.path != "fused" or family is None:
        raise no_fp8(route.reason)
    if obstacle := next(coverage.fp8_obstacles(coverage.survey(base, family)), None):
        raise no_fp8(obstacle)
    return replace(route, fp8=True)


def no_fp8(reason: str) -> InputError:
    return InputError(f"This run cannot take FP8 products: {reason}.", "Leave --frozen_products out.")


def _fastest(base: Any, settings: ForwardSettings, dtype: torch.dtype) -> Route:
    if settings.has_trl_head and base.base_model is base:
        cause = f"TRL cannot train {type(base).__name__}: its `base_model_prefix` names no module below the head."
        raise InputError(cause, "Take a model of another family.")
    if not settings.fast:
        return Route("padded", "--fast is false")
    if obstacle := packing_obstacle(base, families.has_delta_nets(base.config)):
        return Route("padded", f"the model cannot be packed safely, as {obstacle}")
    if settings.images and (obstacle := image_obstacle(base)):
        return Route("padded", obstacle)
    if not settings.head.writes_text and not hasattr(base, "score"):
        return Route("padded", "the model has a score head of its own kind")
    family, text = families.of(base.config), base.config.get_text_config()
    if family is None or base.is_remote_code():
        return Route("packed", f"the {text.model_type} family has no description for the fused blocks")
    if parallel.named(settings.strategy).owns_gradients:
        return Route("packed", f"the fused blocks do not run under --strategy {settings.strategy}")
    if overflow.needs_care(base, dtype):
        return Route("packed", f"{text.model_type} overflows fp16, so the stock modules keep its large values in fp32")
    if obstacle := triton_obstacle():
        return Route("packed", f"the fused blocks need Triton, and {obstacle}")
    layers = coverage.survey(base, family)
    stock = coverage.stock_parts(layers)
    if all(one.obstacle for parts in layers for one in parts):
        return Route("packed", f"the fused blocks do not cover {'; '.join(stock)}")
    obstacle = coverage.head_obstacle(base) if settings.head.writes_text else None
    stock += [f"the head, for {obstacle}"] if obstacle else []
    return Route("fused", f"these stay stock: {'; '.join(stock)}" if stock else "they cover every part", not obstacle)


def image_obstacle(base: Any) -> str | None:
    """Why rows with images cannot be packed for this model, or None."""
    return (
        None if families.vision_of(base.config) else f"the way {base.config.model_type} reads images has no description"
    )


def fuse(model: nn.Module, route: Route, dtype: torch.dtype) -> "FusedModel":
    """The blocks of a fused `route`. Only this imports Triton."""
    from fa2_recipes.fused.fused_model import FusedModel

    base = base_of(model)
    family = families.of(base.config)
    assert family is not None
    return FusedModel(base, family, dtype, scored_only=route.fuses_head, fp8=route.fp8)


def keeps_start(config: TrainConfig) -> bool:
    """Whether a run can keep the first values of what trains, and so compute its reference a step at a time."""
    return config.chosen_method.has_adapter and not parallel.named(config.strategy).shards_state


def triton_obstacle() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "it is not installed"
    return hardware.triton_obstacle() if hardware.device().type == "cuda" else None
