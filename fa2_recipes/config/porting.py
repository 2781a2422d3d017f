"""Turns the flags and keys of TRL's scripts into ours, so that a TRL config runs as it is."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from fa2_recipes.config import fields, trl_fields
from fa2_recipes.errors import InputError, all_at_once, require
from fa2_recipes.terminal import console

Flags = dict[str, list[str]]

_TRL_MICRO_BATCH = 8
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "auto"}
# The defaults of TRL's two trainers, under our names. DistillationTrainer reads only the prompts of its rows.
_DISTILLATION = {"beta": "1.0", "lmbda": "1.0", "max_completion_length": "512"}
_GKD = {"beta": "0.5", "lmbda": "0.5", "max_completion_length": "128"}


@dataclass
class Given:
    """What the file, or the command line, sets."""

    flags: Flags = field(default_factory=dict)
    """Our own flags, with their words."""
    trl: dict[str, str] = field(default_factory=dict)
    """TRL's fields that are no flags of ours, each as text or JSON."""
    is_published: bool = False
    """It has keys that only an earlier TRL, open-r1 or the alignment handbook reads."""

    def is_on(self, name: str) -> bool:
        return not trl_fields.is_off(self.trl.get(name) or " ".join(self.flags.get(name, ())))

    def take(self, *names: str) -> list[str]:
        """Removes these settings, and returns the names of those that were given."""
        return [name for name in names if (self.flags.pop(name, None), self.trl.pop(name, None)) != (None, None)]


@dataclass
class Report:
    """What became of the settings. It is shown at the end, so that all refusals come at once."""

    problems: list[tuple[str, str]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems.append((error.cause, error.fix))

    def pass_over(self, reason: str, keys: Sequence[str]) -> None:
        self.notes.append(f"passed over, as {reason}: {', '.join(keys)}")

    def show(self) -> None:
        if self.problems:
            raise all_at_once(list(dict.fromkeys(self.problems)))
        for line in filter(None, ["; ".join(self.lines), *self.notes]):
            console.say("from TRL", line)


def move_to_words(given: Given) -> None:
    """Moves the fields that become a KEY=VALUE word of --trainer_args."""
    for key in [key for key in given.trl if key in trl_fields.FORWARDED]:
        text = given.trl[key].lower() if key in trl_fields.CHOICES else given.trl[key]
        if key == "loss_weights" and not text.startswith("["):
            text = f"[{', '.join(text.split())}]"
        add_word(given.flags, "trainer_args", key, text)


def refusals(given: Given) -> list[tuple[str, str]]:
    """A cause and a fix for each field that asks for what a run cannot do."""
    return [
        (f"{key} is refused.", trl_fields.UNSUPPORTED[key])
        for key, text in given.trl.items()
        if key in trl_fields.UNSUPPORTED and not trl_fields.is_harmless(key, text)
    ]


def translate(flags: Flags, file: Given, command: Given, report: Report) -> None:
    """Sets in `flags` what TRL's fields mean, and notes what became of each."""
    port = _Port(flags, file, command, report.lines)
    steps = (_batch_size, _rounds, _method, _precision, _attention, _strategy, _train_on, _held_out, _upload)
    for step in (*steps, _distillation):
        with report.noting():
            step(port)
    if passed := [key for key in port.trl if key not in port.used | trl_fields.FORWARDED]:
        report.pass_over("the run decides these itself", passed)
    if file.trl.keys() & trl_fields.DECIDED.keys() and not flags.keys() & {"method", "adapter"}:
        report.notes.append("without use_peft TRL trains every weight; here that takes --method full")


class _Port:
    def __init__(self, flags: Flags, file: Given, command: Given, lines: list[str]) -> None:
        self.flags, self.file, self.command, self.lines = flags, file, command, lines
        self.trl = file.trl | command.trl
        self.used = set[str]()

    def switch(self, key: str) -> bool | None:
        return fields.convert(key, self.trl.get(key), bool | None)

    def set(self, name: str, fitting: Sequence[str], *keys: str, note: str = "") -> None:
        """Gives the flag `name` the first of the values that fit TRL's `keys`, unless it has one of them already."""
        keys = tuple(key for key in keys if key in self.trl)
        if not keys:
            return
        self.used.update(keys)
        source = " and ".join(f"{key}={self.trl[key]}" for key in keys)
        source += note
        own = " ".join(self.flags.get(name, ()))
        if own in fitting or own.lower() in fitting:
            return
        own_is_flag, trl_is_flag = name in self.command.flags, any(key in self.command.trl for key in keys)
        if own and own_is_flag == trl_is_flag:
            cause = f"--{name} is {own}, but from {source} it would be {fitting[0]}."
            raise InputError(cause, f"Use --{name} alone, or leave it out.")
        if own_is_flag:
            self.lines.append(f"--{name} {own} replaces {source}")
        else:
            self.flags[name] = [fitting[0]]
            self.lines.append(f"--{name} {fitting[0]} for {source}")


def _batch_size(port: _Port) -> None:
    counts = {
        "per_device_train_batch_size": port.trl.get("per_device_train_batch_size", _TRL_MICRO_BATCH),
        "gradient_accumulation_steps": port.trl.get("gradient_accumulation_steps", 1),
    }
    if not counts.keys() & port.trl.keys():
        return
    # `plan` is told the number of processes. A launcher sets WORLD_SIZE.
    here = " ".join(port.flags.get("processes", ())) or os.environ.get("WORLD_SIZE", "1")
    processes = _count("num_processes", port.trl.get("num_processes", here))
    rows = math.prod(_count(key, text) for key, text in counts.items())
    note = "" if "per_device_train_batch_size" in port.trl else f", with TRL's {_TRL_MICRO_BATCH} rows a device"
    size = _count("num_generations", " ".join(port.flags.get("num_generations", ["1"])))
    if port.file.is_published and rows * processes % size:
        processes = math.lcm(rows * processes, size) // rows
        note += f", as on {processes} processes, the fewest that give whole groups"
    elif processes > 1 and "num_processes" not in port.trl:
        note += f", on {processes} processes"
    port.set("batch_size", [str(rows * processes)], *counts, "num_processes", note=note)


def _rounds(port: _Port) -> None:
    """TRL's steps_per_generation counts micro-batches, and ours counts optimizer steps."""
    key, each = "steps_per_generation", port.trl.get("gradient_accumulation_steps", "1")
    if key in port.trl and (count := _count("gradient_accumulation_steps", each)) > 1:
        steps, rest = divmod(_count(key, port.trl[key]), count)
        source = f"{key}={port.trl[key]} and gradient_accumulation_steps={each}"
        if rest:
            raise InputError(f"With {source}, a step would end within a sampled batch.", f"Give a multiple of {each}.")
        words = [word for word in port.flags["trainer_args"] if not word.startswith(f"{key}=")]
        port.flags["trainer_args"] = [*words, f"{key}={steps}"]
        port.lines.append(f"--{key} {steps} for {source}")


def _count(key: str, text: object) -> int:
    if (count := fields.convert(key, text, int)) < 1:
        raise InputError(f"--{key} is {count}.", "Give a number above 0.")
    return count


def _method(port: _Port) -> None:
    peft, four_bit = port.switch("use_peft"), port.switch("load_in_4bit")
    switches = {"lora": (True, False), "qlora": (True, True), "full": (False, False)}
    fitting = [name for name, (a, b) in switches.items() if peft in (None, a) and four_bit in (None, b)]
    if not fitting:
        raise InputError("load_in_4bit needs use_peft, as 4-bit weights cannot train.", "Take --method qlora or full.")
    port.set("method", fitting, "use_peft", "load_in_4bit")
    # Its learning rate was chosen for all weights, and would teach an adapter next to nothing.
    is_whole = port.file.is_published and "per_device_train_batch_size" in port.file.trl
    if is_whole and not any(name.startswith(("method", "adapter", "lora_")) for name in port.flags):
        port.flags["method"] = ["full"]
        port.lines.append("--method full, as the file has no use_peft")


def _precision(port: _Port) -> None:
    bf16, fp16 = port.switch("bf16"), port.switch("fp16")
    dtype = fields.convert("dtype", port.trl.get("dtype"), Literal["auto", "bfloat16", "float16", "float32"] | None)
    weights = _PRECISIONS.get(dtype, "auto")
    if bf16 and fp16:
        raise InputError("bf16 and fp16 are both true.", "Keep one, or use --precision.")
    if bf16 or fp16:
        precision = "bf16" if bf16 else "fp16"
        port.set("precision", [precision], "bf16", "fp16", *["dtype"] * (weights == precision))
    elif (bf16 is False and weights in ("bf16", "fp16")) or (fp16 is False and weights == "fp16"):
        raise InputError(f"dtype={dtype} without mixed precision is refused.", trl_fields.PRECISION_RULE)
    elif bf16 is False:
        port.set("precision", ["fp32"], "bf16", "fp16", "dtype")
    elif weights != "auto":
        port.set("precision", [weights], "dtype")


def _attention(port: _Port) -> None:
    name = port.trl.get("attn_implementation", "").lower()
    if name in ("sdpa", "eager"):
        port.set("attention", [name], "attn_implementation")
    # `--attention auto` takes FlashAttention wherever it runs, also without the flash-attn package.
    elif name and "flash" not in name and name != "flex_attention":
        cause = f"attn_implementation is {port.trl['attn_implementation']!r}."
        raise InputError(cause, "Give sdpa, eager or flash_attention_2, or leave it out.")


def _strategy(port: _Port) -> None:
    if not trl_fields.is_off(port.trl.get("fsdp", "")):
        port.set("strategy", ["fsdp"], "fsdp")


def _train_on(port: _Port) -> None:
    keys = ("assistant_only_loss", "completion_only_loss")
    only_answers = any([port.switch(key) for key in keys])
    port.set("train_on", ["answers", "turns"] if only_answers else ["all"], *keys)


def _held_out(port: _Port) -> None:
    """As in TRL, the test split is read only for an evaluation, and without one every row trains."""
    if port.trl.get("eval_strategy", "").lower() == "no" and not port.switch("eval_on_start"):
        if not port.flags.keys() & {"eval_fraction", "eval_data", "eval_split"}:
            port.set("eval_fraction", ["0"], "eval_strategy")
    elif (split := port.trl.get("dataset_test_split")) and (split != "test" or "eval_strategy" in port.trl):
        port.set("eval_split", [split], "dataset_test_split")


def _upload(port: _Port) -> None:
    """A branch cannot be passed over: the upload would replace the model on the main one."""
    words = port.flags.get("push_to_hub", ["false"]) or ["true"]
    key = "hub_revision" if "hub_revision" in port.trl else "hub_model_revision"
    if (branch := port.trl.get(key, "main")) != "main" and fields.convert("push_to_hub", words[0], bool):
        fix = "Give another --hub_model_id, or upload the finished folder with `hf upload --revision`."
        raise InputError(f"{key} is {branch}, but --push_to_hub uploads to the main branch.", fix)


def _distillation(port: _Port) -> None:
    """TRL's name for the teacher marks a config for one of its two trainers. What it leaves out has their defaults."""
    if (teacher := port.trl.get(key := trl_fields.TEACHER)) is None:
        return
    port.set("teacher", [teacher], key)
    require(not teacher.startswith("{"), f"{key} names several teachers.", "Name one.")
    source = port.file if key in port.file.trl else port.command
    has_limit = "max_new_tokens" in source.flags and "metric" not in source.flags
    is_gkd = has_limit or "lmbda" in source.flags or "seq_kd" in source.trl
    defaults = dict(_GKD if is_gkd else _DISTILLATION)
    if has_limit:
        defaults["max_completion_length"] = " ".join(source.flags["max_new_tokens"])
        if source is port.command or "max_new_tokens" not in port.command.flags:
            del port.flags["max_new_tokens"]
    taken = {name: [value] for name, value in defaults.items() if name not in port.flags}
    port.flags |= taken
    said = " ".join(f"--{name} {value}" for name, (value,) in taken.items())
    port.lines += [f"{said}, as in TRL's {'GKD' if is_gkd else 'Distillation'}Trainer"] * bool(taken)
    if is_gkd:
        _gkd(port, source)


def _gkd(port: _Port, source: Given) -> None:
    """GKDTrainer turns dropout off. It only samples at its temperature, and takes the loss at 1."""
    if "disable_dropout" not in fields.key_values("trainer_args", port.flags.get("trainer_args", ())):
        add_word(port.flags, "trainer_args", "disable_dropout", "true")
    if source is port.file and "temperature" in port.command.flags:
        return
    lmbda = fields.convert("lmbda", " ".join(port.flags["lmbda"]), float | None)
    if (given := port.flags.pop("temperature", None)) is None:
        port.lines += ["the student samples at a temperature of 1, where GKDTrainer's default is 0.9"] * bool(lmbda)
    elif lmbda and fields.convert("temperature", " ".join(given), float) != 1:
        cause = f"temperature is {given[0]}. GKDTrainer only samples at it, and here it would divide the loss's logits."
        raise InputError(cause, "Add --temperature 1 for GKDTrainer's loss. For both, name the teacher as `teacher`.")


def add_word(flags: Flags, name: str, key: str, text: str) -> None:
    words = flags.setdefault(name, [])
    if (other := fields.key_values(name, words).get(key)) is None:
        words.append(f"{key}={text}")
    elif other != text:
        raise InputError(f"{key} is given twice: as {text}, and in {name} as {other}.", "Keep one of the two.")
