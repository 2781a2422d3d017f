"""Make a standard transformers model from a finished run, and check it against the run's own model.

python -m fa2_recipes.merge --run runs/my-dpo --output_dir my-model
"""

import gc
import math
from dataclasses import dataclass
from typing import Literal

from fa2_recipes import cli, console
from fa2_recipes.errors import GuardError

__all__: list[str] = []

# The drift, as a share of training's effect, above which the user is told.
_MUCH = 0.25
# Sums in fp32 differ by about this much with their order alone.
_NOISE = 1e-4
# In fp32, a drift above this is a fault. Less can come from constants that a 16-bit model rounds, as Gemma does.
_WRONG = 0.02
_AGAINST = {"base": "the base model", "start": "the adapter that the run went on from"}


@dataclass(kw_only=True)
class Config:
    run: str
    """The folder of a finished run."""
    output_dir: str
    """The folder to make. One that holds anything is refused."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype to store. The sum is always taken in fp32. auto is the dtype of the run's arithmetic."""


def main(config: Config) -> None:
    from fa2_recipes.inference.destination import new_folder
    from fa2_recipes.inference.finished import FinishedRun

    run = FinishedRun(config.run)
    dtype = run.precision if config.dtype == "auto" else config.dtype
    with new_folder(config.output_dir) as folder:
        from fa2_recipes.inference import merging
        from fa2_recipes.inference.drift import Probe
        from fa2_recipes.inference.variants import Variants
        from fa2_recipes.precision.policy import DTYPES
        from fa2_recipes.reporting import card, history

        variants = Variants(run, None)
        probe = Probe(variants)
        how = {"qlora": "the dequantized 4-bit base plus the adapter", "lora": "the base plus the adapter"}
        reason = "as in the run's arithmetic" if config.dtype == "auto" else "as asked"
        console.say("merge", f"{how.get(run.method, 'the trained weights')}, stored in {dtype}: {reason}")
        merging.write(variants, folder, DTYPES[dtype])
        (folder / card.NAME).write_text(card.render(history.read_all([run.folder])[0], dtype), encoding="utf-8")
        del variants
        gc.collect()
        _judge(probe.drift(folder), probe.effects(), dtype, run.task == "reward")
    console.say("finished", f"saved in {config.output_dir}", "bold green")


def _judge(drift: float, effects: dict[str, float], dtype: str, reward: bool) -> None:
    def shown(distance: float) -> str:
        return f"{distance:.3g}" if reward else f"{100 * distance:.3g}%"

    what = "a reward" if reward else "the next token's probabilities"
    for name, effect in effects.items():
        console.say("effect", f"training moved {what} by {shown(effect)} from {_AGAINST[name]}")
    # The run's own effect is that since its start, and may be far below that of the adapter which it went on from.
    effect = effects.get("start", effects["base"])
    share = f", {drift / effect:.1%} of the run's effect" if effect else ""
    console.say("drift", f"merging moved {'it' if reward else 'them'} by {shown(drift)}{share}")
    if not math.isfinite(drift) or (dtype == "fp32" and drift > _WRONG):
        fix = "Use the run without merging."
        raise GuardError("The merged model is not the run's model, so it was not saved.", fix)
    if drift <= max(_MUCH * effect, _NOISE):
        return
    if dtype == "fp32":
        console.warn("The run's effect is hardly above the drift, although fp32 rounded nothing. Check it with eval")
        return
    finer = (
        " --dtype fp16 has the size of bf16 and rounds eight times less, which may be enough."
        if dtype == "bf16"
        else ""
    )
    console.warn(
        f"Rounding to {dtype} has blurred much of what this run learnt. --dtype fp32 keeps it, if the model is loaded "
        f"in fp32 too.{finer}".rstrip(".")
    )


if __name__ == "__main__":
    cli.run(main, Config)
