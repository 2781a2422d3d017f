"""The device that this process trains on."""

import os
import platform
from typing import Any

import psutil
import torch


def device() -> torch.device:
    """This process's GPU, or the CPU. Processes share GPUs when there are more of them than GPUs."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def processes_per_device() -> int:
    return -(-int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // max(torch.cuda.device_count(), 1))


def name() -> str:
    return torch.cuda.get_device_name(device()) if device().type == "cuda" else f"{platform.machine()} CPU"


def has_native_bf16() -> bool:
    """Whether bf16 runs in hardware. Emulated, it is many times slower than fp32."""
    if device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(feature) for feature in ("avx512_bf16", "amx_bf16"))


def available_memory() -> int:
    """The bytes that this process's tensors may take, counting those that it holds already."""
    if device().type == "cpu":
        # Not the free memory, which changes from minute to minute: a resumed run must split its steps as before.
        return psutil.virtual_memory().total * 3 // 4 // processes_per_device()
    free, total = torch.cuda.mem_get_info(device())
    # Kernels, library handles and NCCL's buffers are loaded later, outside PyTorch's allocator.
    outside = 2**29 if int(os.environ.get("WORLD_SIZE", 1)) == 1 else 2**31
    return min(free + torch.cuda.memory_reserved(device()), total // processes_per_device()) - outside


def limit_memory(budget: int | None) -> None:
    """Makes the GPU's allocator fail rather than pass `budget` bytes. None lifts the limit."""
    if device().type == "cuda":
        total = torch.cuda.mem_get_info(device())[1]
        torch.cuda.set_per_process_memory_fraction(min((budget or total) / total, 1.0), device())


def avoid_fragmentation() -> None:
    """Packed micro-batches differ in size, which strands memory in fixed segments. The user's own setting wins."""
    if device().type == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def peak_memory() -> int | None:
    return torch.cuda.max_memory_allocated(device()) if device().type == "cuda" else None


def describe() -> dict[str, Any]:
    on_gpu = device().type == "cuda"
    return {
        "device": name(),
        "memory": torch.cuda.get_device_properties(device()).total_memory if on_gpu else psutil.virtual_memory().total,
        "cuda": torch.version.cuda if on_gpu else None,
        "processes": int(os.environ.get("WORLD_SIZE", 1)),
    }
