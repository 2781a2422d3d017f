"""What happened to the rows: as a record for run.json, and in words."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fa2_recipes.data import mixing
from fa2_recipes.data.images import tally
from fa2_recipes.data.layouts import labels
from fa2_recipes.data.readers.sources import Source
from fa2_recipes.terminal import console

Summary = dict[str, Any]
_BINS = 8
_SHOWN_SOURCES = 5
_DIVIDED = {"windows": "windows of raw text", "turns": "rows, as the template writes earlier answers otherwise"}
_DIVIDED["sides"] = "rows, a good and a bad one for each pair"
_CHECK_ENCODING = "Check its accents with preview, and give --encoding if they are wrong"
_ABOUT_REASONING = re.compile(r"^(reasoning|thinking|thoughts?)$|(^|_)cot$|chain.of.thought", re.IGNORECASE)


def counts(sources: Sequence[Source], facts: dict[str, Any]) -> Summary:
    """The facts of one reading, with the sources' names filled in."""
    names = ({"name": source.name, "on_hub": source.on_hub} for source in sources)
    named = [name | about for name, about in zip(names, facts["sources"], strict=True)]

    def placed(entry: dict[str, Any]) -> dict[str, Any]:
        return entry | {"first": [place(named[source], line) for source, line in entry["first"]]}

    events = {name: placed(entry) for name, entry in facts["events"].items()}
    cut = events.get("cut", {"count": 0, "first": []})
    return {
        "sources": named,
        "layout": "; ".join(dict.fromkeys(title for about in named for title in about["layouts"])),
        "read": sum(about["rows"] for about in named),
        "kept": facts["kept"],
        "cut": cut["count"],
        "first_cut": cut["first"],
        "divided": {name: events[name] for name in _DIVIDED if name in events},
        "control_tokens": events["typed"] | {"met": dict(facts["typed"])} if "typed" in events else None,
        "variables": dict(facts["variables"]),
        "dropped": {reason: placed(entry) for reason, entry in facts["dropped"].items()},
        "notes": {note: placed(entry) for note, entry in facts["notes"].items()},
    }


def place(source: dict[str, Any], line: int) -> str:
    return f"{source['name']} {source['unit']} {line}"


def lengths(table: pa.Table) -> Summary:
    """Statistics of the longest sequence of each row, after cutting."""
    sizes = table["longest"].to_numpy()
    low, high = int(sizes.min()), int(sizes.max())
    width = (high - low) // _BINS + 1
    bins = np.bincount((sizes - low) // width)
    return {
        "min": low,
        "median": int(np.median(sizes)),
        "mean": round(float(sizes.mean()), 1),
        "p95": int(np.percentile(sizes, 95)),
        "max": high,
        "histogram": [
            {"from": low + at * width, "to": min(low + (at + 1) * width - 1, high), "rows": int(count)}
            for at, count in enumerate(bins)
        ],
    }


def rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def dropped_lines(part: Summary) -> list[str]:
    return [
        f"{rows(entry['count'])} dropped, {reason}: {_first(entry['first'], entry['count'])}"
        + (f" (the first: {entry['cause']})" if "cause" in entry else "")
        + (f" ({labels.POINTER})" if labels.column_among([reason.rpartition(" is ")[0]]) else "")
        for reason, entry in part["dropped"].items()
    ]


def warnings(part: Summary, max_length: int) -> list[str]:
    """Everything about one reading that the user may not have meant."""
    lines = []
    for source in part["sources"]:
        if not (source["rows"] or source.get("of_other_splits")):
            lines.append(f"{source['name']} has no rows")
        if encoding := source["guessed_encoding"]:
            lines.append(f"{source['name']} is not UTF-8 and was read as {encoding}. {_CHECK_ENCODING}")
    for name in dict.fromkeys(name for source in part["sources"] for name in source["unused_columns"]):
        if _ABOUT_REASONING.search(name):
            lines.append(f"The column {name!r} is not used. To train it as reasoning, give --columns reasoning=COLUMN")
    lines += dropped_lines(part)
    if typed := part["control_tokens"]:
        total, met = sum(typed["met"].values()), sorted(typed["met"], key=typed["met"].get, reverse=True)
        stay = f"{total:,} typed control tokens stay" if total > 1 else "1 typed control token stays"
        which = f"{' '.join(met[:5])}{' ...' * (len(met) > 5)}; --special_tokens makes one a real token"
        lines.append(f"In {rows(typed['count'])}, {stay} text ({which}): {_first(typed['first'], typed['count'])}")
    if unmet := part["unmet_tokens"]:
        lines.append(f"No row holds {' '.join(unmet)}, which --special_tokens names. Check the spelling")
    if part["cut"]:
        where = _first(part["first_cut"], part["cut"])
        lines.append(f"{rows(part['cut'])} cut to {max_length:,} tokens, losing the end of an answer: {where}")
    lines += [f"In {rows(e['count'])}, {note}: {_first(e['first'], e['count'])}" for note, e in part["notes"].items()]
    return lines


def announce(record: Summary, limit: str, *, is_evaluation_off: bool) -> None:
    """Prints what was read, and the warnings. `limit` is the limit on a row's length, in words."""
    if record["sample"]:
        console.say("data", "no --data is given, so this uses the bundled sample of model-written rows")
    for line in _source_lines(record):
        console.say("data", line)
    for line in _source_lines(record["eval_data"]) if record["eval_data"] else ():
        console.say("eval data", line)
    if record["images"]:
        console.say("images", tally.line(record["images"]))
    for part in record["mix"] or ():
        console.say("mix", mixing.line(part))
    console.say("template", record["template"])
    if record["eval"]:
        held = f"{record['eval']:,} to evaluate on"
    elif record["overlap"]:
        held = "none to evaluate on"
    else:
        asked = "prompts and images" if record["images"] else "prompts"
        held = "evaluation is off" if is_evaluation_off else f"too few different {asked} to hold any out"
    console.say("rows", f"{record['kept']:,} of {record['read']:,} kept; {record['train']:,} to train on, {held}")
    sizes = record["lengths"]
    console.say("lengths", f"median {sizes['median']:,} tokens, longest {sizes['max']:,}, {limit}")
    for warning in record["warnings"]:
        console.warn(warning)


def _source_lines(part: Summary) -> list[str]:
    lines = []
    for source in part["sources"][:_SHOWN_SOURCES]:
        if source["rows"]:
            names = [*source["unused_columns"], *(f"{key} (in messages)" for key in source["unused_keys"])]
            unused = f"; not used: {', '.join(names)}" if names else ""
            layouts = " and ".join(source["layouts"])
            lines.append(f"{source['name']}: {rows(source['rows'])} of {source['format']}, read as {layouts}{unused}")
    if others := sum(source.get("of_other_splits", 0) for source in part["sources"]):
        lines.append(f"passed over: {rows(others)} of other splits, as the column `split` says")
    if rest := part["sources"][_SHOWN_SOURCES:]:
        lines.append(f"and {len(rest):,} more with {rows(sum(source['rows'] for source in rest))}: {part['layout']}")
    for name, entry in part["divided"].items():
        lines.append(f"{rows(entry['count'])} divided into {entry['made']:,} {_DIVIDED[name]}")
    return lines


def _first(places: list[str], count: int) -> str:
    """As in "a.csv line 4, 9; b.csv line 2, ..."."""
    by_source: dict[str, list[str]] = {}
    for one in places:
        source, _, line = one.rpartition(" ")
        by_source.setdefault(source, []).append(line)
    listed = "; ".join(f"{source} {', '.join(lines)}" for source, lines in by_source.items())
    return listed + ", ..." * (count > len(places))
