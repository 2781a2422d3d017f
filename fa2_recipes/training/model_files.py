"""Writes a trained model as plain PEFT or transformers files, in fp32."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils import logging as transformers_logging

from fa2_recipes.inspection.architecture import overridden
from fa2_recipes.models import adapter_weights
from fa2_recipes.parallel import files
from fa2_recipes.parallel.strategy import Strategy
from fa2_recipes.system import processes


def save_adapter(model: PeftModel, strategy: Strategy, folder: Path) -> None:
    """Every process must call it, and the first one writes."""
    frozen = adapter_weights.frozen_names(model)
    state = strategy.collect({n: w for n, w in model.named_parameters() if w.requires_grad or n in frozen})
    if processes.rank() == 0:
        model.save_pretrained(folder, state_dict=_with_tied_names(model, state), save_embedding_layers=False)
        if of_base := {name: state[name].contiguous() for name in frozen if ".lora_" not in name}:
            # PEFT loads any weight of the base from this file, but would save only some tables.
            file = folder / "adapter_model.safetensors"
            save_file(load(file.read_bytes()) | of_base, file, metadata={"format": "pt"})
        (folder / "README.md").unlink(missing_ok=True)


def save_whole(model: PreTrainedModel, strategy: Strategy, folder: Path) -> None:
    """Every process must call it, and the first one writes. A sharded model gets a file for each layer."""
    weights = dict(model.named_parameters())
    aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - weights.keys()
    tensors = {name: weights.get(name, value) for name, value in model.state_dict().items() if name not in aliases}
    pieces = files.pieces(tensors) if strategy.shards_state else [list(tensors)]
    paths = [folder / f"model-{index + 1:05}-of-{len(pieces):05}.safetensors" for index in range(len(pieces))]
    # `save_pretrained` refuses the stray sampling settings that many published models have.
    plain = [(model, "generation_config", GenerationConfig())] if model.can_generate() else []
    with overridden(*plain), ExitStack() as stack:
        if transformers_logging.is_progress_bar_enabled():
            stack.callback(transformers_logging.enable_progress_bar)
        transformers_logging.disable_progress_bar()
        for index, names in enumerate(pieces):
            state = _with_tied_names(model, strategy.collect({name: tensors[name] for name in names}))
            if processes.rank() == 0 and len(pieces) == 1:
                model.save_pretrained(folder, state_dict=state)
            elif processes.rank() == 0:
                # Only one piece goes through the model's own method, which adds the towers of a multimodal model.
                save = type(model).save_pretrained if index == len(pieces) - 1 else PreTrainedModel.save_pretrained
                save(model, folder / ".piece", state_dict=state, max_shard_size=2**62)
                (folder / ".piece" / SAFE_WEIGHTS_NAME).rename(paths[index])
            del state
    if processes.rank() == 0 and len(pieces) > 1:
        shutil.copytree(folder / ".piece", folder, dirs_exist_ok=True)
        shutil.rmtree(folder / ".piece")
        write_index(folder, paths)
    if processes.rank() == 0 and model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


def _with_tied_names(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state`, with each tied weight under its other names too."""
    first = {weight: name for name, weight in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return state | {name: state[first[weight]] for name, weight in named if first[weight] in state}


def write_index(folder: Path, paths: list[Path]) -> None:
    """Writes the file that tells transformers which of `paths` holds each weight."""
    places, total = dict[str, str](), 0
    for path in paths:
        places |= dict.fromkeys(safe_open(path, "pt").keys(), path.name)
        with path.open("rb") as file:
            # The tensors follow the header, which follows its length in 8 bytes.
            total += path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
