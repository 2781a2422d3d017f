"""The GGUF file of a vision tower and its projector (llama.cpp's `mmproj`), and the check of it with images."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from fa2_recipes.export import answers
from fa2_recipes.export.llama_cpp import CONTEXT, LlamaCpp
from fa2_recipes.generation.answering import Answer
from fa2_recipes.stored import records
from fa2_recipes.terminal import console
from fa2_recipes.training.model_files import write_index

# llama.cpp writes the newlines around an image a little differently from transformers.
_SPARE_TOKENS = 4
# Its resizing is its own too, so some answers differ in any file. Below this share it reads other images.
_LEAST_SHARE = 0.5
_USUAL_BATCH = 512
_EMBEDDINGS = "language_model.model.embed_tokens.weight"
# In the PPM format, as a run without images may lack Pillow.
_GREY_SQUARE = b"P6 64 64 255\n" + b"\x80" * (3 * 64 * 64)


def fit_settings(folder: Path) -> None:
    """Edits the processor's settings that the converter reads, so that llama.cpp cuts tiles only where training did."""
    for path in folder.glob("*processor_config.json"):
        settings = json.loads(path.read_bytes())
        own = settings.get("image_processor", settings)
        if own.get("do_image_splitting") is False and "max_image_size" in own:
            # llama.cpp has no such switch, and would show the model each image twice. This size leaves it no tile.
            own["size"] = {"longest_edge": 0}
            path.write_text(json.dumps(settings))


def show_embeddings(folder: Path) -> None:
    """Renames the embeddings of a model with Mistral's tower, whose file must hold that of the token [IMG_BREAK].

    The converter of towers skips each name with the text model's prefix. That of text models takes either name.
    """
    if json.loads((folder / "config.json").read_bytes())["vision_config"].get("model_type") != "pixtral":
        return
    shards = sorted(folder.glob("model*.safetensors"))
    for shard in shards:
        if _EMBEDDINGS in (tensors := load_file(shard)):
            tensors[_EMBEDDINGS.removeprefix("language_model.")] = tensors.pop(_EMBEDDINGS)
            with records.replacing(shard) as partial:
                save_file(tensors, partial, {"format": "pt"})
    write_index(folder, shards)


def size_flags(processor: Any) -> list[str]:
    """The flags with which llama-server gives an image as many tokens as `processor`. It has limits of its own."""
    own, more = processor.image_processor, []
    if hasattr(own, "merge_size"):
        token = (own.patch_size * own.merge_size) ** 2
        least, most = max(own.size.shortest_edge // token, 1), own.size.longest_edge // token
    elif hasattr(own, "max_soft_tokens"):
        least, most = own.max_soft_tokens * 9 // 10, own.max_soft_tokens
        # Gemma's image tokens attend to each other, so they must fit in one batch.
        more = ["--ubatch-size", str(most)] * (most > _USUAL_BATCH)
    elif hasattr(processor, "spatial_merge_size"):
        least, most = 1, (own.size.longest_edge // (processor.patch_size * processor.spatial_merge_size)) ** 2
    else:
        return []
    return ["--image-min-tokens", str(least), "--image-max-tokens", str(most), *more]


def try_once(tools: LlamaCpp, file: Path, flags: list[str]) -> None:
    """Lets llama-server read one image. Raises ConnectionError if it cannot."""
    # Some families make thousands of tokens of any image.
    with tools.serving(file, flags, 4 * CONTEXT) as server:
        server.greedy_with_images([{"role": "user", "content": [{"type": "image"}]}], [_GREY_SQUARE], 1)


def compare(
    tools: LlamaCpp,
    file: Path,
    flags: list[str],
    trained: dict[answers.ProbeChat, str],
    tokenizer: Any,
    stops: list[int],
    is_quantized: bool,
) -> str:
    """Prints how far llama.cpp's answers to chats with images agree with those in `trained`.

    Returns a sentence on how it reads images otherwise than training did, or "". Raises ConnectionError.
    """
    from fa2_recipes.data.images import upright

    chats, texts, lengths = list(trained), [], []
    with tools.serving(file, flags, 2 * max(CONTEXT, *(len(chat.prompt.ids) for chat in chats))) as server:
        for chat in chats:
            images = [upright.encoded(image.content.open()) for image in chat.prompt.media]
            ids, length = server.greedy_with_images(chat.messages or [], images, answers.TOKENS)
            texts.append(None if ids is None else Answer.of(tokenizer, ids, stops).text)
            lengths.append(length)
    share = answers.report("llama.cpp", chats, texts, list(trained.values()))
    for chat, theirs in zip(chats, lengths, strict=True):
        ours = len(chat.prompt.ids)
        if theirs and abs(theirs - ours) > sum(_SPARE_TOKENS + image.length / 10 for image in chat.prompt.media):
            return f"llama.cpp sizes images otherwise than training did: a prompt has {theirs:,} tokens, not {ours:,}."
    if share < _LEAST_SHARE and chats[0].source == answers.WITH_IMAGES and not is_quantized:
        return "With images, most of llama.cpp's answers are not the trained model's, although nothing was quantized."
    if share < answers.ENOUGH:
        console.warn("llama.cpp resizes images in its own way, which can change an answer. Try the files on your task")
    return ""
