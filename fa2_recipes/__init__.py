"""Fine-tuning recipes that keep the precision right and prove it while they run."""

__version__ = "0.1.0"
