"""The device that this process trains on, and what keeps it from using a GPU well."""

import ctypes
import functools
import importlib.util
import math
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from contextlib import AbstractContextManager
from typing import Any

import psutil
import torch

from fa2_recipes.errors import InputError
from fa2_recipes.terminal import console

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COMPILER_FIX = "Install gcc and Python's headers, as with `apt-get install gcc python3-dev`."


def device() -> torch.device:
    """This process's GPU, or the CPU. Processes share GPUs when there are more of them than GPUs."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def same_random_state() -> AbstractContextManager[None]:
    """Afterwards PyTorch draws the random numbers that it would have drawn before."""
    return torch.random.fork_rng([device()] if device().type == "cuda" else [])


@functools.cache
def recording_stream() -> torch.cuda.Stream:
    """The stream that CUDA graphs are recorded on. One for the process, because cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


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


def automatic_dtype() -> torch.dtype:
    """What --precision auto takes on this machine."""
    if has_native_bf16():
        return torch.bfloat16
    return torch.float16 if device().type == "cuda" else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype).removeprefix("torch."))


def has_fp8() -> bool:
    return device().type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device()) >= (8, 9)


def require_fp8(dtype: torch.dtype) -> None:
    """Refuses `--frozen_products fp8` where the device has no such products for arithmetic in `dtype`."""
    if not has_fp8():
        cause = f"FP8 products need an NVIDIA GPU of compute capability 8.9 or later, and this is the {name()}."
        raise InputError(cause, "Leave --frozen_products out, or take a GPU such as the RTX 4090, L4 or H100.")
    if dtype != torch.bfloat16:
        raise InputError("FP8 products give their results in bf16 only.", "Leave --precision or --frozen_products out.")


def available_memory() -> int:
    """The bytes that this process's tensors may take, counting those that it holds already."""
    if device().type == "cpu":
        # Not the free memory, which changes from minute to minute: a resumed run must split its steps as before.
        return psutil.virtual_memory().total * 3 // 4 // processes_per_device()
    free, total = torch.cuda.mem_get_info(device())
    # Kernels, library handles and NCCL's buffers are loaded later, outside PyTorch's allocator.
    outside = 2**29 if int(os.environ.get("WORLD_SIZE", 1)) == 1 else 2**31
    return min(free + torch.cuda.memory_reserved(device()), total // processes_per_device()) - outside


def unused_memory(budget: int | None = None) -> int:
    """The bytes that further tensors may take, if all of this process's stay within `budget`."""
    allowed = min(available_memory(), budget or math.inf)
    if device().type == "cpu":
        # Other programs share the host's memory, and a CPU gains little from large batches.
        return int(min(allowed - psutil.Process().memory_info().rss, psutil.virtual_memory().available) / 2)
    allowed = min(allowed, torch.cuda.get_per_process_memory_fraction(device()) * torch.cuda.mem_get_info(device())[1])
    return int(0.9 * (allowed - torch.cuda.memory_allocated(device())))


def offload_memory() -> float:
    """The host's bytes that this process may offload to. On a CPU nothing moves, so there is no limit."""
    if device().type == "cpu":
        return math.inf
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cache_memory() -> int:
    """The host's bytes that this process may fill with what it could compute again: a quarter, and 16 GiB at most."""
    return min(psutil.virtual_memory().available // 4 // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 2**34)


def limit_memory(budget: int | None) -> None:
    """Makes the GPU's allocator fail rather than pass `budget` bytes. None lifts the limit."""
    if device().type == "cuda":
        total = torch.cuda.mem_get_info(device())[1]
        torch.cuda.set_per_process_memory_fraction(min((budget or total) / total, 1.0), device())


def avoid_fragmentation() -> None:
    """Packed micro-batches differ in size, which strands memory in fixed segments. The user's own setting wins."""
    if device().type == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def trim_heap() -> None:
    """Returns freed host memory to the system. glibc keeps the gaps between small tensors that outlive large ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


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


def unusable_gpu() -> tuple[str, str] | None:
    """The cause and the fix, if this machine has an NVIDIA GPU that this build of PyTorch cannot compute on."""
    build = f"PyTorch {torch.__version__}"
    if torch.cuda.is_available():
        major, minor = capability = torch.cuda.get_device_capability(device())
        if _has_kernels(capability):
            return None
        cause = f"{build} has no kernels for the {name()} (compute capability {major}.{minor})."
        return cause, _fix(float(f"{major}.{minor}"))
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    listing = _nvidia_smi("-L")
    if "version mismatch" in listing:
        return "The NVIDIA driver was updated, and the old one is still loaded.", "Restart the machine."
    if not (gpu := re.match(r"GPU \d+: ([^(\n]+)", listing)):
        return None
    cause = f"This machine has a GPU, {gpu[1].strip()}, but {build}"
    fix = _fix()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        fix = f"Check CUDA_VISIBLE_DEVICES, which is {os.environ['CUDA_VISIBLE_DEVICES']}. If that is right: {fix}"
    reason = f"is built for CUDA {torch.version.cuda} and cannot use it" if torch.version.cuda else "is built for CPUs"
    return f"{cause} {reason}.", fix


def check_gpu() -> None:
    """Refuses a GPU on which every kernel would fail, and warns of one that PyTorch does not see."""
    if (found := unusable_gpu()) and torch.cuda.is_available():
        raise InputError(found[0], f"{found[1]} To run on the CPU, put CUDA_VISIBLE_DEVICES= before the command.")
    if found:
        console.alert("THE GPU IS NOT USED", f"{found[0]} This runs on the CPU, many times slower.", f"Fix: {found[1]}")


@functools.cache
def triton_obstacle() -> str | None:
    """Why Triton cannot launch kernels here, or None. It compiles a small C module the first time that it runs."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None or shutil.which(compiler) is None:
        return "there is no C compiler"
    command = [compiler, "-fsyntax-only", "-x", "c", f"-I{sysconfig.get_path('include')}", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"{compiler} cannot compile against Python.h"
    return None


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Machine code runs on the later GPUs of its own major version, and PTX on all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


def _fix(capability: float = 0.0) -> str:
    """How to get a build of PyTorch that suits the driver and the GPU."""
    facts = re.search(
        r"(\d+)\.[\d.]+, (\d+\.\d)", _nvidia_smi("--query-gpu=driver_version,compute_cap", "--format=csv")
    )
    driver, capability = int(facts[1]) if facts else None, capability or (float(facts[2]) if facts else 0.0)
    # CUDA 13 needs driver 580 and compute capability 7.5. CUDA 12.6 runs from driver 525, but not on Blackwell.
    takes_13 = capability >= 10 or ((driver or 0) >= 580 and capability >= 7.5)
    # No version is pinned, since not every release has both builds. Those for CUDA 12.6 end with 2.14.
    build, wanted = ("cu130", "'torch>=2.11'") if takes_13 else ("cu126", "'torch>=2.11,<2.15'")
    # torchvision imports only beside the torch that it was built for.
    wanted += " --reinstall-package torchvision torchvision" if importlib.util.find_spec("torchvision") else ""
    fix = (
        f"Run `pip install uv && python -m uv pip install --reinstall-package torch --torch-backend {build} {wanted}`."
    )
    if driver and driver < (needed := 580 if takes_13 else 525):
        return f"Update the NVIDIA driver from {driver} to {needed} or later. {fix}"
    return fix


def _nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
