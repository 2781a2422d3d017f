"""Causal attention over packed rows, on each back end, and the choice among them."""
