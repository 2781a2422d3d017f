"""The tokens that a run adds to a tokenizer. They are listed in its settings, which are saved with it."""

from collections.abc import Collection, Sequence
from typing import Any

from tokenizers import AddedToken

NAMED = "tokens_in_data"
ENDS = "added_end_tokens"


def named(tokenizer: Any) -> list[str]:
    """The tokens that --special_tokens has named, in this run or in the one that saved the tokenizer."""
    return list(tokenizer.init_kwargs.get(NAMED, ()))


def ends(tokenizer: Any) -> list[str]:
    """The ends of a turn that the chat template writes and the base's tokenizer lacks."""
    return list(tokenizer.init_kwargs.get(ENDS, ()))


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def listings(tokenizer: Any) -> dict[str, list[str]]:
    """Both lists, as settings for another tokenizer."""
    return {NAMED: named(tokenizer), ENDS: ends(tokenizer)}


def reveal(tokenizer: Any, stops: Collection[str]) -> None:
    """Marks the named tokens as not special, since servers skip special tokens when they decode an answer.

    `stops` stay special, and so do BOS, EOS and the pad token.
    """
    shown = set(named(tokenizer)) - {*stops, *tokenizer.special_tokens_map.values()}
    hidden = [token for token in tokenizer.added_tokens_decoder.values() if token.special and token.content in shown]
    tokenizer.extra_special_tokens = [token for token in tokenizer.extra_special_tokens if token not in shown]
    # The tokenizer's own `add_tokens` leaves a known token as it is.
    getattr(tokenizer, "backend_tokenizer", tokenizer).add_tokens(
        [AddedToken(**token.__getstate__() | {"special": False}) for token in hidden]
    )


def add(tokenizer: Any, tokens: Sequence[str], listing: str) -> None:
    """Adds those of `tokens` that are new, and lists all of them under `NAMED` or `ENDS`."""
    added, vocabulary = tokenizer.get_added_vocab(), tokenizer.get_vocab()
    # A word of the ordinary vocabulary keeps its id, and decoding must not skip it.
    new = (AddedToken(one, special=one not in vocabulary, normalized=False) for one in tokens if one not in added)
    tokenizer.add_tokens(list(new))
    tokenizer.init_kwargs[listing] = list(dict.fromkeys([*tokenizer.init_kwargs.get(listing, ()), *tokens]))
