"""The flags that shape a new adapter."""

import math
from dataclasses import dataclass

from fa2_recipes.config.model import ModelConfig
from fa2_recipes.errors import require


@dataclass(kw_only=True)
class LoraFlags(ModelConfig):
    lora_r: int = 16
    """The adapter's rank."""
    lora_alpha: int = 32
    """The adapter's output is scaled by lora_alpha / lora_r."""
    lora_expert_r: int | None = None
    """The rank on each expert of a mixture of experts, or 0 for none. Default: lora_r / active experts, at least 1."""
    lora_dropout: float = 0.0
    """Dropout on the adapter's input."""
    lora_target_modules: tuple[str, ...] = ("all-linear",)
    """The layers that get an adapter, such as: q_proj v_proj experts. all-linear takes experts and no router."""
    lora_modules_to_save: tuple[str, ...] = ()
    """Modules that train whole beside the adapter, such as: embed_tokens lm_head."""
    use_dora: bool = False
    """DoRA: the adapter sets the direction of each output's weights, and a trained magnitude sets their length."""
    use_rslora: bool = False
    """Rank-stabilized LoRA: the adapter's output is scaled by lora_alpha / sqrt(lora_r)."""
    train_vision: bool = False
    """Put LoRA on the vision tower and its projector too. Otherwise they are frozen, and encode each image once."""

    # No fields: `Run` sets them from the record of the run that it resumes.
    resumes_old_experts = takes_library_defaults = rounds_dora_norms = False

    @property
    def trains_experts_whole(self) -> bool:
        """Whether --lora_modules_to_save takes in the experts, if the model has any. Then they cannot be 4-bit."""
        return any(name.rpartition(".")[2] in ("experts", "mlp") for name in self.lora_modules_to_save)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lora_r", "lora_alpha"):
            require(0 < (value := getattr(self, name)) < math.inf, f"--{name} is {value}.", "Give a number above 0.")
        require((self.lora_expert_r or 0) >= 0, f"--lora_expert_r is {self.lora_expert_r}.", "Give 0 or more.")
        require(0 <= self.lora_dropout < 1, f"--lora_dropout is {self.lora_dropout}.", "Give 0 or more, below 1.")
        require(bool(self.lora_target_modules), "--lora_target_modules is empty.", "Name layers, or leave it out.")
