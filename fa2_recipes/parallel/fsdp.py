"""FSDP2: each decoder layer, and the rest of the model as one unit, is sharded over the processes."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fa2_recipes import hardware, processes
from fa2_recipes.architecture import base_of
from fa2_recipes.parallel.strategy import Strategy
from fa2_recipes.precision.policy import four_bit_layers


class Fsdp(Strategy):
    name = "fsdp"
    shards_weights = shards_state = places_model = True

    def load_device(self, quantize: bool) -> torch.device:
        # The model may not fit one GPU: it moves there a layer at a time.
        return hardware.device() if quantize else torch.device("cpu")

    def wrap(self, model: nn.Module, accelerator: Accelerator, dtype: torch.dtype) -> None:
        """Shards `model` in place.

        Accelerate's own FSDP2 set-up reduces gradients in half precision, and on a CPU it silently runs DDP. So the
        sharding is done here, and accelerate adds autocast, the optimizer's wrapper and loss scaling.
        """
        for _, layer in four_bit_layers(model):
            # FSDP shards floating-point tensors only. The bytes stay as they are.
            layer.weight.data, layer.quant_storage = layer.weight.data.flatten().view(dtype)[:, None], dtype
        everything_trains = all(weight.requires_grad for weight in model.parameters())
        policy = MixedPrecisionPolicy(
            # Whole layers travel in the compute dtype. Beside an adapter they are in it already, or are 4-bit.
            param_dtype=dtype if everything_trains else None,
            reduce_dtype=torch.float32,
            # It would round the rotary tables, which a full fp32 model makes in fp32.
            cast_forward_inputs=False,
        )
        mesh = init_device_mesh(hardware.device().type, (processes.count(),))
        layer_classes = base_of(model)._no_split_modules or ()
        layers = [module for module in model.modules() if type(module).__name__ in layer_classes]
        for module in (*reversed(layers), model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        # Marked as prepared, the model gets no DDP wrapper from the Trainer.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
