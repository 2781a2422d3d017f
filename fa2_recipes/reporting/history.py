"""What a run folder says. A value that is missing, of the wrong kind or not finite reads as absent."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fa2_recipes.config import Objective, recipes
from fa2_recipes.config.method import METHODS, Method
from fa2_recipes.errors import refusing
from fa2_recipes.stored import records

Points = list[tuple[int, float]]

_OF_THE_END = ("best", "stopped_early", "error")


@dataclass
class History:
    folder: Path
    name: str
    record: dict[str, Any]
    entries: list[dict[str, Any]]

    def get(self, *path: str) -> Any:
        """The value under nested keys of run.json, or None."""
        value: Any = self.record
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def number(self, *path: str) -> float | None:
        return finite(self.get(*path))

    def mapping(self, *path: str) -> dict[str, Any]:
        return value if isinstance(value := self.get(*path), dict) else {}

    def sequence(self, *path: str) -> list[Any]:
        return value if isinstance(value := self.get(*path), list) else []

    def objects(self, *path: str) -> list[dict[str, Any]]:
        return [item for item in self.sequence(*path) if isinstance(item, dict)]

    @property
    def metrics(self) -> list[str]:
        """The names of the scores that --metric logged in training."""
        return [name for name in self.sequence("results", "metrics") if isinstance(name, str)]

    @property
    def rewards(self) -> list[str]:
        """The names of a GRPO run's rewards. Its loss says nothing about how well it learns."""
        return [name for name in self.sequence("results", "rewards") if isinstance(name, str)]

    @property
    def objective(self) -> Objective:
        return recipes.recorded(self.record | {name: self.mapping(name) for name in ("results", "data")})

    @property
    def method(self) -> Method:
        """An adapter from elsewhere names none."""
        name = str(self.get("config", "method"))
        return METHODS.get(name) or Method(name, name, has_adapter=True, quantizes_base=False, merged_from="")

    @property
    def free_loss(self) -> str | None:
        """orpo or simpo, if the run's loss had no reference."""
        return self.objective.name if self.objective.variant_of else None

    @property
    def saved_step(self) -> int:
        """The step whose weights the run saves: the best one if it picks that, and else the last."""
        best = self.number("results", "best", "step")
        return int(best) if best is not None else max((entry["step"] for entry in self.entries), default=0)

    def until(self, step: int) -> "History":
        """The run as if it had finished at `step`, which describes its checkpoint there."""
        results = {name: value for name, value in self.mapping("results").items() if name not in _OF_THE_END}
        record = self.record | {"status": "finished", "results": results}
        entries = [entry for entry in self.entries if entry["step"] <= step]
        return History(self.folder, f"{self.name}, step {step}", record, entries)

    def series(self, metric: str) -> Points:
        values = ((entry["step"], finite(entry.get(metric))) for entry in self.entries)
        return [(step, value) for step, value in values if value is not None]

    def series_until_saved(self, metric: str) -> Points:
        last = self.saved_step
        return [point for point in self.series(metric) if point[0] <= last]

    def not_finite(self, metric: str) -> list[int]:
        """The steps that logged `metric` as no number."""
        return [entry["step"] for entry in self.entries if metric in entry and finite(entry[metric]) is None]


def finite(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) < 1e100 and not math.isnan(value) else None


def read_all(folders: Sequence[Path]) -> list[History]:
    """Each run is named by as much of its path as tells it from the others."""
    paths = {folder.resolve(): folder for folder in folders}
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    return [_read(folder, str(path.relative_to(shared))) for path, folder in paths.items()]


def _read(folder: Path, name: str) -> History:
    record = records.read_run(folder)
    with refusing(f"Cannot read {folder / records.METRICS}", "Restore it."):
        return History(folder, name, record, records.read_metrics(folder))
