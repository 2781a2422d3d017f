"""The routers' balancing loss on packed rows. A shared beginning counts once for each sequence that has it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from fa2_recipes.attention.layout import upload
from fa2_recipes.batching.packing import Packed


@contextmanager
def measured(base: PreTrainedModel, packed: Packed) -> Iterator[dict[str, Tensor]]:
    """A forward pass inside, with `output_router_logits`, puts its `aux_loss` in the dict."""
    found = {}

    def measure(_decoder: Any, _inputs: Any, outputs: Any) -> None:
        hidden, logits = outputs.last_hidden_state, outputs.router_logits
        uses = upload(np.bincount(np.concatenate(packed.places)), hidden.device)
        active = base.config.get_text_config().num_experts_per_tok
        # TRL takes this function for every family. Its mask works as a weight for each token.
        found["aux_loss"] = (
            load_balancing_loss_func(logits, logits[0].size(-1), active, uses) if logits else hidden.new_zeros(())
        )

    with base.get_decoder().register_forward_hook(measure):
        yield found
