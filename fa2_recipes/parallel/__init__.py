"""The strategies by which several processes share a run."""
