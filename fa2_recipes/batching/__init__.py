"""Turns the rows of a step into packed micro-batches."""
