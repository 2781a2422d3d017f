"""ORPO and SimPO: an answer's reward is beta times the mean log-probability of its tokens."""

from dataclasses import replace

import torch

from fa2_recipes.batching.sequences import Row
from fa2_recipes.config.recipes import SIMPO_FLAGS
from fa2_recipes.evaluation.figures import pair_figures
from fa2_recipes.evaluation.figures.scorer import Figures, Scorer, totals
from fa2_recipes.execution.forward import Forward
from fa2_recipes.objectives import pair_losses


class OwnLoss(Scorer):
    labels = pair_figures.LABELS
    headline = "accuracy"
    note = "Accuracy, margin and loss are those of --loss_type {loss_type}, which has no reference."

    def measure(self, name: str, forward: Forward) -> Figures:
        flags, rows = {"beta": 0.1, "label_smoothing": 0.0} | SIMPO_FLAGS | self.flags, self.rows
        log_probs = pair_figures.paired(totals(forward, self.rows))
        beta, sums = flags["beta"], torch.tensor(log_probs, dtype=torch.float64)
        lengths = torch.tensor([[len(one.scored) for one in row.sequences] for row in rows])
        means, nll, tokens = sums / lengths, -sums[:, 0], lengths[:, 0]
        chosen, rejected = means.T
        if self.loss_type == "orpo":
            whole = [Row([replace(one, mask=one.is_text)]) for one in (row.sequences[0] for row in rows)]
            nll, tokens = (
                -torch.tensor(totals(forward, whole)).double(),
                torch.tensor([len(row.sequences[0].scored) for row in whole]),
            )
            terms, sft_weight = pair_losses.orpo(chosen, rejected, beta), 1.0
        else:
            terms = pair_losses.simpo(chosen, rejected, beta, flags["simpo_gamma"], flags["label_smoothing"])
            sft_weight = flags["cpo_alpha"]
        # As in training, the SFT term is a mean over the tokens of each step, and a step counts by its pairs.
        steps = torch.arange(len(rows)).split(flags["batch_size"])
        sft = sum(len(step) * nll[step].sum() / tokens[step].sum() for step in steps) / len(rows)
        loss = {"value": float(terms.mean() + sft_weight * sft)}
        self.by_row[name] = pair_figures.wins(means.tolist())
        return pair_figures.preference((beta * means).tolist()) | {"loss": loss} | pair_figures.likelihood(log_probs)
