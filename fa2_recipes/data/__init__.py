"""Turns users' files into the token ids that are trained, and says what it did to them."""

from fa2_recipes.data.pipeline import Prepared, prepare
from fa2_recipes.data.tokens.template import prompt_ids as prompt_ids
from fa2_recipes.data.tokens.template import stop_token_ids as stop_token_ids
from fa2_recipes.data.tokens.tokenizer import load_tokenizer as load_tokenizer

__all__ = ["Prepared", "prepare"]
