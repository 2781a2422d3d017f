"""DeepSpeed's ZeRO stages 2 and 3, as an optimizer that the Trainer steps. The only module that imports DeepSpeed.

Through accelerate, DeepSpeed steps inside the last backward pass, before any guard has seen the gradients.
"""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from torch import Tensor, nn

from fa2_recipes.errors import InputError
from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.parallel import files, shard_loading, sharding
from fa2_recipes.parallel.strategy import Rename, Strategy
from fa2_recipes.system import hardware, processes

_TAG = "zero"


class Zero2(Strategy):
    name = "zero2"
    stage: ClassVar[int] = 2
    shards_state = owns_gradients = True

    def __init__(self) -> None:
        self._until_started = ExitStack()

    def check(self, dtype: torch.dtype | None = None) -> None:
        if find_spec("deepspeed") is None:
            raise InputError(f"--strategy {self.name} needs DeepSpeed.", "Run `pip install deepspeed`.")
        if dtype == torch.float16:
            cause = "In fp16, DeepSpeed scales and skips steps by itself, where the guards cannot see it."
            raise InputError(cause, "Take --strategy fsdp or ddp.")

    def wrap_optimizer(
        self, model: nn.Module, accelerator: Accelerator, create: Callable[[], Any], dtype: torch.dtype, max_norm: float
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        self._until_started.close()
        # Autocast goes inside DeepSpeed's engine, which turns off one that is around it.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        self._zero = _ZeroOptimizer(model, create(), self.stage, dtype, max_norm)
        return self._zero.engine, self._zero

    def micro_batch(self, model: nn.Module, accelerator: Accelerator, is_last: bool) -> AbstractContextManager[None]:
        self._is_last = is_last
        return nullcontext()

    def backward(self, loss: Tensor, accelerator: Accelerator) -> None:
        self._zero.engine.set_gradient_accumulation_boundary(self._is_last)
        self._zero.engine.backward(loss.to(self._zero.engine.device), scale_wrt_gas=False)

    def clip(self, weights: list[nn.Parameter], accelerator: Accelerator, max_norm: float) -> Tensor:
        """Only measures. DeepSpeed clips inside its step."""
        parts = [part for group in self._zero.optimizer.averaged_gradients.values() for part in group or ()]
        return processes.add(torch.nn.utils.get_total_norm(parts).square().to(self._zero.engine.device)).sqrt()

    def whole(self, weight: Tensor) -> Tensor:
        import deepspeed

        if weight.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(weight)
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.clone()

    def assign(self, weight: nn.Parameter, values: Tensor) -> None:
        import deepspeed

        deepspeed.utils.safe_set_full_fp32_param(weight, values.to(self._zero.engine.device))
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.copy_(values)

    def save(self, folder: Path, model: nn.Module, optimizer: Any) -> None:
        self._zero.engine.save_checkpoint(folder, _TAG, save_latest=False, exclude_frozen_parameters=True)
        # Once more in plain files, which open without DeepSpeed.
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for index, names in enumerate(files.pieces(weights)):
            if piece := self.collect({name: weights[name] for name in names}):
                save_file(piece, folder / (f"trainable-{index}.safetensors" if index else files.WEIGHTS))
            del piece

    def restore(self, folder: Path, model: nn.Module, optimizer: Any, rename: Rename) -> None:
        if (count := len(list((folder / _TAG).glob("*optim_states.pt")))) != processes.count():
            raise InputError(f"{folder} holds ZeRO shards for {count} processes.", f"Start {count} processes.")
        for path in (folder / _TAG).rglob("*.pt"):
            _require_plain_data(path)
        self._zero.engine.load_checkpoint(folder, _TAG, load_module_strict=False)
        # Loading has replaced the groups, through which the scheduler sets the learning rate.
        self._zero.param_groups = self._zero.optimizer.optimizer.param_groups


def _require_plain_data(path: Path) -> None:
    """DeepSpeed unpickles its files, which would run any code that another person has put in them."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    try:
        with torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address]):
            torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        cause = f"{path} holds more than tensors and DeepSpeed's settings, so loading it might run code."
        raise InputError(cause, "Go on from the checkpoint's weights in a new run, with --adapter or merge.") from error


class Zero3(Zero2):
    name = "zero3"
    stage = 3
    shards_weights = places_model = True

    def wrap(self, model: nn.Module, accelerator: Accelerator, dtype: torch.dtype) -> None:
        # Accelerate's name for the CPU is `cpu:0`, and a move to that would copy each placeholder at its whole size.
        model.to(hardware.device())
        # The path is checked and the memory planned before DeepSpeed starts, since that hides the weights' shapes.
        self._until_started.enter_context(shard_loading.gathering_in_forward(model))


class _ZeroOptimizer(torch.optim.Optimizer):
    """DeepSpeed keeps fp32 master weights, and gives the modules copies in the compute dtype."""

    def __init__(self, model: nn.Module, optimizer: Any, stage: int, dtype: torch.dtype, max_norm: float) -> None:
        import deepspeed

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
        # DeepSpeed makes its masters from the copies that it has rounded, so each process keeps its exact rows.
        exact: dict[nn.Parameter, tuple[Tensor, torch.Size]] = {}
        partitioned: Any = None
        for weight in model.parameters():
            shard_loading.make_whole([weight])
            if weight.requires_grad and dtype != torch.float32:
                exact[weight] = sharding.rows(weight.detach().flatten()).to("cpu", copy=True), weight.shape
            if stage == 3:
                # One at a time: DeepSpeed would take the model whole.
                weight.data = weight.data.to(dtype)
                if partitioned is None:
                    deepspeed.zero.Init(nn.ParameterList([partitioned := weight]), config_dict_or_path=settings)
                partitioned.convert_to_zero_parameters([weight])
                hardware.trim_heap()
        self.engine, self.optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        for weight, (rows, shape) in exact.items():
            values = sharding.join(rows.to(self.engine.device), torch.Size([shape.numel()]))
            deepspeed.utils.safe_set_full_fp32_param(weight, values.view(shape))
        if stage == 3 and (head := base_of(model).get_output_embeddings()) is not None:
            # TRL reads the head's weight without calling the head, so nothing else would gather it.
            for weight in head.parameters():
                deepspeed.zero.register_external_parameter(model, weight)
        super().__init__([torch.zeros(0)], optimizer.defaults)
        self.param_groups = optimizer.param_groups

    def step(self, closure: Any = None) -> Any:
        self.engine.step()

    def load_state_dict(self, state_dict: Any) -> None:
        """Accelerate calls this to move the state, which DeepSpeed holds."""
