"""Finds out what works on this machine, and what an error message means."""

__all__: list[str] = []
