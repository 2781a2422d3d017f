"""TRL's trainers, with steps that are packed, split to fit the memory, and shared among processes."""

from fa2_recipes.objectives.distillation_trainer import DistillationTrainer
from fa2_recipes.objectives.dpo_trainer import DPOTrainer
from fa2_recipes.objectives.grpo_trainer import GRPOTrainer
from fa2_recipes.objectives.kto_trainer import KTOTrainer
from fa2_recipes.objectives.pairs import PairTrainer
from fa2_recipes.objectives.reference_free_trainer import ReferenceFreeTrainer
from fa2_recipes.objectives.reward_trainer import RewardTrainer
from fa2_recipes.objectives.sft_trainer import SFTTrainer
from fa2_recipes.trained.teacher import Teacher

__all__ = [
    "DPOTrainer",
    "DistillationTrainer",
    "GRPOTrainer",
    "KTOTrainer",
    "PairTrainer",
    "ReferenceFreeTrainer",
    "RewardTrainer",
    "SFTTrainer",
    "Teacher",
]
