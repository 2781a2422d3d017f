"""What the trainers of a policy on pairs share."""

import numpy as np
import trl
from torch import Tensor

from fa2_recipes.batching.sequences import Row
from fa2_recipes.data.tokens import IGNORED
from fa2_recipes.objectives.reference_loop import OneModel


class PairTrainer(OneModel, trl.DPOTrainer):
    """TRL's DPOTrainer without a second model or a reference. A subclass gives `share_of_loss`."""

    def collated(self, rows: list[Row]) -> dict[str, Tensor]:
        examples = []
        for chosen, rejected in (row.sequences for row in rows):
            prompt, answer = (part.tolist() for part in np.split(chosen.ids, [len(rejected.prompt)]))
            examples.append({"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": rejected.answer.tolist()})
        inputs = self.data_collator(examples)
        scored = inputs.pop("completion_mask")
        if not len(rows[0].sequences[0].prompt):
            # ORPO scores the chosen answer's prompt too.
            scored[: len(rows)] = inputs["attention_mask"][: len(rows)]
        return inputs | {"labels": inputs["input_ids"].masked_fill(scored == 0, IGNORED)}
