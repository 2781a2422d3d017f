"""Chooses --method where it is not given: a run that goes on from --adapter holds its base as that adapter had it."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal


def method_for(adapter: str | None) -> Literal["qlora", "lora"]:
    """The method of the run that wrote `adapter`, as its result or as a checkpoint. Otherwise qlora, if that can be."""
    if not adapter:
        return "qlora"
    folder = Path(os.path.realpath(adapter))
    run = folder.parent if re.fullmatch(r"checkpoint-\d+", folder.name) else folder
    flags = _content(run / "run.json").get("config")
    if isinstance(flags, dict) and flags.get("method") in ("qlora", "lora"):
        return flags["method"]
    return "lora" if needs_dense_base(_content(folder / "adapter_config.json").get("init_lora_weights")) else "qlora"


def needs_dense_base(init_lora_weights: Any) -> bool:
    """Whether PEFT takes an adapter's first values out of the base's weights, and cannot when those are quantized."""
    return str(init_lora_weights).startswith(("pissa", "loftq"))


def _content(path: Path) -> dict[str, Any]:
    """Empty for a missing or damaged file, which is reported when the adapter is opened."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
