"""Turns the rows of a step into packed micro-batches."""

from fa2_recipes.batching.sequences import Row, TokenSequence
from fa2_recipes.batching.splitting import MicroBatch, Step

__all__ = ["MicroBatch", "Row", "Step", "TokenSequence"]
