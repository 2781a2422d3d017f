"""Finds the end tokens that a base model never learnt. LoRA cannot teach those, so their own rows must train."""

from collections.abc import Sequence

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from fa2_recipes.parallel.shard_loading import gathered
from fa2_recipes.terminal import console

_NEIGHBOURS = 32
# Tokens that never came up in training get the same updates, and end as near copies of each other. The cosine of
# <|im_end|> to its nearest neighbour is 0.9997 in SmolLM2-135M and 0.994 in SmolLM2-360M, which never saw it,
# and 0.972 in SmolLM2-135M-Instruct, which did.
_TWINS = 0.985


def to_train(model: PreTrainedModel, lora: LoraConfig | None, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose rows in the output layer look untrained, unless the adapter trains that layer."""
    head = model.get_output_embeddings()
    if lora is None or type(head) is not nn.Linear:
        return []
    trained = (*(lora.modules_to_save or ()), *(lora.target_modules or ()))
    if any(name.endswith(("lm_head", "embed_out")) for name in trained):
        return []
    with gathered(head), torch.no_grad():
        found = [token for token in ids if token < len(head.weight) and _is_unlearnt(head.weight, token)]
    for token in found:
        console.say("end token", f"the base never learnt token {token}, which ends an answer, so its rows train too")
    return found


def _is_unlearnt(weight: Tensor, token: int) -> bool:
    count = len(weight)
    # Unused tokens gather around it, and at the end.
    near = {*range(token - _NEIGHBOURS, token + _NEIGHBOURS), *range(count - _NEIGHBOURS, count)} - {token}
    others, row = weight[sorted(at for at in near if 0 <= at < count)].float(), weight[token].float()
    ordinary = weight[count // 4 : count // 4 + 4 * _NEIGHBOURS].float()
    centre = ordinary.mean(0)
    # A row that was added later holds zeros or the mean of the others.
    blanks = torch.stack([torch.zeros_like(row), centre, weight.mean(0).float()])
    if (row - blanks).norm(dim=1).min() < 0.01 * (ordinary - centre).norm(dim=1).median():
        return True
    return bool((torch.cosine_similarity(others - centre, (row - centre)[None]) > _TWINS).any())
