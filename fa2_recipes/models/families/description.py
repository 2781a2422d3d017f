"""How a family of models is described. The defaults are those of Llama."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Part:
    """About half a decoder layer: `x + norm_after(module(norm_before(x)))`. The names are attributes of the layer."""

    module: str
    norm_before: str | None
    norm_after: str | None = None
    dropout_after: str | None = None
    adds_residual: bool = True
    """False if the layer does more with the part's result than add it to `x`. The layer then does the adding."""
    inputs: tuple[str, ...]
    """The module's projections that read its input, in the order of their outputs. A layer may lack the later ones."""
    output: str
    """The module's last projection."""


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    """Each function takes a layer's attention module."""

    module: str = "self_attn"
    norm_before: str | None = "input_layernorm"
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    norms: tuple[str | None, str | None, str | None] = (None, None, None)
    """The module's norms of the queries, the keys and the values, where it has them."""
    norms_over: Literal["head", "all heads"] = "head"
    rotary_pairs: Literal["halves", "neighbours"] = "halves"
    """Which two values of a head rotate together. The width of the model's rotary table says how many do."""
    rotary_copies: int = 2
    """How often the rotary table holds each angle."""
    rotates: Callable[[Any], bool] = lambda _: True
    window: Callable[[Any], int | None] = lambda _: None
    softcap: Callable[[Any], float | None] = lambda _: None
    sinks: str | None = None
    """The module's weight that gives each head one more score in its softmax."""
    query_scale: Callable[[Any, Tensor], Tensor] | None = None
    """A factor for the queries at each of the given positions."""
    stores_keys: Callable[[Any], str | None] = lambda _: None
    """A name under which later layers find this layer's keys and values."""
    reuses_keys: Callable[[Any], str | None] = lambda _: None
    """The name of the stored keys and values that this layer takes, having no projections for its own."""
    values_from_keys: Callable[[Any], bool] = lambda _: False
    """Whether the key projection's output is also the values, which then have no projection."""
    gates_output: bool = False
    """Whether the query projection gives each head a gate after its query. The gate's sigmoid scales the output."""


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Part):
    """A gated delta net, as Qwen3.5 has: a short convolution, a recurrent state for each head, and a gated norm."""

    module: str = "linear_attn"
    norm_before: str | None = "input_layernorm"
    inputs: tuple[str, ...] = ("in_proj_qkv", "in_proj_b", "in_proj_a", "in_proj_z")
    """Their outputs are the queries, keys and values; the writing strengths; the decay rates; the norm's gate."""
    output: str = "out_proj"
    regroup: Callable[..., tuple[Tensor, ...]] | None = None
    """Takes the module and the outputs of other `inputs`, and gives those four. Such a part is packed but not fused."""


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    """`output(activation(gate) * up)`."""

    module: str = "mlp"
    norm_before: str | None = "post_attention_layernorm"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"


@dataclass(frozen=True, kw_only=True)
class Experts(Part):
    """A mixture of experts, in the layers that have one. The layer adds its result."""

    module: str = "mlp"
    norm_before: str | None = "post_attention_layernorm"
    inputs: tuple[str, ...] = ()
    output: str = ""
    stacks: str = "mlp.experts"
    """The module that holds the stacked weights. It takes the tokens, their experts, and the router's weights."""
    clamp: Callable[[Any], tuple[float, float] | None] = lambda _: None
    """The limit and the sharpness of an activation like gpt-oss's. It takes the module of stacks."""
    other_norms: tuple[str, ...] = ()
    """Norms that the layer runs around `module`. They are fused one by one."""
    beside: Mlp | None = None
    """The MLP of a layer that has both. Otherwise the experts take the MLP's place."""


@dataclass(frozen=True, kw_only=True)
class LayerInput(Part):
    """`output(activation(gate) * the layer's own embedding)`, written out in the layer with no module around it."""

    module: str = ""
    norm_before: str | None = None
    activation: str


@dataclass(frozen=True, kw_only=True)
class Family:
    """Each function takes the text model's config."""

    model_types: tuple[str, ...]
    """Those of the text model. A multimodal wrapper needs a `Vision` only for its images."""
    attention: Attention = Attention()
    delta_net: DeltaNet | None = None
    """What some layers have in place of attention."""
    mlp: Mlp = Mlp()
    experts: Experts | None = None
    layer_input: LayerInput | None = None
    norm_offset: float = 0.0
    """The RMS norms multiply by this plus their weight."""
    activation: Callable[[Any], str] = lambda config: config.hidden_act
    logit_scale: Callable[[Any], float] = lambda _: 1.0
    logit_softcap: Callable[[Any], float | None] = lambda _: None
    overflows_fp16: bool = False
    """Whether its trained models have activations past 65,504. See `models/overflow.py`."""

    def mixer(self, layer: Any) -> Part:
        """The part of a decoder layer that mixes its tokens."""
        return self.delta_net if self.delta_net and hasattr(layer, self.delta_net.module) else self.attention


@dataclass(frozen=True, kw_only=True)
class Vision:
    """How a multimodal model reads images. Each function takes the whole model's config."""

    model_types: tuple[str, ...]
    """Those of the wrapper."""
    modules: tuple[str, ...] = ("vision_tower", "multi_modal_projector")
    """The attributes of the base model that turn pixels into features: the tower, then its projector."""
    merge_size: Callable[[Any], int] | None = None
    """For a model whose positions have three axes: how many patches along each side of `grid` make one token."""
    both_ways: Callable[[Any], tuple[str, ...]] = lambda _: ()
    """The types of the text layers in which a run of image tokens attends to itself in both directions."""
    deep_layers: Callable[[Any], int] = lambda _: 0
    """After each of the first so many text layers, further features of the tower are added to the image's tokens."""
    joins_features: bool = False
    """Whether the wrapper takes the features of all images as one tensor, and not as one tensor for each."""
    batches: Literal["any sizes", "equal sizes", "never"] = "equal sizes"
    """Which images share one call of the tower, with the processor's tensors joined along their first dimension."""
    patches_per_token: Callable[[Any], int] = lambda _: 1
    """How many of the tower's patches make one token of the text model. The memory plan counts with it."""
    bare_matrix: tuple[str, str] | None = None
    """For a projector that has no linear layer: the name of its matrix, and of the module whose output it takes."""
    is_qwen_tower: bool = False
    """Whether `fused/qwen_tower.py` can run the tower."""


def config_of(layer: Any) -> Any:
    """The text model's config, which some module of each decoder layer holds."""
    return next(module.config for module in layer.modules() if hasattr(module, "config"))


def layer_window(module: Any) -> int | None:
    """For a family whose layers each know their window."""
    return module.sliding_window


def model_window(module: Any) -> int | None:
    """For a family with one window for all layers."""
    return getattr(module.config, "sliding_window", None)
