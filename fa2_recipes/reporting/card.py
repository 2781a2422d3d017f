"""Renders a run's model card. It is made to be published: it quotes no row, and of a path only the last part."""

import dataclasses
import re
from pathlib import Path, PurePath

import jinja2
import yaml

from fa2_recipes.config.data import is_jinja
from fa2_recipes.config.method import METHODS
from fa2_recipes.config.objective import Head, Objective
from fa2_recipes.config.recipes import OBJECTIVES
from fa2_recipes.reporting import card_edits, facts, findings, history
from fa2_recipes.reporting.history import History
from fa2_recipes.stored import records
from fa2_recipes.terminal import console

NAME = "README.md"
# The card as it was generated, which tells the user's edits from our text.
UNEDITED = ".README.unedited.md"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# All up to the last slash, after the KEY= of a word that has one.
_FOLDERS = re.compile(r"^(\w+=)?.*/(?=[^/])", re.DOTALL)
_NEVER_PATHS = ("system_prompt", "special_tokens", "chat_template_kwargs")
# What opens markup, HTML, mathematics or a table cell, and what makes a bare address a link.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
# transformers' settings that dequantize a base, by the form that it is stored in.
_DEQUANTIZING = {"MXFP4": "Mxfp4Config", "FP8": "FineGrainedFP8Config"}
_NOT_FOR_READERS: tuple[str, ...] = ("model", "data", "eval_data", "output_dir", "overwrite", "report_to", "save_steps")
_NOT_FOR_READERS += ("teacher", "push_to_hub", "hub_model_id", "hub_private_repo")


def write(folder: Path) -> None:
    """Writes the card of the run in `folder`, however it ended. The user's edits of an earlier card stay."""
    generated = render(history.read_all([folder])[0])
    records.write_whole(folder / NAME, _with_edits(folder, generated))
    records.write_whole(folder / UNEDITED, generated)


def of_run(folder: Path) -> str:
    """The card that `write` would write."""
    return _with_edits(folder, render(history.read_all([folder])[0]))


def is_edited(folder: Path) -> bool:
    """Whether the card in a run's folder holds anything that was not generated."""
    return (folder / NAME).is_file() and _read(folder / NAME) != unedited(folder)


def unedited(folder: Path) -> str:
    """The card in a run's folder without the user's edits."""
    if (folder / UNEDITED).is_file():
        return _read(folder / UNEDITED)
    # Without that copy, a piece is ours if we would write it, or a row or a warning with its label.
    (run,) = history.read_all([folder])
    ours = {piece.strip() for piece in card_edits.pieces(render(run))} | {"## Warnings"}
    ours.add(f"# {_text(PurePath(str(run.get('config', 'output_dir'))).name)}")
    labels = {card_edits.label(piece) for piece in ours if piece.startswith(("|", "- **"))} | {"- **In the data.**"}
    labels |= {f"| {_text(name)} |" for name in (*run.mapping("config"), *facts.data(run))}
    found = card_edits.pieces(_read(folder / NAME))
    return "".join(piece for piece in found if piece.strip() in ours or card_edits.label(piece) in labels)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists()


def of_model(
    folder: Path | None,
    *,
    base: str,
    objective: Objective,
    step: int | None,
    merged_as: str | None,
    use: str | None = None,
    files: Path | None = None,
) -> str:
    """The card of a model made from the run in `folder`, from its checkpoint at `step`, or from a foreign adapter."""
    if folder is None:
        base = base if is_hub_name(base) else str(Path(base).absolute())
        record = {"status": "finished", "task": objective.name, "base_model": base}
        return render(History(Path(), f"{PurePath(base).name}, fine-tuned", record, []), merged_as, use, files)
    (run,) = history.read_all([folder])
    return _with_edits(folder, render(run if step is None else run.until(step), merged_as, use, files))


def render(run: History, merged_as: str | None = None, use: str | None = None, files: Path | None = None) -> str:
    """The card of a run's own folder, or of a model made from it.

    Args:
        run: What the run recorded.
        merged_as: The dtype of a model that has the training merged into its weights.
        use: Trusted Markdown on how to run a GGUF file, in place of the Python example.
        files: The folder with the model's config files, if that is not the run's.
    """
    run = _public(run)
    base = str(run.get("base_model"))
    teacher = str(run.get("teacher", "place") or "")
    head = run.objective.head
    hub_name = base if _HUB_NAME.fullmatch(base) else None
    is_adapter = run.method.has_adapter and not merged_as
    tags = [run.free_loss or run.get("task"), run.method.name]
    is_ours, has_images = bool(run.mapping("config")), bool(run.get("data", "images"))
    header = {
        "library_name": "gguf" if use else "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if has_images else head.pipeline_tag,
        **({"base_model": hub_name} if hub_name else {}),
        "tags": ["fa2_recipes", "trl", *(tag for tag in tags if tag in (*OBJECTIVES, *METHODS))] * is_ours,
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
        teacher=teacher if is_hub_name(teacher) else PurePath(teacher).name,
        description=facts.description(run),
        merged_as=merged_as,
        is_adapter=is_adapter,
        head=head,
        use=use,
        dequantizing=is_adapter and _DEQUANTIZING.get(str(run.get("base_stored_as"))),
        has_images=has_images,
        **_loading(files or run.folder, is_adapter, head, has_images),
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


def _with_edits(folder: Path, generated: str) -> str:
    if not is_edited(folder):
        return generated
    return card_edits.carry_over(unedited(folder), _read(folder / NAME), generated)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def _public(run: History) -> History:
    """`run` without what may quote a row, and without the folders in its paths."""

    def named(*keys: str) -> list[dict[str, object]]:
        sources = run.objects("data", *keys, "sources")
        return [{"name": one.get("name") if one.get("on_hub") else _last_part(one.get("name"))} for one in sources]

    config = {name: one if name in _NEVER_PATHS else _last_part(one) for name, one in run.mapping("config").items()}
    dropped = sum(run.number("data", "dropped", reason, "count") or 0 for reason in run.mapping("data", "dropped"))
    if is_jinja(template := str(run.get("config", "chat_template"))):
        config["chat_template"] = template = "chat_template.jinja"
    data = run.mapping("data") | {
        "sources": named(),
        "eval_data": {"sources": named("eval_data")},
        "template": f"from {_last_part(template)}" if "/" in template else run.get("data", "template"),
        "dropped": {"rows that cannot be trained": {"count": dropped}} if dropped else {},
        "warnings": [],
    }
    # Only a failed run has an error, and that is never uploaded.
    error = " ".join(str(_last_part(word)) for word in str(run.get("results", "error") or "").split())
    results = run.mapping("results") | {"error": error}
    return dataclasses.replace(run, record=run.record | {"config": config, "data": data, "results": results})


def _last_part(value: object) -> object:
    if isinstance(value, list | dict):
        return [*map(_last_part, value)] if isinstance(value, list) else {k: _last_part(v) for k, v in value.items()}
    return _FOLDERS.sub(lambda found: found[1] or "", value) if isinstance(value, str) else value


def _loading(folder: Path, is_adapter: bool, head: Head, has_images: bool) -> dict[str, object]:
    """What the Python example must do for the model in `folder`."""
    config = records.read_optional(folder / ("adapter_config.json" if is_adapter else "config.json"))
    # The adapter of a multimodal model excludes the towers by a pattern.
    is_multimodal = isinstance(config.get("exclude_modules"), str) if is_adapter else "text_config" in config
    writer = "AutoModelForImageTextToText" if is_multimodal or has_images else "AutoModelForCausalLM"
    return {
        "auto": writer if head.writes_text else "AutoModelForSequenceClassification",
        "has_code": "auto_map" in config,
        "has_experts": bool(config.get("target_parameters")),
        "has_tokens": bool(config.get("trainable_token_indices")),
    }


def _text(value: object) -> str:
    """`value` on one line, as Markdown that shows it and does nothing else."""
    line = " ".join(console.plain(value).split())
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", line)
