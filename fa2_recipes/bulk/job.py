"""Answers all rows, a bounded share of them at a time, and writes each as soon as those before it are written."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from fa2_recipes.bulk import best_rows, going_on, journal, result_rows
from fa2_recipes.bulk.answerers import Picking, Writing
from fa2_recipes.bulk.asking import InputRow, InputRows, Survey
from fa2_recipes.bulk.generate_flags import GenerateFlags
from fa2_recipes.bulk.journal import Journal
from fa2_recipes.bulk.parquet_output import ParquetOutput
from fa2_recipes.bulk.text_output import TextOutput
from fa2_recipes.errors import Stopped, refusing, require
from fa2_recipes.evaluation.metrics.metric import Metric
from fa2_recipes.system import hardware
from fa2_recipes.terminal import console, meter
from fa2_recipes.trained.saved import SavedModel

# A GPU runs part empty while the last answers of a share end, so there a share is many times its batch.
_ANSWERS = {"cuda": 8192, "cpu": 512}
_BYTES = 256 * 2**20
_BYTES_PER_TOKEN = 64
_TOKENIZED_AT_ONCE = 64
# A reward may take long for a call, however few answers it gets. So it waits this many times as long for the next.
_PAUSE = 10


def answer_all(flags: GenerateFlags, run: SavedModel, rewards: Sequence[Metric]) -> None:
    named = Path(flags.output).expanduser()
    output, rows = named.resolve(), InputRows(flags, run)
    require(output.suffix == named.suffix, f"--output {named} is a link to {output}.", "Name that file itself.")
    going_on.check_output(flags, output, rows)
    survey = rows.survey(output.parent)
    answerer = (Picking if flags.choices else Writing)(flags, run, rows)
    results = best_rows.KEEPS[flags.keep](flags, rewards, rows, survey)
    settings, mode = going_on.settings(flags, run, rows, rewards), survey.mode
    with refusing(f"Cannot write {flags.output}", "Name another --output."):
        output.parent.mkdir(parents=True, exist_ok=True)
        journal.create(output, mode)
    with journal.opened(output) as progress:
        going_on.begin(flags, output, progress, settings, rows, survey)
        file: TextOutput | ParquetOutput = (
            ParquetOutput(output, results.header, mode, survey.schemas, results.inputs)
            if output.suffix.lower() == ".parquet"
            else TextOutput(output, results.header, mode)
        )
        queue = _Queue(progress, results, file)
        try:
            with meter.showing("answering", survey.rows, "rows") as show:
                for share in _shares(rows, progress, flags.num_generations * max(len(flags.choices), 1)):
                    queue.answer(share, answerer, lambda done: show(survey.rows - done))
        except KeyboardInterrupt as interrupt:
            raise Stopped(f"stopped with {len(progress):,} rows answered. The same command goes on", 130) from interrupt
        cause = "--data has changed while it was read."
        require(
            rows.digest == survey.digest, cause, "Run the same command again: it keeps the answers that still hold."
        )
        for note, count in rows.notes.items():
            console.warn(f"In {count:,} of the rows, {note}")
        _sum_up(flags, survey, queue)
        file.close()
        going_on.end(output, progress, survey)
    console.say("output", f"{flags.output}: {queue.counts['lines']:,} rows")


def _shares(rows: InputRows, progress: Journal, per_row: int) -> Iterator[list[InputRow]]:
    """The rows in order. Each has its result from an earlier command, its question, or its error."""
    share, size, most = list[InputRow](), 0, _ANSWERS[hardware.device().type]
    stream = iter(rows)
    while some := list(islice(stream, max(min(_TOKENIZED_AT_ONCE, most // per_row), 1))):
        for row in some:
            progress.restore(row)
        rows.ask([row for row in some if not row.result])
        share += some
        tokens = sum(len(row.question.prompt_ids) for row in some if row.question)
        size += sum(len(row.spelled) for row in some) + tokens * per_row * _BYTES_PER_TOKEN
        if len(share) * per_row >= most or size >= _BYTES:
            yield share
            share, size = [], 0
    yield share


class _Queue:
    """Saves each row when it has its answers. Scores and writes the rows in the input's order."""

    def __init__(self, progress: Journal, results: result_rows.AllAnswers, file: TextOutput | ParquetOutput) -> None:
        self._progress, self._results, self._file = progress, results, file
        self._waiting = deque[InputRow]()
        self._written, self._next_write = 0, 0.0
        self.counts, self.first_error, self.first_unread = Counter[str](), "", ""

    def answer(self, share: list[InputRow], answerer: Writing, show: Callable[[float], None]) -> None:
        """`show` gets how many rows are done."""
        self._waiting += share
        end = self._written + len(share)

        def follow(answered: list[InputRow], left: float) -> None:
            self._save(answered)
            if time.monotonic() >= self._next_write:
                self._write()
            show(end - left)

        self._write()
        if asked := [row for row in self._waiting if not (row.answers or row.error)]:
            answerer.answer(asked, follow)
        self._write()
        show(end)
        share.clear()

    def _save(self, rows: list[InputRow]) -> None:
        for row in rows:
            self._progress.save(row)
        self._progress.commit()

    def _write(self) -> None:
        began, ready = time.monotonic(), []
        while self._waiting and (self._waiting[0].answers or self._waiting[0].error):
            ready.append(self._waiting.popleft())
        if unscored := [row for row in ready if not (row.result or row.error)]:
            self._results.finish(unscored)
            self._save(unscored)
        self._file.write([line for row in ready for line in self._results.lines(row, self.counts)])
        self._written += len(ready)
        self.first_error = self.first_error or next((row.error for row in ready if row.error), "")
        unread = (error for row in ready if row.result for error in row.result["errors"])
        self.first_unread = self.first_unread or next(unread, "")
        self._next_write = time.monotonic() + _PAUSE * (time.monotonic() - began)


def _sum_up(flags: GenerateFlags, survey: Survey, queue: _Queue) -> None:
    """Says what became of all rows, also those of earlier commands. Raises if there is nothing to write."""
    counts, answers = queue.counts, queue.counts["answers"]
    require(bool(answers), f"No row can be answered. {queue.first_error}.", "Mend the rows, or take another model.")
    console.say("answers", f"{answers:,}, of {counts['tokens'] / answers:.1f} tokens on average")
    if cut := counts["cut off"]:
        console.warn(f"{cut:,} of {answers:,} answers are cut off, by --max_new_tokens or the model's last position")
    if calls := counts[result_rows.CALLS]:
        fate = "Their finish_reason is tool_calls" if flags.keep == "all" else "Those rows teach the call and no more"
        console.warn(f"{calls:,} of the {counts['lines']:,} written answers call a tool, and no tool was run. {fate}")
    if failed := counts[result_rows.UNANSWERED]:
        console.warn(f"{failed:,} of {survey.rows:,} rows cannot be answered. The first is {queue.first_error}")
    if unread := counts[result_rows.UNREAD]:
        console.warn(f"{unread:,} of {answers:,} answers cannot be scored. The first: {queue.first_unread}")
    if flags.reward:
        mean = f"{counts['reward'] / counts['scored']:.4g} on average" if counts["scored"] else "none"
        unscored = answers - counts["scored"]
        console.say("reward", mean + f"; no reward scored {unscored:,} of the answers" * bool(unscored))
    if flags.keep != "all":
        fates = (result_rows.NO_GOOD, result_rows.NO_DIFFERENCE, result_rows.UNANSWERED)
        left_out = "".join(f"; {counts[fate]:,} {fate}" for fate in fates if counts[fate])
        rule = "has each reward above 0" if flags.min_reward is None else "reaches --min_reward"
        fix = f"A good answer ends by itself and {rule}. The answers are saved, so another --min_reward, --reward or"
        require(bool(counts["lines"]), f"No prompt is kept{left_out}.", f"{fix} --keep only scores them again.")
        console.say("kept", f"{counts['lines']:,} of {survey.rows:,} prompts{left_out}")
