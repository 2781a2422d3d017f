"""The flags that name a model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fa2_recipes.config import fields
from fa2_recipes.errors import require


@dataclass(kw_only=True)
class ModelConfig:
    model: str | None = None
    """The base model: a Hub name or a folder. Also --model_name_or_path. May be left out with --adapter."""
    adapter: str | None = None
    """A LoRA adapter to go on from, such as a finished run's folder. It is also the reference, if there is one."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    # No fields. A stored run is opened with the tokenizer that it saved, so `SavedModel` turns the first off.
    adds_end_token = True
    # `Run` sets this to the tokens that end the rows' answers. With LoRA, those that the base never learnt train.
    end_token_ids = tuple[int, ...]()
    # `data.prepare` sets this if the rows hold images, and `SavedModel` if the run's did.
    has_images = False

    def __post_init__(self) -> None:
        fields.check(self, _checked_names(type(self)))
        # A shell expands `~`, but a YAML file does not.
        for name in ("model", "adapter", "chat_template", "image_root"):
            if str(value := getattr(self, name, None)).startswith("~/"):
                setattr(self, name, str(Path.home() / str(value)[2:]))
        require(bool(self.model or self.adapter), "No model is named.", "Add --model with a Hub name or a folder.")


def check_again(config: ModelConfig) -> None:
    """Checks fields that were assigned after `config` was built. A copied recipe's own `__post_init__` is not rerun."""
    ours: type[ModelConfig] = next(one for one in type(config).__mro__ if one.__module__.startswith("fa2_recipes."))
    ours.__post_init__(config)


def _checked_names(config_class: type) -> set[str]:
    """The fields that this package declares. Those that a copied recipe adds are its own affair."""
    classes = [one for one in config_class.__mro__ if one.__module__.startswith("fa2_recipes.")]
    names = {name for one in classes for name in inspect.get_annotations(one)}
    # These two may hold rows in memory, and DataConfig converts them.
    return names - {"data", "eval_data"}


def require_range(config: object, name: str, holds: Callable[[Any], bool], fix: str) -> None:
    """Refuses the flag `name` if it has a value for which `holds` is false."""
    value = getattr(config, name)
    require(value is None or holds(value), f"--{name} is {value}.", fix)
