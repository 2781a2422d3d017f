"""TRL's trainers, with steps that are packed, split to fit the memory, and shared among processes."""

from fa2_recipes.fast.trainers import DPOTrainer, RewardTrainer, SFTTrainer

__all__ = ["DPOTrainer", "RewardTrainer", "SFTTrainer"]
