"""Show what works on this machine by running it, and the fix for what does not. Or explain an error.

python -m fa2_recipes.doctor
python -m fa2_recipes.doctor --explain "Attempting to unscale FP16 gradients."
"""

import sys
from dataclasses import dataclass
from itertools import chain

from rich.text import Text

from fa2_recipes import cli
from fa2_recipes.diagnosis import checks, known
from fa2_recipes.errors import GuardError, require
from fa2_recipes.terminal import console

_STYLES = {"ok": "green", "absent": "dim", "FAILED": "bold red"}


@dataclass(kw_only=True)
class Config:
    explain: str | None = None
    """The text of an error or a warning to explain, in place of the checks. - reads a log from standard input."""


def main(config: Config) -> None:
    if config.explain is None:
        _check()
    else:
        _explain(sys.stdin.buffer.read().decode(errors="replace") if config.explain == "-" else config.explain)


def _check() -> None:
    failed = []
    for check in chain([checks.versions()], checks.probe_all()):
        _line(check.name, (f"{check.status:<8}", _STYLES[check.status]), console.plain(check.found))
        if check.fix:
            _line("", (f"{'Fix:':<8}", "bold"), console.plain(check.fix))
        failed += [check.name] * (check.status == "FAILED")
    if needed := [name for name in failed if name in checks.NEEDED]:
        raise GuardError(f"The recipes cannot train here, because these failed: {', '.join(needed)}.", "See above.")
    _line("result", "The recipes can train here" + (f", but mend: {', '.join(failed)}." if failed else "."))


def _explain(text: str) -> None:
    found = known.explain(text)
    fix = "Give the message as it was printed. Without --explain, doctor checks the installation."
    require(bool(found), "That text holds none of the errors and warnings that doctor knows.", fix)
    for one in found:
        console.terminal(stderr=False).print()
        _line("harmless" if one.harmless else "needs a fix", (one.title, "bold green" if one.harmless else "bold red"))
        _line("cause", one.cause)
        _line("fix", one.fix)


def _line(topic: str, *parts: str | tuple[str, str]) -> None:
    console.terminal(stderr=False).print(Text.assemble((f"{topic:<14}", "bold cyan"), *parts), soft_wrap=True)


if __name__ == "__main__":
    cli.run(main, Config)
