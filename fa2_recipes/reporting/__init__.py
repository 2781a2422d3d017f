"""The report and the model card of a run folder. Needs no torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fa2_recipes.reporting import history, page, scores
from fa2_recipes.stored import records
from fa2_recipes.terminal import console


def write_report(folder: Path) -> None:
    """Writes report.html from run.json and metrics.jsonl, however the run ended."""
    records.write_whole(folder / page.NAME, page.render(history.read_all([folder])))


def add_scores(
    folder: Path, result: dict[str, Any], record: dict[str, Any], mode: int = 0o666, questions: Sequence[Any] = ()
) -> None:
    """Keeps what `eval --metric` measured in the run's folder, and shows it in the report.

    `record` is the run as `eval` opened it. If it has been trained again since, the scores are not its own.
    `mode` is the widest that a file with the text of the rows may have. The `questions` of the rows give the images.
    """
    (run,) = history.read_all([folder])
    if run.record != record:
        return
    result = scores.with_thumbnails(result | {"step": run.saved_step}, questions)
    new, old = scores.Comparison.model_validate(result), scores.comparison(run)
    if new.data.trained and old and not old.data.trained:
        console.say("report", "keeps its scores, since these are only of training rows")
        return
    try:
        # The old scores are replaced last, when both files are on the disk.
        with records.replacing(folder / scores.SCORES, mode) as partial:
            partial.write_text(json.dumps(result))
            records.flush(partial)
            records.write_whole(folder / page.NAME, page.render([run], new), mode)
    except OSError as error:
        console.warn(f"The scores are not added to the report, as {folder} cannot be written: {error.strerror}")
    else:
        console.say("report", str(folder / page.NAME))
