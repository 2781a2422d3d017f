"""The parts of `sweep`: its trials, how they are run, and how they are ranked."""
