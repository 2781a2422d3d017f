"""A model with attention code of its own, which insists on half precision as FlashAttention does."""

import json

import pytest
import tiny

from fa2_recipes import dpo, sft
from fa2_recipes.errors import InputError

CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb


class StrictConfig(LlamaConfig):
    model_type = "strict"


class StrictAttention(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, **ignored):
        shape = (*hidden_states.shape[:2], -1, self.head_dim)
        q, k, v = (part(hidden_states).view(shape).transpose(1, 2) for part in (self.q_proj, self.k_proj, self.v_proj))
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        assert {q.dtype, k.dtype, v.dtype} <= {torch.bfloat16, torch.float16}, "attention got fp32"
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


class StrictForCausalLM(LlamaForCausalLM):
    config_class = StrictConfig

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = StrictAttention(config, index)
"""


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    tiny.save_model(folder)
    (folder / "strict.py").write_text(CODE)
    classes = {"AutoConfig": "strict.StrictConfig", "AutoModelForCausalLM": "strict.StrictForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "strict", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_it_needs_consent(train, strict):
    with pytest.raises(InputError, match="--trust_remote_code"):
        train(sft, model=strict)


@pytest.mark.parametrize("recipe", [sft, dpo])
def test_it_trains_on_stock_trl(train, strict, recipe, capsys):
    run = train(recipe, model=strict, trust_remote_code=True, precision="bf16")

    assert (
        "padded rows: the model cannot be packed safely, as it has attention code of its own" in capsys.readouterr().err
    )
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0]


def test_its_assertion_does_fire_in_fp32(train, strict):
    with pytest.raises(AssertionError, match="attention got fp32"):
        train(sft, model=strict, trust_remote_code=True, precision="fp32")


def test_a_model_that_only_claims_to_be_packable_fails_the_self_check(train, strict, monkeypatch, capsys):
    monkeypatch.setattr("fa2_recipes.execution.route.packing_obstacle", lambda *_: None)
    run = train(sft, model=strict, trust_remote_code=True, precision="bf16")

    assert run.record["results"]["execution"]["path"] == "padded"
    assert "the packed path failed its self-check" in capsys.readouterr().err
