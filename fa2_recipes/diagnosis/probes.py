"""The child process of `doctor`. Each probe does real work, and an error that it raises ends the process.

The probe of PyTorch is the first, so a failure to import it here counts as that probe's.
"""

import dataclasses
import importlib
import importlib.util
import json
import os
import sys

import torch

from fa2_recipes.diagnosis.checks import MARK, PROBES, Check
from fa2_recipes.system import hardware
from fa2_recipes.system.hardware import automatic_dtype, dtype_name

_HEAD_SIZE = 64


def _torch() -> Check:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    return Check("torch", "ok", f"{torch.__version__}, built for {build}")


def _device() -> Check:
    if unusable := hardware.unusable_gpu():
        return Check("device", "FAILED", *unusable)
    error = _product_error(torch.float32)
    if hardware.device().type == "cuda":
        (free, total), (major, minor) = torch.cuda.mem_get_info(), torch.cuda.get_device_capability()
        memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        found = f"{torch.cuda.device_count()} x {hardware.name()}, compute capability {major}.{minor}, {memory}"
        return _judged("device", found, error)
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        found = f"no GPU, with CUDA_VISIBLE_DEVICES set to {os.environ['CUDA_VISIBLE_DEVICES']!r}"
        return Check("device", "absent", found, "If there is a GPU, unset that variable.")
    return _judged("device", f"{hardware.name()}, and no GPU: enough for the demo and for small models", error)


def _bf16() -> Check:
    if not hardware.has_native_bf16():
        return Check("bf16", "absent", f"not native here, so --precision auto takes {dtype_name(automatic_dtype())}")
    return _judged("bf16", "native, so --precision auto takes it", _product_error(torch.bfloat16))


def _libraries() -> Check:
    for name in ("fa2_recipes.data", "fa2_recipes.models", "fa2_recipes.runs"):
        importlib.import_module(name)
    return Check("libraries", "ok", "transformers, TRL, PEFT, accelerate and datasets import")


def _bitsandbytes() -> Check:
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    from fa2_recipes.precision.policy import set_compute_dtype

    layer = Linear4bit(128, 128, bias=False, quant_type="nf4")
    original = layer.weight.data.to(hardware.device(), copy=True)
    set_compute_dtype(layer := layer.to(hardware.device()), automatic_dtype())
    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    inputs, grad = _random(8, 128, dtype=automatic_dtype()).requires_grad_(), _random(8, 128, dtype=automatic_dtype())
    outputs = layer(inputs)
    (gradient,) = torch.autograd.grad(outputs, inputs, grad)
    errors = (_error(outputs, inputs.float() @ weight.T), _error(gradient, grad.float() @ weight))
    # Four bits are off by about a tenth.
    error = sum(errors) + (_error(weight, original) > 0.2)
    return _judged("bitsandbytes", f"a 4-bit layer runs forward and backward in {dtype_name(automatic_dtype())}", error)


def _triton() -> Check:
    if hardware.device().type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return Check("triton", "absent", "its kernels need a GPU, so plain PyTorch stands in")
    if hardware.device().type == "cuda" and (obstacle := hardware.triton_obstacle()):
        return Check("triton", "FAILED", obstacle, PROBES["triton"])
    from fa2_recipes.ops import glu

    dtype = automatic_dtype() if hardware.device().type == "cuda" else torch.float32
    inputs, grad = _random(8, 256, dtype=dtype), _random(8, 128, dtype=dtype)
    results = []
    for forward, backward in (
        (glu.forward_kernel, glu.backward_kernel),
        (glu.forward_reference, glu.backward_reference),
    ):
        outputs, gradient = torch.empty_like(grad), inputs.clone()
        forward(inputs, outputs)
        backward(gradient, grad.clone())
        results.append(torch.cat([outputs, gradient], dim=1))
    return _judged("triton", "a kernel runs forward and backward", _error(*results))


def _choices() -> Check:
    """What a run takes by default on this device, for a model with heads of the usual size."""
    from fa2_recipes.attention import choice
    from fa2_recipes.attention.backends import BACKENDS, Options

    device, dtype = hardware.device(), automatic_dtype()
    attention = next(one for one in BACKENDS if choice.kernel_obstacle(one, dtype, 128, Options()) is None)
    blocks = "the fused blocks in plain PyTorch"
    if device.type == "cuda" and (hardware.triton_obstacle() or not importlib.util.find_spec("triton")):
        blocks = "the stock modules"
    elif device.type == "cuda":
        from fa2_recipes.ops import segments, tiles

        attention = "Triton's" if segments.is_faster(device, dtype, 128) else attention
        blocks = (
            f"the fused blocks, with LoRA's products in {'their kernels' if tiles.suits(device, dtype) else 'cuBLAS'}"
        )
    found = [f"{dtype_name(dtype)} arithmetic", f"{attention} attention", blocks]
    found += ["loss scaling, and fp32 for the large values of Gemma and GLM-4"] * (dtype == torch.float16)
    found += [f"--frozen_products fp8 is {'available' if hardware.has_fp8() else 'not available'}"]
    return Check("choices", "ok", "; ".join(found))


def _attention(backend: str) -> Check:
    from fa2_recipes.attention import choice
    from fa2_recipes.attention.backends import Options

    is_flash = "flash" in backend
    obstacle = (choice.kernel_obstacle if is_flash else choice.trial)(backend, automatic_dtype(), _HEAD_SIZE, Options())
    if obstacle is None:
        return Check(backend, "ok", f"attention runs forward and backward in {dtype_name(automatic_dtype())}")
    if is_flash and (hardware.device().type != "cuda" or not hardware.has_native_bf16()):
        return Check(backend, "absent", obstacle)
    if backend == "flash_attn" and importlib.util.find_spec("flash_attn") is None:
        fix = "None is needed: torch_flash is the same kernel. Or run `pip install --no-build-isolation flash-attn`."
        return Check(backend, "absent", obstacle, fix)
    return Check(backend, "FAILED", obstacle, PROBES[backend])


def _random(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(*shape).to(hardware.device(), dtype)


def _product_error(dtype: torch.dtype) -> float:
    left, right = _random(32, 64, dtype=dtype), _random(64, 32, dtype=dtype)
    return _error((left @ right).cpu(), left.cpu().double() @ right.cpu().double())


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found.detach().double() - wanted.detach().double()).norm() / wanted.detach().double().norm())


def _judged(name: str, found: str, error: float) -> Check:
    if error < 0.05:
        return Check(name, "ok", found)
    return Check(name, "FAILED", f"{found}, but its results are off by {error:.0%}", PROBES[name])


def main(names: list[str]) -> None:
    probes = _torch, _device, _bf16, _libraries, _bitsandbytes, _triton, _choices
    own = {probe.__name__[1:]: probe for probe in probes}
    for name in names:
        check = own[name]() if name in own else _attention(name)
        # On a line of its own, whatever a library has printed.
        print(f"\n{MARK}{json.dumps(dataclasses.asdict(check))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
