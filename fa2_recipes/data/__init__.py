"""Turns users' files into the token ids that are trained, and says what it did to them.

A row passes through readers/ (bytes to records), layouts/ (records to chats) and tokens/ (chats to ids).
A file in shapes/ says how these steps make the rows of one kind of trainer.
"""

from fa2_recipes.data.pipeline import prepare
from fa2_recipes.data.prepared import Prepared
from fa2_recipes.data.questions import Question as Question
from fa2_recipes.data.tokens.inference import answer_ids as answer_ids
from fa2_recipes.data.tokens.inference import exchange as exchange
from fa2_recipes.data.tokens.inference import is_still_reasoning as is_still_reasoning
from fa2_recipes.data.tokens.inference import prompt_ids as prompt_ids
from fa2_recipes.data.tokens.inference import split_reasoning as split_reasoning
from fa2_recipes.data.tokens.inference import stop_token_ids as stop_token_ids
from fa2_recipes.data.tokens.tokenizer import load_tokenizer as load_tokenizer

__all__ = ["Prepared", "prepare"]
