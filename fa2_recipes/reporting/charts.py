"""Lays out line charts as coordinates. The template draws them, so the page needs no script."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from fa2_recipes.reporting.history import History, Points

WIDTH, HEIGHT = 360, 200
RIGHT, TOP, BOTTOM = 346, 8, 178
_DIGIT_WIDTH = 8
COLOURS = 8
_MOST_POINTS = 300


def _with_held_out(metric: str) -> dict[str, str]:
    return {metric: "training", f"eval_{metric}": "held out"}


# Each chart's title, and the metrics in it with their labels.
_CHARTS = {
    "Loss": _with_held_out("loss"),
    "Rewards": {"rewards/chosen": "chosen", "rewards/rejected": "rejected"},
    "Margin": _with_held_out("rewards/margins") | _with_held_out("margin"),
    "Preference accuracy": _with_held_out("rewards/accuracies") | _with_held_out("accuracy"),
    "Log-probabilities": {"logps/chosen": "chosen", "logps/rejected": "rejected"},
    "Token accuracy": _with_held_out("mean_token_accuracy"),
    "Same likeliest token as the teacher": _with_held_out("teacher_agreement"),
    "Tokens in the student's answers": _with_held_out("own_answers/mean_length"),
    "Gradient norm": {"grad_norm": ""},
    "Learning rate": {"learning_rate": ""},
    "Tokens a second": {"tokens_per_second": ""},
}
_GROUP_CHARTS = {
    "Tokens in an answer": _with_held_out("completions/mean_length"),
    "Turns in an episode": _with_held_out("episodes/turns"),
    "Calls in an episode": _with_held_out("tools/call_frequency"),
    "Share of calls that failed": _with_held_out("tools/failure_frequency"),
    "Episodes out of tokens": _with_held_out("episodes/frac_out_of_tokens"),
    "Shares that teach little": {
        "frac_reward_zero_std": "equal rewards",
        "completions/clipped_ratio": "cut off",
        "frac_same_answer": "same answer to other prompts",
    },
    "KL from the start": _with_held_out("kl"),
    "Entropy": _with_held_out("entropy"),
}
_FROM_ZERO = ("Shares that teach little", "Gradient norm", "Learning rate", "Tokens a second")


@dataclass
class Line:
    label: str
    colour: int
    dashed: bool
    points: list[tuple[float, float]]
    marks: list[str]
    """The values as text, where they are few enough to get a dot each."""


@dataclass
class Chart:
    title: str
    note: str
    left: int
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def of(runs: Sequence[History]) -> list[Chart]:
    scores = {f"Held-out {name}": {f"eval_{name}": ""} for run in runs for name in run.metrics}
    # A user's function may be called accuracy, as a reward model's own figure is.
    taken = {metric for metrics in scores.values() for metric in metrics}
    taken |= {"accuracy", "margin"} if all(run.rewards for run in runs) else set()  # A reward may log these.
    usual = {title: metrics for title, metrics in _CHARTS.items() if not taken & metrics.keys()}
    if rewards := dict.fromkeys(name for run in runs for name in run.rewards):
        lines = {"Reward": "reward"} if len(rewards) > 1 else {}
        lines |= {f"Reward: {name}": f"rewards/{name}/mean" for name in rewards}
        scores |= {title: _with_held_out(line) for title, line in lines.items()}
        usual = _GROUP_CHARTS | usual
    charts = (_chart(title, metrics, runs) for title, metrics in (scores | usual).items())
    return [chart for chart in charts if chart]


def _chart(title: str, metrics: dict[str, str], runs: Sequence[History]) -> Chart | None:
    found = []
    for number, run in enumerate(runs):
        for place, (metric, label) in enumerate(metrics.items()):
            points = run.series(metric)
            if points and (title != "Token accuracy" or run.objective.rows == "sft"):
                # One run tells its lines apart by colour. Several have a colour each, and the second line is dashed.
                style = (place % 2, False) if len(runs) == 1 else (number % COLOURS, place % 2 == 1)
                found.append((label, *style, _thinned(points, max if metric == "grad_norm" else fmean)))
    if not found:
        return None
    steps = [step for *_, points in found for step, _ in points]
    values = [value for *_, points in found for _, value in points] + [0.0] * (title in _FROM_ZERO)
    first, last = min(*steps, 0), max(*steps, 1)
    ticks = _ticks(min(values), max(values))
    left = _DIGIT_WIDTH * (max(4, *(len(_label(tick)) for tick in ticks)) + 1)

    def x(step: float) -> float:
        return round(left + (step - first) / (last - first) * (RIGHT - left), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (BOTTOM - TOP), 1)

    lines = [
        Line(
            label,
            colour,
            dashed,
            [(x(step), y(value)) for step, value in points],
            [f"step {step:,}: {value:.4g}" for step, value in points if len(points) <= 20],
        )
        for label, colour, dashed, points in found
    ]
    is_thinned = any(len(run.series(metric)) > _MOST_POINTS for run in runs for metric in metrics)
    note = ("highest" if "grad_norm" in metrics else "mean") + " of neighbouring steps" if is_thinned else ""
    x_ticks = [(x(step), _label(step)) for step in _ticks(first, last) if step <= last and step == int(step)]
    return Chart(title, note, left, lines, x_ticks, [(y(tick), _label(tick)) for tick in ticks])


def _thinned(points: Points, combine: Callable[[list[float]], float]) -> Points:
    size = -(-len(points) // _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], combine([value for _, value in group])) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the range."""
    if high - low <= max(1e-4 * abs(high), 1e-30):
        slack = max(abs(high) * 0.01, 1e-30) if high else 1.0
        low, high = low - slack, high + slack
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= high - low)
    return [at * gap for at in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def _label(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e6:
        digits, power = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value / 1000:g}k" if abs(value) >= 1e4 else f"{value:g}"
