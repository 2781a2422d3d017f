"""The model's own processor: the tokens that it writes for an image, and the tensors that it makes of one."""

import hashlib
import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fa2_recipes.config.data import DataConfig
from fa2_recipes.data.images.gallery import require_pillow
from fa2_recipes.data.images.sizing import SIZINGS, sizing_of
from fa2_recipes.data.rows import BadRow
from fa2_recipes.errors import InputError, first_line, require
from fa2_recipes.lookup import hub
from fa2_recipes.lookup.trained_images import PROCESSOR_FILES, of_start

LOADED: dict[str, "ImageProcessing"] = {}
"""The processors of this process by their `key`, which is how a prepared row names its own."""

_PROBE_SIZE = (301, 173)


class ImageText(NamedTuple):
    """What the processor writes in place of one image."""

    before: str
    ids: list[int]
    """From its first special token to its last."""
    after: str
    """This and `before` are plain text, such as Gemma 3's newlines, and are tokenized with the text around them."""
    grid: tuple[int, int, int] | None = None


def reads_images(architecture: Any) -> bool:
    return getattr(architecture, "vision_config", None) is not None


class ImageProcessing:
    """The base model's processor, bounded by --max_pixels. Its methods are safe in a thread."""

    def __init__(self, config: DataConfig, architecture: Any) -> None:
        self.model, self._revision = hub.base_name(config), hub.base_revision(config)
        require(reads_images(architecture), f"{self.model} reads no images.", "Take a vision-language model.")
        self._processor = processor = load_processor(config)
        self._sizing = sizing_of(processor)
        usual = self._sizing.default(processor) if self._sizing else None
        self.max_pixels = config.max_pixels or (of_start(config) or {}).get("max_pixels") or usual
        self.changes = self._bound(self.max_pixels) if self.max_pixels else {}
        """The settings of the image processor that --max_pixels has changed."""
        own = processor.image_processor
        processor.image_processor = type(own).from_dict(own.to_dict() | self.changes) if self.changes else own

        tokenizer = processor.tokenizer
        self.placeholder = str(processor.image_token)
        self._added = set(tokenizer.added_tokens_decoder)
        # Qwen's marks around an image are written by the chat template, and not by the processor.
        marks = [getattr(architecture, f"vision_{side}_token_id", None) for side in ("start", "end")]
        self._marks = marks if self._added.issuperset(marks) else []
        start, end = tokenizer.convert_ids_to_tokens(self._marks) or ("", "")
        self.place = re.compile(f"(?:{re.escape(start)})?{re.escape(self.placeholder)}(?:{re.escape(end)})?")
        """Matches what the chat template writes for an image."""
        self.written = lru_cache(maxsize=512)(self._written)
        self._spelled = lru_cache(maxsize=512)(self._spell)

        # This first call also settles the tokenizer's state, which threads must not change.
        try:
            probed = self._probed(*_PROBE_SIZE)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            cause = f"The processor of {self.model} fails on a blank image: {first_line(error)}"
            raise InputError(cause, "Check that its files are whole and of a recent revision.") from error
        self._outlines = self._sizing is not None and self._outlined(*_PROBE_SIZE) == probed
        settings = {name: value for name, value in processor.image_processor.to_dict().items() if "type" not in name}
        about = json.dumps([settings, probed], sort_keys=True, default=str)
        self.key = hashlib.sha256(about.encode()).hexdigest()[:12]
        """Equal for processors that treat every image alike."""
        LOADED[self.key] = self

    def inputs(self, image: Any) -> tuple[ImageText, dict[str, Any]]:
        """The tokens of an RGB image, and the tensors for the vision tower."""
        fence = self._processor.tokenizer.eos_token
        text = fence + self.placeholder + fence
        made = dict(self._processor(text=[text], images=[image], add_special_tokens=False, return_tensors="pt"))
        ids = made["input_ids"][0].tolist()
        *_, first, last = np.flatnonzero(np.equal(ids, self._processor.tokenizer.eos_token_id))
        of_text = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
        tensors = {name: value for name, value in made.items() if name not in of_text}
        return self._split(ids[first + 1 : last])._replace(grid=_grid(made)), tensors

    def save(self, folder: Path) -> None:
        """Writes the processor's files with --max_pixels in them, so that other programs resize as we do."""
        for name in (*PROCESSOR_FILES, "video_preprocessor_config.json"):
            if source := hub.find_file(self.model, name, self._revision):
                (folder / name).write_bytes(source.read_bytes())
        for path in (folder / name for name in PROCESSOR_FILES if self.changes and (folder / name).is_file()):
            settings = json.loads(path.read_bytes())
            (settings if path.name == PROCESSOR_FILES[1] else settings.get("image_processor", {})).update(self.changes)
            path.write_text(json.dumps(settings, indent=2) + "\n")

    def _bound(self, pixels: int) -> dict[str, Any]:
        if self._sizing is None:
            cause = f"--max_pixels cannot bound {type(self._processor).__name__}, the processor of {self.model}."
            raise InputError(cause, "Leave it out, and scale the images down yourself.")
        least = self._sizing.least(self._processor)
        cause = f"--max_pixels is {pixels:,}, and {self.model} cannot be held to fewer than {least:,} pixels an image."
        require(pixels >= least, cause, f"Give at least {least}, or leave it out.")
        return self._sizing.bound(self._processor, pixels)

    def _written(self, width: int, height: int) -> ImageText:
        """Raises BadRow for a size that the processor refuses."""
        try:
            found = self._outlined(width, height) if self._outlines else self._probed(width, height)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            cause = f"the model's processor refuses an image of {width:,} x {height:,} pixels: {first_line(error)}"
            raise BadRow(cause.rstrip("."), "Crop or pad the image.") from error
        if found.grid and self.changes:
            # Qwen's processor keeps a whole token of height, however thin the image is.
            pixels = int(np.prod(found.grid)) * self._processor.image_processor.patch_size**2
            if pixels > (self.max_pixels or pixels):
                cause = f"an image of {width:,} x {height:,} pixels is too thin to be held to --max_pixels"
                raise BadRow(cause, f"Crop or pad the image, or give --max_pixels {pixels}.")
        return found

    def _probed(self, width: int, height: int) -> ImageText:
        from PIL import Image

        return self.inputs(Image.new("RGB", (width, height)))[0]

    def _outlined(self, width: int, height: int) -> ImageText:
        assert self._sizing is not None
        outline = self._sizing.outline(self._processor, width, height)
        return self._spelled(self._processor.replace_image_token(outline, 0))._replace(grid=_grid(outline))

    def _spell(self, text: str) -> ImageText:
        fence = self._processor.tokenizer.eos_token
        return self._split(
            self._processor.tokenizer.backend_tokenizer.encode(fence + text, add_special_tokens=False).ids[1:]
        )

    def _split(self, ids: list[int]) -> ImageText:
        decode = self._processor.tokenizer.decode
        # Gemma's vocabulary lists runs of newlines among the added tokens.
        special = {token for token in self._added.intersection(ids) if decode([token]).strip()}
        first, last = np.flatnonzero(np.isin(ids, list(special)))[[0, -1]]
        own: list[Any] = ids[first : last + 1]
        own = [self._marks[0], *own, self._marks[1]] if self._marks and own[0] != self._marks[0] else own
        return ImageText(decode(ids[:first]), own, decode(ids[last + 1 :]))


def _grid(outputs: dict[str, Any]) -> Any:
    return tuple(outputs["image_grid_thw"][0].tolist()) if "image_grid_thw" in outputs else None


def load_processor(config: DataConfig) -> Any:
    """The processor of the base model, as its files describe it."""
    name, revision = hub.base_name(config), hub.base_revision(config)
    require_pillow()
    files = [path for one in PROCESSOR_FILES if (path := hub.find_file(name, one, revision))]
    require(bool(files), f"{name} holds no processor for images.", f"Copy the original's {PROCESSOR_FILES[1]} into it.")
    try:
        with hub.explained(name):
            processor = _from_pretrained(name, files, revision=revision, trust_remote_code=config.trust_remote_code)
    except ImportError as error:
        package = "num2words" if "num2words" in str(error) else "torchvision"
        cause = f"The processor of {name} needs a package that is missing: {first_line(error)}"
        raise InputError(cause, f"Run `pip install {package}`.") from error
    cause = f"The processor of {name} has no token that stands for an image, so we cannot place its images."
    require(bool(getattr(processor, "image_token", None)), cause, "Take another model.")
    return processor


def _from_pretrained(name: str, files: list[Path], **options: Any) -> Any:
    """The processor without its part for videos, which is never called and would need torchvision."""
    import transformers

    named = next(filter(None, (json.loads(path.read_bytes()).get("processor_class") for path in files)), "")
    if named not in SIZINGS or "video_processor" not in (stock := getattr(transformers, named)).get_attributes():
        return transformers.AutoProcessor.from_pretrained(name, **options)
    unchecked: Any = type(named, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked.from_pretrained(name, video_processor=transformers.BaseImageProcessor(), **options)
