"""Which parts of a model the fused blocks cover. Needs no weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from fa2_recipes.fused.linear import ADAPTER, Linear, in_use, uncovered
from fa2_recipes.models import experts
from fa2_recipes.models.families.description import Attention, DeltaNet, Experts, Family, LayerInput, Mlp, Part

ACTIVATIONS = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
"""Those that the kernels have, and whether each is GELU."""

_NAMES = {
    Attention: "attention",
    DeltaNet: "the delta net",
    Mlp: "the MLP",
    Experts: "the experts",
    LayerInput: "the per-layer input",
}


@dataclass
class Found:
    """One part of one layer."""

    part: Part
    inputs: list[Linear]
    output: list[Linear]
    obstacle: str | None
    """What keeps it stock."""


def survey(base: PreTrainedModel, family: Family) -> list[list[Found]]:
    """The parts of each decoder layer, in the order in which the layer runs them."""
    config, layers = base.config.get_text_config(), base.get_decoder().layers
    found = [[_find(layer, part, family, config) for part in _parts(layer, family)] for layer in layers]
    attention = [parts[0] for parts in found if parts[0].part is family.attention]
    modules = (getattr(layer, family.attention.module) for layer in layers if family.mixer(layer) is family.attention)
    if any(family.attention.reuses_keys(module) for module in modules):
        # A fused and a stock layer could not hand keys to each other.
        obstacle = next((one.obstacle for one in attention if one.obstacle), None)
        for one in attention:
            one.obstacle = one.obstacle or obstacle
    return found


def head_obstacle(base: PreTrainedModel) -> str | None:
    """What keeps the output head stock."""
    head = base.get_output_embeddings()
    if isinstance(head, LoraLayer) or getattr(head, "quant_state", None) is not None:
        return "an adapter or 4-bit weights"
    return "a bias" if head.bias is not None else None


def fp8_obstacles(layers: list[list[Found]]) -> Iterator[str]:
    """What keeps the frozen products from running in FP8."""
    if any(isinstance(one.part, Experts) for parts in layers for one in parts):
        yield "the model has experts, whose products have no FP8 form"
    yield from (f"the fused blocks do not cover {part}" for part in stock_parts(layers))
    for group in (group for parts in layers for one in parts for group in (one.inputs, one.output)):
        if any(member.magnitude is not None for member in group):
            yield "DoRA needs the 16-bit weights"
        if any(member.base.weight.requires_grad for member in group):
            yield "some of the decoder's linear layers train whole"
        for width in (group[0].base.in_features, sum(member.base.out_features for member in group)):
            if width % 16:
                yield f"they need widths that are multiples of 16, and a layer has {width}"


def stock_parts(layers: list[list[Found]]) -> list[str]:
    """In words: each kind of part that stays stock, in how many layers, and why."""
    reasons = [(_NAMES[type(one.part)], one.obstacle) for parts in layers for one in parts if one.obstacle]
    return [
        f"{name} in {reasons.count((name, why))} of {len(layers)} layers, for {why}"
        for name, why in dict.fromkeys(reasons)
    ]


def _parts(layer: Any, family: Family) -> list[Part]:
    has_own_input = family.layer_input and hasattr(layer, family.layer_input.output)
    feed_forward: list[Part] = [family.mlp]
    if family.experts and family.experts.stacks in dict(layer.named_modules()):
        feed_forward = [*filter(None, [family.experts.beside]), family.experts]
    return [family.mixer(layer), *feed_forward, *([family.layer_input] if family.layer_input and has_own_input else [])]


def _find(layer: Any, part: Part, family: Family, config: Any) -> Found:
    if isinstance(part, Experts):
        return Found(part, [], [], next(_experts_obstacles(layer, part, family.activation(config)), None))
    module = in_use(layer.get_submodule(part.module))
    if not all(hasattr(module, name) for name in (part.inputs[0], part.output)):
        return Found(part, [], [], "its experts" if hasattr(module, "experts") else "its unknown projections")
    inputs = [Linear(getattr(module, name)) for name in part.inputs if getattr(module, name, None) is not None]
    output = [Linear(getattr(module, part.output))]

    def obstacles() -> Iterator[str]:
        yield from uncovered(inputs)
        yield from uncovered(output)
        if isinstance(part, Attention):
            if getattr(module, "attention_dropout", 0):
                yield "its dropout"
        elif isinstance(part, DeltaNet):
            if part.regroup:
                yield "the order of its projections' outputs"
        elif family.activation(config) not in ACTIVATIONS:
            yield f"the activation {family.activation(config)}"

    return Found(part, inputs, output, next(obstacles(), None))


def _experts_obstacles(layer: Any, part: Experts, activation: str) -> Iterator[str]:
    stacks = experts.stacks(layer.get_submodule(part.stacks))
    if not stacks:
        yield "their trainable copy"
    elif not part.clamp(stacks[0].owner) and activation not in ACTIVATIONS:
        yield f"the activation {activation}"
    if any(list(stack.adapter.lora_A) != [ADAPTER] for stack in stacks if stack.adapter):
        yield "several adapters"
