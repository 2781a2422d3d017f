"""Renders a run's model card. It is made to be published, so of a path it shows the last part only."""

import re
from pathlib import Path, PurePath

import jinja2
import yaml

from fa2_recipes import console
from fa2_recipes.config.recipes import has_score_head
from fa2_recipes.reporting import facts, findings, history
from fa2_recipes.reporting.history import History

NAME = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FOLDERS = re.compile(r"(?<![^\s(=])(?:~|\.{1,2})?/(?:[^\s/]+/)+")
# What opens markup, HTML, mathematics or a table cell, and what makes a bare address a link.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
# transformers' settings that dequantize a base, by the form that it is stored in.
_DEQUANTIZING = {"MXFP4": "Mxfp4Config", "FP8": "FineGrainedFP8Config"}
_NOT_FOR_READERS: tuple[str, ...] = ("model", "data", "eval_data", "output_dir", "overwrite", "report_to", "save_steps")
_NOT_FOR_READERS += ("push_to_hub", "hub_model_id", "hub_private_repo")


def of_model(
    folder: Path | None,
    *,
    base: str,
    reward: bool,
    step: int | None,
    merged_as: str | None,
    use: str | None = None,
    files: Path | None = None,
) -> str:
    """The card of a model made from the run in `folder`, from its checkpoint at `step`, or from a foreign adapter."""
    if folder is None:
        record = {"status": "finished", "task": "reward" if reward else None, "base_model": base}
        return render(History(Path(), f"{PurePath(base).name}, fine-tuned", record, []), merged_as, use, files)
    (run,) = history.read_all([folder])
    return render(run if step is None else run.until(step), merged_as, use, files)


def render(run: History, merged_as: str | None = None, use: str | None = None, files: Path | None = None) -> str:
    """The card of a run's own folder, or of a model made from it.

    Args:
        run: What the run recorded.
        merged_as: The dtype of a model that has the training merged into its weights.
        use: Trusted Markdown on how to run a GGUF file, in place of the Python example.
        files: The folder with the model's config files, if that is not the run's.
    """
    base = str(run.get("base_model"))
    reward = has_score_head(run.get("task")) or has_score_head(run.get("results", "objective"))
    hub_name = base if _HUB_NAME.fullmatch(base) else None
    is_adapter = run.get("config", "method") != "full" and not merged_as
    tags = [run.free_loss or run.get("task"), run.get("config", "method")]
    is_ours = bool(run.mapping("config"))
    header = {
        "library_name": "gguf" if use else "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if reward else "text-generation",
        **({"base_model": hub_name} if hub_name else {}),
        "tags": ["fa2_recipes", "trl", *(tag for tag in tags if str(tag) in facts.TASKS | facts.METHODS)] * is_ours,
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fa2_recipes.reporting", "."),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = _text
    return environment.get_template("card.md.jinja").render(
        run=run,
        header=yaml.safe_dump(header, sort_keys=False),
        base=hub_name or PurePath(base).name,
        hub_name=hub_name,
        description=facts.description(run),
        merged_as=merged_as,
        is_adapter=is_adapter,
        reward=reward,
        use=use,
        dequantizing=is_adapter and _DEQUANTIZING.get(str(run.get("base_stored_as"))),
        **_loading(files or run.folder, is_adapter, reward),
        dtype={"bf16": "bfloat16", "fp16": "float16"}.get(str(run.get("results", "precision")), "float32"),
        is_ours=is_ours,
        findings=findings.of(run) if is_ours else [],
        tables={
            "Results": facts.headline(run),
            "Data": facts.data(run),
            "Settings": {name: text for name, text in facts.settings(run).items() if name not in _NOT_FOR_READERS},
            "Precision audit": facts.audit(run),
            "Versions": facts.versions(run),
        },
    )


def _loading(folder: Path, is_adapter: bool, reward: bool) -> dict[str, object]:
    """What the Python example must do for the model in `folder`."""
    config = history.read_optional(folder / ("adapter_config.json" if is_adapter else "config.json"))
    # The adapter of a multimodal model excludes the towers by a pattern.
    is_multimodal = isinstance(config.get("exclude_modules"), str) if is_adapter else "text_config" in config
    writer = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    return {
        "auto": "AutoModelForSequenceClassification" if reward else writer,
        "has_code": "auto_map" in config,
        "has_experts": bool(config.get("target_parameters")),
        "has_tokens": bool(config.get("trainable_token_indices")),
    }


def _text(value: object) -> str:
    """`value` on one line, as Markdown that shows it and does nothing else."""
    line = _FOLDERS.sub("", " ".join(console.plain(value).split()))
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", line)
