"""Chooses the transformers class for a checkpoint, and builds it without weights."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto import modeling_auto

from fa2_recipes.config.objective import Head
from fa2_recipes.errors import InputError
from fa2_recipes.inspection import internals
from fa2_recipes.models.towers import without_towers

_SCORER_MODULE = "modeling_reward"
_SCORER_CODE = '''"""transformers has no sequence classifier for this family, so this file adds its generic one."""

from transformers import {config}
from transformers.modeling_layers import GenericForSequenceClassification
from {module} import {parent}


class {name}(GenericForSequenceClassification, {parent}):
    config_class = {config}
'''


def model_class(architecture: Any, head: Head) -> Any:
    """The class whose `from_pretrained` loads a checkpoint with this config."""
    reward = not head.writes_text
    auto = AutoModelForSequenceClassification if reward else AutoModelForCausalLM
    kind: Any = type(architecture)
    if AutoModelForCausalLM.__name__ in getattr(architecture, "auto_map", ()):
        return auto
    # By name, since loading a folder with code of its own adds that code's class to the other mappings.
    family = architecture.model_type
    lacks_scorer = reward and family not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if _is_multimodal(architecture):
        stock = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if reward else MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        whole: Any = _scorer(kind) if lacks_scorer else stock[kind]
        return without_towers(whole)
    is_language_model = family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind in MODEL_MAPPING
    return _scorer(kind) if lacks_scorer and is_language_model else auto


def build(architecture: Any, head: Head, trust_remote_code: bool) -> Any:
    """The model's modules on the meta device. `architecture` becomes its config."""
    if not head.writes_text:
        give_one_score(architecture)
    chosen = model_class(architecture, head)
    with torch.device("meta"):
        if issubclass(chosen, PreTrainedModel):
            return internals.from_config(chosen, architecture)
        return chosen.from_config(architecture, trust_remote_code=trust_remote_code)


def give_one_score(architecture: Any) -> None:
    """Makes a model's config that of a reward model. Raises if the model has a head with several labels."""
    if architecture.num_labels != 1 and any("Classification" in name for name in architecture.architectures or ()):
        name, count = architecture.name_or_path, architecture.num_labels
        cause = f"{name} is a classifier of {count} labels, and a reward model gives one score."
        raise InputError(cause, "Name the language model that it was made from, or a classifier with one label.")
    architecture.num_labels = 1


class _Scorer(GenericForSequenceClassification):
    """A reward model of a family for which transformers has no such class."""

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        write_class(self, Path(save_directory))
        super().save_pretrained(save_directory, *args, **kwargs)


def write_class(model: Any, folder: Path) -> None:
    """If transformers lacks the class of this reward model, writes its code and names it in `model.config`."""
    if isinstance(model, _Scorer):
        name, parent = type(model).__name__, _family_class(type(model.config))
        names = {"config": type(model.config).__name__, "module": parent.__module__, "parent": parent.__name__}
        (folder / f"{_SCORER_MODULE}.py").write_text(_SCORER_CODE.format(name=name, **names))
        model.config.auto_map = {AutoModelForSequenceClassification.__name__: f"{_SCORER_MODULE}.{name}"}


@functools.cache
def _scorer(kind: type) -> type[PreTrainedModel]:
    parent = _family_class(kind)
    name = kind.__name__.removesuffix("Config") + "ForSequenceClassification"
    return type(name, (_Scorer, parent), {"__module__": parent.__module__, "config_class": kind})


def _family_class(kind: type) -> type:
    """The base class that a family's models share, such as `Gemma4PreTrainedModel`."""
    return next(parent for parent in MODEL_MAPPING[kind].__mro__ if parent.__name__.endswith("PreTrainedModel"))


def _is_multimodal(architecture: Any) -> bool:
    """Whether it is the usual wrapper: a head on a base model, which holds the text model beside the towers."""
    kind = type(architecture)
    if architecture.get_text_config() is architecture or architecture.is_encoder_decoder:
        return False
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    with torch.device("meta"):
        model = internals.from_config(wrapper, copy.deepcopy(architecture), attn_implementation="eager")
    return model.get_decoder() in model.base_model.children() and model.get_output_embeddings() in model.children()
