"""The flags that name a trained model, for the commands that use one."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from fa2_recipes.config import fields
from fa2_recipes.errors import require


@dataclass(kw_only=True)
class OpenFlags:
    run: str
    """A finished run's folder, one of a run's checkpoint-N folders, or a LoRA adapter from elsewhere."""
    model: str | None = None
    """Where the base model is now, if it has moved. Default: the one that the run or the adapter names."""
    allow_changed_base: bool = False
    """Go on even if the base model is not known to be the one that the run or the adapter was trained on."""
    load_in_4bit: bool | None = None
    """Whether the adapter's base is loaded in 4 bits. Default: as in training; false for an adapter from elsewhere."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model. A run that was trained with this flag needs it again."""

    def __post_init__(self) -> None:
        fields.check(self)

    def of_run(self, run: str, **changes: Any) -> "OpenFlags":
        """These flags with `run` after --run, for a command that takes none or several."""
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(OpenFlags)}
        given |= {"run": run} | changes
        return OpenFlags(**given)


@dataclass(kw_only=True)
class ComputeFlags(OpenFlags):
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of the arithmetic. auto is fp32 on a CPU, and that of training on a GPU."""


def check_generation(max_new_tokens: int, temperature: float = 0.0) -> None:
    require(max_new_tokens > 0, f"--max_new_tokens is {max_new_tokens}.", "Give a number above 0.")
    is_usable = temperature == 0 or 1e-3 <= temperature < math.inf
    require(is_usable, f"--temperature is {temperature}.", "Give 0, or 0.001 or more.")
