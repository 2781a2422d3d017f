"""Uses a finished run: opens it, generates, scores and merges."""

__all__: list[str] = []
