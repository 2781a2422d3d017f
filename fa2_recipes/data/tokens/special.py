"""--special_tokens: the tokens that a message may hold as real tokens, and their rows in the embeddings."""

from typing import Any

from fa2_recipes.config.model import ModelConfig
from fa2_recipes.data.tokens import added
from fa2_recipes.data.tokens import tokenizer as loading
from fa2_recipes.lookup import hub


def embedding_rows(config: ModelConfig) -> tuple[list[int], int]:
    """The ids of --special_tokens and of an added end of turn, and how many embedding rows the model needs.

    That number is above the base's own where new tokens, also those of --adapter, find no spare rows in it.
    """
    architecture = hub.model_config(config)
    named = getattr(config, "special_tokens", ())
    if not (named or config.adapter or config.end_token_ids):
        return [], architecture.get_text_config().vocab_size
    tokenizer, _ = loading.load(config, architecture)
    tokens = list(dict.fromkeys([*named, *added.ends(tokenizer)]))
    return tokenizer.convert_tokens_to_ids(tokens), vocabulary_size(tokenizer, architecture)


def vocabulary_size(tokenizer: Any, architecture: Any) -> int:
    """The base's number of embedding rows, or more if an added token lies beyond them."""
    ids = tokenizer.convert_tokens_to_ids(added.named(tokenizer) + added.ends(tokenizer))
    return max([architecture.get_text_config().vocab_size, *(token + 1 for token in ids)])
