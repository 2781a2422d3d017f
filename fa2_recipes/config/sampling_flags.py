"""The flags that say how the answers of `generate` and `eval` are sampled."""

import math
from dataclasses import dataclass
from typing import Any

from fa2_recipes.config.opening import check_generation
from fa2_recipes.errors import require

_FILTERS = ("top_p", "top_k", "min_p")


@dataclass(kw_only=True)
class SamplingFlags:
    num_generations: int = 1
    """How many answers each prompt gets."""
    temperature: float | None = None
    """0 takes the likeliest token each time. Default: 0 for one answer to a prompt, and 1 for several."""
    top_p: float | None = None
    """Samples only among the likeliest tokens that together have this probability."""
    top_k: int | None = None
    """Samples only among this many likeliest tokens."""
    min_p: float | None = None
    """Leaves out the tokens that have less than this share of the likeliest one's probability."""
    repetition_penalty: float | None = None
    """Above 1, makes the tokens that the prompt or the answer holds already less likely."""
    seed: int = 42
    """Fixes the sampled answers."""

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of the engine's `Sampling`."""
        given = {name: getattr(self, name) for name in ("temperature", *_FILTERS, "repetition_penalty")}
        return {"temperature": float(self.num_generations > 1)} | {k: v for k, v in given.items() if v is not None}

    def check_sampling(self) -> None:
        sampling = self.sampling
        check_generation(1, sampling["temperature"])
        for name in ("num_generations", "top_k", "repetition_penalty"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"--{name} is {value}.", "Give a number above 0.")
        for name in ("top_p", "min_p"):
            require(
                0 < (value := sampling.get(name, 1)) <= 1, f"--{name} is {value}.", "Give a share above 0, up to 1."
            )
        require(0 <= self.seed < 2**32, f"--seed is {self.seed}.", "Give a whole number from 0 to 4294967295.")
        for name in [*sampling.keys() & _FILTERS, *["num_generations"] * (self.num_generations > 1)]:
            cause = f"--{name} is for sampled answers, and at a temperature of 0 the likeliest token is always taken."
            require(sampling["temperature"] > 0, cause, "Give a --temperature above 0, such as 0.7.")
