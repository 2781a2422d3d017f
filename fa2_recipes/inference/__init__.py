"""Opens a trained model, generates with it, and scores token sequences."""
