"""Write the HTML report of a run, finished or not, or lay several runs over each other.

python -m fa2_recipes.report --run runs/first runs/second
"""

from dataclasses import dataclass
from pathlib import Path

from fa2_recipes import cli
from fa2_recipes.config import fields
from fa2_recipes.errors import refusing, require
from fa2_recipes.terminal import console


@dataclass(kw_only=True)
class Config:
    run: tuple[str, ...]
    """The folders of one or more runs."""
    output: str | None = None
    """The page to write. Default: report.html in the run's folder, or comparison.html here for several runs."""

    def __post_init__(self) -> None:
        fields.check(self)
        require(bool(self.run), "--run names no folder.", "Name the --output_dir of a training run.")


def main(config: Config) -> None:
    from fa2_recipes.reporting import findings, history, page, scores
    from fa2_recipes.stored import records

    runs = history.read_all([Path(name).expanduser() for name in config.run])
    own = runs[0].folder / page.NAME
    output = Path(config.output or (own if len(runs) == 1 else "comparison.html")).expanduser()
    with refusing(f"Cannot write {output}", "Give another --output."):
        is_free = output == own or not output.exists() or page.is_report(output)
        require(is_free, f"{output} exists, and is not a report.", "Give another --output.")
        output.parent.mkdir(parents=True, exist_ok=True)
        shown = (run.folder / name for run in runs for name in (records.RUN, scores.SCORES))
        records.write_whole(output, page.render(runs), records.shared_mode(*shown))
    for run in runs:
        for finding in findings.of(run):
            console.warn(f"{run.name}: {finding.title}. {finding.text}")
    console.say("report", str(output), "bold green")


if __name__ == "__main__":
    cli.run(main, Config)
