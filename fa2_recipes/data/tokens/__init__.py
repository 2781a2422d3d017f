"""Step 3 of 3: renders an example with the chat template, and turns the text into token ids and labels."""

IGNORED = -100
"""The label of a token that the loss leaves out."""
