"""Fused blocks, which take the place of parts of the stock decoder layers during training."""
