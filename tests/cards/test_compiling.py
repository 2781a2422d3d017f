"""A rehearsal compiles a pass's kernels side by side. Without a GPU they are compiled for one, and not launched."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import threading
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fa2_recipes.ops import glu, row_copies
from fa2_recipes.ops.compiling import compile_for

answers = dict(get_current_device=0, get_current_stream=0, get_current_target=GPUTarget("cuda", 90, 32))
answers |= dict(set_current_device=None, launcher_cls=None)
driver.set_active(SimpleNamespace(**{name: lambda *_, one=one: one for name, one in answers.items()}))
threads = []
triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread())


def launches():
    for width in (16, 32, 16):
        glu.forward_kernel(torch.zeros(2, 2 * width), torch.zeros(2, width))


def with_a_kernel_that_cannot_be_compiled():
    row_copies._spread[(1,)](None, 2, 2, None, None, 2, COPIES=1, WIDTH=3, BLOCK=3)
    launches()


compile_for(with_a_kernel_that_cannot_be_compiled)
assert len(threads) == 2 and threading.main_thread() not in threads
assert triton.knobs.runtime.jit_cache_hook is None
# The real launches find those very kernels.
for width in (16, 32):
    x, y = torch.zeros(2, 2 * width), torch.zeros(2, width)
    assert glu._glu.warmup(x, 2 * width, y, width, WIDTH=width, BLOCK=1024, GELU=False, BACKWARD=False, grid=(1,))
assert len(threads) == 2
"""


@pytest.mark.slow
def test_each_missing_kernel_is_compiled_once_and_in_a_thread(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
