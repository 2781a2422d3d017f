"""`export --format gguf`: merges, converts with llama.cpp, and compares the file's answers with the trained model's."""

import gc
import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from fa2_recipes import console
from fa2_recipes.export import answers, merging, modelfile
from fa2_recipes.export.llama_cpp import INSTALL, LlamaCpp
from fa2_recipes.inference.generation import Answer, stop_ids
from fa2_recipes.inference.saved import SavedModel
from fa2_recipes.inference.variants import Variants
from fa2_recipes.precision.policy import DTYPES

_UNQUANTIZED = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
_USE = """This is a GGUF file of the type {kind}, with the training merged into its weights. In its folder, run one of:

```sh
llama-server --jinja --model {file}
ollama create my-model --file Modelfile
```
"""


def write(run: SavedModel, folder: Path, tools: LlamaCpp, quantize: str | None, name: str) -> Path:
    """Fills `folder` with a GGUF file, a Modelfile and a card. Returns the GGUF file's name."""
    unquantized = quantize if quantize in _UNQUANTIZED else "bf16" if run.precision == "bf16" else "f16"
    kind = quantize or unquantized
    file, merged = folder / f"model-{kind}.gguf", folder / "merged"
    reason = "as in the run's arithmetic" if kind == "bf16" else "it rounds less than bf16"
    console.say("gguf", f"{kind}: {'as asked' if quantize else reason}")

    variants = Variants(run, None)
    tokenizer, stops = variants.tokenizer, stop_ids(variants.model, variants.tokenizer)
    chats = answers.chats(variants) if tools.program("llama-server") else []
    trained = answers.greedy(variants, chats)
    merged.mkdir()
    merging.write(variants, merged, DTYPES[_UNQUANTIZED[unquantized]])
    _fit_tokenizer(merged, tokenizer, stops[0])
    if hasattr(variants.model, "towers"):
        console.say("gguf", "it holds the text model only. llama.cpp keeps a vision tower in a file of its own")
    del variants
    gc.collect()

    first = kind if kind in tools.CONVERTER_TYPES else unquantized
    tools.convert(merged, source := folder / f"model-{first}.gguf", first, re.sub(r"[^\w.-]+", "-", name))
    shutil.rmtree(merged)
    if source != file:
        tools.quantize(source, file, kind)
        source.unlink()
    (folder / modelfile.NAME).write_text(modelfile.render(file.name, tokenizer, stops), encoding="utf-8")
    merging.write_card(run, folder, merged_as=kind, use=_USE.format(kind=kind, file=file.name))
    if chats:
        _compare(tools, file, tokenizer, stops, chats, trained)
    else:
        console.say("check", f"the file was not run, as there is no llama-server. {INSTALL}")
    return Path(file.name)


def commands(file: Path) -> list[str]:
    """How to serve the GGUF `file`."""
    return [
        shlex.join(["llama-server", "--jinja", "--model", str(file)]),
        shlex.join(["ollama", "create", "my-model", "--file", str(file.with_name(modelfile.NAME))]),
    ]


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


def _compare(
    tools: LlamaCpp, file: Path, tokenizer: Any, stops: list[int], chats: list[answers.Chat], trained: list[str]
) -> None:
    try:
        with tools.serving(file) as server:
            prompts = [server.prompt_ids(chat.messages) if chat.messages else chat.prompt for chat in chats]
            outputs = [server.greedy(prompt, answers.TOKENS) for prompt in prompts]
    except ConnectionError as error:
        console.warn(f"The file is not checked, as llama-server cannot run it: {error}. It may be older than the model")
        return
    texts = [None if ids is None else Answer.of(tokenizer, ids, stops).text for ids in outputs]
    share = answers.report("llama.cpp", chats, texts, trained)
    if other := sum(prompt != chat.prompt for prompt, chat in zip(prompts, chats, strict=True)):
        console.warn(f"llama.cpp's template or tokenizer gives other tokens than training's for {other} of these chats")
    elif share < answers.ENOUGH:
        finer = "--quantize f32 rounds nothing" if file.stem.endswith("16") else "--quantize q8_0 or f16 rounds less"
        console.warn(f"One changed token changes the rest of an answer, so try the file on your task. {finer}")
