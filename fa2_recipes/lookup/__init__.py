"""Finds a model or an adapter by its name, and tells what its files hold. Loads no weights."""
