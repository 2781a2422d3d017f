"""One training run, from claiming its folder to the closing summary."""

import dataclasses
import functools
import gc
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, get_args

import torch
from transformers import PrinterCallback
from transformers.utils import logging as transformers_logging

from fa2_recipes import reporting
from fa2_recipes.config import TrainConfig, recipes
from fa2_recipes.data import Prepared
from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.data.tokens import image_parts, scored
from fa2_recipes.errors import InputError, Stopped, require
from fa2_recipes.evaluation.metrics import Given, require_rewards
from fa2_recipes.execution import memory, preflight
from fa2_recipes.export import upload
from fa2_recipes.lookup import hub, trained_images
from fa2_recipes.models import dry_run, portable, stored_forms
from fa2_recipes.precision.audit import Audit, check_weights
from fa2_recipes.reporting import card
from fa2_recipes.rollouts import worker
from fa2_recipes.runs import closing, comparison, launch, recognition, settings, storage
from fa2_recipes.runs.evaluations import Evaluations
from fa2_recipes.runs.folder import REPLACED, RunFolder
from fa2_recipes.runs.guards import Checkpointing, FiniteGuard
from fa2_recipes.runs.progress import Reporter, ScheduleNote
from fa2_recipes.runs.rewards import RowRewards
from fa2_recipes.runs.sampled import Sampled
from fa2_recipes.runs.signals import Signals
from fa2_recipes.stored import records
from fa2_recipes.system import hardware, processes
from fa2_recipes.terminal import console
from fa2_recipes.trained.teacher import Teacher
from fa2_recipes.training import machine


class Run:
    """A context around a recipe's model and trainer.

    On entering it locks the folder, and refuses one that holds another run. Nothing is removed or written before
    `train`, so a refusal in between loses nothing. From `train` to the end of `save`, a signal waits until the work
    is on the disk. On leaving it records how the run ended.
    """

    def __init__(self, config: TrainConfig, task: str, rows: Prepared, teacher: Teacher | None = None) -> None:
        self._config, self._rows, self._teacher = config, rows, teacher
        recognition.by_task(config, task, rows.summary["task"])
        base = hub.base_name(config)
        self.output_dir = Path(config.output_dir or f"runs/{task}-{Path(base).resolve().name}").expanduser()
        self._folder = RunFolder(self.output_dir, config, rows)
        self._audit = Audit()
        self._signals, self._holding_signals = Signals(), ExitStack()
        self._evaluations = Evaluations(config, rows, self.output_dir)
        self._has_begun = False
        self._rewards: RowRewards | None = None
        self._tokenizer_sources = [(config.adapter, None), (base, hub.base_revision(config))]
        # A run on text hands on the size of the images that its start was trained on, if it can still read any.
        earlier_images = None if config.has_images else trained_images.of_start(config)
        if earlier_images and not (
            config.recipe_objective.head.writes_text and image_parts.is_complete(rows.tokenizer)
        ):
            earlier_images = None
        has_images = config.has_images or earlier_images
        self._processing = ImageProcessing(config, hub.model_config(config)) if has_images else None
        adapter = config.adapter and hub.find_file(config.adapter, "adapter_model.safetensors")
        self._record: dict[str, Any] = {
            "format_version": records.FORMAT_VERSION,
            "status": "running",
            "task": task,
            "base_model": str(Path(base).resolve()) if Path(base).is_dir() else base,
            "base_identity": hub.base_identity(config),
            "base_checksum": None,
            "file_mode": rows.file_mode(self.output_dir),
            "recipe_checksum": _recipe_checksum(config),
            "adapter_checksum": records.checksum(adapter) if adapter else None,
            **({"teacher": teacher.record()} if teacher else {}),
            **({"earlier_images": {"max_pixels": earlier_images["max_pixels"]}} if earlier_images else {}),
            "config": dataclasses.asdict(config),
            "versions": records.versions(),
            "hardware": {},
            "data": rows.summary | {"fingerprint": rows.fingerprint},
            "audit": [],
            "results": {},
            "files": [records.METRICS, "report.html", "README.md", *self._evaluations.files],
        }

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(console.surviving("stdout", "stderr"))
            stack.callback(self._folder.close)
            stack.callback(worker.close)
            self._owns_group = launch.join(self._config)
            machine.prepare()
            try:
                self._resume = processes.on_first(lambda: self._folder.open(self._record))
            except Stopped:
                if self._owns_group:
                    processes.leave()
                # The run is finished already, but its upload may have failed or not have been asked for.
                if finished := self._folder.earlier:
                    repository = upload.prepare(self._config, self.output_dir, self.output_dir)
                    upload.push(repository, self.output_dir, finished["files"])
                raise
            earlier = processes.on_first(lambda: self._folder.earlier) if self._resume else None
            self._keep_choices(earlier)
            if self._config.max_memory or hardware.device().type == "cuda":
                self._check_memory()
            self._repository = processes.on_first(
                lambda: upload.prepare(self._config, self.output_dir, self.output_dir, is_new_run=not self._resume)
            )
            self._entered = stack.pop_all()
        if not sys.stderr.isatty() or processes.rank():
            transformers_logging.disable_progress_bar()
        return self

    def settings(self, config_class: type, **own: Any) -> dict[str, Any]:
        """The fields for TRL's `config_class`: the flags, then the recipe's `own`, then `--trainer_args`."""
        recognition.by_trl_config(self._config, config_class)
        fields = settings.build(self._config, self.output_dir, config_class, own, self._rows)
        fields["eval_on_start"] &= self._resume is None
        self._record["results"]["learning_rate"] = fields.get("learning_rate")
        if self._resume is None:
            settings.refuse_unread(config_class(**fields))
            settings.refuse_contradictions(self._config)
        self._record["results"]["without_effect"] = settings.pass_over(self._config, config_class, fields)
        return fields

    def rewards(self, given: Sequence[Given]) -> RowRewards:
        """The `reward_funcs` of `fast.GRPOTrainer`, from built-in names, FILE.py:FUNCTION words or functions.

            rewards = run.rewards(["number", my_function])

        With none given, the bundled sample is scored by `number`.
        """
        # Else an environment that gives the reward may still reach the trainer.
        is_flag = given is getattr(self._config, "reward", None)
        given = [given] if isinstance(given, str) or callable(given) else list(given)
        if not given and self._rows.summary["sample"] and not getattr(self._config, "environment", None):
            console.say("reward", "no --reward is given, so the bundled sample is scored by number")
            given = ["number"]
        rewards = RowRewards(given, self._rows, self._config)
        if is_flag:
            require_rewards(rewards.names)
        weights, count = len(getattr(self._config, "reward_weights", ())), len(given)
        cause = f"--reward_weights has {weights} numbers, and the run has {count} reward{'s' * (count != 1)}."
        require(weights in (0, count), cause, "Give one weight for each reward.")
        self._rewards = rewards
        self._evaluations.readers.append(rewards.reads)
        return rewards

    def train(self, trainer: Any) -> None:
        """Trains under the audit and the guards, going on from the last whole checkpoint if there is one."""
        dry_run.end_here()  # for a copied recipe that loads its model itself
        began = time.perf_counter()
        # Before the first forward pass, which a wrong dtype would crash with a message of its own.
        check_weights(trainer.model, trainer.args)
        cause = "The run must know the trainer's teacher, to record it and to notice if it changes."
        require(
            not trainer.objective.needs_teacher or trainer.teacher is self._teacher,
            cause,
            "Write Run(config, task, rows, teacher).",
        )
        trainer.start()
        self._evaluations.check(trainer, is_new=not self._resume)
        step, checkpoint = self._resume or (None, None)
        if self._rewards:
            self._record["results"] |= self._rewards.record(self._record["results"], step or 0)
        self._record["hardware"], self._record["objective"] = hardware.describe(), trainer.objective.record()
        if trainer.objective.name in get_args(recipes.Name) and self._record["task"] not in recipes.OBJECTIVES:
            # A copied recipe with a name of its own may have changed the loss, so it keeps that name.
            self._record["objective"]["title"] = self._record["task"]
        self._record["results"] |= {
            "precision": "bf16" if trainer.args.bf16 else "fp16" if trainer.args.fp16 else "fp32",
            "objective": trainer.objective.name,
            "execution": trainer.forward.record(),
            "startup_seconds": time.perf_counter() - began,
        }
        self._record["results"].pop("error", None)
        self._record["base_checksum"] = processes.on_first(lambda: hub.base_checksum(self._config))
        self._record["base_stored_as"] = stored_forms.name_of(hub.model_config(self._config))
        self._holding_signals.enter_context(self._signals.held())
        self._on_first(lambda: self._folder.begin(self._record, step))
        self._has_begun = True
        self._on_first(lambda: self._evaluations.begin(step))
        if not all(processes.gather((self.output_dir / records.RUN).exists())):
            raise InputError(f"Not every machine sees {self.output_dir}.", "Give an --output_dir that they all share.")
        console.say("run", f"{self.output_dir}: " + (f"going on after step {step}" if step else "starting"))

        trainer.staged_checkpoint = functools.partial(self._checkpoint, trainer)
        reporter = Reporter(self.output_dir, self._evaluations.names)
        evaluated = processes.on_first(
            lambda: {entry["step"] for entry in records.read_metrics(self.output_dir) if "eval_loss" in entry}
        )
        callbacks = [FiniteGuard(trainer, self._rows.where), self._audit, reporter]
        callbacks += [Sampled(trainer, self.output_dir)] if trainer.objective.answers else []
        if step and (earlier := self._folder.earlier):
            callbacks.append(ScheduleNote(comparison.planned_steps(earlier)))
        trainer.remove_callback(PrinterCallback)
        checkpointing = Checkpointing(trainer, self._signals, evaluated)
        for callback in (*callbacks, checkpointing):
            trainer.add_callback(callback)
        _align_special_tokens(trainer.forward.base, self._rows)
        try:
            with self._evaluations.during(trainer, self._record["results"]), checkpointing.watching():
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        finally:
            reporter.close()
            self._record["results"]["execution"] = trainer.forward.record()

    def save(self, trainer: Any) -> None:
        """Puts the trained weights and the tokenizer in the folder, and marks the run as finished."""
        with storage.staging(self.output_dir) as staging:
            trainer.save_model(str(staging))
            self._on_first(lambda: self._publish(staging, trainer))
        self._on_first(self._write_pages)
        if processes.rank() == 0:
            closing.show(self.output_dir, self._record)
        self._holding_signals.close()
        if number := self._signals.anywhere():
            raise Stopped(f"got {signal.Signals(number).name} as it was finishing. The run is whole.", 128 + number)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._entered, self._holding_signals:
            hardware.limit_memory(None)
            if self._has_begun and processes.rank() == 0 and self._record["status"] == "running":
                # A full disk must not hide the error that ended the run.
                with suppress(OSError):
                    self._record_early_end(error)
            # After any other error the processes may be out of step, and only exiting frees them.
            if self._owns_group and (error is None or isinstance(error, Stopped)):
                processes.leave()
            # Last, so that no other process waits for it. Only the first one's record says that the run is finished.
            if error is None and self._record["status"] == "finished":
                upload.push(self._repository, self.output_dir, self._record["files"])

    def _keep_choices(self, earlier: dict[str, Any] | None) -> None:
        """Records what was chosen for the run without a flag. A resumed run keeps what it began with."""
        config, stored = self._config, earlier or {"end_token_ids": self._rows.summary.get("end_token_ids", ())}
        config.end_token_ids = tuple(stored["end_token_ids"])
        config.resumes_old_experts = bool(stored.get("old_experts"))
        config.takes_library_defaults = bool(stored.get("takes_library_defaults"))
        config.rounds_dora_norms = bool(stored.get("rounds_dora_norms"))
        self._record |= {
            "end_token_ids": config.end_token_ids,
            "old_experts": hub.has_old_experts(config),
            "takes_library_defaults": config.takes_library_defaults,
            "rounds_dora_norms": config.rounds_dora_norms,
            "kept_flags": stored.get("kept_flags", {}),
        }

    def _record_early_end(self, error: BaseException | None) -> None:
        start = self._resume[0] if self._resume else 0
        has_stepped = any(entry["step"] > start for entry in records.read_metrics(self.output_dir))
        if not has_stepped and self._folder.undo(self._record):
            console.say("run", f"took no step, so {self.output_dir} holds the earlier run as before")
            return
        stopped = error is None or isinstance(error, Stopped | KeyboardInterrupt)
        self._record["status"] = "interrupted" if stopped else "failed"
        if not stopped:
            self._record["results"]["error"] = str(error)
        if (self.output_dir / REPLACED).exists():
            console.say("run", f"saved nothing whole, so the earlier run is kept in {self.output_dir / REPLACED}")
        self._write_record()
        self._write_pages()

    def _check_memory(self) -> None:
        """Refuses a run that cannot fit, before its weights are fetched."""
        # In a notebook, the last run's trainer may still hold the GPU through a reference cycle.
        gc.collect()
        torch.cuda.empty_cache()
        datasets = [rows for rows in (self._rows.train, self._rows.eval) if rows is not None]
        objective, count = self._config.recipe_objective.under(self._config), (self._teacher or memory).needs
        preflight.check_memory(self._config, objective, datasets, count)

    def _on_first(self, action: Any) -> None:
        processes.on_first(storage.writing(self.output_dir)(action))

    @contextmanager
    def _checkpoint(self, trainer: Any, step: int) -> Iterator[Path]:
        self._on_first(self._write_record)
        spared = trainer.kept_step or trainer.state.best_global_step
        with storage.staged_checkpoint(self.output_dir, step, trainer.args.save_total_limit, spared) as staging:
            yield staging
        self._on_first(self._folder.drop_replaced)

    def _publish(self, staging: Path, trainer: Any) -> None:
        tokenizer = self._rows.tokenizer
        if not trainer.objective.head.writes_text:
            tokenizer = scored.tokenizer_for_servers(tokenizer)
            tokenizer.save_pretrained(staging)
        if self._processing:
            self._processing.save(staging)
        portable.respell(staging, tokenizer, self._tokenizer_sources)
        written = sorted(staging.iterdir())
        # The names are recorded first, so that a crash in between leaves no file without an owner.
        self._record["files"] = sorted({*self._record["files"], *(path.name for path in written)})
        self._write_record()
        for path in written:
            records.seal(path)
            if (self.output_dir / path.name).is_dir():
                shutil.rmtree(self.output_dir / path.name)
            path.replace(self.output_dir / path.name)
        # A run that was made longer may split its weights otherwise, and transformers would prefer the old file.
        for path in set(self.output_dir.glob("model*.safetensors*")):
            if path.name in self._record["files"] and staging / path.name not in written:
                path.unlink()
                self._record["files"].remove(path.name)
        self._record["status"] = closing.status(self.output_dir)
        self._write_record()
        records.flush(self.output_dir)
        self._folder.drop_replaced()
        if trainer.args.save_strategy == "no":
            for step, path in records.checkpoints(self.output_dir):
                if step != trainer.kept_step:
                    path.rename(staging / path.name)

    def _write_record(self) -> None:
        # A resumed run's audit cannot see the first step again, so the earlier rows stand.
        self._record["audit"] = list(
            {row["check"]: row for row in self._record["audit"] + self._audit.results}.values()
        )
        self._record["results"] |= closing.figures(self.output_dir, self._record["results"].get("best"))
        records.write_run(self.output_dir, self._record)

    def _write_pages(self) -> None:
        reporting.write_report(self.output_dir)
        card.write(self.output_dir)


def _recipe_checksum(config: TrainConfig) -> str | None:
    """Of a copied recipe's file. A notebook has none, and the package's own recipes change with each release."""
    recipe = Path(getattr(sys.modules.get(type(config).__module__), "__file__", None) or "").resolve()
    is_copy = recipe.is_file() and not recipe.is_relative_to(Path(__file__).resolve().parents[1])
    return records.checksum(recipe) if is_copy else None


def _align_special_tokens(model: Any, rows: Prepared) -> None:
    """A saved model must stop where its template ends a turn. Left to the Trainer, this comes with a warning."""
    for config in filter(None, (model.config.get_text_config(), getattr(model, "generation_config", None))):
        config.pad_token_id, config.bos_token_id = rows.tokenizer.pad_token_id, rows.tokenizer.bos_token_id
        known = getattr(config, "eos_token_id", None)
        known = known if isinstance(known, list) else [] if known is None else [known]
        if missing := [token for token in rows.stop_token_ids if token not in known]:
            config.eos_token_id = missing + known
