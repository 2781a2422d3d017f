"""The flags that every training recipe has."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from fa2_recipes.config import fields, inheritance, recipes, trl_fields
from fa2_recipes.config.data import DataConfig
from fa2_recipes.config.lora import LoraFlags
from fa2_recipes.config.method import METHODS, Method
from fa2_recipes.config.model import require_range
from fa2_recipes.config.objective import Objective
from fa2_recipes.config.scoring import ScoringFlags
from fa2_recipes.config.upload_flags import UploadFlags
from fa2_recipes.errors import InputError, require

_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


@dataclass(kw_only=True)
class TrainConfig(UploadFlags, ScoringFlags, LoraFlags, DataConfig):
    """A recipe's Config inherits these flags, and names its objective: `class Config(TrainConfig, objective="dpo")`."""

    output_dir: str | None = None
    """The run folder. Default: runs/RECIPE-MODEL. The same command resumes the run in it."""
    overwrite: bool = False
    """Start again, removing what an earlier run wrote in the folder."""
    allow_changed_base: bool = False
    """Go on although the base model's files are not those that --adapter or the resumed run was trained on."""

    method: Literal["auto", "qlora", "lora", "full"] = "auto"
    """qlora adapts a 4-bit base, lora a 16-bit base, and full trains every weight. auto: as --adapter, else qlora."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of the arithmetic and of the frozen weights. What trains is always fp32."""
    frozen_products: Literal["fp8"] | None = None
    """fp8 multiplies by the frozen weights in FP8, which adds noise. With --method lora it also keeps them so."""
    attention: Literal["auto", "flash_attn", "torch_flash", "sdpa", "eager"] = "auto"
    """The attention kernel. torch_flash is the FlashAttention-2 kernel inside PyTorch."""
    fast: bool = True
    """Pack rows and fuse layers. false is stock, padded TRL under the same precision rule."""
    max_memory: str | None = None
    """The memory budget per GPU, such as 24GiB. Default: what is free."""
    strategy: Literal["ddp", "fsdp", "zero2", "zero3"] = "ddp"
    """How several processes share the work: a whole model each, FSDP2 shards, or DeepSpeed ZeRO."""

    batch_size: int = 16
    """Rows per optimizer step, over all processes."""
    learning_rate: float | None = None
    """The peak learning rate. Default: one that suits the recipe and the method."""
    num_train_epochs: float = 1.0
    """Passes over the data."""
    max_steps: int = -1
    """If positive, the number of optimizer steps, in place of --num_train_epochs."""
    save_steps: int | float | None = None
    """Steps between checkpoints, or below 1 a share of the run. One is written at least every 10 minutes."""
    report_to: tuple[str, ...] = ()
    """Trackers that also get the metrics, such as tensorboard or wandb."""

    trainer_args: tuple[str, ...] = ()
    """Other fields of TRL's config, as KEY=VALUE. Each also works as a flag of its own, such as --weight_decay."""

    # No field: the names that a command line or its file gave, even if with the default value.
    typed_flags = frozenset[str]()
    # No field: those of them that the command line itself gave.
    command_flags = frozenset[str]()
    # No field: what `auto` became, or "" if the method was given.
    auto_method = ""
    # No field: the folder of the run whose earlier defaults this config has taken, if it has.
    kept_from = ""

    # No field: whether the Config gave an `Objective` of its own, and not the name of one of ours.
    has_own_objective = False

    def __init_subclass__(cls, objective: recipes.Name | Objective | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if objective is not None:
            cls.has_own_objective = isinstance(objective, Objective)
            cls.recipe_objective = objective if isinstance(objective, Objective) else recipes.OBJECTIVES[objective]

    def __post_init__(self) -> None:
        self._adopt_trainer_args()
        super().__post_init__()
        # Also on a second check, since a program may have assigned `adapter` in between.
        if self.method in ("auto", self.auto_method):
            self.method = self.auto_method = inheritance.method_for(self.adapter)
        for name in ("batch_size", "learning_rate", "num_train_epochs", "save_steps"):
            require_range(self, name, lambda x: 0 < x < math.inf, "Give a number above 0.")
        is_usable = self.save_steps is None or self.save_steps < 1 or isinstance(self.save_steps, int)
        require(is_usable, f"--save_steps is {self.save_steps}.", "Give a whole number, or a share below 1.")
        require(self.max_steps != 0, "--max_steps is 0.", "Give a number above 0, or leave it out.")
        require(
            self.chosen_method.has_adapter or not self.adapter,
            "--method full cannot go on from an adapter.",
            f"Run `fa2-recipes merge --run {self.adapter} --output_dir merged`, then give --model merged.",
        )
        if self.max_memory is not None:
            parse_size(self.max_memory)
        require(
            not (self.strategy == "zero3" and self.chosen_method.quantizes_base),
            "ZeRO-3 needs one dtype for all weights, so it cannot hold 4-bit layers under the precision rule.",
            "Take --strategy fsdp or zero2, or --method lora.",
        )
        if self.frozen_products:
            self._check_fp8()
        self.report_to = tuple(name.lower() for name in self.report_to)
        for key, text in fields.key_values("trainer_args", self.trainer_args).items():
            trl_fields.check_numbers(key, text, key)
        fields.check(self, type(self).recipe_objective.flags)
        type(self).recipe_objective.check(self)

    @property
    def chosen_method(self) -> Method:
        """What --method stands for."""
        return METHODS[self.method]

    def _check_fp8(self) -> None:
        for flag, is_given, reason in (
            ("--method full", not self.chosen_method.has_adapter, "it has no frozen weights"),
            ("--fast false", not self.fast, "only the fused blocks have them"),
            (f"--strategy {self.strategy}", self.strategy != "ddp", "they need whole weights on each GPU"),
        ):
            require(not is_given, f"{flag} cannot take FP8 products: {reason}.", "Leave it or --frozen_products out.")

    def _adopt_trainer_args(self) -> None:
        """Sets the flags that may also be written in --trainer_args. The words stay, as a stored run has them."""
        fields.check(self, ["trainer_args"])
        for key, text in fields.key_values("trainer_args", self.trainer_args).items():
            if key in trl_fields.ALSO_TRAINER_ARGS and text.lower() not in ("none", "null"):
                setattr(self, key, text)


def parse_size(text: str) -> int:
    """The bytes in a size such as `24GiB`."""
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+)\s*", text.lower())
    if not found or found[2] not in _UNITS or float(found[1]) == 0:
        raise InputError(f"--max_memory is {text!r}.", "Give a number and a unit, such as 24GiB or 8000MB.")
    return int(float(found[1]) * _UNITS[found[2]])
