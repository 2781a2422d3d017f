"""Brings the record of a stored run up to today's format as it is read. No other module knows an earlier format.

A run stays the model that it was, whatever the defaults have become. So each step writes into the record what its
format did without recording it. `format_version` keeps saying how the folder is stored, until the run is resumed.
"""

import re
from collections.abc import Callable
from typing import Any

from fa2_recipes.config.recipes import OBJECTIVES, REWARD

Record = dict[str, Any]

FORMAT_VERSION = 3
_REWARDS_OF_FORMAT_2 = {"exact_match", "contains", "number", "json", "tool_call"}


def upgraded(record: Record, read_metrics: Callable[[], list[Record]] = list) -> Record:
    """`record` with all that today's format holds. A record that has been upgraded before stays as it is."""
    if record["format_version"] == 1:
        # It left experts dense and quantized linear routers. PEFT chose the targets, and the model's config the weight
        # of the balancing loss.
        record = {"old_experts": True, "takes_library_defaults": True} | record
    if record["format_version"] <= 2:
        began_so = bool(record.get("began_in_format_1"))
        record = {"old_experts": False, "takes_library_defaults": began_so, "end_token_ids": []} | record
        # It let PEFT round DoRA's first magnitudes. A resume must too, as the untrained adapter is its reference model.
        record = {"rounds_dora_norms": True} | record
        if "kept_flags" not in record:
            record = _with_earlier_defaults(record)
        if "objective" not in record and record["task"] not in OBJECTIVES:
            record = _with_objective(record, read_metrics)
    if "reward" in record["config"] and "exploration" not in record["config"]:
        record = _with_earlier_grpo(record)
    return record


def obstacle(earlier: Record, now: Record, changes: list[str]) -> str:
    """A clause on why this release cannot go on with the run that an earlier one stored, or "" if it can.

    Args:
        earlier: The stored record.
        now: The record of the command that would go on.
        changes: A clause for each way in which their rows differ.
    """
    if earlier["format_version"] == FORMAT_VERSION:
        return ""
    # Those formats hold no hash of the data's files. Equal counts of rows are all that speaks for equal files.
    if changes and _rows_read(earlier["data"]) == _rows_read(now["data"]):
        dropped = now["data"]["dropped"].keys() - earlier["data"].get("dropped", {}).keys()
        found = [*changes, *(f"rows are now left out ({reason})" for reason in sorted(dropped))]
        found += ["training rows are now left out of the evaluation"] * bool(now["data"]["overlap"])
        return f"{'; '.join(found)}. Unless you have changed the data, that is because this release reads it otherwise"
    rewards = {*earlier["config"].get("reward", ()), *earlier["results"].get("rewards", ())}
    if not changes and not rewards <= _REWARDS_OF_FORMAT_2:
        return "this release gives reward functions of your own what TRL gives them, which can change their scores"
    return ""


def ignored_columns(record: Record) -> tuple[str, ...]:
    """The columns that a run of an earlier release did not use. This one may give them a role, or ask about them."""
    if record["format_version"] == FORMAT_VERSION:
        return ()
    parts = record["data"], record["data"].get("eval_data") or {}
    unused = {name for part in parts for one in part.get("sources", ()) for name in one.get("unused_columns", ())}
    unused.add("split")
    # Rows of another layout in the same file may have used it.
    layouts = " ".join(part.get("layout", "") for part in parts)
    return tuple(sorted(name for name in unused if not re.search(rf"(\(|, |=){re.escape(name)}[,)]", layouts)))


def _with_earlier_defaults(record: Record) -> Record:
    """Sets the flags whose defaults have changed, and lists them in `kept_flags` for the command that goes on."""
    flags, data, kept = dict(record["config"]), record["data"], {}
    if flags.get("max_length") is None and _has_met_its_limit(data):
        # Rows were cut at 4,096 tokens, or at the model's limit.
        kept["max_length"] = data["max_length"]
    if flags.get("max_new_tokens") == 256:
        flags["max_new_tokens"] = None
        kept |= {"max_new_tokens": 256} if flags.get("metric") else {}
    if flags.get("adapter") and flags.get("method") == "qlora":
        # Whatever the adapter's own method was.
        kept["method"] = "qlora"
    return record | {"config": flags | kept, "kept_flags": kept}


def _with_earlier_grpo(record: Record) -> Record:
    """GRPO had no --exploration, and an adapter's default learning rate was 1e-5."""
    kept: Record = {"exploration": 0.0}
    if record["config"].get("learning_rate") is None and record["results"].get("learning_rate") == 1e-5:
        kept["learning_rate"] = 1e-5
    return record | {"config": record["config"] | kept, "kept_flags": record.get("kept_flags", {}) | kept}


def _with_objective(record: Record, read_metrics: Callable[[], list[Record]]) -> Record:
    """Names the objective of a copied recipe that had a task name of its own."""
    name = record["results"].get("objective")
    if str(name) not in OBJECTIVES:
        # Pairs train either a policy or a score head, and only the second is measured by plain accuracy.
        has_head = any("margin" in entry and "accuracy" in entry for entry in read_metrics())
        name = REWARD.name if has_head else record["data"].get("task")
    if (objective := OBJECTIVES.get(str(name))) is None:
        return record
    described = objective.record() | ({} if objective.variant_of else {"title": record["task"]})
    return record | {"objective": described, "results": record["results"] | {"objective": name}}


def _has_met_its_limit(data: Record) -> bool:
    """Whether the limit on a row's length may have had an effect. KTO joins a prompt to another row's answer."""
    try:
        parts = (data, data.get("eval_data") or {})
        is_cut = any(part.get(key) for part in parts for key in ("cut", "dropped", "divided"))
        return 2 * data["lengths"]["max"] > data["max_length"] or is_cut
    except (KeyError, TypeError, AttributeError):
        # A damaged record still gets its report.
        return False


def _rows_read(data: Record) -> tuple[object, object]:
    return data.get("read"), (data.get("eval_data") or {}).get("read")
