"""The Arrow table of tokenized rows, with the hashes that the split and the fingerprint read."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa2_recipes.data.images import picture
from fa2_recipes.data.layouts.media import of_chat
from fa2_recipes.data.rows import Chat, Example, Pair, Prompt, turns_of
from fa2_recipes.data.shapes.shape import Shape, Tokens


class Provenance(NamedTuple):
    """Where a row comes from. Several rows may come from one record."""

    source: int
    line: int
    record: int
    """Counts the source's records from 1."""
    question: int
    prompts: list[int]
    text: str | None
    """The example and the row's cells as JSON, if the shape `keeps_text`."""
    images: list[int]
    """The hash of each image of the record."""


def image_keys(example: Example) -> list[int]:
    """This and the other keys need the example's images as the hashes of their bytes."""
    return [_hash(sha.encode()) for sha in of_chat(turns_of(example))]


def question_key(example: Example) -> int:
    """Equal for rows that ask the same, whatever their case, spacing, system prompt or answer.

    A row with images is known by its first, since one question is often asked of them all.
    """
    if images := image_keys(example):
        return images[0]
    if isinstance(example, str):
        asked = [example]
    else:
        turns = example.prompt if isinstance(example, Pair) else example.messages
        questions = [turn["content"] for turn in turns if turn["role"] == "user"] or [turns[0]["content"]]
        asked = questions if isinstance(example, Pair | Prompt) else questions[:1]
    return _hash(" ".join(" ".join(asked).casefold().split()).encode())


def prompt_keys(example: Example) -> list[int]:
    """A hash of what each trained answer follows, whatever its case and spacing, and without the earlier answers.

    A row repeats a training row if its last key is among that row's keys.
    """
    if isinstance(example, str):
        return [question_key(example)]
    turns = [*example.prompt, example.chosen] if isinstance(example, Pair) else example.messages
    keys, asked = [], hashlib.sha256()
    for turn in turns:
        if turn["role"] != "assistant":
            asked.update(" ".join(turn["content"].casefold().split()).encode(errors="surrogatepass") + b"\0")
            asked.update("".join(turn.get("images", ())).encode())
        elif "weight" not in turn:
            keys.append(_hash(asked.digest()))
    if isinstance(example, Prompt):
        return [_hash(asked.digest())]
    return keys if isinstance(example, Chat) and example.label is None else keys[-1:]


def last_prompts(table: pa.Table) -> np.ndarray:
    """The last of each row's `prompt_keys`."""
    ends = np.cumsum(pc.list_value_length(table["prompts"]).to_numpy(), dtype=np.int64)
    return pc.list_flatten(table["prompts"]).to_numpy()[ends - 1]


def all_prompts(table: pa.Table) -> np.ndarray:
    return np.unique(pc.list_flatten(table["prompts"]).to_numpy())


def schema(shape: Shape[Any]) -> pa.Schema:
    """The columns for training, then those that only the split, the fingerprint and the summary read."""
    fields = [(name, pa.list_(pa.int32())) for name in shape.ids]
    fields += [(name, pa.bool_()) for name in (*shape.switches, *shape.noted)]
    fields += [(name, pa.int64()) for name in ("length", "line", "source", "record", "longest", "trained")]
    fields += [("margin", pa.float64()), ("prompts", pa.list_(pa.uint64())), ("text", pa.large_string())]
    fields += [(picture.COLUMN, pa.large_string()), ("images", pa.list_(pa.uint64()))]
    return pa.schema([*fields, ("question", pa.uint64()), ("digest", pa.uint64())])


def record_batch(shape: Shape[Any], rows: list[tuple[Tokens, Provenance]]) -> pa.RecordBatch:
    tokens, origins = zip(*rows, strict=True)
    columns: dict[str, Any] = dict(zip(Provenance._fields, zip(*origins, strict=True), strict=True))
    for index, name in enumerate(shape.ids):
        arrays = [row.columns[index] for row in tokens]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
        columns[name] = pa.ListArray.from_arrays(offsets, np.concatenate(arrays))
    columns |= {name: [getattr(row, name) for row in tokens] for name in ("length", "longest", "trained", "margin")}
    columns |= {name: [row.flags[name] for row in tokens] for name in (*shape.switches, *shape.noted)}
    columns[picture.COLUMN] = [picture.dumps(row.pictures) if row.pictures else None for row in tokens]
    columns["digest"] = [_digest(shape, row) for row in tokens]
    return pa.RecordBatch.from_pydict(columns, schema(shape))


def _digest(shape: Shape[Any], row: Tokens) -> int:
    switches = (bytes([row.flags[name]]) for name in shape.switches)
    images = (one.sha.encode() for one in row.pictures)
    return _hash(b"|".join([*(ids.tobytes() for ids in row.columns), *switches, *images]))


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
