"""Takes the fastest path that is shown to be right, and runs it inside the memory budget."""

import gc
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset

from fa2_recipes import architecture, console, hardware, parallel, processes
from fa2_recipes.batching.rows import Row, fetch
from fa2_recipes.batching.splitting import MicroBatch, size, split
from fa2_recipes.config.train import parse_size
from fa2_recipes.execution import fp8_check, memory, selfcheck
from fa2_recipes.execution.runner import Runner

# A CPU gains nothing from larger products, and its caches lose.
_CPU_TOKENS = 2048


class Engine(Runner):
    """A runner with a memory plan."""

    def start(self, datasets: list[Dataset]) -> None:
        """Checks the path against the stock modules, plans the memory, and tries the worst micro-batch."""
        self.budget = min(processes.gather(self._budget()))
        host = min(processes.gather(hardware.offload_memory()))
        hardware.limit_memory(self.budget)
        device = hardware.device()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            rows, wants_fp8 = fetch(datasets[0], range(min(2, len(datasets[0])))), self.route.fp8
            # FP8's rounding would hide a wrong description from the self-check.
            self.route = replace(self.route, fp8=False)
            selfcheck.settle(self, rows)
            self._fp8 = {"fp8": fp8_check.settle(self, rows)} if wants_fp8 else {}
            console.say("attention", f"{self.attention.backend}: {self.attention.reason}")
            for head_size, kernels in self._own_kernels().items():
                console.say("attention", f"for heads of size {head_size}, {kernels}, which is faster here")
            if self._scan():
                console.say("delta net", str(self.delta))
            console.say("path", str(self.route))
            self.footprint, self.workload = memory.needs(
                self.model, self.config, self.objective, self.route, self.dtype, datasets, processes.count()
            )
            most = _CPU_TOKENS if device.type == "cpu" else 2**30
            self.use(memory.choose(self.footprint, self.workload, self.budget, most, host))
            # Shards are gathered by collective calls, from which one process cannot back out alone.
            if device.type == "cuda" and not parallel.named(self.config.strategy).shards_state:
                while not all(processes.gather(self._worst_fits())):
                    self.shrink(self.workload.worst(self.plan.capacity))
        threshold = architecture.rotary_threshold(self.base.config.get_text_config())
        if threshold and any(len(tokens.ids) > threshold for tokens in self.workload.worst(1)[0].sequences):
            console.warn(
                f"a row past {threshold:,} tokens rescales this model's rotary embedding for its whole micro-batch, "
                f"so the updates depend on how steps are split. --max_length {threshold} avoids that"
            )
        source = "--max_memory" if self.config.max_memory else "what is free"
        console.say("memory", f"{self.plan.describe(self.workload)}: fastest in {memory.gib(self.budget)}, {source}")

    def use(self, plan: memory.Plan) -> None:
        self.plan = plan
        self._ready: tuple[list[Row], list[MicroBatch]] = ([], [])
        if self.fused:
            self.fused.cache(plan.cached)

    def shrink(self, rows: list[Row]) -> None:
        """After running out of memory on `rows`: takes a plan that needs less, or raises if there is none."""
        gc.collect()
        torch.cuda.empty_cache()
        batches = split(self.as_computed(rows), self.plan.capacity, self.packed)[0]
        tokens = max(size(batch.rows, self.packed) for batch in batches)
        host = self.plan.host
        floor = memory.least(self.footprint, self.workload, host)
        if self.plan.budget <= floor:
            raise memory.too_little(self.footprint, self.workload, self.budget, host, measured=True)
        # The count was too low, so it is asked to fit in less.
        budget = floor + int(0.8 * (self.plan.peak(tokens) - floor))
        budget = budget if budget > 1.01 * floor else floor
        self.use(memory.choose(self.footprint, self.workload, budget, self.plan.capacity, host))

    def split(self, rows: list[Row]) -> list[MicroBatch]:
        """This process's micro-batches of one step."""
        if rows is not self._ready[0]:
            shares = split(self.as_computed(rows), self.plan.capacity, self.packed, processes.count())
            self._ready = rows, shares[processes.rank()]
        return self._ready[1]

    def as_computed(self, rows: list[Row]) -> list[Row]:
        """`rows` with the positions scored that the objective reads."""
        if self.objective.scores_prompt:
            return [row.with_prompt_scored() for row in rows]
        if self.objective.head == "tokens" or not self.packed:
            return rows
        return [row.pooled(self.base.config.get_text_config().pad_token_id) for row in rows]

    def get_ready(self, rows: list[Row]) -> None:
        """Splits and packs the next step while the GPU is still busy with this one."""
        for batch in self.split(rows) if rows and self.packed else ():
            batch.packed  # noqa: B018

    def arrange(self, batch: MicroBatch) -> None:
        """Sets what is recomputed, offloaded and tiled for `batch`."""
        tokens = batch.packed.input_ids.size(1) if self.packed else size(batch.rows, packed=False)
        recomputed, offload, tiles = self.plan.saving(tokens)
        self.recompute(recomputed, self.footprint.layers, offload, tiles)

    def record(self) -> dict[str, Any]:
        """What was chosen, for run.json."""
        recomputed, offload, _ = self.plan.saving(self.workload.typical(self.plan.capacity))
        return {
            "path": self.route.path,
            "reason": self.route.reason,
            "attention": self.attention.backend,
            "attention_by_head_size": {str(size): str(kernels) for size, kernels in self._own_kernels().items()},
            **({"delta_net": str(self.delta)} if self._scan() else {}),
            **self._fp8,
            "memory_budget": self.budget,
            "micro_batch_tokens": self.plan.capacity,
            "recomputed_layers": recomputed,
            "offload": offload,
            "tiles": self.plan.saving(self.workload.most(self.plan.capacity)).tiles,
            "cached_layers": self.plan.cached,
            "planned_peak_memory": self.plan.highest(self.workload),
        }

    def _scan(self) -> bool:
        """Whether the model has delta nets that take a scan of our choice."""
        return self.packed and bool(self.delta.modules)

    def _own_kernels(self) -> dict[int, Any]:
        """For each head size at which the fused blocks take other kernels than the back end's."""
        found = self.fused.attention_kernels() if self.fused else {}
        return {size: kernels for size, kernels in found.items() if str(kernels) != self.attention.backend}

    def _budget(self) -> int:
        available = hardware.available_memory()
        asked = parse_size(self.config.max_memory) if self.config.max_memory else available
        if asked > available:
            console.warn(f"--max_memory is {self.config.max_memory}, but only {memory.gib(available)} is free")
        return min(asked, available)

    def _worst_fits(self) -> bool:
        batch = MicroBatch(self.as_computed(self.workload.worst(self.plan.capacity)))
        self.model.train()
        try:
            # As in any later micro-batch, there are gradients already, and Adam's two moments.
            state = torch.empty(2 * self.footprint.state // 3, dtype=torch.uint8, device=hardware.device())
            for weight in self.model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            self.arrange(batch)
            with self.running():
                with self.autocast():
                    scores = self.scores(self.model, batch)
                next(values for values in scores.values() if values.requires_grad).mean().backward()
            del state
        except torch.OutOfMemoryError:
            return False
        finally:
            self.model.zero_grad()
        return True
