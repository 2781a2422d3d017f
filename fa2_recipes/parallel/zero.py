"""DeepSpeed's ZeRO stages 2 and 3, as an optimizer that the Trainer steps. The only module that imports DeepSpeed.

Through accelerate, DeepSpeed steps inside the last backward pass, before any guard has seen the gradients.
"""

from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from torch import Tensor, nn

from fa2_recipes import processes
from fa2_recipes.architecture import base_of
from fa2_recipes.errors import InputError

_TAG = "zero"


class Zero(torch.optim.Optimizer):
    """DeepSpeed keeps fp32 master weights, and gives the modules copies in the compute dtype."""

    def __init__(self, model: nn.Module, optimizer: Any, stage: int, dtype: torch.dtype, max_norm: float) -> None:
        # DeepSpeed makes its masters from the copies that it has rounded.
        exact = {weight: weight.detach().to("cpu", copy=True) for weight in model.parameters() if weight.requires_grad}
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": max_norm,
            "bf16": {"enabled": dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**26},
            "zero_allow_untested_optimizer": True,
            "steps_per_print": 2**62,
        }
        self.engine, self.optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        for weight, values in exact.items():
            safe_set_full_fp32_param(weight, values.to(self.engine.device))
        if stage == 3 and (head := base_of(model).get_output_embeddings()) is not None:
            # TRL reads the head's weight without calling the head, so nothing else would gather it.
            for weight in head.parameters():
                deepspeed.zero.register_external_parameter(model, weight)
        super().__init__([torch.zeros(0)], optimizer.defaults)
        self.param_groups = optimizer.param_groups

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(is_last)
        self.engine.backward(loss, scale_wrt_gas=False)

    def grad_norm(self) -> Tensor:
        """Before clipping, which DeepSpeed does in `step`."""
        parts = [part for group in self.optimizer.averaged_gradients.values() for part in group or ()]
        return processes.add(torch.nn.utils.get_total_norm(parts).square().to(self.engine.device)).sqrt()

    def step(self, closure: Any = None) -> Any:
        self.engine.step()

    def load_state_dict(self, state_dict: Any) -> None:
        """Accelerate calls this to move the state, which DeepSpeed holds."""

    def master(self, weight: nn.Parameter) -> Tensor:
        """The whole fp32 value of a trainable weight. Every process must ask."""
        return safe_get_full_fp32_param(weight)

    def save(self, checkpoint: Path) -> None:
        self.engine.save_checkpoint(checkpoint, _TAG, save_latest=False, exclude_frozen_parameters=True)

    def load(self, checkpoint: Path) -> None:
        if (count := len(list((checkpoint / _TAG).glob("*optim_states.pt")))) != processes.count():
            raise InputError(f"{checkpoint} holds ZeRO shards for {count} processes.", f"Start {count} processes.")
        self.engine.load_checkpoint(checkpoint, _TAG, load_module_strict=False)
        # Loading has replaced the groups, through which the scheduler sets the learning rate.
        self.param_groups = self.optimizer.optimizer.param_groups
