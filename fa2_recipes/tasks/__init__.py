"""Whole tasks for GRPO, which `new` copies out: for each a config, and a program with its rows and its rewards."""
