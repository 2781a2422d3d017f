"""One training run, from claiming its folder to the closing summary."""

import dataclasses
import functools
import os
import shlex
import shutil
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from accelerate import PartialState
from transformers import PrinterCallback
from transformers.utils import logging as transformers_logging

from fa2_recipes import console, hardware, hub, objectives, parallel, processes, records, reporting
from fa2_recipes.config import TrainConfig
from fa2_recipes.data import Prepared
from fa2_recipes.errors import InputError, RecipeError, Stopped
from fa2_recipes.execution import memory, preflight
from fa2_recipes.precision.audit import Audit, check_weights
from fa2_recipes.runs import settings, storage
from fa2_recipes.runs.folder import RunFolder
from fa2_recipes.runs.guards import Checkpointing, FiniteGuard
from fa2_recipes.runs.progress import Reporter, held_out


class Run:
    """A context around a recipe's model and trainer.

    On entering it locks the folder, and refuses one that holds another run. Nothing is removed or written before
    `train`, so a refusal in between loses nothing. On leaving it records how the run ended.
    """

    def __init__(self, config: TrainConfig, task: str, rows: Prepared) -> None:
        self._config, self._rows = config, rows
        base = hub.base_name(config)
        self.output_dir = Path(config.output_dir or f"runs/{task}-{Path(base).resolve().name}").expanduser()
        self._folder = RunFolder(self.output_dir, config)
        self._audit = Audit()
        self._has_begun = False
        adapter = config.adapter and hub.find_file(config.adapter, "adapter_model.safetensors")
        self._record: dict[str, Any] = {
            "format_version": records.FORMAT_VERSION,
            "status": "running",
            "task": task,
            "base_model": str(Path(base).resolve()) if Path(base).is_dir() else base,
            "base_identity": hub.base_identity(config),
            "adapter_checksum": records.checksum(adapter) if adapter else None,
            "config": dataclasses.asdict(config),
            "versions": records.versions(),
            "hardware": {},
            "data": rows.summary | {"fingerprint": rows.fingerprint},
            "audit": [],
            "results": {},
            "files": [records.METRICS, "report.html", "README.md"],
        }

    def __enter__(self) -> Self:
        self._join_processes()
        if self._config.max_memory or hardware.device().type == "cuda":
            self._check_memory()
        try:
            self._resume = processes.on_first(lambda: self._folder.open(self._record))
        except RecipeError:
            self._folder.close()
            raise
        if not sys.stderr.isatty() or processes.rank():
            transformers_logging.disable_progress_bar()
        return self

    def settings(self, config_class: type, **own: Any) -> dict[str, Any]:
        """The fields for TRL's `config_class`: the flags, then the recipe's `own`, then `--trainer_args`."""
        fields = settings.build(self._config, self.output_dir, config_class, own, self._rows)
        fields["eval_on_start"] &= self._resume is None
        self._record["results"]["learning_rate"] = fields.get("learning_rate")
        return fields

    def train(self, trainer: Any) -> None:
        """Trains under the audit and the guards, going on from the last whole checkpoint if there is one."""
        began = time.perf_counter()
        # Before the first forward pass, which a wrong dtype would crash with a message of its own.
        check_weights(trainer.model, trainer.args)
        trainer.start()
        step, checkpoint = self._resume or (None, None)
        self._record["hardware"] = hardware.describe()
        self._record["results"] |= {
            "precision": "bf16" if trainer.args.bf16 else "fp16" if trainer.args.fp16 else "fp32",
            "execution": trainer.engine.record(),
            "startup_seconds": time.perf_counter() - began,
        }
        self._record["results"].pop("error", None)
        self._on_first(lambda: self._folder.begin(self._record, step))
        if not all(processes.gather((self.output_dir / records.RUN).exists())):
            raise InputError(f"Not every machine sees {self.output_dir}.", "Give an --output_dir that they all share.")
        self._has_begun = True
        console.say("run", f"{self.output_dir}: " + (f"going on after step {step}" if step else "starting"))

        trainer.staged_checkpoint = functools.partial(self._checkpoint, trainer.args.save_total_limit)
        reporter, checkpointing = Reporter(self.output_dir), Checkpointing()
        trainer.remove_callback(PrinterCallback)
        for callback in (FiniteGuard(trainer, self._rows.where), self._audit, reporter, checkpointing):
            trainer.add_callback(callback)
        _align_special_tokens(trainer.engine.base, self._rows)
        try:
            with checkpointing.listening():
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        finally:
            reporter.close()
            self._record["results"]["execution"] = trainer.engine.record()

    def save(self, trainer: Any) -> None:
        """Puts the trained weights and the tokenizer in the folder, and marks the run as finished."""
        with storage.staging(self.output_dir) as staging:
            trainer.save_model(str(staging))
            self._on_first(lambda: self._publish(staging))
        self._on_first(self._write_pages)
        self._summarize()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if self._has_begun and processes.rank() == 0 and self._record["status"] != "finished":
                stopped = error is None or isinstance(error, Stopped | KeyboardInterrupt)
                self._record["status"] = "interrupted" if stopped else "failed"
                if not stopped:
                    self._record["results"]["error"] = str(error)
                # A full disk must not hide the error that ended the run.
                with suppress(OSError):
                    self._write_record()
                    self._write_pages()
        finally:
            self._folder.close()
            hardware.limit_memory(None)
        # After any other error the processes may be out of step, and only exiting frees them.
        if self._owns_group and (error is None or isinstance(error, Stopped)):
            dist.barrier()
            dist.destroy_process_group()

    def _join_processes(self) -> None:
        hardware.avoid_fragmentation()
        if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
            cause = "The launcher sets up FSDP or DeepSpeed itself, which would not keep the precision rule."
            raise InputError(cause, "Launch with `accelerate launch --multi_gpu` or torchrun, and give --strategy.")
        strategy = parallel.named(self._config.strategy)
        strategy.check()
        backend = processes.backend()
        self._owns_group = backend is not None and not dist.is_initialized()
        if backend is None and strategy.shards_state:
            fix = "Start it with `torchrun --nproc_per_node N -m fa2_recipes.RECIPE ...`."
            raise InputError(f"--strategy {self._config.strategy} needs a launcher.", fix)
        if backend is None and torch.cuda.device_count() > 1:
            console.say("processes", f"one, on the first of {torch.cuda.device_count()} GPUs; torchrun uses them all")
        if backend is not None:
            if hardware.device().type == "cuda":
                torch.cuda.set_device(hardware.device())
                if backend == "gloo":
                    # Without this, accelerate tells DDP that process N has GPU N, though they share.
                    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
            # Accelerate passes this argument on, under the only name that PyTorch 2.11 knows.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            PartialState(cpu=hardware.device().type == "cpu", backend=backend)
            console.say("processes", f"{processes.count()}, with {self._config.strategy} over {backend}")

    def _check_memory(self) -> None:
        """Refuses a run that cannot fit, before its weights are fetched."""
        task = self._record["task"]
        # A copied recipe may have a task name of its own. Its rows then say what it is most like.
        like = "sft" if "input_ids" in self._rows.train.column_names else "dpo"
        datasets = [rows for rows in (self._rows.train, self._rows.eval) if rows is not None]
        preflight.check_memory(self._config, objectives.named(task if task in objectives.NAMES else like), datasets)

    def _on_first(self, action: Any) -> None:
        def write() -> None:
            with storage.writing(self.output_dir):
                action()

        processes.on_first(write)

    def _checkpoint(self, keep: int | None, step: int) -> Any:
        self._on_first(self._write_record)
        return storage.staged_checkpoint(self.output_dir, keep, step)

    def _publish(self, staging: Path) -> None:
        written = sorted(staging.iterdir())
        # The names are recorded first, so that a crash in between leaves no file without an owner.
        self._record["files"] = sorted({*self._record["files"], *(path.name for path in written)})
        self._write_record()
        for path in written:
            records.flush(path)
            if (self.output_dir / path.name).is_dir():
                shutil.rmtree(self.output_dir / path.name)
            path.replace(self.output_dir / path.name)
        self._record["status"] = "finished"
        self._write_record()
        if self._config.save_steps is None:
            for _, path in storage.checkpoints(self.output_dir):
                path.rename(staging / path.name)

    def _write_record(self) -> None:
        # A resumed run's audit cannot see the first step again, so the earlier rows stand.
        self._record["audit"] = list(
            {row["check"]: row for row in self._record["audit"] + self._audit.results}.values()
        )
        entries = records.read_metrics(self.output_dir)
        steps, evaluations = ([entry for entry in entries if name in entry] for name in ("loss", "eval_loss"))
        seconds = sum(entry["seconds"] for entry in steps)
        self._record["results"] |= {
            "steps": len(steps),
            "seconds": seconds,
            "tokens_per_second": steps[-1]["num_tokens"] / seconds if steps else None,
            "peak_memory": hardware.peak_memory(),
            "loss": steps[-1]["loss"] if steps else None,
            "eval_before": evaluations[0] if evaluations and evaluations[0]["step"] == 0 else None,
            "eval_after": evaluations[-1] if evaluations and evaluations[-1]["step"] > 0 else None,
        }
        records.write_run(self.output_dir, self._record)

    def _write_pages(self) -> None:
        reporting.write_report(self.output_dir)
        reporting.write_model_card(self.output_dir)

    def _summarize(self) -> None:
        if processes.rank() != 0:
            return
        results, folder = self._record["results"], shlex.quote(str(self.output_dir))
        steps = "1 step" if results["steps"] == 1 else f"{results['steps']:,} steps"
        speed = f"{steps} in {results['seconds']:,.0f} s, {results['tokens_per_second']:,.0f} tokens/s"
        peak = f", at most {memory.gib(results['peak_memory'])}" if results["peak_memory"] else ""
        console.say("finished", f"{speed}{peak}; saved in {self.output_dir}", "bold green")
        if results["eval_before"] and results["eval_after"]:
            console.say(
                "held out", f"before: {held_out(results['eval_before'])}; after: {held_out(results['eval_after'])}"
            )
        command = "eval" if self._record["task"] == "reward" else "chat"
        console.say("next", f"python -m fa2_recipes.{command} --run {folder}")
        if self._record["task"] == "sft":
            start = "--model" if self._config.method == "full" else "--adapter"
            method = "" if self._config.method == "qlora" else f" --method {self._config.method}"
            console.say("or", f"python -m fa2_recipes.dpo {start} {folder}{method} --data PAIRS")


def _align_special_tokens(model: Any, rows: Prepared) -> None:
    """A saved model must stop where its template ends a turn. Left to the Trainer, this comes with a warning."""
    for config in filter(None, (model.config.get_text_config(), getattr(model, "generation_config", None))):
        config.pad_token_id, config.bos_token_id = rows.tokenizer.pad_token_id, rows.tokenizer.bos_token_id
        known = getattr(config, "eos_token_id", None)
        known = known if isinstance(known, list) else [] if known is None else [known]
        if missing := [token for token in rows.stop_token_ids if token not in known]:
            config.eos_token_id = missing + known
