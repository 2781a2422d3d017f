"""A run's record as labelled text, for the report and the model card."""

import re
from datetime import timedelta
from typing import Any

from fa2_recipes.config.recipes import SIMPO_FLAGS
from fa2_recipes.reporting.history import History, finite

Facts = dict[str, str]

_ADAPTER_FLAGS = ("lora_", "use_dora", "use_rslora", "train_vision")
_SECRET = re.compile(r"(\w*(?:hub_token|hf_token|access_token|api_key|secret|password)\w*=)\S+", re.IGNORECASE)


def headline(run: History) -> Facts:
    """The figures before training, and of the weights that the run saves."""
    facts: Facts = {}
    for label, metric, form in (
        *((f"Held-out {name}", f"eval_{name}", ".4g") for name in run.metrics),
        ("Held-out reward", "eval_reward", ".4g") if run.rewards else ("Held-out loss", "eval_loss", ".4g"),
        ("Held-out agreement with the teacher", "eval_teacher_agreement", ".0%"),
        ("Held-out accuracy", "eval_rewards/accuracies", ".0%"),
        ("Held-out accuracy", "eval_accuracy", ".0%"),
        ("Held-out margin", "eval_rewards/margins", ".3g"),
        ("Held-out margin", "eval_margin", ".3g"),
    ):
        points = run.series_until_saved(metric)
        if points and label not in facts:
            # DPO's rewards are all 0 at the start, which is a tie and not a score.
            starts_tied = "rewards/" in metric and not run.free_loss
            ends = points[-1:] if starts_tied or len(points) == 1 else [points[0], points[-1]]
            facts[label] = " → ".join(format(value, form) for _, value in ends)
            low, high = (dict(run.series(f"{metric}_{end}")).get(ends[-1][0]) for end in ("low", "high"))
            facts[label] += "" if low is None or high is None else f" ({low:{form}} to {high:{form}})"
    if last := run.series(name := "reward" if run.rewards else "loss"):
        facts |= {f"Last training {name}": f"{last[-1][1]:.4g}", "Steps": f"{last[-1][0]:,}"}
    if run.number("results", "best", "step") is not None:
        facts["Weights saved from step"] = f"{run.saved_step:,}"
    seconds, tokens = sum(value for _, value in run.series("seconds")), run.series("num_tokens")
    if 0 < seconds < 1e9:
        facts["Time in steps"] = f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
        facts |= {"Tokens a second": f"{tokens[-1][1] / seconds:,.0f}"} if tokens else {}
    if peak := run.number("results", "peak_memory"):
        facts["Peak GPU memory"] = _size(peak)
    return facts


def description(run: History) -> str:
    precision = f", in {run.get('results', 'precision')}" if run.get("results", "precision") else ""
    return f"{run.objective.title} ({run.method.title}{precision})"


def audit(run: History) -> Facts:
    rows = run.objects("audit")
    return {str(row.get("check")): f"{'✓' if row.get('ok') else '✗ WRONG:'} {row.get('found')}" for row in rows}


def data(run: History) -> Facts:
    dropped = run.mapping("data", "dropped")
    longer = run.number("data", "chosen_longer")
    lengths = ((name, run.number("data", "lengths", name)) for name in ("min", "median", "p95", "max"))
    of_image = (_count(run.get("data", "images", f"{end}_tokens")) for end in ("fewest", "most"))
    return _shown(
        {
            "Source": [source.get("name") for source in run.objects("data", "sources")],
            "Held-out source": [source.get("name") for source in run.objects("data", "eval_data", "sources")],
            "Layout": run.get("data", "layout"),
            "Chat template": run.get("data", "template"),
            "Rows read": _count(run.get("data", "read")),
            **{f"Dropped: {reason}": _count(run.get("data", "dropped", reason, "count")) for reason in dropped},
            "Rows cut": _count(run.get("data", "cut")),
            "Rows to train on": _count(run.get("data", "train")),
            **{f"Of those, {name}": _count(run.get("data", "labels", name)) for name in ("good", "bad")},
            "Rows held out": _count(run.get("data", "eval")),
            "Tokens": _count(run.get("data", "tokens")),
            "Tokens under the loss": _count(run.get("data", "trained_tokens") or None),
            "Tokens in a row": [f"{name} {value:,.0f}" for name, value in lengths if value is not None],
            "Images": _count(run.get("data", "images", "count")),
            "Tokens in an image": " to ".join(dict.fromkeys(filter(None, of_image))) or None,
            "Chosen is the longer": None if longer is None else f"{longer:.0%} of pairs",
        }
    )


def settings(run: History) -> Facts:
    flags = run.mapping("config")
    if run.get("results", "learning_rate") is not None:
        flags = flags | {"learning_rate": run.get("results", "learning_rate")}
    if not run.method.has_adapter or flags.get("adapter"):
        flags = {name: value for name, value in flags.items() if not name.startswith(_ADAPTER_FLAGS)}
    idle = run.sequence("results", "without_effect") + ([] if flags.get("metric") else ["max_new_tokens"])
    idle += [] if run.free_loss == "simpo" else SIMPO_FLAGS
    extra = [word for word in run.sequence("config", "trainer_args") if str(word).partition("=")[0] not in idle]
    flags = {name: value for name, value in (flags | {"trainer_args": extra}).items() if name not in idle}
    shown = _shown(flags)
    return {name: _SECRET.sub(r"\1(hidden)", f"{name}={text}").partition("=")[2] for name, text in shown.items()}


def execution(run: History) -> Facts:
    found = run.mapping("hardware") | run.mapping("results", "execution")
    sizes = {name: _size(size) for name, value in found.items() if "memory" in name and (size := finite(value))}
    return _shown({name.replace("_", " "): value for name, value in (found | sizes).items()})


def versions(run: History) -> Facts:
    return _shown(run.mapping("versions"))


def _shown(values: dict[str, Any]) -> Facts:
    return {name: _text(value) for name, value in values.items() if value is not None and value != []}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _count(value: Any) -> str | None:
    return None if finite(value) is None else f"{value:,.0f}"


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
