"""`merge`: writes a standard transformers model, loads it again, and compares it with the trained one."""

import gc
import math
from pathlib import Path

from fa2_recipes import console
from fa2_recipes.errors import GuardError
from fa2_recipes.export import merging
from fa2_recipes.export.drift import Probe
from fa2_recipes.inference.saved import SavedModel
from fa2_recipes.inference.variants import Variants
from fa2_recipes.precision.policy import DTYPES

# In fp32, a drift above this is a fault. Less can come from constants that a 16-bit model rounds, as Gemma does.
_WRONG = 0.02
_SUMS = {"qlora": "the dequantized 4-bit base plus the adapter", "lora": "the base plus the adapter"}


def write(run: SavedModel, folder: Path, requested: str) -> None:
    """Fills `folder`. `requested` is the value of --dtype."""
    dtype = run.precision if requested == "auto" else requested
    variants = Variants(run, None)
    probe = Probe(variants)
    usual = "as in the run's arithmetic" if run.record else "as the base model is stored"
    reason = usual if requested == "auto" else "as asked"
    console.say("merge", f"{_SUMS.get(run.method, 'the trained weights')}, stored in {dtype}: {reason}")
    merging.write(variants, folder, DTYPES[dtype])
    merging.write_card(run, folder, merged_as=dtype)
    del variants
    gc.collect()

    drift = probe.drift(folder)
    is_small = probe.report("merging", drift)
    if not math.isfinite(drift) or (dtype == "fp32" and drift > _WRONG):
        fix = "Use the run without merging."
        raise GuardError("The merged model is not the run's model, so it was not saved.", fix)
    if is_small:
        return
    if dtype == "fp32":
        console.warn("The run's effect is hardly above the drift, although fp32 rounded nothing. Check it with eval")
        return
    finer = ". --dtype fp16 has the size of bf16 and rounds eight times less, which may be enough"
    console.warn(
        f"Rounding to {dtype} has blurred much of what this run learnt. --dtype fp32 keeps it, if the model is loaded "
        f"in fp32 too{finer if dtype == 'bf16' else ''}"
    )
