"""What a run's record and curves should worry its owner about, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

from fa2_recipes.reporting import groups
from fa2_recipes.reporting.history import History, Points

# The held-out loss must end this share above its lowest value. Less is the noise of a few rows.
_REBOUND = 0.03
# The chosen answers must lose this share of their log-probability, and this many nats. Some loss is usual in DPO.
_COLLAPSE, _COLLAPSE_NATS = 0.3, 2.0
# The same for a mean over an answer's tokens, as ORPO and SimPO log it.
_COLLAPSE_NATS_A_TOKEN = 0.5
_SPIKE = 10
_FEW_ROWS = 30


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    grave: bool = False


def of(run: History) -> list[Finding]:
    collapse = _collapse_without_reference if run.free_loss else _collapse
    held_out = _rewards if run.rewards else _held_out
    return [*_ending(run), *held_out(run), *_scores(run), *collapse(run), *_gradients(run), *_data(run)]


def _ending(run: History) -> Iterator[Finding]:
    status, steps = run.get("status"), [entry["step"] for entry in run.entries if "loss" in entry]
    when = f"after step {steps[-1]:,}" if steps else "before its first step"
    if status == "failed":
        yield Finding(f"The run failed {when}", str(run.get("results", "error") or "It left no message."), grave=True)
    elif status == "interrupted":
        yield Finding(f"The run was interrupted {when}", "The same command goes on from the last checkpoint.")
    elif status == "untrained":
        yield Finding("The run trained nothing", groups.NOTHING_TRAINED, grave=True)
    elif status != "finished":
        yield Finding("The run has not ended", f"It is still running, or it was killed {when}.")
    elif not steps:
        yield Finding("The curves are missing", "metrics.jsonl is gone, or holds no step that can be read.")
    for row in run.objects("audit"):
        if not row.get("ok") and status != "untrained":
            yield Finding("The precision audit failed", f"{row.get('check')}: {row.get('found')}.", grave=True)
    for metric, words in (("loss", "loss"), ("eval_loss", "held-out loss")):
        if bad := run.not_finite(metric):
            yield Finding(f"The {words} was not finite", f"First at step {bad[0]:,}. The plots leave it out.", True)


def _held_out(run: History) -> Iterator[Finding]:
    held, train = run.series_until_saved("eval_loss"), run.series_until_saved("loss")
    if len(held) < 2:
        return
    (best_step, best), (last_step, last) = min(held, key=lambda point: point[1]), held[-1]
    earlier = [point for point in train if point[0] <= best_step] or train[:1]
    later = train[len(earlier) :]
    if last - best > _REBOUND * abs(best) and later and _recent(later) < _recent(earlier):
        advice = f"Train for about {best_step:,} steps" if best_step else "Lower the learning rate"
        advice += ", give --load_best_model_at_end" * bool(best_step and not run.get("results", "best"))
        yield Finding(
            "Overfitting",
            f"The held-out loss rose from {best:.4g} at step {best_step:,} to {last:.4g} at step {last_step:,}, "
            f"while the training loss fell. {advice}, or add data.",
        )
    elif last >= held[0][1]:
        yield Finding(
            "No gain on held-out rows",
            f"Their loss went from {held[0][1]:.4g} to {last:.4g}. If the training loss is flat too, raise the "
            "learning rate; if that rose, lower the rate.",
        )


def _rewards(run: History) -> Iterator[Finding]:
    held = run.series_until_saved("eval_reward")
    if len(held) > 1 and held[-1][1] <= held[0][1]:
        text = f"Their reward went from {held[0][1]:.4g} to {held[-1][1]:.4g}. If the training reward is flat too"
        yield Finding("No gain on held-out rows", f"{text}, raise the learning rate or train for longer.")
    yield from (Finding(*concern) for concern in (*groups.edits(run), *groups.concerns(run.entries)))


def _scores(run: History) -> Iterator[Finding]:
    progress = "a rising reward" if run.rewards else "a falling loss"
    for name in run.metrics:
        points = run.series_until_saved(f"eval_{name}")
        is_ranked = name == (run.get("results", "best", "metric") or run.metrics[0])
        sign = -1 if name.endswith("loss") or (is_ranked and run.get("config", "greater_is_better") is False) else 1
        if len(points) > 1 and sign * points[-1][1] <= sign * points[0][1] and points[-1][1] != 1:
            text = f"It went from {points[0][1]:.4g} to {points[-1][1]:.4g}. Read the answers in the report"
            yield Finding(f"No gain in {name}", f"{text}: {progress} does not show that they are right.")


def _collapse(run: History) -> Iterator[Finding]:
    """A reward is beta times the change of a log-probability, so unlike that it does not depend on the step's rows."""
    beta = run.number("config", "beta")
    if run.series("eval_rewards/chosen")[1:]:
        rewards, log_probs = run.series("eval_rewards/chosen")[-1:], run.series("eval_logps/chosen")[-1:]
    else:
        rewards, log_probs = run.series("rewards/chosen"), run.series("logps/chosen")
    if not (beta and rewards and log_probs):
        return
    anchor = "raise --desirable_weight" if run.objective.rows == "kto" else "give --loss_type sigmoid sft"
    now, fall = _recent(log_probs), -_recent(rewards) / beta
    if fall > max(_COLLAPSE * abs(now + fall), _COLLAPSE_NATS):
        yield Finding(
            "The chosen answers are becoming unlikely",
            f"Their log-probability fell from {now + fall:.4g} under the reference to {now:.4g}. The margin can grow "
            "all the same, while the model drifts to text that is in neither answer. Lower the learning rate, raise "
            f"--beta, or {anchor}.",
        )


def _collapse_without_reference(run: History) -> Iterator[Finding]:
    """Only the held-out pairs are measured both before and after."""
    points = run.series_until_saved("eval_logps/chosen")
    if len(points) < 2:
        return
    first, last = points[0][1], points[-1][1]
    if first - last > max(_COLLAPSE * abs(first), _COLLAPSE_NATS_A_TOKEN):
        advice = "lower --beta" if run.free_loss == "orpo" else "raise --beta or --cpo_alpha"
        yield Finding(
            "The chosen answers are becoming unlikely",
            f"Their log-probability per token fell from {first:.4g} to {last:.4g}. The margin can grow all the same, "
            f"while the model drifts to text that is in neither answer. Lower the learning rate, or {advice}.",
        )


def _gradients(run: History) -> Iterator[Finding]:
    # A step of GRPO whose rewards all tie has no gradient.
    norms = [point for point in run.series("grad_norm") if point[1] or not run.rewards]
    # Each against the steps just before it: a norm that falls steadily has no spike.
    for at in range(5, len(norms)):
        (step, norm), usual = norms[at], median(value for _, value in norms[max(at - 20, 0) : at])
        if norm > max(_SPIKE * usual, norms[0][1]):
            text = f"At step {step:,} its norm was {norm:.3g}, against {usual:.3g} in the steps before."
            yield Finding("The gradient spiked", f"{text} If the loss jumped too, lower the learning rate.")
            break
    if skipped := run.not_finite("grad_norm"):
        text = f"In {len(skipped):,} steps, first at step {skipped[0]:,}. In fp16 a few such steps are skipped"
        yield Finding("The gradient overflowed", f"{text} while the loss scale settles.")


def _data(run: History) -> Iterator[Finding]:
    held = run.number("data", "eval")
    if held == 0:
        yield Finding("Nothing was held out", "Overfitting would not show. Give --eval_data or --eval_fraction.")
    elif held is not None and held < _FEW_ROWS:
        yield Finding("Few rows were held out", f"With {held:.0f}, the held-out figures are rough.")
    for warning in run.sequence("data", "warnings"):
        yield Finding("In the data", f"{warning}.")


def _recent(points: Points) -> float:
    """The mean of the last quarter, and of 20 steps at most."""
    return fmean(value for _, value in points[-min(max(len(points) // 4, 1), 20) :])
