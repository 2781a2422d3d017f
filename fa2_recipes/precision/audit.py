"""A Trainer callback that checks the precision rule on the live tensors of the first steps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fa2_recipes.config import recipes
from fa2_recipes.config.trl_fields import SAMPLER_GAP
from fa2_recipes.errors import GuardError
from fa2_recipes.precision.passes import PassWatcher, frozen_shapes
from fa2_recipes.precision.policy import PURE_HALF, four_bit_layers, four_bit_stacks, frozen_weights
from fa2_recipes.precision.updates import Sample, Trained, trained_tensors
from fa2_recipes.system.hardware import dtype_name
from fa2_recipes.terminal import console

# A sound fp32 update moves nearly every value that has a gradient. One that rounds away moves a few in a hundred.
_LEAST_CHANGED = 0.1
# Steps in a row without any gradient, after which the model is taken to be cut off from its loss.
_MOST_IDLE_STEPS = 3
_GRADIENTS = "non-zero gradients"

_STEP_1 = "Call precision.set_compute_dtype(model, dtype) (step 1)."
_STEP_2 = "Call precision.cast_frozen(model, dtype) (step 2), and drop prepare_model_for_kbit_training."
_STEP_3 = "Give the trainer's config **precision.autocast_args(dtype) (step 3)."
_STEP_4 = f"Build the trainer inside `with precision.fp32_trainable(model):` (step 4). {PURE_HALF}"
_NO_CAST = "Generate under autocast, and never call .to(dtype) or .half() on the model."


class Audit(TrainerCallback):
    """Prints one table after the first steps, and raises `GuardError` on a violation. It changes no tensor.

    `results` holds a `check`, what was `found` and whether that is `ok`, for each row of the table. With
    `strict=False` violations are only reported. Pass `reference` if DPO has a reference model of its own.
    """

    def __init__(self, *, strict: bool = True, reference: nn.Module | None = None) -> None:
        self.results: list[dict[str, Any]] = []
        self._strict = strict
        self._reference = reference
        self._watcher: PassWatcher | None = None
        self._trained: list[Trained] = []

    @contextmanager
    def generation(self) -> Iterator[None]:
        """Wraps each generation of a run. The trainable weights must enter and leave it in fp32, and unchanged."""
        if not self._trained:
            yield
            return
        check = "weights around each generation"
        self._check_dtypes(check, self._trained_dtypes(), _NO_CAST)
        self._stop_on_fault()
        sample = Sample(self._trained)
        yield
        self._check_dtypes(check, self._trained_dtypes(), _NO_CAST)
        self._stop_on_fault()
        if check not in self._faults:
            name = sample.changed()
            fault = GuardError(f"Generating has changed {name}.", _NO_CAST) if name else None
            self._record(check, f"{name} changed" if name else "fp32 before and after, and unchanged", fault)
            self._stop_on_fault()

    def on_train_begin(self, args: TrainingArguments, *_: Any, model: nn.Module, optimizer: Any, **__: Any) -> None:
        self._begin(args, model, optimizer)
        self._watcher = PassWatcher(model, self._reference)

    def _begin(self, args: TrainingArguments, model: nn.Module, optimizer: Any) -> None:
        self.results.clear()
        self._dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
        self._faults: dict[str, GuardError] = {}
        self._steps = self._idle_steps = self._with_gradient = 0
        self._update_judged = False
        self._sampler_gaps = 0.0, 0.0
        self._model, self._trained = model, trained_tensors(model, optimizer)
        self._check_weights(model)
        self._stop_on_fault()

    def on_pre_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if self._watcher is None:
            return
        self._check_passes(self._watcher)
        found = ((t.name, dtype, torch.float32) for t in self._trained if (dtype := t.gradient_dtype()))
        self._check_dtypes("gradients", found, _STEP_4)
        self._stop_on_fault()
        self._learning_rate = max(float(group["lr"]) for group in optimizer.param_groups)

    def on_optimizer_step(self, args: TrainingArguments, *_: Any, optimizer: Any, **__: Any) -> None:
        if self._watcher is None or getattr(optimizer, "step_was_skipped", False):
            return
        self._steps += 1
        # 8-bit optimizers hold integers with fp32 scales. It is half-precision floats that lose the updates.
        states = ((tensor.name, state) for tensor in self._trained for state in tensor.optimizer_state())
        found = ((name, s.dtype, torch.float32 if s.is_floating_point() else s.dtype) for name, s in states)
        self._check_dtypes("optimizer state", found, _STEP_4)
        self._check_update(warming_up=self._learning_rate < 0.9 * args.learning_rate)
        self._stop_on_fault()

    def on_step_end(self, _: TrainingArguments, state: TrainerState, control: TrainerControl, **__: Any) -> None:
        # DPO's first rewards must be logged on their own to be read.
        control.should_log |= state.global_step == 1

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if f"{SAMPLER_GAP}/mean" in logs:
            self._note_sampler(logs[f"{SAMPLER_GAP}/mean"], logs[f"{SAMPLER_GAP}/max"])
        # In GRPO a step rightly has no gradient if no answer beats its group, or if all are masked for their length.
        is_masked = getattr(args, "mask_truncated_completions", False) and logs.get("completions/clipped_ratio", 0) > 0
        # The share of ties is that of all the steps that were sampled together.
        ties, steps = logs.get("frac_reward_zero_std", 0), getattr(args, "steps_per_generation", None) or 1
        if ties == 1 or (ties and steps > 1) or is_masked:
            self._idle_steps = 0
        has_rewards = "rewards/chosen" in logs or "rewards/rejected" in logs
        if self._watcher is not None and state.global_step == 1 and has_rewards:
            if self._has_reference(args, logs, self._watcher):
                self._check_reference(logs, args.beta)
            self._stop_on_fault()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        # A fresh LoRA's A gets its first gradient only after B has moved, so one step is too few.
        if self._watcher is not None and self._update_judged and self._steps >= 3:
            self._close()
        if self._watcher is not None:
            self._sample = Sample(self._trained)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._watcher is not None:
            # No fault of precision, so it raises nothing. The run says why it trained nothing.
            if self._steps and not self._with_gradient and not any(log.get("grad_norm") for log in state.log_history):
                self.results.append({"check": _GRADIENTS, "found": f"0 of {len(self._trained)} tensors", "ok": False})
            self._check_passes(self._watcher)
            self._stop_on_fault()
            self._close()

    def _check_weights(self, model: nn.Module) -> None:
        frozen = [(name, weight.dtype, wanted) for name, weight, wanted in frozen_weights(model, self._dtype)]
        layers = [(name, layer.compute_dtype, self._dtype) for name, layer in four_bit_layers(model)]
        layers += [(name, state.dtype, self._dtype) for name, _, state in four_bit_stacks(model)]
        # Half-precision layers in a trainer without autocast mean that step 3 is the missing one.
        no_autocast = self._dtype == torch.float32
        self._check_dtypes("4-bit compute dtype", layers, _STEP_3 if no_autocast else _STEP_1)
        self._check_dtypes("frozen weights", frozen, _STEP_3 if no_autocast else _STEP_2)
        rotary = ((name, buffer.dtype, torch.float32) for name, buffer in model.named_buffers() if "inv_freq" in name)
        self._check_dtypes("rotary frequencies", rotary, "Load the model again, and never call .to(dtype) or .half().")
        self._check_dtypes("trainable weights", self._trained_dtypes(), _STEP_4)
        if not self._trained:
            fault = GuardError("No weight is trainable.", "Load the adapter with is_trainable=True.")
            self._record("trainable weights", "none", fault)

    def _trained_dtypes(self) -> Iterator[tuple[str, torch.dtype, torch.dtype]]:
        return ((tensor.name, tensor.value().dtype, torch.float32) for tensor in self._trained)

    def _note_sampler(self, mean: float, most: float) -> None:
        mean, most = self._sampler_gaps = max(self._sampler_gaps[0], mean), max(self._sampler_gaps[1], most)
        found = f"log-probabilities differ by {mean:.2g} in the worst step's mean, {most:.2g} at most"
        self._record("sampler against trainer", found, None)

    def _check_dtypes(self, check: str, tensors: Iterable[tuple[str, torch.dtype, torch.dtype]], fix: str) -> None:
        found = list(tensors)
        wrong = [(name, dtype, wanted) for name, dtype, wanted in found if dtype != wanted]
        fault = None
        if wrong:
            name, dtype, wanted = wrong[0]
            others = f" ({len(wrong) - 1} more like it)" if len(wrong) > 1 else ""
            fault = GuardError(f"{check}: {name} is {dtype_name(dtype)}, not {dtype_name(wanted)}{others}.", fix)
        if found:
            self._record(check, f"{_names(dtype for _, dtype, _ in found)} ({len(found)} tensors)", fault)

    def _check_passes(self, watcher: PassWatcher) -> None:
        for kind, seen in watcher.passes.items():
            autocast = f"autocast {dtype_name(seen.autocast) if seen.autocast else 'off'}"
            attention = f"attention in {_names(seen.kernels or seen.products)}"
            found = f"{autocast}, {attention}" if seen.kernels or seen.products else autocast
            fault = None
            if (seen.autocast or torch.float32) != self._dtype:
                fault = GuardError(f"The {kind} pass ran with {autocast}, not in {dtype_name(self._dtype)}.", _STEP_3)
            elif seen.kernels - {self._dtype}:
                fault = GuardError(f"The {kind} pass ran {attention}, not {dtype_name(self._dtype)}.", _STEP_2)
            self._record(f"{kind} pass", found, fault)
        if shapes := set().union(*(seen.fp8 for seen in watcher.passes.values())):
            self._check_fp8(shapes)

    def _check_fp8(self, shapes: set[tuple[int, ...]]) -> None:
        found, fault = "frozen layers only, and neither LoRA nor the head", None
        if others := shapes - frozen_shapes(self._model):
            found = "a weight of {} inputs and {} outputs, which is no frozen layer of the decoder".format(*min(others))
            fault = GuardError(f"A product in FP8 took {found}.", "Keep LoRA and the head in bf16 or better.")
        self._record("products in FP8", found, fault)

    def _check_update(self, warming_up: bool) -> None:
        update, first = self._sample.update(), self._trained[0].name
        changed, with_gradient = update.changed, update.with_gradient
        self._idle_steps = 0 if with_gradient else self._idle_steps + 1
        fault = None
        if self._idle_steps >= _MOST_IDLE_STEPS:
            fix = "Check that the rows have tokens under the loss, and that the trainable modules are in use."
            fault = GuardError(f"Every gradient was zero for {self._idle_steps} steps, {first} too.", fix)
        # A step of GRPO whose rewards all tie must not hide what an earlier step showed.
        self._with_gradient = update.tensors_with_gradient or (0 if fault else self._with_gradient)
        if self._with_gradient or fault:
            self._record(_GRADIENTS, f"{self._with_gradient} of {len(self._trained)} tensors", fault)
        if not with_gradient or (warming_up and changed < _LEAST_CHANGED * with_gradient):
            return
        share = f"{changed / with_gradient:.1%}"
        if changed < _LEAST_CHANGED * with_gradient:
            cause = f"An update at learning rate {self._learning_rate:.1e} changed only {share} of the values"
            fault = GuardError(f"{cause}, as in {first}.", "Keep trainable weights fp32, or raise the rate.")
        self._record("values an update changed", f"{share} of a sample that had a gradient", fault)
        self._update_judged = True

    def _has_reference(self, args: TrainingArguments, logs: dict[str, float], watcher: PassWatcher) -> bool:
        """ORPO, CPO and SimPO log rewards too, but theirs are not differences from a reference."""
        if "reference" in watcher.passes:
            return True
        # The reference may be out of sight: computed beforehand, or by a model that the audit was not given.
        has_one = hasattr(args, "precompute_ref_log_probs") or "objective/kl" in logs
        return has_one and not recipes.free_loss(args)

    def _check_reference(self, logs: dict[str, float], beta: float) -> None:
        # A step of KTO may hold answers of one kind only.
        sides = [side for side in ("chosen", "rejected") if f"rewards/{side}" in logs]
        gap = max(abs(logs[f"rewards/{side}"]) for side in sides) / beta
        # A reference computed in other batches differs by rounding.
        rounding = (1e-5 if self._dtype == torch.float32 else 2e-3) * max(abs(logs[f"logps/{sides[0]}"]), 1.0)
        fault = None
        if not gap <= rounding:
            cause = f"Before any update, the policy's log-probabilities differ from the reference's by {gap:.3g}."
            fix = (
                "Start both from the same weights and turn dropout off. If they should differ, use Audit(strict=False)."
            )
            fault = GuardError(cause, fix)
        self._record("policy = reference at start", f"log-probabilities differ by {gap:.2g}", fault)

    def _record(self, check: str, found: str, fault: GuardError | None) -> None:
        row = {"check": check, "found": found, "ok": fault is None}
        place = next((i for i, old in enumerate(self.results) if old["check"] == check), len(self.results))
        self.results[place : place + 1] = [row]
        if fault:
            self._faults[check] = fault

    def _stop_on_fault(self) -> None:
        if self._strict and self._faults:
            self._close()
            fault = next(iter(self._faults.values()))
            raise GuardError(f"The precision audit failed. {fault.cause}", fault.fix)

    def _close(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
        self._watcher = None
        rows = ((row["check"], row["found"], "ok" if row["ok"] else "WRONG") for row in self.results)
        console.table("Precision audit", ("check", "found", ""), rows)
        if not self._strict:
            for fault in self._faults.values():
                console.warn(str(fault))


def check_weights(model: nn.Module, args: TrainingArguments) -> None:
    """The audit's checks that need no step. Silent unless one fails."""
    Audit()._begin(args, model, optimizer=None)


def _names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(sorted({dtype_name(dtype) for dtype in dtypes}))
