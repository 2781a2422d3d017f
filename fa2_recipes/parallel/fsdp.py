"""FSDP2: each decoder layer, and the rest of the model as one unit, is sharded over the processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fa2_recipes.parallel import files, shard_loading, sharding
from fa2_recipes.parallel.strategy import Rename, Strategy
from fa2_recipes.precision.policy import four_bit_layers, four_bit_stacks
from fa2_recipes.system import hardware, processes


class Fsdp(Strategy):
    """Each process writes its own part of a checkpoint, and any number of processes can read it."""

    name = "fsdp"
    shards_weights = shards_state = places_model = True

    def wrap(self, model: nn.Module, accelerator: Accelerator, dtype: torch.dtype) -> None:
        """Shards `model` in place.

        Accelerate's own FSDP2 set-up reduces gradients in half precision, and on a CPU it silently runs DDP. So the
        sharding is done here, and accelerate adds autocast, the optimizer's wrapper and loss scaling.
        """
        everything_trains = all(weight.requires_grad for weight in model.parameters())
        policy = MixedPrecisionPolicy(
            # Whole layers travel in the compute dtype. Beside an adapter they are in it already, or are 4-bit.
            param_dtype=dtype if everything_trains else None,
            reduce_dtype=torch.float32,
            # It would round the rotary tables, which a full fp32 model makes in fp32.
            cast_forward_inputs=False,
        )
        mesh = init_device_mesh(hardware.device().type, (processes.count(),))
        for module, weights in sharding.units(model).items():
            shard_loading.make_whole(weights, own_rows_only=True)
            for _, layer in four_bit_layers(module):
                if not isinstance(layer.weight, dtensor.DTensor):
                    # FSDP shards floating-point tensors only. The bytes stay as they are.
                    layer.weight.data, layer.quant_storage = layer.weight.data.flatten().view(dtype)[:, None], dtype
            for _, packed, _ in four_bit_stacks(module):
                if not isinstance(packed, dtensor.DTensor):
                    packed.data = packed.data.flatten().view(dtype)[:, None]
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            for weight in weights:
                # FSDP has put new parameters in their place. Whatever still refers to these must not keep them whole.
                weight.data = weight.data.new_empty(0)
            hardware.trim_heap()
        # Marked as prepared, the model gets no DDP wrapper from the Trainer.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    @contextmanager
    def generating(self, model: Any) -> Iterator[None]:
        model.unshard()
        try:
            yield
        finally:
            model.reshard()

    def save(self, folder: Path, model: nn.Module, optimizer: Any) -> None:
        stored, shards = optimizer.state_dict(), _weights(model)
        # The optimizer's own dicts must stay as they are.
        stored["state"] = {index: dict(state) for index, state in stored["state"].items()}
        for index, state in stored["state"].items():
            for name, value in state.items():
                if isinstance(value, dtensor.DTensor):
                    dim = getattr(value.placements[0], "dim", None)
                    shards[f"state.{index}.{name}"] = value.redistribute(placements=_placements(dim))
                    state[name] = {"shape": value.shape, "dtype": value.dtype, "sharded_dim": dim}
        with files.plain_errors():
            dcp.save(shards, checkpoint_id=folder / files.SHARDS)
        if processes.rank() == 0:
            torch.save(stored, folder / files.OPTIMIZER)

    def restore_weights(self, folder: Path, model: nn.Module, rename: Rename) -> None:
        if not (folder / files.SHARDS).is_dir():
            super().restore_weights(folder, model, rename)
            return
        files.load_shards(_weights(model), folder)

    def restore_state(self, folder: Path, states: dict[int, dict[str, Any]], weights: dict[int, Any]) -> None:
        shards = {}
        for index, state in states.items():
            for name, value in state.items():
                if isinstance(value, dict) and "sharded_dim" in value:
                    layout = _placements(value["sharded_dim"])
                    state[name] = dtensor.empty(
                        value["shape"], dtype=value["dtype"], device_mesh=weights[index].device_mesh, placements=layout
                    )
                    shards[f"state.{index}.{name}"] = state[name]
                elif torch.is_tensor(value):
                    # Format 1 holds whole tensors.
                    state[name] = sharding.like(weights[index], value)
        if shards:
            files.load_shards(shards, folder)


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {files.WEIGHT_PREFIX + name: w.detach() for name, w in model.named_parameters() if w.requires_grad}


def _placements(dim: int | None) -> list[dtensor.Placement]:
    return [dtensor.Replicate() if dim is None else dtensor.Shard(dim)]
