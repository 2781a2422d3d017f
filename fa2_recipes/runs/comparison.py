"""Compares a command with the run that a folder holds, to tell whether the command may go on with that run."""

import dataclasses
import json
import math
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fa2_recipes.config import TrainConfig, trl_fields
from fa2_recipes.config.fields import convert, key_values
from fa2_recipes.config.recipes import OBJECTIVES, recorded
from fa2_recipes.runs.settings import ONLY_LOGGING
from fa2_recipes.stored import identity, migration

Record = dict[str, Any]

# These flags change no weight.
_MAY_CHANGE = {"output_dir", "overwrite", "max_memory", "report_to", "save_steps", "allow_changed_base"}
_MAY_CHANGE |= {"push_to_hub", "hub_model_id", "hub_private_repo", "reward_timeout", "tool_timeout"}
# What these name is compared itself: the rows' tokens, the adapter's weights and the base's files.
_ROWS = ("data", "eval_data", "encoding", "chat_template", "good_if", "columns", "image_root")
_MAY_CHANGE |= {*_ROWS, "adapter", "model", "revision"}
_TEACHER = {"teacher", "teacher_revision", "teacher_load_in_4bit"}
_LENGTH = {"max_steps", "num_train_epochs"}


def planned_steps(record: Record) -> int:
    flags = record["config"]
    objective = OBJECTIVES[record["data"].get("task", "sft")].under(SimpleNamespace(**flags))
    per_epoch = -(-record["data"]["train"] // max(objective.rows_per_step(flags["batch_size"]), 1))
    iterations = key_values("trainer_args", flags["trainer_args"]).get("num_iterations", 1)
    per_epoch *= convert("num_iterations", iterations, int)
    return flags["max_steps"] if flags["max_steps"] > 0 else math.ceil(flags["num_train_epochs"] * per_epoch)


def changes(earlier: Record, record: Record, config: TrainConfig) -> list[str]:
    """A clause for each difference that would change the weights, apart from `base_change` and `obstacle`.

    More steps are no difference.
    """
    free = _MAY_CHANGE | (_LENGTH if planned_steps(record) >= planned_steps(earlier) else set())
    free |= set() if config.metric else {"max_new_tokens"}
    # The teacher is compared itself, unless these are a copied recipe's own flags.
    free |= _TEACHER if "teacher" in record else set()
    # A word of --trainer_args that has since become a flag sets that flag, and is compared as a word.
    free |= key_values("trainer_args", earlier["config"]["trainer_args"]).keys() - earlier["config"].keys()
    before = _decisive(earlier["task"], _defaults(config) | earlier["config"], free)
    now = _decisive(record["task"], record["config"], free)
    found = [f"{key} was {before.get(key)} and is now {now[key]}" for key in now if before.get(key) != now[key]]
    found += [] if obstacle(earlier, record) else _changes_of_rows(earlier, record)
    if earlier.get("adapter_checksum") != record["adapter_checksum"]:
        found.append("the weights of --adapter differ")
    was, is_now = (one.get("teacher") or {} for one in (earlier, record))
    if was.get("checksum") != is_now.get("checksum"):
        found.append(f"the teacher's weights are not those that it began with, from {was.get('place')}")
    elif was.get("in_4_bits") != is_now.get("in_4_bits"):
        found.append(f"--teacher_load_in_4bit was {was.get('in_4_bits')} and is now {is_now.get('in_4_bits')}")
    return found


def _references(summary: Record) -> str:
    """The --columns word that names the column of the references."""
    named = re.findall(r"[( ]answer(?:=([^,)]+))?[,)]", summary.get("layout", ""))
    return "--columns answer=" + " or ".join(sorted({name or "answer" for name in named}) or ["none"])


def has_same_length(earlier: Record, record: Record) -> bool:
    return all(earlier["config"][flag] == record["config"][flag] for flag in _LENGTH)


def names_same_rows(earlier: Record, record: Record) -> bool:
    now = json.loads(json.dumps(record["config"], default=str))
    return all((earlier["config"].get(flag) or None) == (now[flag] or None) for flag in _ROWS)


def obstacle(earlier: Record, record: Record) -> str:
    """A clause on why this release cannot go on with a run that an earlier one began, or "" if it can."""
    return migration.obstacle(earlier, record, _changes_of_rows(earlier, record))


def base_change(earlier: Record, record: Record) -> str:
    """A clause on how the base differs, or "" if it is the same model, in whatever place."""
    before, now = earlier["base_model"], record["base_model"]
    if identity.matches(earlier, now) if Path(now).is_dir() else earlier["base_identity"] == record["base_identity"]:
        return ""
    if before != now:
        return f"--model was {before} and is now {now}, whose files are not known to be the same"
    if Path(now).is_dir():
        return f"the base's files were other than those now in {now}, whose checksum has changed"
    return f"the base's files were those of commit {earlier['base_identity']} and are now {record['base_identity']}"


def _changes_of_rows(earlier: Record, record: Record) -> list[str]:
    was, reads, objective = earlier["data"], record["data"], recorded(earlier)
    found = ["the data's rows or tokens differ"] * (was.get("fingerprint") != reads["fingerprint"])
    if was.get("margins") != reads.get("margins") and (
        record["task"] not in OBJECTIVES or not objective.head.writes_text
    ):
        found.append("the pairs' margins differ (--columns margin=none leaves them out)")
    # A prompt's reference is not among its tokens.
    if reads.get("task") == "grpo" and _references(was) != _references(reads):
        found.append(f"the references were read with {_references(was)}, and are now read with {_references(reads)}")
    return found


def _defaults(config: TrainConfig) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(config)
        if field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
    }


def _decisive(task: str, flags: dict[str, Any], free: set[str]) -> dict[str, Any]:
    flags = json.loads(json.dumps(flags, default=str))
    extra = key_values("trainer_args", flags["trainer_args"])
    extra = {key: value for key, value in extra.items() if not trl_fields.is_unused(key)}
    flags["trainer_args"] = {key: value for key, value in extra.items() if key not in ONLY_LOGGING}
    return {"the recipe": task} | {f"--{key}": value for key, value in flags.items() if key not in free}
