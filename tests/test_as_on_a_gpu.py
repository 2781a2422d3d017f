"""Whole steps on a CPU under the rules of a GPU, which the references and a CPU's grouped products do not have."""

import inspect
import sys
from collections import Counter

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fa2_recipes import sft
from fa2_recipes.batching.steps import row_of

pytest.importorskip("triton")
from fa2_recipes.fused import attending
from fa2_recipes.ops import cell_copy, nf4

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has these rules itself")


class GroupedAsOnCuda(TorchDispatchMode):
    """Checks what CUDA's `grouped_mm` asks for. Some of it is a device-side assertion there, which ends the run."""

    idle_experts = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._grouped_mm.default:
            left, right, ends = args[:3]
            assert left.dtype == right.dtype and ends[-1] == len(left if right.dim() == 3 else right)
            for one in (left, right):
                # In half precision these are 16 bytes.
                assert all(number % 8 == 0 for number in (one.storage_offset(), *set(one.stride()) - {1}))
            # The groups are of any size, so they must not be cut from a dimension whose values lie side by side.
            assert left.stride(1) == 1 if right.dim() == 3 else left.stride(0) == right.stride(1) == 1
            if right.dim() == 2:
                # On Blackwell, the product of a group without rows is not zero.
                is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0
                result[is_idle] = torch.nan
                self.idle_experts += int(is_idle.sum())
        return result


class OnGpu(torch.Tensor):
    """A view of a CPU's tensor for which an operation chooses its kernel."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True


@pytest.fixture
def take_kernels(monkeypatch):
    """Its call makes each operation take its kernel, in Triton's interpreter, and fills new tensors with NaN.

    The call returns a counter of the kernels that are taken from then on, by their module's name.
    """
    taken, writer, dequantizer = Counter(), cell_copy.writer, nf4.dequantizer

    def count(module, name, kernel):
        monkeypatch.setattr(module, name, lambda *args: taken.update([module.__name__]) or kernel(*args))

    def write(targets, sources):
        return writer([target.as_subclass(OnGpu) for target in targets], sources)

    def dequantize(jobs, *rest):
        return dequantizer([(packed, state, out.as_subclass(OnGpu)) for packed, state, out in jobs], *rest)

    def take():
        for module in [module for name, module in sys.modules.items() if name.startswith("fa2_recipes.ops.")]:
            for name, value in list(vars(module).items()):
                if getattr(value, "__qualname__", "").startswith("by_device."):
                    count(module, name, inspect.getclosurevars(value).nonlocals["kernel"])
        for module in (cell_copy, nf4):
            count(module, "kernel", module.kernel)
        monkeypatch.setattr(cell_copy, "writer", write)
        monkeypatch.setattr(nf4, "dequantizer", dequantize)
        monkeypatch.setattr(attending, "choose", lambda *_: attending.Kernels(attending.TRITON, own_backward=True))
        torch.use_deterministic_algorithms(True)
        return taken

    yield take
    torch.use_deterministic_algorithms(False)


def step(trainer):
    ids = [5, 9, 200, 31, 77, 8, 120, 64, 33, 2]
    rows = [row_of({"input_ids": one, "labels": [-100] * 4 + one[4:]}) for one in (ids, ids[:5] + ids[:5:-1])]
    trainer.model.zero_grad()
    return float(trainer.training_step(trainer.model, {"rows": rows})), tiny.gradients_of(trainer.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "qlora"),
        ("qwen2", "full"),
        ("gemma4_moe", "lora"),
        ("gpt_oss", "qlora"),
        ("qwen3_5_moe_text", "qlora"),
    ],
)
def test_the_kernels_take_the_strides_that_the_blocks_give_them(flags_for, model_of, take_kernels, family, method):
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model_of(family), method=method))
    tiny.wake(trainer.model)
    wanted = step(trainer)
    taken = take_kernels()
    trainer.forward.fuse()

    assert trainer.forward.route.path == "fused"
    tiny.assert_same_step(step(trainer), wanted)
    assert taken[cell_copy.__name__] and taken["fa2_recipes.ops.rms_norm"]
    assert bool(taken[nf4.__name__]) == (method == "qlora")


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "qlora"), ("gpt_oss", "lora"), ("gpt_oss", "full")])
def test_an_expert_without_tokens_gets_no_gradient(flags_for, model_of, family, method):
    model = model_of(family, num_local_experts=24, num_experts=24)
    trainer = tiny.trainer_of(sft, **flags_for(sft, model=model, method=method))
    tiny.wake(trainer.model)
    # Off the fused path, experts that train whole are computed by transformers.
    for path in ["fused"] if method == "full" else ["fused", "packed", "padded"]:
        wanted = step(trainer)
        with GroupedAsOnCuda() as mode:
            found = step(trainer)
        assert trainer.forward.route.path == path and mode.idle_experts
        tiny.assert_same_step(found, wanted)
        trainer.forward.step_down("for the comparison")
