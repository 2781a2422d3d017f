"""Runs a model on a micro-batch: the choice of path, its self-check and the memory plan."""
