"""The report and the model card of a run folder. Needs no torch."""

from pathlib import Path

from fa2_recipes import records
from fa2_recipes.reporting import card, history, page

__all__: list[str] = []


def write_report(folder: Path) -> None:
    """Writes report.html from run.json and metrics.jsonl, however the run ended."""
    records.write_whole(folder / page.NAME, page.render(history.read_all([folder])))


def write_model_card(folder: Path) -> None:
    """Writes README.md from run.json and metrics.jsonl, however the run ended."""
    records.write_whole(folder / card.NAME, card.render(history.read_all([folder])[0]))
