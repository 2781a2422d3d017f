"""The model that --teacher names: finds it, tells whether it has changed, and loads it."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.errors import InputError, require
from fa2_recipes.execution.forward import Forward
from fa2_recipes.lookup import hub
from fa2_recipes.stored import records
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.untuned import UntunedModel
from fa2_recipes.trained.variants import Variants

_OWN_FLAGS = {"--run": "--teacher", "--load_in_4bit": "--teacher_load_in_4bit", "--revision": "--teacher_revision"}


class TeacherModel:
    """A model, a finished run, a run's checkpoint, or a LoRA adapter from elsewhere. A run loads as it was trained."""

    def __init__(self, name: str, revision: str | None, in_4_bits: bool | None, trust_remote_code: bool) -> None:
        folder = Path(name).expanduser()
        self.place = os.path.abspath(folder) if folder.is_dir() else name  # noqa: PTH100 (links must stay as they are)
        given = OpenFlags(run=name, load_in_4bit=in_4_bits, trust_remote_code=trust_remote_code)
        with as_teacher():
            self.is_run = any((one / records.RUN).exists() for one in (folder, *_parent_of_checkpoint(folder)))
            is_model = hub.find_file(self.place, "config.json", revision) is not None
            if self.is_run and is_model:
                # It must be whole. Then it is a model like any other, and may be quantized.
                SavedModel(OpenFlags(run=name, trust_remote_code=trust_remote_code))
            self.saved = UntunedModel(given, revision) if is_model else SavedModel(given)
        fix = "Leave it out, and name a folder that holds that revision."
        require(
            not revision or (is_model and not folder.is_dir()), "--teacher_revision is for a model on the Hub.", fix
        )
        cause = f"The teacher {name} is a reward model, which gives no probabilities of tokens."
        require(self.saved.objective.head.writes_text, cause, "Name a language model, or give it to `grpo --reward`.")

    @classmethod
    def beside(cls, variants: Variants) -> Forward:
        """The teacher that an opened run learnt from, loaded once. Raises InputError if it is gone or has changed."""
        if variants.teacher is None:
            with variants.sharing_base():
                variants.teacher = Forward(cls._of_record(variants.run).load(variants.dtype), variants.dtype)
        return variants.teacher

    @classmethod
    def _of_record(cls, run: SavedModel) -> "TeacherModel":
        recorded: Mapping[str, Any] = run.record.get("teacher") or {}
        require(bool(recorded), f"{run.name} does not record its teacher.", "")
        place = str(recorded.get("place"))
        if Path(place).is_absolute() and not Path(place).is_dir():
            place = run.locate(str(run.flags.get("teacher")))
            require(Path(place).is_dir(), f"The teacher was in {recorded['place']}, which is gone.", "Put it back.")
        found = cls(place, recorded.get("commit"), recorded.get("in_4_bits"), run.trust_remote_code)
        require(found.checksum == recorded.get("checksum"), f"The teacher in {place} has changed.", "Restore it.")
        return found

    @cached_property
    def checksum(self) -> str:
        """Changes when the weights do. For a model on the Hub it is the commit."""
        return self.saved.checksum()

    def record(self) -> dict[str, Any]:
        """What run.json keeps."""
        is_on_hub = not self.saved.needs_base and not Path(self.place).is_dir()
        return {
            "place": self.place,
            "commit": self.checksum if is_on_hub else None,
            "checksum": self.checksum,
            "in_4_bits": self.saved.method.quantizes_base,
        }

    def load(self, dtype: torch.dtype) -> Any:
        with as_teacher():
            return Variants(self.saved, dtype).model


@contextmanager
def as_teacher() -> Iterator[None]:
    """Rewords the errors of opening a model, whose fixes name the flags of `eval`."""
    try:
        yield
    except InputError as error:
        cause, fix = (
            re.sub(r"--\w+", lambda flag: _OWN_FLAGS.get(flag[0], flag[0]), one) for one in (error.cause, error.fix)
        )
        if "--model" in fix:
            fix = "Put its base model back as it was, or give --teacher a merged model."
        raise InputError(f"--teacher: {cause}", fix) from error


def _parent_of_checkpoint(folder: Path) -> list[Path]:
    place = folder.resolve()
    return [place.parent] if place.name.startswith("checkpoint-") else []
