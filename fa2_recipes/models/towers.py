"""Multimodal checkpoints: the text model is loaded and trained, and the vision and audio towers stay in their files.

The model keeps the checkpoint's class and the names of its weights, so its adapter fits the whole checkpoint. The
towers' attributes are None, unless `vision_tower.py` attaches one. Saving copies the others' tensors from the
checkpoint, bit for bit.
"""

import functools
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from fa2_recipes.inspection.internals import attention_of, set_attention
from fa2_recipes.lookup import hub
from fa2_recipes.models.checkpoint import Checkpoint, renamer

# Not chat_template.json: a processor would prefer it to the template that the run trained with.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class WithoutTowers(PreTrainedModel):
    """A base class that takes the towers out of a multimodal model. See `without_towers`."""

    towers: list[str]
    """The names of the modules that were taken out."""
    source: tuple[str, str | None, dict[str, Any] | None] | None = None
    """The name, revision and quantization of the checkpoint that holds them. None for a model without weights."""

    def __init__(self, config: Any) -> None:
        attention = attention_of(config.get_text_config())
        # A tower, or the wrapper itself, may refuse the attention that suits the text model.
        set_attention(config, "eager")
        set_attention(config.get_text_config(), attention)
        super().__init__(config)
        decoder = self.get_decoder()
        set_attention(config, {"": attention_of(decoder.config)})
        self.towers = []
        for name, module in list(self.base_model.named_children()):
            if module is not decoder and not _reads_tokens(module):
                setattr(self.base_model, name, None)
                self.towers.append(f"{self.base_model_prefix}.{name}")

    def set_attn_implementation(self, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        self.get_decoder().set_attn_implementation(attn_implementation, *args, **kwargs)
        set_attention(self.config, {"": attention_of(self.get_decoder().config)})

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, **options: Any) -> None:
        """Writes the whole checkpoint: the text model as it is now, the towers, and the processor's files."""
        state = remove_tied_weights_from_state_dict(dict(options.get("state_dict") or self.state_dict()), self)
        text = revert_weight_conversion(self, {name: value for name, value in state.items() if is_held(self, name)})
        options |= {"state_dict": text | untouched(self), "save_original_format": False}
        super().save_pretrained(save_directory, is_main_process, **options)
        if is_main_process:
            copy_processor(self, Path(save_directory))


@functools.cache
def without_towers(stock: type[PreTrainedModel]) -> Any:
    """A subclass of `stock`, under the same name, that builds and loads the text model only."""
    # transformers renames a checkpoint's keys only for classes in its own modules.
    inherited = {"__module__": stock.__module__, "config_class": stock.config_class}
    return type(stock.__name__, (WithoutTowers, stock), inherited)


def is_text(model: PreTrainedModel, name: str) -> bool:
    """Whether the weight or module `name` belongs to the text model or its head."""
    if not isinstance(model, WithoutTowers):
        return True
    return name.startswith(f"{decoder_name(model)}.") or not name.startswith(f"{model.base_model_prefix}.")


def is_held(model: PreTrainedModel, name: str) -> bool:
    """Whether the weight `name` belongs to the text model, its head, or a tower that is attached."""
    if not isinstance(model, WithoutTowers) or is_text(model, name):
        return True
    return name.startswith(tuple(f"{tower}." for tower in model.towers if tower not in absent(model)))


def absent(model: WithoutTowers) -> list[str]:
    """The names of the towers that are not attached."""
    return [name for name in model.towers if getattr(model.base_model, name.rpartition(".")[2]) is None]


def decoder_name(model: PreTrainedModel) -> str:
    """Where the text model sits in a multimodal one, such as `model.language_model`."""
    name = next(name for name, module in model.base_model.named_children() if module is model.get_decoder())
    return f"{model.base_model_prefix}.{name}"


def untouched(model: PreTrainedModel) -> dict[str, Tensor]:
    """The checkpoint's tensors that the text model does not hold, by their stored keys. Empty for a text-only model.

    Besides the towers, these are what transformers never loads, such as Qwen3.5's layers for speculative decoding.
    `model` has no adapter, and need not have weights.
    """
    if not isinstance(model, WithoutTowers) or model.source is None:
        return {}
    checkpoint, rename = Checkpoint(*model.source), renamer(model)
    # The checkpoint's head is replaced even where the model has another: a reward model has no `lm_head`.
    heads = ("lm_head.", "score.")
    held = {name for name in model.state_dict() if is_held(model, name)}
    keys = [key for key in checkpoint.weight_keys() if (name := rename(key)) not in held and not name.startswith(heads)]
    return checkpoint.read(keys)


def attached_keys(model: PreTrainedModel) -> dict[str, str]:
    """For each weight of an attached tower, its key in the checkpoint.

    transformers drops a level from the keys of SigLIP and CLIP, and does not put it back. Other programs need it.
    """
    if not isinstance(model, WithoutTowers) or model.source is None:
        return {}
    rename, held = renamer(model), {name for name in model.state_dict() if not is_text(model, name)}
    return {name: key for key in Checkpoint(*model.source).weight_keys() if (name := rename(key)) in held}


def copy_processor(model: PreTrainedModel, folder: Path) -> None:
    """Copies the files that turn images, video and sound into the towers' input. A text-only model has none."""
    if isinstance(model, WithoutTowers) and model.source is not None:
        name, revision, _ = model.source
        for filename in _PROCESSOR_FILES:
            if path := hub.find_file(name, filename, revision):
                (folder / filename).write_bytes(path.read_bytes())


def _reads_tokens(module: nn.Module) -> bool:
    """Gemma 3n embeds some token ids outside its text model, so even plain text passes through those modules."""
    return not isinstance(module, PreTrainedModel) and any(isinstance(part, nn.Embedding) for part in module.modules())
