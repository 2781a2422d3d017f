"""The generation engine: requests in, and tokens with their log-probabilities out."""
