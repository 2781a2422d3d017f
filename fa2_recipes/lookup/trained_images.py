"""Finds out whether a model has been trained on images, and under which --max_pixels. Needs no torch.

Each function returns a dict with `max_pixels`, or None for a model that has been trained on text alone.
"""

import json
from typing import Any

from fa2_recipes.config.model import ModelConfig
from fa2_recipes.errors import refusing
from fa2_recipes.lookup import hub
from fa2_recipes.stored import identity

# transformers prefers the first.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def of_run(record: dict[str, Any]) -> dict[str, Any] | None:
    """The images of a run's own rows, or else those of the run that it went on from."""
    read = record.get("data", {})
    return read.get("images") or (read.get("eval_data") or {}).get("images") or record.get("earlier_images")


def of_start(config: ModelConfig) -> dict[str, Any] | None:
    """Those of --adapter, or else of --model. An uploaded adapter has no run.json, so its processor's files tell."""
    if run := identity.run_of(config.adapter or str(config.model)):
        return of_run(run[1])
    if not config.adapter or not (own := _most_pixels(config.adapter, None)):
        return None
    is_lowered = own < _most_pixels(hub.base_name(config), hub.base_revision(config))
    return {"max_pixels": own} if is_lowered else None


def _most_pixels(name: str, revision: str | None) -> int:
    """The limit in a processor's files, as a value of --max_pixels. It is 0 if they state none."""
    for path in filter(None, (hub.find_file(name, file, revision) for file in PROCESSOR_FILES)):
        with refusing(f"{path} is damaged", "Restore it from a copy.", (ValueError, TypeError, AttributeError)):
            whole = json.loads(path.read_bytes())
            settings = whole.get("image_processor", whole)
            if tokens := settings.get("max_soft_tokens"):
                return tokens * (settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)) ** 2
            size = settings.get("size")
            if edge := settings.get("max_pixels") or (isinstance(size, dict) and size.get("longest_edge")):
                # Qwen's "longest edge" is an area.
                return edge if "merge_size" in settings else edge**2
    return 0
