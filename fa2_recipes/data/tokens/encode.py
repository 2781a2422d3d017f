"""Tokenizes text piece by piece, so that no token straddles the border between a prompt and an answer."""

from collections.abc import Sequence
from typing import Any

# Stands inside a control token that was typed in a message. The text on its two sides is tokenized apart, so the
# token stays text. It is a lone surrogate, which no row can hold.
BREAK = "\ud800"

_CONTEXT = 32
_NEUTRAL = "\U000f0000"  # A private-use character, which merges with nothing.


def encode(tokenizer: Any, rows: Sequence[Sequence[str]]) -> list[list[list[int]]]:
    """The ids of each piece of each row.

    A piece is tokenized behind the end of the one before it, and that context is taken off again. This gives the
    ids of the whole text (no SentencePiece space in mid-text) wherever those begin with the ids of the prompt alone,
    which are what the model gets at inference. Where they do not, the piece starts afresh.
    """
    jobs: list[tuple[str, str]] = []
    targets: list[list[int]] = []
    result: list[list[list[int]]] = []
    for pieces in rows:
        result.append([[] for _ in pieces])
        context = ""
        for piece, target in zip(pieces, result[-1], strict=True):
            for index, part in enumerate(piece.split(BREAK)):
                context = _NEUTRAL if index else context
                if part:
                    jobs.append((context, part))
                    targets.append(target)
                    context = part[-_CONTEXT:]
    encoded = _behind(tokenizer, jobs)
    for context in (_NEUTRAL, ""):
        merged = [index for index, ids in enumerate(encoded) if ids is None]
        for index, ids in zip(merged, _behind(tokenizer, [(context, jobs[at][1]) for at in merged]), strict=True):
            encoded[index] = ids
    for target, ids in zip(targets, encoded, strict=True):
        target += ids or ()
    return result


def _behind(tokenizer: Any, jobs: list[tuple[str, str]]) -> list[list[int] | None]:
    """The ids of each text behind its context, or None where the two merge."""
    contexts = list({context for context, _ in jobs})
    ids = _ids(tokenizer, contexts + [context + text for context, text in jobs])
    alone = dict(zip(contexts, ids, strict=False))
    return [
        both[len(alone[context]) :] if both[: len(alone[context])] == alone[context] else None
        for (context, _), both in zip(jobs, ids[len(contexts) :], strict=True)
    ]


def _ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.truncation or backend.padding or backend.encode_special_tokens:
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return tokenizer(texts, **options)["input_ids"] if texts else []
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
