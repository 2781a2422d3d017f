"""Decides whether a command starts, goes on with an earlier one's answers, or has nothing left to do."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from fa2_recipes.bulk import journal
from fa2_recipes.bulk.asking import InputRows, Survey
from fa2_recipes.bulk.generate_flags import GenerateFlags
from fa2_recipes.bulk.journal import Journal
from fa2_recipes.errors import InputError, Stopped, require
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.stored import records
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel

_ANSWERING = (
    *("precision", "columns", "system_prompt", "chat_template_kwargs", "choices", "num_generations"),
    *("top_p", "top_k", "min_p", "repetition_penalty", "seed", "max_pixels"),
)
_SCORING = ("reward_weights", "keep", "min_reward", "good_if")
_EXISTS = "Name another --output, or add --overwrite to replace it."


def check_output(flags: GenerateFlags, output: Path, rows: InputRows) -> None:
    """Refuses an output that is an input, or somebody's file. Our own output in a folder of inputs is not read."""
    is_ours = journal.path_of(output).exists()
    if not output.exists():
        return
    require(output.is_file(), f"--output {flags.output} is not a file.", "Name another.")
    others = [one for one in rows.sources if not (isinstance(one.content, Path) and one.content.samefile(output))]
    is_named = any(one.name in flags.data for one in rows.sources if one not in others)
    is_input = len(others) < len(rows.sources) and (is_named or not (is_ours and others))
    require(not is_input, f"--output {flags.output} is also read by --data.", "Name another --output.")
    require(is_ours or flags.overwrite, f"{flags.output} exists.", _EXISTS)
    rows.sources = others


def settings(flags: GenerateFlags, run: SavedModel, rows: InputRows, rewards: Sequence[Metric]) -> dict[str, Any]:
    """What decides the answers, and what decides their scores, as the journal will give it back."""
    answering = {f"--{name}": getattr(flags, name) for name in _ANSWERING} | {
        "--temperature": flags.sampling["temperature"],
        "--max_new_tokens": flags.new_tokens(run),
        "--load_in_4bit": run.method.quantizes_base,
        "the model": run.checksum(),
        "the chat template": xxhash.xxh3_64_hexdigest(ascii(rows.tokenizer.chat_template).encode()),
    }
    scoring = [getattr(flags, name) for name in _SCORING] + [(one.name, one.checksums()) for one in rewards]
    return json.loads(json.dumps({"answering": answering, "scoring": scoring}))


def begin(
    flags: GenerateFlags, output: Path, progress: Journal, now: dict[str, Any], rows: InputRows, survey: Survey
) -> None:
    """Leaves in `progress` only what this command would have written itself."""
    before, finished = {name: progress.note(name) for name in now}, progress.note("finished")
    if flags.overwrite:
        output.unlink(missing_ok=True)
    elif output.exists() and (finished or not before["answering"]):
        if before == now and finished == _mark(output, survey):
            raise Stopped(f"{flags.output} has all its answers already. --overwrite writes them again", 0)
        raise InputError(f"{flags.output} exists, and is not what this command writes.", _EXISTS)
    elif count := len(progress):
        _require_same_flags(flags, before["answering"], now["answering"], count)
        _require_same_rows(flags, progress, rows, count)
        console.say("resume", f"{count:,} of {survey.rows:,} rows are answered already")
        if before["scoring"] != now["scoring"]:
            console.say("resume", "the rewards or --keep have changed, so those answers are scored again")
            progress.drop_results()
        progress.set_notes(**now)
        progress.commit()
        return
    progress.empty(**now, finished=None)


def end(output: Path, progress: Journal, survey: Survey) -> None:
    """Keeps only what tells the same command that its work is done."""
    progress.empty(finished=_mark(output, survey))


def _mark(output: Path, survey: Survey) -> list[str]:
    return [survey.digest, survey.image_stamps, records.checksum(output)]


def _require_same_flags(flags: GenerateFlags, before: dict[str, Any], now: dict[str, Any], count: int) -> None:
    changes = [
        f"{name} was {_shown(before.get(name))}" if name.startswith("--") else f"{name} was another"
        for name in now
        if before.get(name) != now[name]
    ]
    cause = f"{count:,} rows of {flags.output} are answered already, and for those {', and '.join(changes)}."
    require(not changes, cause, "Give the earlier command to go on. Or name another --output, or add --overwrite.")


def _require_same_rows(flags: GenerateFlags, progress: Journal, rows: InputRows, count: int) -> None:
    """Rows that have no answer yet may be mended, and more may follow."""
    fix = "Put the earlier rows back to go on. Or name another --output, or add --overwrite."
    for row in rows:
        if before := progress.identity(row.number):
            if before[1]:
                rows.read(row)
            is_same = before == (row.digest, row.image_hashes)
            require(is_same, f"{row.where} has changed since it was answered for {flags.output}.", fix)
            if not (count := count - 1):
                return
    raise InputError(f"--data has lost {count:,} rows that were answered for {flags.output}.", fix)


def _shown(value: Any) -> str:
    return "left out" if value in (None, []) else " ".join(map(str, value)) if isinstance(value, list) else str(value)
