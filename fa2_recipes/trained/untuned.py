"""A model that no run has tuned, in the form of a stored run, so that the same code loads it. Needs no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fa2_recipes.config import DataConfig
from fa2_recipes.config.method import FULL
from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.config.recipes import REWARD, SFT
from fa2_recipes.errors import require
from fa2_recipes.lookup import hub
from fa2_recipes.trained.saved import SavedModel


class UntunedModel(SavedModel):
    """`given.run` is its Hub name or its folder. It opens as a run that trained all weights, and is its own base.

    Example:
        variants = Variants(UntunedModel(OpenFlags(run="Qwen/Qwen2.5-7B-Instruct", load_in_4bit=True)), dtype)
    """

    def __init__(self, given: OpenFlags, revision: str | None = None, chat_template: str | None = None) -> None:
        self.name, self.folder, self._given = given.run, Path(given.run).expanduser(), given
        self.base, self.revision = str(self.folder) if self.folder.is_dir() else given.run, revision
        self.record, self.flags = {}, {"chat_template": chat_template}
        self.trust_remote_code = given.trust_remote_code
        if hub.find_file(self.base, "config.json", revision) is None:
            is_adapter = hub.find_file(self.base, "adapter_config.json", revision) is not None
            require(not is_adapter, f"{self.name} is an adapter, not a model.", f"Write --run {self.name}.")
        self.check_code(self.data_config())
        config = self._base_config()
        self.objective = REWARD if "SequenceClassification" in str(config.get("architectures")) else SFT
        is_stored_so = self._describe_base(config)
        cause = f"{self.name} is stored in 4 bits, so --load_in_4bit cannot be false."
        require(not (is_stored_so and given.load_in_4bit is False), cause, "Leave it out.")
        self.method = replace(FULL, quantizes_base=is_stored_so or bool(given.load_in_4bit))

    @property
    def weights(self) -> tuple[str, str | None]:
        return self.base, self.revision

    @property
    def description(self) -> str:
        return self.name + ", with 4-bit weights" * self.method.quantizes_base

    def data_config(self, **changes: Any) -> DataConfig:
        flags: dict[str, Any] = {
            "model": self.base,
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
        }
        config = DataConfig(**self.flags | flags | changes)
        config.adds_end_token, config.has_images = False, self.gets_images
        return config
