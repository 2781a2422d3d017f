"""Every kernel compiles for the cards that people own, and fits in their shared memory. None of them runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fa2_recipes

pytest.importorskip("triton")
from compiling import SHARED_MEMORY

HERE, OPS = Path(__file__).parent, Path(fa2_recipes.__file__).parent / "ops"
IN_FP8 = {"fp8", "fp8_align", "glu_fp8", "lora_output", "transpose"}
# A T4 takes cuBLAS and PyTorch's attention in their place.
FROM_AMPERE = {"attention_backward", "attention_forward", "glu_lora", "lora_input", "stored_product"}
FROM_AMPERE |= {"lora_dropout._project", "lora_dropout._add_input_grad", "lora_dropout._a_grad"}


def launched(capability):
    """The kernels that the source launches, less those that this card never takes."""
    found = {(path.stem, name) for path in OPS.glob("*.py") for name in re.findall(r"\b(_\w+)\[\(", path.read_text())}
    never = (IN_FP8 if capability < 89 else set()) | (FROM_AMPERE if capability < 80 else {"lora_dropout._drop"})
    return {f"{module}.{name}" for module, name in found if not {module, f"{module}.{name}"} & never}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_launch_compiles_and_fits(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), *sys.path])
    command = [sys.executable, HERE / "compiling.py", str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    needs = json.loads(done.stdout.splitlines()[-1])
    assert needs.keys() == launched(capability)
    assert {name: need for name, need in needs.items() if need > 1024 * SHARED_MEMORY[capability]} == {}
