"""The bytes that training takes: a sum over the model's weights and its layers' parts. Needs no weights and no GPU."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fa2_recipes import parallel
from fa2_recipes.config import TrainConfig
from fa2_recipes.config.objective import Objective
from fa2_recipes.errors import require
from fa2_recipes.execution import route, tower_sizes
from fa2_recipes.execution.cache_shape import CacheShape
from fa2_recipes.execution.tower_sizes import TowerSizes
from fa2_recipes.execution.workload import Workload
from fa2_recipes.fused import frozen, sizes
from fa2_recipes.fused.linear import in_use
from fa2_recipes.fused.sizes import Sizes, Units
from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.lookup import hub
from fa2_recipes.models import eight_bit, experts, four_bit_experts, overflow, vision_tower

# cuBLAS's workspaces and the many small tensors.
_SUNDRIES = 100 * 2**20
# With so many, the tensors that stay whole are most of a layer's memory.
TILES = 8


class Saving(NamedTuple):
    """What one micro-batch does to save memory."""

    recomputed: int
    """The first so many layers keep only their input for the backward pass."""
    offload: bool = False
    """Whether those inputs wait in the host's memory."""
    tiles: int = 1
    """The parts in which each MLP takes the tokens, and attention its heads."""


@dataclass(frozen=True)
class Footprint:
    parts: tuple[Sizes, ...]
    """Those of each layer."""
    weights: int
    """The frozen and the trainable weights."""
    state: int
    """Gradients and Adam's two moments."""
    scratch: int
    """Buffers whose size does not follow the tokens."""
    buffers: tuple[int, ...]
    """The fused blocks' dense weights, for each number of layers that keep theirs. Empty on the other paths."""
    head: int
    """Per token: what lives only while the head runs."""
    logits: int
    """The same for the fused head's logits, which are sized for 1,024 to 16,384 tokens."""
    layer_weights: int
    """The number of weights in one layer."""
    fp8: bool = False
    """Whether the products with frozen weights run in FP8."""
    remedies: tuple[str, ...] = ()
    """The flags that would make it smaller, and that the run does not have yet."""
    step_cache: int = 0
    least_cache: int = 0
    """The engine's cache for all answers of a step, and for the longest alone. It is freed for the training pass."""
    tiled: "Footprint | None" = None
    """The same in `TILES` tiles, if the path has blocks that take them."""
    tower: TowerSizes = TowerSizes()  # noqa: RUF009 (a tuple cannot change)
    """What images add. `weights` includes the tower's."""

    @property
    def layers(self) -> int:
        return len(self.parts)

    def need(self, tokens: int, saving: Saving, cached: int = 0) -> int:
        """The peak for one micro-batch. The first layers are recomputed, so the kept ones are freed before that."""
        if saving.tiles > 1 and self.tiled:
            return self.tiled.need(tokens, saving, cached)
        stored, working = self._per_token[saving.recomputed, saving.offload]
        head = tokens * self.head + min(max(tokens, 1024), 16384) * self.logits
        # The tower runs before the text model's forward pass, and after its backward pass.
        passing = max(tokens * stored + max(tokens * working, head), self.tower.working(tokens))
        return int(self.fixed(cached) + tokens * self.tower.per_token + passing)

    def fixed(self, cached: int) -> int:
        """What does not follow the tokens, if `cached` layers keep their dense weights."""
        return self.weights + self.state + self.scratch + (self.buffers[cached] if self.buffers else 0)

    def offloaded(self, tokens: int, saving: Saving) -> int:
        """The host's memory that one micro-batch takes. PyTorch rounds each pinned block up to a power of two."""
        inputs = (int(tokens * layer.offloadable) for layer in self.parts[: saving.recomputed * saving.offload])
        return sum(1 << (size - 1).bit_length() for size in inputs if size)

    @cached_property
    def _per_token(self) -> dict[tuple[int, bool], tuple[float, float]]:
        """What the forward pass leaves, and the most that the backward pass adds to that."""
        table = {}
        for recomputed, offload in itertools.product(range(self.layers + 1), (False, True)):
            again, kept = self.parts[:recomputed], self.parts[recomputed:]
            # Two of the offloaded inputs are on the device at a time.
            away = sum(sorted(layer.offloadable for layer in again)[:-2]) if offload else 0
            held = sum(layer.kept for layer in kept)
            working = [layer.working for layer in kept] + [layer.kept + layer.working - held for layer in again]
            table[recomputed, offload] = held + sum(layer.boundary for layer in again) - away, max(working)
        return table


def measure(
    model: nn.Module,
    config: TrainConfig,
    objective: Objective,
    way: route.Route,
    dtype: torch.dtype,
    workload: Workload,
    processes: int,
) -> Footprint:
    """`model` holds its adapter, and may be on the meta device."""
    base, strategy, unit = base_of(model), parallel.named(config.strategy), dtype.itemsize
    if config.train_vision and not config.adapter and vision_tower.trains(base):
        require(workload.largest_image > 0, "--train_vision is set, but no row has an image.", "Leave it out.")
    text = base.config.get_text_config()
    layers, hidden = text.num_hidden_layers, text.hidden_size
    table = text.vocab_size * hidden
    trainable = sum(_count(weight) for weight in model.parameters() if weight.requires_grad)
    tower, of_tower = tower_sizes.measure(base, dtype, workload.largest_image), vision_tower.modules(base)
    in_tower = {weight for module in of_tower for weight in module.parameters(recurse=False)}
    others = sum(_count(weight) for weight in model.parameters() if not (weight.requires_grad or weight in in_tower))
    head = base.get_output_embeddings()
    of_head = set(head.modules()) if head is not None else set()
    matrices = [
        module.in_features * module.out_features if isinstance(module, nn.Linear) else module.weight.numel()
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not module.weight.requires_grad
        if module not in of_head and module not in of_tower and "score" not in name.split(".")
    ]
    form = frozen.FourBit if config.chosen_method.quantizes_base else frozen.Frozen
    packed = sum(matrices) + _packed_experts(model, config)
    if way.fp8 and not config.chosen_method.quantizes_base:
        frozen_layers = (layer for _, layer in eight_bit.layers(base) if not layer.weight.requires_grad)
        form, packed = frozen.EightBit, sum(layer.weight.numel() for layer in frozen_layers)
    weights = form.nbytes(packed, dtype) + (others - packed) * unit + 4 * trainable
    layer_weights = max(others + trainable - table, 1) // layers + 1

    embeddings = in_use(base.get_input_embeddings())
    embeddings_train = isinstance(embeddings, nn.Embedding) and embeddings.weight.requires_grad
    # A family that overflows fp16 keeps most of its activations in fp32.
    value = 4 if overflow.needs_care(base, dtype) else unit
    units = Units(value, 4 if embeddings_train else value, workload.keys_per_token)
    # The gradients of a trained head and of trained embeddings are each made apart, and then added.
    head_trains = any(weight.requires_grad for module in of_head for weight in module.parameters())
    scratch = 8.0 * table if embeddings_train or head_trains else 0.0
    buffers: tuple[int, ...] = ()
    step_cache = least_cache = 0
    block_grads = 4 * min(trainable // layers, layer_weights)
    if way.path == "fused":
        fused = route.fuse(model, way, dtype)
        parts = tuple(layer.sizes(units) for layer in fused.layers)
        tiled = tuple(layer.sizes(replace(units, tiles=TILES)) for layer in fused.layers)
        # Dense weights that stay would make a sharded model whole again.
        most = 0 if strategy.shards_weights and processes > 1 else layers
        buffers = tuple(fused.buffer_bytes(cached) for cached in range(most + 1))
        # A block's gradients exist for a moment beside the sum of the earlier ones.
        scratch += block_grads
        if objective.answers:
            shape, answers = CacheShape.of(base, fused, dtype), -(-config.batch_size // processes)
            step_cache = shape.nbytes(workload.most(2**30), answers)
            least_cache = shape.nbytes(workload.most(1) + 1, 1)
            # Recorded decoding steps keep their logits, and their copy of a head that trains.
            scratch += 4 * answers * text.vocab_size + unit * table * head_trains
        # A weight is dense for a moment on its way to FP8.
        scratch += way.fp8 * unit * max(matrices, default=0)
    else:
        parts = tiled = (sizes.stock_layer(text, model, units),) * layers
        # Autocast's copies of what trains, and a dequantized weight.
        scratch += unit * (trainable * (unit < 4) + 2 * max(matrices, default=0))
    has_logits = objective.head.writes_text
    if has_logits and not way.fuses_head:
        # The tiles of TRL's head.
        scratch += unit * 2**12 * min(text.vocab_size, 2**15)
    if strategy.shards_weights and processes > 1:
        # The embeddings, the head and two layers are whole at a time.
        scratch, weights = scratch / processes + 8 * table + 2 * weights / layers, weights / processes
    # A reference keeps the adapter's first values, and DDP keeps buckets of gradients.
    copies = (objective.needs_reference and route.keeps_start(config)) + (processes > 1 and not strategy.shards_state)
    whole = Footprint(
        parts=parts,
        weights=int(weights) + 4 * trainable * copies + tower.weights,
        state=12 * trainable // (processes if strategy.shards_state else 1),
        scratch=int(scratch) + _SUNDRIES,
        buffers=buffers,
        head=(units.stream + 3 * unit if way.fuses_head else 16) * hidden,
        logits=unit * text.vocab_size // 4 if has_logits and way.fuses_head else 0,
        layer_weights=layer_weights,
        fp8=way.fp8,
        step_cache=step_cache,
        least_cache=least_cache,
        tower=tower,
        remedies=("--method qlora",) * (not config.chosen_method.quantizes_base)
        + ("--strategy fsdp on several GPUs",) * (not strategy.shards_weights or processes == 1),
    )
    if tiled == parts:
        return whole
    # A tile's gradients exist beside the sum of the earlier tiles'.
    return replace(whole, tiled=replace(whole, parts=tiled, scratch=whole.scratch + block_grads))


def _packed_experts(model: nn.Module, config: TrainConfig) -> int:
    """The number of weights that QLoRA holds in 4 bits beside the linear layers', less the routers that it spares."""
    if not config.chosen_method.quantizes_base or hub.has_old_experts(config):
        return 0
    stacks = [stack for _, stack in experts.all_stacks(model) if not four_bit_experts.obstacle(stack)]
    routers = (weight for name in experts.router_layers(model) for weight in model.get_submodule(name).parameters())
    spared = sum(_count(weight) for weight in routers if weight.dim() == 2 and not weight.requires_grad)
    return sum(stack.shape.numel() for stack in stacks) - spared


def _count(weight: torch.Tensor) -> int:
    quantized = getattr(weight, "quant_state", None)
    return quantized.shape.numel() if quantized else getattr(weight, "ds_numel", weight.numel())
