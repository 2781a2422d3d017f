"""The descriptions of the objectives that come with the package, with the checks of their flags.

A check passes over the flags that a copied recipe has dropped. `Run.settings` repeats it with TRL's values for those.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from fa2_recipes.config import trl_fields
from fa2_recipes.config.fields import as_items, key_values
from fa2_recipes.config.objective import HEADS, SCORE, Objective
from fa2_recipes.errors import require

SIMPO_FLAGS = {"simpo_gamma": 0.5, "cpo_alpha": 0.0}
"""With their defaults."""


def free_loss(settings: Any) -> str | None:
    """orpo or simpo, if a recipe's flags or TRL's config name one of these losses without a reference."""
    return next((loss for loss in _losses(settings) if loss in (ORPO.name, SIMPO.name)), None)


def _losses(settings: Any) -> list[str]:
    return as_items("loss_type", getattr(settings, "loss_type", None) or ())


def _check_ranges(config: Any, *names: str) -> None:
    for name in names:
        trl_fields.check_numbers(name, getattr(config, name, None), f"--{name}")


def _check_dpo(config: Any) -> None:
    _check_ranges(config, "beta", "label_smoothing", *SIMPO_FLAGS)
    losses, share, loss = _losses(config), getattr(config, "label_smoothing", None), free_loss(config)
    require(
        getattr(config, "loss_type", None) not in ((), []), "--loss_type is empty.", "Name a loss, or leave it out."
    )
    if share is not None:
        cause = f"--label_smoothing is {share}."
        require(share < 0.5 or not {"robust", "udpo"} & {*losses}, cause, "Give less than 0.5.")
        require(share > 0 or "exo_pair" not in losses, cause, "exo_pair needs more than 0, such as 0.001.")
    for name in filter(vars(config).__contains__, SIMPO_FLAGS):
        is_read = loss == "simpo" or getattr(config, name) == getattr(type(config), name, getattr(config, name))
        require(is_read, f"--{name} belongs to SimPO.", "Give --loss_type simpo, or leave it out.")
    if loss:
        cause = f"--loss_type {loss} has no reference, and cannot be added to another loss."
        fix = "For an SFT term, give --cpo_alpha." if loss == "simpo" else "It has an SFT term already."
        require(len(losses) == 1, cause, f"Name it alone. {fix}")
        unread = trl_fields.DPO_ONLY & key_values("trainer_args", config.trainer_args).keys()
        unread |= {"label_smoothing"} if loss == "orpo" and share else set()
        names = ", ".join(f"--{name}" for name in sorted(unread))
        require(not unread, f"--loss_type {loss} does not use {names}.", "Leave that out, or take another loss.")


def _check_kto(config: Any) -> None:
    _check_ranges(config, *KTO.flags)
    cause = "--batch_size is 1, and KTO estimates the KL divergence from the other rows of a step."
    fix = "Give 4 or more, which needs no more memory, or take --loss_type apo_zero_unpaired."
    require(config.batch_size > 1 or "kto" not in _losses(config), cause, fix)


def _check_sampling(config: Any) -> None:
    flags = vars(config)
    for name in ("max_completion_length", "temperature"):
        require(0 < (flags.get(name, 1) or 0) < math.inf, f"--{name} is {flags.get(name)}.", "Give a number above 0.")
    cause = "--max_new_tokens limits the answers that --metric scores, and no metric is named."
    fix = "Leave it out. For the answers that train, give --max_completion_length."
    require(bool(config.metric) or not config.max_new_tokens, cause, fix)


def _check_grpo(config: Any) -> None:
    flags, batch = vars(config), config.batch_size
    if (size := flags.get("num_generations")) is not None:
        cause = f"--num_generations is {size}, and GRPO learns by comparing the answers to one prompt."
        require(size >= 2, cause, "Give 2 or more, such as 8.")
        cause = f"--batch_size is {batch}, and a step holds whole groups of --num_generations {size} answers."
        fix = f"Give a multiple, such as --batch_size {-(-batch // size) * size}."
        require(batch % size == 0, cause, f"{fix} The number of processes plays no part.")
    _check_sampling(config)
    seconds, beta = flags.get("reward_timeout", math.inf), flags.get("beta", 0)
    require(seconds > 0, f"--reward_timeout is {seconds}.", "Give a number of seconds above 0, or inf for no limit.")
    require(0 <= beta < math.inf, f"--beta is {beta}.", "Give a number of 0 or more.")
    cause = "--beta needs the model's first weights, which are not kept under ZeRO-3."
    require(not beta or config.strategy != "zero3", cause, "Take --strategy fsdp, or --beta 0.")
    if weights := flags.get("reward_weights"):
        cause = f"--reward_weights is {' '.join(map(str, weights))}."
        require(all(map(math.isfinite, weights)) and any(weights), cause, "Give finite numbers, and not only 0.")


def _check_distill(config: Any) -> None:
    flags = vars(config)
    require(bool(flags.get("teacher")), "No teacher is named.", "Add --teacher with a Hub name, a folder or a run.")
    for name in ("beta", "lmbda"):
        require(0 <= (flags.get(name) or 0) <= 1, f"--{name} is {flags.get(name)}.", "Give a number from 0 to 1.")
    _check_sampling(config)
    cause = "--lmbda replaces a row's answer, and --train_on all does not tell the answer from the prompt."
    require(not flags.get("lmbda") or config.train_on != "all", cause, "Leave one of the two out.")
    cause = "Under ZeRO-3 no process holds the student's whole head, which the divergence needs."
    require(config.strategy != "zero3", cause, "Take --strategy fsdp, which shards the student too.")


def divergence_name(beta: float) -> str:
    """What distillation's loss is called at this --beta."""
    ends = {0.0: "the forward KL divergence", 1.0: "the reverse KL divergence"}
    return ends.get(beta, f"the Jensen-Shannon divergence with beta {beta:g}")


def _with_own_answers(objective: Objective, settings: Any) -> Objective:
    names = {"answer_tokens": "max_completion_length", "temperature": "temperature"}
    given = {ours: getattr(settings, flag) for ours, flag in names.items() if hasattr(settings, flag)}
    return replace(objective, **given)


def _with_sampling(objective: Objective, settings: Any) -> Objective:
    answers, has_beta = getattr(settings, "num_generations", objective.answers), bool(getattr(settings, "beta", 0))
    return replace(_with_own_answers(objective, settings), answers=answers, needs_reference=has_beta)


def _with_answers_marked(row: Any) -> Any:
    return replace(row, sequences=[replace(one, values={"is_answer": one.mask}) for one in row.sequences])


def _with_prompt_scored(row: Any) -> Any:
    """ORPO's SFT term covers all text of the chosen sequence. The rejected one still borrows the prompt."""
    chosen, rejected = _with_answers_marked(row).sequences
    return replace(row, sequences=[replace(chosen, mask=chosen.is_text), rejected])


SFT = Objective(
    "sft",
    rows="sft",
    title="Supervised fine-tuning",
    mean_over="tokens",
    per_token_metrics={"entropy": (0,), "mean_token_accuracy": (0,)},
    scorer="TextLoss",
)
DPO = Objective(
    "dpo",
    rows="dpo",
    title="Direct preference optimization",
    needs_reference=True,
    flags=tuple(trl_fields.DPO_FLAGS),
    trl_only=frozenset(trl_fields.DPO_ONLY),
    check=_check_dpo,
    vary=lambda objective, settings: OBJECTIVES.get(free_loss(settings) or "", objective),
    per_token_metrics={"entropy": (0, 1), "mean_token_accuracy": (0,), "logits/chosen": (0,), "logits/rejected": (1,)},
    scorer="ImplicitRewards",
    figures=("accuracy", "margin", "chosen_likelier", "log_prob_chosen", "log_prob_rejected"),
)
_FREE = replace(DPO, variant_of="dpo", needs_reference=False, per_token_metrics={}, scorer="OwnLoss")
ORPO = replace(_FREE, name="orpo", title="Odds ratio preference optimization", prepare=_with_prompt_scored)
SIMPO = replace(_FREE, name="simpo", title="Simple preference optimization", prepare=_with_answers_marked)
KTO = Objective(
    "kto",
    rows="kto",
    title="Kahneman-Tversky optimization",
    needs_reference=True,
    flags=("beta", "loss_type", *sorted(trl_fields.KTO_WEIGHTS)),
    check=_check_kto,
    scorer="Separation",
    figures=("kl", "margin", "reward_good", "reward_bad", "log_prob_good", "log_prob_bad"),
)
GRPO = Objective(
    "grpo",
    rows="grpo",
    title="Group relative policy optimization",
    flags=tuple(trl_fields.GRPO_FLAGS),
    trl_only=frozenset(trl_fields.GRPO_ONLY),
    check=_check_grpo,
    vary=_with_sampling,
    best_metric="reward",
    rescaled_by=frozenset({"reward", "reward_weights", "temperature", "environment"}),
    figures=("kl", "reward", "reward_std", "frac_reward_zero_std"),
    answers=8,
    answer_tokens=256,
)
DISTILL = Objective(
    "distill",
    rows="distill",
    title="Distillation",
    needs_teacher=True,
    flags=tuple(sorted(trl_fields.DISTILL_FLAGS)),
    trl_only=frozenset(trl_fields.DISTILL_ONLY),
    check=_check_distill,
    vary=_with_own_answers,
    mean_over="tokens",
    rescaled_by=frozenset(trl_fields.DISTILL_FLAGS),
    scorer="Divergence",
    figures=("entropy", "teacher_agreement"),
    answer_tokens=256,
)
REWARD = Objective("reward", rows="dpo", head=SCORE, title="Reward modelling", scorer="Ranking")
OBJECTIVES: dict[str, Objective] = {one.name: one for one in (SFT, DPO, KTO, GRPO, DISTILL, REWARD, ORPO, SIMPO)}

Name = Literal["sft", "dpo", "kto", "grpo", "distill", "reward"]
"""The objectives that have a recipe, which is the command of the same name."""


def foreign_fields(objective: Objective | None) -> set[str]:
    """The fields of TRL that belong to other objectives. For one that is not ours, only `Run.settings` can tell."""
    if objective is None or objective is not OBJECTIVES.get(objective.name):
        return set()
    return {name for other in OBJECTIVES.values() for name in other.trl_only} - objective.trl_only


def recorded(record: dict[str, Any]) -> Objective:
    """The objective of a stored run. One from outside the package gets the figures of ours with its rows and head."""
    name = str(record.get("results", {}).get("objective") or record.get("task"))
    with suppress(KeyError, TypeError):
        said = record["objective"]
        kind = said["rows"], HEADS[said["head"]]
        alike = [one for one in (OBJECTIVES.get(name), *OBJECTIVES.values()) if one and (one.rows, one.head) == kind]
        return replace(alike[0] if alike else Objective(name, *kind), name=name, title=str(said["title"]))
    return OBJECTIVES.get(name) or Objective(name, record["data"].get("task"))
