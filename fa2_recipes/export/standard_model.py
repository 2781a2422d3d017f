"""`merge`: writes a standard transformers model, loads it again, and compares it with the trained one."""

import gc
import math
import shutil
from pathlib import Path

from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.errors import GuardError
from fa2_recipes.export import merging
from fa2_recipes.export.drift import Probe
from fa2_recipes.lookup import hub
from fa2_recipes.system.hardware import DTYPES
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import Variants

# In fp32, a drift above this is a fault. Less can come from constants that a 16-bit model rounds, as Gemma does.
_WRONG = 0.02
# Sums in fp32 differ by about this much with their order alone.
_NOISE = 1e-4
_FINER = ("bf16", "fp16", "fp32")


def write(run: SavedModel, folder: Path, requested: str, first: str | None = None) -> str:
    """Fills the empty `folder` with the model, and returns the dtype of its weights.

    `requested` is the value of --dtype. `auto` begins with `first`, or else with the run's own, and takes finer ones
    until the check passes.
    """
    loaded = [Variants(run, None)]
    probe = Probe(loaded[0])
    if requested == "auto":
        reason = "as in the run's arithmetic" if run.record else "as the base model is stored"
        start = first or run.precision
        reason = reason if start == run.precision else "it has 16 bits, and rounds less than bf16"
        # Servers compute in the stored dtype, and some models overflow in fp16. llama.cpp keeps activations in fp32.
        if start == "fp16" and not (first or probe.fits_fp16):
            start, reason = "bf16", "the model's activations come near the limit of fp16"
        dtypes = [start, *(one for one in _FINER[_FINER.index(start) + 1 :] if one != "fp16" or probe.fits_fp16)]
    else:
        reason, dtypes = "as asked", [requested]
        if requested == "fp16" and not (first or probe.fits_fp16):
            console.warn("This model's activations come near the limit of fp16. Load it in bf16 or fp32 to avoid NaN")
    for dtype in dtypes:
        console.say("merge", f"{run.method.merged_from}, stored in {dtype}: {reason}")
        # The check loads a second model, and there may be no room for both. So a further try loads the run again.
        merging.write(loaded.pop() if loaded else Variants(run, None), folder, DTYPES[dtype])
        gc.collect()
        if (config := run.data_config()).has_images:
            ImageProcessing(config, hub.model_config(config)).save(folder)
        drift = probe.drift(folder)
        is_small = probe.report("merging", drift)
        if is_small or dtype == dtypes[-1]:
            break
        reason = f"{dtype} rounds away too much of what was learnt"
        shutil.rmtree(folder)
        folder.mkdir()

    if not math.isfinite(drift) or (dtype == "fp32" and drift > _WRONG):
        fix = "Use the run without merging."
        raise GuardError("The merged model is not the run's model, so it was not saved.", fix)
    if dtype != dtypes[0] and not first:
        flag = f"--dtype {str(DTYPES[dtype]).removeprefix('torch.')}"
        console.say("serve", f"load it in {dtype}, or it is rounded after all. transformers does; vLLM needs {flag}")
    if not is_small and dtype != "fp32":
        default = "The default type" if first else "--dtype auto"
        console.warn(f"{dtype} has blurred much of what this run learnt. {default} keeps it")
    elif not is_small and drift > _NOISE:
        console.warn("The run's effect is hardly above the drift, although fp32 rounded nothing. Check it with eval")
    return dtype
