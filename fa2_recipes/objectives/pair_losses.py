"""The preference terms of ORPO and SimPO, for training and for `eval`.

Each takes the answers' mean log-probabilities per token, and gives one value for each pair.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

# In fp32 a learnt answer's log-probability can round to 0, where the odds would be infinite.
_HIGHEST = -1e-8


def log_odds_ratio(chosen: Tensor, rejected: Tensor) -> Tensor:
    def log_odds(log_prob: Tensor) -> Tensor:
        return log_prob - (-log_prob.clamp(max=_HIGHEST).expm1()).log()

    return log_odds(chosen) - log_odds(rejected)


def orpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    return -beta * logsigmoid(log_odds_ratio(chosen, rejected))


def simpo(chosen: Tensor, rejected: Tensor, beta: float, gamma: float, smoothing: float) -> Tensor:
    lead = beta * (chosen - rejected) - gamma
    return -(1 - smoothing) * logsigmoid(lead) - smoothing * logsigmoid(-lead)
