"""The work of `generate`: streams a file of rows through a model into another file."""
