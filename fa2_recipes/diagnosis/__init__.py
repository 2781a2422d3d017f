"""Finds out what works on this machine, and what an error message means."""
