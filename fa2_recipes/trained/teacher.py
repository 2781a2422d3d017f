"""The teacher of a distillation run, checked against the student before any weights are loaded."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import nn

from fa2_recipes import data, parallel
from fa2_recipes.batching.steps import longest
from fa2_recipes.config import Objective, TrainConfig
from fa2_recipes.config.fields import key_values
from fa2_recipes.config.model import ModelConfig
from fa2_recipes.config.objective import TOKENS
from fa2_recipes.data.images import picture
from fa2_recipes.data.images.processing import ImageProcessing, reads_images
from fa2_recipes.data.tokens.tokenizer import load as load_with_origin
from fa2_recipes.errors import InputError, require
from fa2_recipes.execution import memory, taught
from fa2_recipes.execution.footprint import Footprint
from fa2_recipes.execution.route import Route
from fa2_recipes.execution.workload import Workload
from fa2_recipes.fused import frozen
from fa2_recipes.generation.answering import positions
from fa2_recipes.lookup import hub
from fa2_recipes.models import classes, experts, four_bit_experts, loading, shelf
from fa2_recipes.models.stored_adapter import StoredAdapter
from fa2_recipes.stored import resuming
from fa2_recipes.system.hardware import DTYPES
from fa2_recipes.terminal import console
from fa2_recipes.trained.teacher_model import TeacherModel, as_teacher

_BY_ANSWERS = "Let the teacher write answers with `fa2-recipes generate`, and train on those with `fa2-recipes sft`."
# TRL's fields for sampling, and the values with which they do nothing.
_OF_SAMPLING = dict.fromkeys(("top_p", "repetition_penalty"), ("1", "1.0"))
_OF_SAMPLING |= dict.fromkeys(("top_k", "min_p"), ("0", "0.0")) | {"log_completions": ("false", "no")}


class Teacher(TeacherModel):
    """Takes the flags of `distill`, and the rows that `data.prepare` made of them.

    Example:
        teacher = Teacher(config, rows)
        with teacher.loading(dtype):
            model = models.load(config, dtype)

    Raises:
        InputError: The student cannot learn from this teacher, or a flag would have no effect on these rows.
    """

    model: nn.Module
    """It exists after `loading`."""

    def __init__(self, config: TrainConfig, rows: data.Prepared) -> None:
        flags = vars(config)
        revision = flags.get("teacher_revision") or _earlier_commit(config)
        super().__init__(flags["teacher"], revision, flags.get("teacher_load_in_4bit"), config.trust_remote_code)
        self._config, self.lmbda = config, flags.get("lmbda") or 0.0
        with as_teacher():
            own = self.saved.data_config()
            self._skeleton = classes.build(copy.deepcopy(hub.model_config(own)), TOKENS, config.trust_remote_code)
            tokenizer = data.load_tokenizer(own)
        self._check_tokens(rows.tokenizer, tokenizer)
        with as_teacher():
            self._adapter = StoredAdapter(own, self._skeleton, self.saved.name) if own.adapter else None
        datasets = [one for one in (rows.train, rows.eval) if one is not None]
        if _count(datasets, "has_prompt", True):
            self._check_format(rows.tokenizer, tokenizer)
        self.has_images = any(picture.COLUMN in one.column_names for one in datasets)
        if self.has_images:
            self._check_images()
        self._check_flags(datasets)
        self._check_room(datasets)
        self._check_difference()

    def record(self) -> dict[str, Any]:
        return super().record() | {"shares_base": self._can_share}

    def samples(self, datasets: list[Dataset]) -> bool:
        """Whether the student answers any of these rows itself."""
        return bool(_count(datasets, "is_answered", False) or (self.lmbda and _count(datasets, "has_prompt", True)))

    @contextmanager
    def loading(self, dtype: torch.dtype) -> Iterator[None]:
        """Wraps the loading of the student, and then loads the teacher. A base that both have is held once."""
        shares = self._shares_base(dtype)
        with shelf.at_hand().in_use() if shares else nullcontext():
            yield
            # An adapter that writes into its base needs a base of its own, in a sweep too.
            with shelf.Shelf().in_use(keeps=False) if self._has_same_base and not shares else nullcontext():
                self.model = self.load(dtype)
        if shares:
            console.say("teacher", "uses the same copy of the base as the student")

    def needs(
        self,
        model: nn.Module,
        config: TrainConfig,
        objective: Objective,
        route: Route,
        dtype: torch.dtype,
        datasets: list[Dataset],
        processes: int,
    ) -> tuple[Footprint, Workload]:
        """As `memory.needs`, for both models together. If the student samples, each row gets room for its answer."""
        objective = replace(objective, answers=int(self.samples(datasets)))
        student, workload = memory.needs(model, config, objective, route, dtype, datasets, processes)
        weights = 0 if self._shares_base(dtype) else self._base_bytes(dtype)
        weights += sum(4 * values.numel() for values in self._adapter.tensors.values()) if self._adapter else 0
        if not (self.saved.method.quantizes_base or self._shares_base(dtype)):
            student = replace(student, remedies=("--teacher_load_in_4bit", *student.remedies))
        return taught.with_teacher(student, workload, self._skeleton, weights, config, dtype), workload

    def _base_bytes(self, dtype: torch.dtype) -> int:
        model, packed = self._skeleton, 0
        if self.saved.method.quantizes_base:
            packed += sum(one.weight.numel() for one in model.base_model.modules() if isinstance(one, nn.Linear))
            stacks = (stack for _, stack in experts.all_stacks(model))
            packed += sum(stack.shape.numel() for stack in stacks if not four_bit_experts.obstacle(stack))
        return int(frozen.FourBit.nbytes(packed, dtype) + (model.num_parameters() - packed) * dtype.itemsize)

    @cached_property
    def _has_same_base(self) -> bool:
        """Whether the same files are loaded for both, and quantized alike."""
        config, saved = self._config, self.saved
        names = (hub.base_name(config), hub.base_revision(config)), (saved.base, saved.revision)
        is_alike = config.chosen_method.quantizes_base == saved.method.quantizes_base
        return is_alike and len({shelf.place_of(*one) for one in names}) == 1

    def _shares_base(self, dtype: torch.dtype) -> bool:
        """An adapter's base is loaded in the dtype that it was trained in."""
        return self._can_share and (not self._adapter or DTYPES[self.saved.precision] == dtype)

    @cached_property
    def _can_share(self) -> bool:
        config, saved = self._config, self.saved
        is_whole = not parallel.named(config.strategy).shards_weights
        is_frozen = config.chosen_method.has_adapter and (saved.method.has_adapter or not saved.needs_base)
        is_8_bit = config.frozen_products and not config.chosen_method.quantizes_base
        if not (self._has_same_base and is_whole and is_frozen) or is_8_bit:
            return False
        adapters = self._adapter, StoredAdapter(config, loading.skeleton(config)) if config.adapter else None
        return not any(adapter and adapter.changes_base for adapter in adapters)

    def _check_tokens(self, ours: Any, theirs: Any) -> None:
        own, other = ours.get_vocab(), theirs.get_vocab()
        if differing := sorted(own.items() ^ other.items(), key=lambda pair: pair[::-1]):
            token = differing[0][0]
            places = (f"token {ids[token]:,}" if token in ids else "no token" for ids in (own, other))
            cause = f"The teacher {self.saved.name} has another tokenizer than the student: {token!r} is "
            cause += "{} for the student, and {} for the teacher.".format(*places)
            raise InputError(cause, f"Take two models with one tokenizer. Or: {_BY_ANSWERS}")

    def _check_format(self, ours: Any, theirs: Any) -> None:
        """The teacher reads the student's tokens. A run must get the very prompt that it was trained with."""
        config = self._config
        if config.chat_template or not (self.is_run or _has_template(self.saved.data_config())):
            return
        is_exact = self.is_run and not (config.system_prompt or config.chat_template_kwargs)
        if not is_exact:
            theirs = data.load_tokenizer(self.saved.data_config(chat_template_kwargs=config.chat_template_kwargs))
        has_system = config.system_prompt and not is_exact
        chat = [{"role": "system", "content": "Be brief."}] * bool(has_system) + [{"role": "user", "content": "Hello"}]
        prompts = [data.prompt_ids(tokenizer, chat) for tokenizer in (ours, theirs)]
        # Models of one family may differ in a date or a default system prompt. Their control tokens do not.
        control = ours.added_tokens_decoder.keys()
        own, other = ([token for token in ids if is_exact or token in control] for ids in prompts)
        if own != other:
            shown = [repr(ours.decode(ids)[:300]) for ids in prompts]
            cause = f"The student writes a prompt as {shown[0]}, and the teacher is used to {shown[1]}."
            fix = f"Give the student the teacher's format with --chat_template {self.saved.name}."
            raise InputError(cause, fix)

    def _check_images(self) -> None:
        """The teacher gets the tokens and the pixels that the student's processor makes of an image."""
        config, name = self._config, self.saved.name
        ours, theirs = hub.model_config(config), self._skeleton.config
        cause = f"The rows hold images, and the teacher {name} reads none."
        require(reads_images(theirs), cause, "Take a vision-language model, or give --columns image=none.")
        student = ImageProcessing(config, ours)
        with as_teacher():
            key = ImageProcessing(self.saved.data_config(max_pixels=student.max_pixels), theirs).key
        cause = f"The teacher {name} turns an image into other tokens or pixels than the student does."
        require(student.key == key, cause, f"Take two models with one processor. Or: {_BY_ANSWERS}")

    def _check_flags(self, datasets: list[Dataset]) -> None:
        config, train = self._config, datasets[:1]
        if (lmbda := vars(config).get("lmbda")) is not None:
            cause = f"--lmbda is {lmbda:g}, but no row has an answer, so the student writes them all."
            require(lmbda == 1 or _count(train, "is_answered", True) > 0, cause, "Leave it out, or add answers.")
            cause = f"--lmbda is {lmbda:g}, but the rows are raw text, which has no prompt to answer."
            require(lmbda == 0 or _count(train, "has_prompt", True) > 0, cause, "Leave it out.")
        given = key_values("trainer_args", config.trainer_args)
        idle = [
            name for name, off in _OF_SAMPLING.items() if given.get(name, "none").lower() not in ("none", "null", *off)
        ]
        idle += {"max_completion_length"} & config.command_flags
        if idle and not self.samples(datasets):
            cause = f"--{idle[0]} is for the student's own answers, and every row brings one."
            raise InputError(cause, "Leave it out, or give --lmbda to have the student answer too.")

    def _check_room(self, datasets: list[Dataset]) -> None:
        room, own = positions(self._skeleton), positions(loading.skeleton(self._config))
        answer = self._config.recipe_objective.under(self._config).answer_tokens * self.samples(datasets)
        tokens = min(max(longest(one, 1)[0].length for one in datasets) + answer, own)
        cause = f"A row may reach {tokens:,} tokens, and the teacher has {room:,} positions."
        fix = "Lower --max_length" + " or --max_completion_length" * bool(answer) + "."
        require(tokens <= room, cause, fix)

    def _check_difference(self) -> None:
        config, saved = self._config, self.saved
        if saved.method.has_adapter:
            is_same = bool(config.adapter) and Path(str(config.adapter)).resolve() == Path(self.place).resolve()
        else:
            is_same = not (config.adapter or saved.needs_base)
        cause = f"The student starts as its teacher, {saved.name}, so it has nothing to learn."
        require(not (is_same and self._has_same_base), cause, "Give --teacher a larger or a fine-tuned model.")


def _count(datasets: list[Dataset], column: str, value: bool) -> int:
    return sum(int(np.count_nonzero(np.asarray(one.with_format("arrow")[column]) == value)) for one in datasets)


def _has_template(config: ModelConfig) -> bool:
    """A base model has none, and reads any format as well as another."""
    return load_with_origin(config, hub.model_config(config))[1].startswith("the ")


def _earlier_commit(config: TrainConfig) -> str | None:
    """A run that goes on keeps the commit of a teacher on the Hub."""
    for _, record in resuming.earlier_runs(config, hub.base_name(config)):
        if record["config"].get("teacher") == vars(config)["teacher"] and not record["config"].get("teacher_revision"):
            return (record.get("teacher") or {}).get("commit")
    return None
