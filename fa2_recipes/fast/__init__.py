"""TRL's trainers, with steps that are packed, split to fit the memory, and shared among processes."""

from fa2_recipes.objectives.dpo import DPOTrainer
from fa2_recipes.objectives.grpo import GRPOTrainer
from fa2_recipes.objectives.kto import KTOTrainer
from fa2_recipes.objectives.pairs import PairTrainer
from fa2_recipes.objectives.reference_free import ReferenceFreeTrainer
from fa2_recipes.objectives.reward import RewardTrainer
from fa2_recipes.objectives.sft import SFTTrainer

__all__ = [
    "DPOTrainer",
    "GRPOTrainer",
    "KTOTrainer",
    "PairTrainer",
    "ReferenceFreeTrainer",
    "RewardTrainer",
    "SFTTrainer",
]
