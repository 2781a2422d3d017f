"""Episodes with tools and environments, and calls of users' functions that cannot hurt a run."""
