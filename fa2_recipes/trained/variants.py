"""A run's model as it was trained, and the models to compare it with."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from fa2_recipes import data, precision
from fa2_recipes.batching.sequences import TokenSequence
from fa2_recipes.batching.steps import media_of
from fa2_recipes.config.model import ModelConfig
from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.data.tokens import image_parts, special
from fa2_recipes.errors import InputError, NoRoomError, require
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.generation import answering
from fa2_recipes.generation.engine import Engine
from fa2_recipes.lookup import hub
from fa2_recipes.models import adapter_names, adapter_weights, adapters, classes, dora_norms, shelf, vocabulary, weights
from fa2_recipes.models.stored_adapter import StoredAdapter
from fa2_recipes.parallel.files import read_weights
from fa2_recipes.stored import records
from fa2_recipes.system import hardware
from fa2_recipes.system.hardware import DTYPES, dtype_name
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel

BASE, START, TUNED = "base", "start", "tuned"


def compute_dtype(run: SavedModel, requested: str) -> torch.dtype:
    """On a GPU the dtype that the run trained in, and on a CPU fp32, unless another is asked for."""
    on_gpu, native = hardware.device().type == "cuda", hardware.has_native_bf16()
    chosen, reason = requested, "as asked"
    if requested == "auto":
        chosen, reason = run.precision, "as in training" if run.record else "as the base model is stored"
        if not on_gpu:
            chosen, reason = "fp32", "on a CPU, where it is exact and seldom slower"
        elif chosen == "bf16" and not native:
            chosen, reason = "fp16", f"the {hardware.name()} has no native bf16"
    elif requested == "bf16" and on_gpu and not native:
        raise InputError(f"The {hardware.name()} has no bf16.", "Take --precision auto.")
    console.say("precision", f"{chosen} arithmetic: {reason}")
    return DTYPES[chosen]


class Variants:
    """`base` is the model without an adapter, `start` the one with the run's --adapter, and `tuned` the result.

    With an adapter they share one copy of the base. Without a `dtype` the weights stay as they were in training, and
    on the CPU unless they are quantized.
    """

    def __init__(self, run: SavedModel, dtype: torch.dtype | None, chat_template_kwargs: tuple[str, ...] = ()) -> None:
        self.run, self._dtype = run, dtype
        variables = (*run.flags.get("chat_template_kwargs", ()), *chat_template_kwargs)
        self.tokenizer = data.load_tokenizer(run.data_config(chat_template_kwargs=variables))
        if not sys.stderr.isatty():
            transformers_logging.disable_progress_bar()
        hardware.check_gpu()
        hardware.avoid_fragmentation()
        self._start: str | None = None
        self._engines: dict[Any, Engine] = {}
        self._whole_base: PreTrainedModel | None = None
        self._adapter: StoredAdapter | None = None
        self.teacher: Forward | None = None
        """That of a distilled run, once `TeacherModel.beside` has loaded it."""
        self._shelf = shelf.at_hand() if dtype and run.record.get("teacher", {}).get("shares_base") else None
        # Loading sets the seed and draws from it, which a run that is training must not notice.
        with hardware.same_random_state(), self.sharing_base():
            if not run.needs_base:
                self.model = self._cast(self._load(*run.weights))
            elif not run.method.has_adapter:
                self.model = self._cast(self._from_checkpoint())
            else:
                self.model = self._cast(self._with_adapter())
        arithmetic = f" in {dtype_name(dtype)}" if dtype else ""
        console.say("model", run.description + arithmetic)
        if not run.record and run.method.has_adapter and not run.method.quantizes_base:
            console.say("base", "not quantized. If the adapter was trained with QLoRA, add --load_in_4bit")

    @property
    def dtype(self) -> torch.dtype:
        """That of the arithmetic."""
        return self._dtype or torch.float32

    def sharing_base(self) -> AbstractContextManager[None]:
        """Inside, a distilled run's teacher is loaded onto this model's base, if it was in training."""
        return self._shelf.in_use() if self._shelf else nullcontext()

    def sequence(
        self, messages: Sequence[Any], answer: str | None = None, tools: list[Any] | None = None, images: Any = None
    ) -> TokenSequence:
        """A chat as the model reads it, with its images. `answer` is scored, and without one the model is to answer."""
        prompt, ids, pictures = data.exchange(self.tokenizer, messages, answer, tools, images, lambda: self._processing)
        return TokenSequence.of(prompt, ids, media_of(pictures))

    @cached_property
    def _processing(self) -> ImageProcessing:
        config, fix = self.run.data_config(), "Leave the images out."
        require(self.run.objective.head.writes_text, f"{self.run.name} is a reward model, which reads only text.", fix)
        processing = ImageProcessing(config, hub.model_config(config))
        cause = f"The chat template of {self.run.name} is for text, and cannot write an image."
        require(image_parts.writes_images(self.tokenizer), cause, f"{fix} Or train a run on rows with images.")
        return processing

    def find_start(self) -> bool:
        """Whether the run went on from an adapter that is still as it was. Warns if that is gone or has changed."""
        if not self.run.flags.get("adapter"):
            return False
        name = self.run.locate(self.run.flags["adapter"])
        recorded = self.run.record.get("adapter_checksum")
        try:
            path = hub.find_file(name, "adapter_model.safetensors" if recorded else "adapter_model.bin")
        except InputError:
            path = None
        if path is None or (recorded and records.checksum(path) != recorded):
            fate = "has changed since" if path else "cannot be found"
            console.warn(f"The run went on from the adapter {name}, which {fate}. Nothing is measured against it")
            return False
        self._start = name
        return True

    @contextmanager
    def use(self, name: str) -> Iterator[Forward]:
        """Yields the forward pass of one of the three, without gradients."""
        is_switched = name == BASE and self._shares_base
        with (
            self._engine(TUNED if is_switched else name) as engine,
            engine.forward.without_adapter() if is_switched else nullcontext(),
        ):
            yield engine.forward

    def generate(
        self, names: Sequence[str], prompts: Sequence[TokenSequence], limit: int, *args: Any, **options: Any
    ) -> dict[str, list[answering.Answer]]:
        """The answers of each of the models that `names` has. The other arguments are those of `answering.generate`.

        Where only the adapter tells `base` from `tuned`, both answer in one batch. All get the same `seeds`.
        """
        batches: dict[str, list[str]] = {}
        for name in names:
            batches.setdefault(TUNED if name == BASE and self._shares_base else name, []).append(name)
        found: dict[str, list[answering.Answer]] = {}
        show, later = options.pop("progress", lambda _: None), len(names) * len(prompts)
        seeds = options.pop("seeds", ())
        for own, some in batches.items():
            options["seeds"] = [*seeds] * len(some)
            adapted, later = [name == own for name in some for _ in prompts], later - len(some) * len(prompts)
            with self.engine(own) as (engine, _):
                options |= {"adapted": adapted, "progress": lambda left, later=later: show(left + later)}
                answers = answering.generate(engine, self.tokenizer, [*prompts] * len(some), limit, *args, **options)
            found |= {name: answers[at * len(prompts) : (at + 1) * len(prompts)] for at, name in enumerate(some)}
        return found

    @contextmanager
    def engine(self, name: str) -> Iterator[tuple[Engine, bool]]:
        """Yields the engine that generates for one of the three, and whether its requests take the adapter."""
        is_switched = name == BASE and self._shares_base
        with self._engine(TUNED if is_switched else name) as engine:
            if self._dtype:
                engine.forward.keep_dense()
            yield engine, not is_switched

    @property
    def _shares_base(self) -> bool:
        return self._adapter is not None and not self._adapter.changes_base

    @contextmanager
    def _engine(self, name: str) -> Iterator[Engine]:
        with self.loaded(name) as model:
            if model not in self._engines:
                settings = ForwardSettings(self.run.objective.head)
                forward = Forward(model, self._dtype or torch.float32, settings)
                self._engines[model] = Engine(forward, replays=self._dtype is not None)
            with self._engines[model].forward.adding_before_rounding():
                yield self._engines[model]

    @contextmanager
    def loaded(self, name: str) -> Iterator[Any]:
        """Yields the stock model of one of the three, without gradients."""
        try:
            with self._switch(name) as model, torch.no_grad():
                yield model
        except torch.OutOfMemoryError as error:
            fix = "Free the GPU, give shorter texts, or run on the CPU with CUDA_VISIBLE_DEVICES= before the command."
            raise NoRoomError(f"The {name} model ran out of the GPU's memory.", fix) from error

    @contextmanager
    def _switch(self, name: str) -> Iterator[Any]:
        if name == TUNED:
            yield self.model
        elif name == START and self._adapter:
            adapter_weights.restore(self.model, adapter_weights.read(str(self._start), self._adapter.skeleton))
            try:
                yield self.model
            finally:
                adapter_weights.restore(self.model, self._adapter.tensors)
        elif not self._shares_base:
            if self._whole_base is None:
                if not self.run.needs_base:
                    self.run.check_base()
                    trusted = self.run.trust_remote_code
                    self.run.check_code(
                        ModelConfig(model=self.run.base, revision=self.run.revision, trust_remote_code=trusted)
                    )
                with hardware.same_random_state():
                    base = self._load(self.run.base, self.run.revision)
                    vocabulary.resize(base, self.model.config.get_text_config().vocab_size)
                self._whole_base = self._cast(base)
            yield self._whole_base
        else:
            with self.model.disable_adapter():
                yield self.model

    def _load(self, name: str, revision: str | None) -> PreTrainedModel:
        run = self.run
        # A reward model's new head gets the values that it had at the start of training.
        torch.default_generator.manual_seed(run.flags.get("seed", 0))
        model, new_head = weights.read(
            name,
            revision=revision,
            trust_remote_code=run.trust_remote_code,
            # An adapter fits the weights as training rounded and quantized them, whatever they compute in now.
            dtype=DTYPES[run.precision] if run.method.has_adapter else self._dtype or torch.float32,
            device=hardware.device() if self._dtype or run.method.quantizes_base else "cpu",
            head=run.objective.head,
            quantize=run.method.quantizes_base,
            trains=run.step is not None and not run.method.has_adapter,
            old_experts=run.flags.get("method") == "qlora" and bool(run.record.get("old_experts")),
        )
        if new_head and name != run.base:
            raise InputError(f"{name} lacks its score head.", "Restore it from a copy.")
        if not run.method.has_adapter:
            # An adapter adds the rows of its --special_tokens itself.
            vocabulary.grow(model, special.vocabulary_size(self.tokenizer, model.config))
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        if not run.objective.head.writes_text:
            # Other programs look here for the token that a score head skips.
            model.config.pad_token_id = self.tokenizer.pad_token_id
        return model

    def _from_checkpoint(self) -> PreTrainedModel:
        # Read before the base, since a run that is still going removes its older checkpoints.
        trained = read_weights(self.run.folder)
        model = self._load(self.run.base, self.run.revision)
        for name, values in adapter_names.fit_weights(trained, model).items():
            model.get_parameter(name).data.copy_(values)
        return model

    def _with_adapter(self) -> Any:
        run, config = self.run, self.run.data_config()
        skeleton = classes.build(hub.model_config(config), run.objective.head, run.trust_remote_code)
        self._adapter = StoredAdapter(config, skeleton, run.name)
        if run.method.quantizes_base:
            adapters.require_dense_base(self._adapter.lora, "Load its 16-bit base, without --load_in_4bit.")
        model = self._adapter.attach(self._load(run.base, run.revision))
        # Earlier releases and other tools trained with PEFT's own norms.
        if run.record and not run.record.get("rounds_dora_norms"):
            dora_norms.keep_exact(model, is_new=False)
        return model

    def _cast(self, model: Any) -> Any:
        precision.set_compute_dtype(model, self._dtype or torch.float32)
        if self._dtype:
            precision.cast_frozen(model, self._dtype)
        return model.eval()
