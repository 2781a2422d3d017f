"""`export --format gguf`: merges, converts with llama.cpp, and compares the file's answers with the trained model's."""

import gc
import json
import mmap
import re
import shlex
import shutil
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from fa2_recipes.data.images.processing import reads_images
from fa2_recipes.data.tokens import added, variables
from fa2_recipes.errors import GuardError
from fa2_recipes.export import answers, image_checks, merging, modelfile, projector, standard_model
from fa2_recipes.export.llama_cpp import INSTALL, LlamaCpp
from fa2_recipes.generation.answering import Answer, positions, stop_ids
from fa2_recipes.terminal import console
from fa2_recipes.trained.saved import SavedModel
from fa2_recipes.trained.variants import Variants

_DTYPES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
# In a GGUF file, the key of the tokens' types, followed by the codes for an array and for its 32-bit numbers.
_TOKEN_TYPES = b"tokenizer.ggml.token_type" + struct.pack("<II", 9, 5)
_CONTROL, _USER_DEFINED = struct.pack("<i", 3), struct.pack("<i", 4)
# Ollama takes the memory for its whole context at once, so a model's limit of 262,144 tokens is too much to ask for.
_USUAL_CONTEXT = 32_768
_USE = """This is a GGUF file of the type {kind}, with the training merged into its weights. In its folder, run{one_of}:

```sh
{commands}
```
"""


@dataclass
class Written:
    """The names of the files that `write` made."""

    model: str
    has_modelfile: bool
    projector: str | None = None
    size_flags: list[str] = field(default_factory=list)

    def flags(self, folder: Path) -> list[str]:
        """What llama-server needs in order to read images."""
        return ["--mmproj", str(folder / self.projector), *self.size_flags] if self.projector else []

    def commands(self, folder: Path) -> list[str]:
        """How to serve the files once they are in `folder`."""
        llama_cpp = ["llama-server", "--jinja", "--model", str(folder / self.model), *self.flags(folder)]
        ollama = ["ollama", "create", "my-model", "--file", str(folder / modelfile.NAME)]
        return [shlex.join(words) for words in (llama_cpp, *[ollama] * self.has_modelfile)]


def write(run: SavedModel, folder: Path, tools: LlamaCpp, quantize: str | None, name: str, force: bool) -> Written:
    """Fills `folder` with a GGUF file, that of a vision tower if there is one, a Modelfile and a card.

    With `force`, the files are kept although llama.cpp reads chats otherwise than training did.
    """
    variants = Variants(run, None)
    tokenizer, stops = variants.tokenizer, stop_ids(variants.model, variants.tokenizer)
    chats = answers.chats(variants) if tools.program("llama-server") else []
    trained = dict(zip(chats, answers.greedy(variants, chats), strict=True))
    context = min(positions(variants.model), max(_USUAL_CONTEXT, _longest(run)))
    has_tower, has_images = reads_images(variants.model.config), run.data_config().has_images
    del variants
    gc.collect()

    (merged := folder / "merged").mkdir()
    in_16_bits = "bf16" if run.precision == "bf16" else "fp16"
    dtype = standard_model.write(run, merged, _DTYPES.get(str(quantize), "auto"), first=in_16_bits)
    unquantized = next(kind for kind in _DTYPES if _DTYPES[kind] == dtype)
    kind, name = quantize or unquantized, re.sub(r"[^\w.-]+", "-", name)
    file = folder / f"model-{kind}.gguf"
    written = Written(file.name, has_modelfile=not has_images)
    console.say("gguf", f"{kind}: {'as asked' if quantize else 'as merged'}")
    if has_images:
        written.size_flags = projector.size_flags(image_checks.processor_in(merged, run))
        console.say("ollama", f"there is no {modelfile.NAME}, which cannot say how to size and place this run's images")
    else:
        text = modelfile.render(file.name, tokenizer, stops, context)
        (folder / modelfile.NAME).write_text(text, encoding="utf-8")
    variables.fix_for_llama_cpp(tokenizer)
    merging.write_tokenizer(run, tokenizer, merged)
    _fit_tokenizer(merged, tokenizer, stops[0])

    if has_tower:
        written.projector = f"mmproj-{unquantized}.gguf"
        projector.fit_settings(merged)
        projector.show_embeddings(merged)
        with _unless_needed(has_images, written, folder):
            tools.convert_projector(merged, folder / written.projector, unquantized, name)
    first = kind if kind in tools.CONVERTER_TYPES else unquantized
    tools.convert(merged, source := folder / f"model-{first}.gguf", first, name)
    shutil.rmtree(merged)
    if shown := set(tokenizer.convert_tokens_to_ids(added.named(tokenizer))) - {*stops, *tokenizer.all_special_ids}:
        _show_tokens(source, shown)
    if source != file:
        tools.quantize(source, file, kind)
        source.unlink()
    if not chats:
        console.say("check", f"the file was not run, as there is no llama-server. {INSTALL}")
    elif difference := _check(tools, folder, written, tokenizer, stops, trained, is_quantized=kind != unquantized):
        if not force:
            fix = "Serve the result of `fa2-recipes merge`, or add --allow_failed_check to keep the file all the same."
            raise GuardError(f"{difference} Nothing was saved.", fix)
        console.warn(f"{difference} The file is kept, as --allow_failed_check asks")
    use = _USE.format(kind=kind, one_of=" one of" * written.has_modelfile, commands="\n".join(written.commands(Path())))
    merging.write_card(run, folder, merged_as=kind, use=use)
    return written


@contextmanager
def _unless_needed(is_needed: bool, written: Written, folder: Path) -> Iterator[None]:
    """A run on text alone is exported without its tower, if llama.cpp fails on that inside."""
    try:
        yield
    except (GuardError, ConnectionError) as error:
        if is_needed:
            raise
        reason = str(getattr(error, "cause", error)).rpartition("nothing was saved: ")[2]
        console.say("gguf", f"it holds the text model only, as llama.cpp cannot take this vision tower: {reason}")
        (folder / str(written.projector)).unlink(missing_ok=True)
        written.projector = None


def _check(
    tools: LlamaCpp,
    folder: Path,
    written: Written,
    tokenizer: Any,
    stops: list[int],
    trained: dict[answers.ProbeChat, str],
    is_quantized: bool,
) -> str:
    """Runs the files. Returns a sentence on how llama.cpp reads chats otherwise than training did, or ""."""
    file, pictured = folder / written.model, {chat: text for chat, text in trained.items() if chat.prompt.media}
    texts = {chat: text for chat, text in trained.items() if chat not in pictured}
    try:
        found = _compare(tools, file, tokenizer, stops, list(texts), list(texts.values()))
        if pictured:
            flags = written.flags(folder)
            return projector.compare(tools, file, flags, pictured, tokenizer, stops, is_quantized) or found
        if written.projector:
            with _unless_needed(False, written, folder):
                projector.try_once(tools, file, written.flags(folder))
    except ConnectionError as error:
        cause = f"{tools.program('llama-server')} cannot run the GGUF file, so nothing was saved: {error}"
        raise GuardError(cause, f"The converter and the programs must be of one version. {INSTALL}") from error
    return found


def _longest(run: SavedModel) -> int:
    """The most tokens in a row of the run, with room for an answer."""
    longest = run.record.get("data", {}).get("lengths", {}).get("max", 0)
    return longest + max(run.flags.get("max_completion_length") or 0, 4096)


def _fit_tokenizer(folder: Path, tokenizer: Any, stop: int) -> None:
    """Edits the settings that the converter reads, so that llama.cpp splits and ends a chat as training did."""
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    # llama.cpp stops only at the EOS token and at well-known names. A template that writes EOS needs it as it is.
    if "eos_token" not in tokenizer.get_chat_template():
        config["eos_token"] = tokenizer.convert_ids_to_tokens(stop)
    # With SentencePiece, llama.cpp puts a space after each special token. Most tokenizers put one only at the start.
    at_start, after_token = (tokenizer.tokenize(text) for text in ("a", f"{tokenizer.eos_token}a"))
    if at_start[0].startswith("▁") and not after_token[1].startswith("▁"):
        config["add_prefix_space"] = False
    path.write_text(json.dumps(config))


def _show_tokens(file: Path, ids: set[int]) -> None:
    """Gives the tokens `ids` the type that llama.cpp prints. The converter hides any that looks like <|this|>."""
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as content:
        first = content.find(_TOKEN_TYPES) + len(_TOKEN_TYPES) + 8  # After the length of the array.
        for at in (first + 4 * token for token in ids):
            if content[at : at + 4] == _CONTROL:
                content[at : at + 4] = _USER_DEFINED


def _compare(
    tools: LlamaCpp, file: Path, tokenizer: Any, stops: list[int], chats: list[answers.ProbeChat], trained: list[str]
) -> str:
    """Prints how far llama.cpp's answers agree. Returns a sentence on how its prompts differ from training's, or ""."""
    with tools.serving(file) as server:
        prompts = [(chat, server.prompt_ids(chat.messages)) for chat in chats if chat.messages]
        outputs = [server.greedy(chat.prompt.ids.tolist(), answers.TOKENS) for chat in chats]
    texts = [None if ids is None else Answer.of(tokenizer, ids, stops).text for ids in outputs]
    if answers.report("llama.cpp", chats, texts, trained) < answers.ENOUGH:
        finer = "--quantize f32 rounds nothing" if file.stem.endswith("16") else "--quantize q8_0 or f16 rounds less"
        console.warn(f"One changed token changes the rest of an answer, so try the file on your task. {finer}")
    for chat, ids in prompts:
        if ids != chat.prompt.ids.tolist() and ids != (today := _with_todays_date(tokenizer, chat)):
            at = next(at for at, (one, other) in enumerate(zip_longest(ids, today)) if one != other)
            theirs, ours = (tokenizer.convert_ids_to_tokens(one[at : at + 4]) for one in (ids, today))
            return f"llama.cpp turns a chat into other tokens than training did: {theirs} in place of {ours}."
    return ""


def _with_todays_date(tokenizer: Any, chat: answers.ProbeChat) -> list[int]:
    """The prompt with the date that llama-server gives a template. Training gave it a fixed one."""
    options = {"add_generation_prompt": True, "return_dict": False, "date_string": time.strftime("%d %b %Y")}
    ids = tokenizer.apply_chat_template(chat.messages, **options)
    # As in training, a doubled BOS counts once.
    return ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 else ids
