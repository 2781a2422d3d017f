"""What trains is fp32. What is frozen is bf16. Arithmetic runs in bf16 under autocast.

In any TRL or transformers script, with `model` already holding its adapter:

    dtype = precision.choose()
    precision.set_compute_dtype(model, dtype)
    precision.cast_frozen(model, dtype)
    args = SFTConfig(..., **precision.autocast_args(dtype))
    with precision.fp32_trainable(model):
        trainer = SFTTrainer(model, args, ..., callbacks=[precision.Audit()])
"""

from fa2_recipes.precision.audit import Audit
from fa2_recipes.precision.policy import autocast_args, cast_frozen, choose, fp32_trainable, set_compute_dtype

__all__ = ["Audit", "autocast_args", "cast_frozen", "choose", "fp32_trainable", "set_compute_dtype"]
