"""Opens a LoRA adapter, ours or another tool's, and checks it against its base before any weights are loaded.

Every tensor in its files is used or refused, and none is made up. Training, `eval`, `chat`, `merge` and `export` all
open an adapter here.
"""

import copy
import dataclasses
import functools
import re
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor
from transformers import PreTrainedModel

from fa2_recipes import data
from fa2_recipes.config.model import ModelConfig
from fa2_recipes.config.objective import SCORE, TOKENS
from fa2_recipes.errors import InputError, first_line, refusing, require
from fa2_recipes.lookup import adapter_files, hub
from fa2_recipes.models import adapter_names, adapter_weights, adapters, stored_forms, vision_tower, vocabulary
from fa2_recipes.models.adapter_weights import PREFIX, base_name
from fa2_recipes.models.checkpoint import Checkpoint, renamer

# These ways to start an adapter take its first values out of the base's weights. The file holds neither those values
# nor the changed base, and only for the first three can PEFT compute them again.
_REPEATABLE = ("pissa", "olora", "loftq")
_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")
_STARTS_AT_ZERO = re.compile(r"\.lora_(B|embedding_A)\b")
_MERGE_THERE = "Merge it with the tool that trained it, and give the result as --model."


class StoredAdapter:
    """The adapter that `config` names, fitted to `skeleton`, which is its base without weights.

    A reward model's `skeleton` also takes a language model's adapter. Its head then starts as the base has it.

    Raises:
        InputError: The adapter does not fit, or the model that it was trained as cannot be made again.
    """

    lora: LoraConfig
    tensors: dict[str, Tensor]
    """Under the names that they have in the loaded model."""

    def __init__(self, config: ModelConfig, skeleton: PreTrainedModel, name: str | None = None) -> None:
        self._config, self.skeleton, self._name = config, skeleton, name or str(config.adapter)
        self._rows = skeleton.config.get_text_config().vocab_size
        self.lora = self._settings(str(config.adapter))
        stored = adapter_weights.read(str(config.adapter), skeleton)
        self.tensors, in_towers = adapter_names.split_towers(stored, skeleton)
        self.tensors |= self._of_vision(in_towers)
        try:
            with torch.device("meta"):
                self._model = adapters.attach(copy.deepcopy(skeleton), self.lora, self.tensors)
            self.tensors = adapter_weights.converted(self.tensors, self._model)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise self._misfit(first_line(error)) from error
        self._places = adapter_weights.places(self._model)
        self._check_tensors()
        self._check_tokens()

    def attach(self, model: PreTrainedModel) -> PeftModel:
        """The loaded base `model` with this adapter."""
        adapted = adapters.attach(model, self.lora, self.tensors)
        adapter_weights.restore(adapted, self.tensors)
        return adapted

    @property
    def is_resized(self) -> bool:
        """Whether the adapter's model has another number of tokens than the base."""
        return self._model.config.get_text_config().vocab_size != self._rows

    @functools.cached_property
    def changes_base(self) -> bool:
        """Whether switching the adapter off does not give the base back. Rows for added tokens do not count."""
        init = str(self.lora.init_lora_weights).lower()
        if self.lora.bias != "none" or self.lora.kasa_config or init.startswith(_REPEATABLE):
            return True
        own, known = set(adapter_weights.own_weights(self._model).values()), self.skeleton.state_dict()
        frozen = {base_name(key): value for key, value in self.tensors.items() if self._places[key] not in own}
        return self._first_changed({name: value for name, value in frozen.items() if name in known}) is not None

    def _settings(self, adapter: str) -> LoraConfig:
        stored, reward = hub.adapter_settings(adapter), self.skeleton.get_output_embeddings() is None
        adapter_files.require_lora(adapter, self._name)
        self._has_head = adapter_files.is_reward_model(adapter)
        cause = f"{self._name} is a reward model's adapter."
        require(reward or not self._has_head, cause, "Name one that was trained by sft or dpo.")
        if (init := str(stored.get("init_lora_weights"))).lower().startswith(_UNREPEATABLE):
            cause = f"{self._name} was started with {init}, whose change to the base's weights cannot be repeated."
            fix = "Save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion. Or name the changed "
            raise InputError(cause, fix + "base in its adapter_config.json, and set init_lora_weights to true there.")
        fix = "Restore its adapter_config.json, or install what PEFT asks for."
        with refusing(f"PEFT cannot read the settings of {self._name}", fix, (ValueError, TypeError, ImportError)):
            lora = LoraConfig.from_pretrained(adapter)
        lora.inference_mode, lora.task_type = False, (SCORE if reward else TOKENS).peft_task
        if reward and isinstance(indices := lora.trainable_token_indices, dict):
            lora.trainable_token_indices = {key: ids for key, ids in indices.items() if key != "lm_head"} or None
        return lora

    def _check_tensors(self) -> None:
        for key, value in self.tensors.items():
            if key not in self._places:
                raise self._misfit(f"only one of the two has {key}.")
            if (have := tuple(value.shape)) != (need := tuple(self._places[key].shape)):
                cause = f"{self._name} is a classifier of {have[0]} labels, and a reward model gives one score."
                require(base_name(key) != "score.weight" or have[1:] != need[1:], cause, "Name one with one label.")
                raise self._misfit(f"{key} is {have}, not {need}.")
            require(
                bool(value.isfinite().all()), f"{key} of {self._name} is not finite.", "Name an earlier checkpoint."
            )
        given = {self._places[key] for key in self.tensors}
        for key, weight in adapter_weights.own_weights(self._model).items():
            if weight in given or not (weight.requires_grad or ".lora_" in key):
                continue
            if not key.startswith(f"{PREFIX}score."):
                raise self._misfit(f"only one of the two has {key}.")
            cause = f"{self._name} is a reward model's adapter, but its file lacks the trained head, `score`."
            require(not self._has_head, cause, 'Save it again with PEFT, with modules_to_save=["score"].')
        if self._model.config.get_text_config().vocab_size > self._rows:
            for name in vocabulary.tables(self.skeleton):
                table: Any = self._model.get_base_model().get_submodule(name)
                cause = f"{self._name} has added tokens, but holds no rows of {name} for them."
                require(isinstance(table, AuxiliaryTrainingWrapper) or table.weight in given, cause, _MERGE_THERE)

    def _check_tokens(self) -> None:
        """Raises if a token has no row. Some bases have such tokens of their own, which no text uses."""
        rows = self._model.config.get_text_config().vocab_size
        # Without the tokens that this run's own flags add.
        base = ModelConfig(**self._base, trust_remote_code=self._config.trust_remote_code)
        if (count := len(data.load_tokenizer(dataclasses.replace(base, adapter=self._config.adapter)))) <= rows:
            return
        if rows < self._rows or count > len(data.load_tokenizer(base)):
            cause = f"The tokenizer of {self._name} has {count:,} tokens, and its embeddings have {rows:,} rows."
            fix = (
                "Save it again with PEFT's save_embedding_layers=True, and with the tokenizer that it was trained with."
            )
            raise InputError(cause, fix)

    def _of_vision(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of the tensors for towers, those for the vision tower if that is trained. Raises if another tower is."""
        vision = {key: value for key, value in stored.items() if vision_tower.is_among(self.skeleton, [key])}
        if name := self._first_trained({key: value for key, value in stored.items() if key not in vision}):
            name = base_name(name).partition(".lora_")[0]
            cause = f"The adapter has also trained {name}, which is not loaded here."
            raise InputError(cause, "Merge it into its base with PEFT, and give the result as --model.")
        return vision if getattr(self._config, "train_vision", False) or self._first_trained(vision) else {}

    def _first_trained(self, stored: dict[str, Tensor]) -> str | None:
        trained = (key for key, value in stored.items() if _STARTS_AT_ZERO.search(key) and value.any())
        whole = {base_name(key): value for key, value in stored.items() if ".lora_" not in key}
        return next(trained, None) or self._first_changed(whole)

    def _first_changed(self, stored: dict[str, Tensor]) -> str | None:
        """The first of these weights that is not the base's own, cast to the dtype that the adapter keeps it in."""
        if not stored:
            return None
        quantization = stored_forms.settings_of(self.skeleton.config)
        checkpoint = Checkpoint(self._base["model"], self._base["revision"], quantization)
        rename, weights = renamer(self.skeleton), self.skeleton.state_dict(keep_vars=True)
        # A tied weight is stored under one of its names.
        keys = {weights.get(name := rename(key), name): key for key in checkpoint.weight_keys()}
        keys |= {rename(key): key for key in checkpoint.weight_keys()}
        for name, value in stored.items():
            if (key := keys.get(name) or keys.get(weights.get(name, name))) is None:
                return name
            theirs = torch.atleast_1d(checkpoint.read([key])[key].to(value.dtype))
            if not torch.equal(theirs[: len(ours := torch.atleast_1d(value))], ours[: len(theirs)]):
                return name
        return None

    @property
    def _base(self) -> dict[str, Any]:
        return {"model": hub.base_name(self._config), "revision": hub.base_revision(self._config)}

    def _misfit(self, finding: str) -> InputError:
        cause = f"{self._name} does not fit {self._base['model']}. It is incomplete or was made for another base"
        return InputError(
            f"{cause}: {finding}", "Restore its files, or give the model that it was trained on as --model."
        )
