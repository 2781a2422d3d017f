"""Calls users' functions so that they cannot hurt a run. Nothing here imports torch."""
