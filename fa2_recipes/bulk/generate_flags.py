"""The flags of `generate`, and their checks. Needs no torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fa2_recipes.config.opening import ComputeFlags, check_generation
from fa2_recipes.config.sampling_flags import SamplingFlags
from fa2_recipes.errors import require

if TYPE_CHECKING:
    from fa2_recipes.trained.saved import SavedModel

_SUFFIXES = (".jsonl", ".csv", ".parquet")
_NEW_TOKENS = 512


@dataclass(kw_only=True)
class GenerateFlags(SamplingFlags, ComputeFlags):
    run: str | None = None  # type: ignore[assignment]
    """A finished run's folder, one of a run's checkpoint-N folders, or a LoRA adapter from elsewhere."""
    model: str | None = None
    """Without --run, the model that answers: a Hub name or a folder. With --run, where its base is now."""
    revision: str | None = None
    """The branch, tag or commit of --model on the Hub."""
    data: tuple[str, ...] = ()
    """Files, folders, globs or Hub data sets, in any layout that grpo reads."""
    output: str = ""
    """The file to write. Its name ends in .jsonl, .csv or .parquet."""
    overwrite: bool = False
    """Replace --output, and drop the answers of an unfinished command."""
    dataset_config: str | None = None
    """The configuration of a Hub data set that has several."""
    dataset_split: str | None = None
    """The split of --data, where it has splits. Default: train, but all rows of a file with a `split` column."""
    encoding: str | None = None
    """The text encoding of --data, such as cp1252. Default: detected."""
    columns: tuple[str, ...] | None = None
    """Names the columns of --data, as in: prompt=ticket. Default: as in the run."""
    good_if: tuple[str, ...] | None = None
    """For --reward: which value of a label marks a reference as good, as in: label=1. Default: as in the run."""
    image_root: str | None = None
    """The folder that the paths of images start from, and may not leave. Default: that of each data file."""
    max_pixels: int | None = None
    """Scales larger images down to this many pixels. Default: as in the run, or else as in training."""
    system_prompt: str | None = None
    """The system message of each row that has none. Default: the run's."""
    chat_template: str | None = None
    """For --model alone: a Jinja template or its file, another model's name, or `none`. Default: the model's."""
    chat_template_kwargs: tuple[str, ...] = ()
    """Variables of the chat template that overrule the run's, as in: enable_thinking=true."""
    max_new_tokens: int | None = None
    """The most tokens in an answer. Default: 512, or the run's --max_completion_length if that is more."""
    choices: tuple[str, ...] = ()
    """The only answers that are allowed. The likeliest is taken, and each one's probability is written."""
    reward: tuple[str, ...] = ()
    """Scores each answer: exact_match, contains, number, math, choice, json, tool_call, FILE.py:FUNCTION or a reward
    run. They add up."""
    reward_weights: tuple[float, ...] = ()
    """One weight for each --reward. Default: 1 each."""
    keep: Literal["all", "best", "pairs"] = "all"
    """all: a row for each answer. best: each prompt's best answer, for sft. pairs: its best and worst, for dpo."""
    min_reward: float | None = None
    """For --keep: the least sum of rewards that a good answer has. Default: each reward must be above 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(bool(self.run or self.model), "No model is named.", "Add --run with a run's folder, or --model.")
        require(self.run != "", "--run is empty.", "Name a run, or leave the flag out.")
        require(bool(self.data), "No rows are named.", "Add --data with a file of prompts.")
        cause = f"--output {self.output} does not show its format." if self.output else "No output is named."
        fix = f"Give --output a file whose name ends in {', '.join(_SUFFIXES)}."
        require(Path(self.output).suffix.lower() in _SUFFIXES, cause, fix)
        for name in ("revision", "chat_template"):
            cause = f"--{name} is for --model alone: a run is loaded as it was trained."
            require(not (self.run and getattr(self, name)), cause, "Leave it out.")
        require(bool(self.run) or not self.allow_changed_base, "--allow_changed_base is for --run.", "Leave it out.")
        if self.max_new_tokens is not None:
            check_generation(self.max_new_tokens)
        self.check_sampling()
        self._check_choices()
        self._check_rewards()

    def opened(self) -> "SavedModel":
        """The model that answers. A run's folder after --model is opened as a run."""
        from fa2_recipes.stored import records
        from fa2_recipes.trained.saved import SavedModel
        from fa2_recipes.trained.untuned import UntunedModel

        if self.run:
            run = SavedModel(self.of_run(self.run))
        else:
            given = self.of_run(str(self.model), model=None)
            is_run = (Path(given.run).expanduser() / records.RUN).is_file() and not self.chat_template
            run = SavedModel(given) if is_run else UntunedModel(given, self.revision, self.chat_template)
        cause = f"{run.name} is a reward model, which writes no text."
        require(run.objective.head.writes_text, cause, f"It can score another model's answers: --reward {run.name}.")
        cause = f"{run.name} was trained with tools or an environment, and generate writes one turn and runs neither."
        fix = "`fa2-recipes eval --data FILE --json` with its --tools or --environment plays an episode for each row."
        # A copied recipe may have given them to its trainer, and not as flags.
        has_played = run.record.get("results", {}).get("plays_episodes")
        require(not (has_played or run.flags.get("tools") or run.flags.get("environment")), cause, fix)
        return run

    def new_tokens(self, run: "SavedModel") -> int:
        return self.max_new_tokens or max(_NEW_TOKENS, run.flags.get("max_completion_length") or 0)

    def _check_choices(self) -> None:
        if not self.choices:
            return
        require(len(self.choices) > 1, "--choices has only one answer.", "Give two or more, with spaces between them.")
        cause = f"--choices would allow {self.choices[0]!r}, with its comma."
        require(not all(one.endswith(",") for one in self.choices[:-1]), cause, "Put only spaces between the answers.")
        for choice in self.choices:
            require(bool(choice.strip()), "--choices has an empty answer.", "Leave it out.")
            is_once = [one.strip() for one in self.choices].count(choice.strip()) == 1
            require(is_once, f"--choices has {choice!r} twice.", "Give each answer once.")
        for name in ("num_generations", "temperature", "repetition_penalty", "max_new_tokens"):
            cause = f"--{name} is for answers that the model writes, and --choices only picks one."
            require(getattr(self, name) in (getattr(GenerateFlags, name), 0), cause, "Leave one of the two out.")

    def _check_rewards(self) -> None:
        cause = f"--reward_weights has {len(self.reward_weights)} values, and --reward has {len(self.reward)}."
        require(len(self.reward_weights) in (0, len(self.reward)), cause, "Give one weight for each reward.")
        for name, values in (("reward_weights", self.reward_weights), ("min_reward", [self.min_reward or 0])):
            require(all(map(math.isfinite, values)), f"--{name} is not finite.", "Give a number.")
        cause = "--keep pairs needs several answers to each prompt."
        require(self.keep != "pairs" or self.num_generations > 1, cause, "Add --num_generations 8.")
        cause = f"--keep {self.keep} compares answers, and no reward says which are better."
        require(self.keep == "all" or self.num_generations == 1 or bool(self.reward), cause, "Add --reward.")
        is_used = self.min_reward is None or (self.keep != "all" and bool(self.reward))
        require(is_used, "--min_reward says which scored answers --keep takes.", "Give --reward and --keep with it.")
        require(bool(self.reward) or not self.good_if, "--good_if judges the references of --reward.", "Leave it out.")
