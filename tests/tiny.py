"""Real, tiny models and model-written rows for the tests."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fa2_recipes import cli
from fa2_recipes.attention.backends import attend_gathered
from fa2_recipes.batching.steps import fetch
from fa2_recipes.runs import Run
from fa2_recipes.stored import records

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "blue", "green", "cat", "dog", "bird", "runs", "sleeps", "sings", "over", "under", "near", "the", "a"]
VOCABULARY = 320
# Heads of size 64, which every FlashAttention build has.
SHAPE = dict(
    hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1,
    head_dim=64, max_position_embeddings=512, initializer_range=0.05,
)  # fmt: skip
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
WINDOWS = dict(sliding_window=7, layer_types=["sliding_attention", "full_attention"])
# Low caps, which the tiny models' logits reach.
GEMMA_4 = SHAPE | WINDOWS | dict(global_head_dim=128, final_logit_softcapping=2.0)
DELTA_NET = dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=32, linear_value_head_dim=32)
DELTA_NET |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
FAMILIES = {
    "llama": SHAPE,
    "mistral": SHAPE | dict(sliding_window=7),
    "qwen2": SHAPE | dict(tie_word_embeddings=True, use_sliding_window=True, sliding_window=7, max_window_layers=1),
    "qwen3": SHAPE,
    "gemma2": SHAPE | dict(sliding_window=7, attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "gemma3_text": SHAPE | WINDOWS,
    "phi3": SHAPE | dict(sliding_window=7, original_max_position_embeddings=512, partial_rotary_factor=0.75),
    "gpt2": dict(n_embd=128, n_layer=2, n_head=2, n_positions=512, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "qwen3_moe": SHAPE | EXPERTS,
    "qwen2_moe": SHAPE
    | EXPERTS
    | dict(use_sliding_window=True, sliding_window=7, max_window_layers=2, shared_expert_intermediate_size=64),
    "phimoe": SHAPE | dict(num_local_experts=4, sliding_window=7, router_jitter_noise=0.0),
    # As E2B and E4B: per-layer inputs, and later layers that take the keys of earlier ones.
    "gemma4_text": GEMMA_4
    | dict(
        num_hidden_layers=4, layer_types=2 * WINDOWS["layer_types"], num_kv_shared_layers=2, use_double_wide_mlp=True
    )
    | dict(vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=64),
    # As 12B: the full layers take their values from their keys.
    "gemma4_unified_text": GEMMA_4 | dict(attention_k_eq_v=True, num_global_key_value_heads=1),
    # As 26B-A4B, whose model type is that of the dense sizes.
    "gemma4_moe": GEMMA_4
    | dict(model_type="gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1, hidden_size_per_layer_input=0)
    | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=64),
    "qwen3_5_text": SHAPE | DELTA_NET,
    "qwen3_next": SHAPE | EXPERTS | DELTA_NET | dict(shared_expert_intermediate_size=64),
    "qwen3_5_moe_text": SHAPE | EXPERTS | DELTA_NET | dict(shared_expert_intermediate_size=64),
    # A low limit, which the tiny experts' activations reach.
    "gpt_oss": SHAPE | WINDOWS | dict(num_local_experts=4, num_experts_per_tok=2, swiglu_limit=0.7),
    # A dense first layer, and a shared expert beside the routed ones.
    "glm4_moe": SHAPE | dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=64),
    "ministral": SHAPE | WINDOWS,
    "ministral3": SHAPE
    | dict(
        rope_parameters=dict(
            rope_type="yarn", rope_theta=1e4, factor=64.0, original_max_position_embeddings=8, llama_4_scaling_beta=0.3
        )
    ),
    "granite": SHAPE
    | dict(embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.2, logits_scaling=2.0),
    "olmo3": SHAPE | WINDOWS,
    "smollm3": SHAPE | dict(no_rope_layers=[1, 0]),
    "glm4": SHAPE,
    "mixtral": SHAPE | dict(num_local_experts=4, sliding_window=7),
    "starcoder2": SHAPE | dict(sliding_window=7),
    "mamba": dict(hidden_size=64, num_hidden_layers=2, state_size=4),
    "opt": dict(hidden_size=128, word_embed_proj_dim=128, ffn_dim=192, num_hidden_layers=2, num_attention_heads=2),
    "lfm2": SHAPE | dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
}


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS * 2), "user assistant system"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHATML
    )


def save_model(folder, family="llama", dtype=torch.float32, **changes):
    ids = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=None, eos_token_id=2)
    settings = FAMILIES[family] | ids | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"model_type": family} | settings))
    for name, weight in model.named_parameters():
        # Norms of exactly 1 and biases of exactly 0 would hide a path that ignores them.
        if weight.dim() == 1 or name.endswith("_proj_bias"):
            weight.data += 0.1 * torch.randn_like(weight)
    for name, weight in model.named_parameters():
        # Gemma 4 does not scale its scores. In a trained model the keys' norm does.
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):
            weight.data *= len(weight) ** -0.5
    lengthen_memory(model)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.9)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def lengthen_memory(model):
    """A new delta net forgets its state within a few tokens, and its filters are small. Both would hide a leak."""
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            weight.data.copy_(torch.linspace(-5, -2, len(weight)))
        elif name.endswith("linear_attn.conv1d.weight"):
            weight.data.normal_(std=0.5)


def save_rows(path, task, count=24, seed=0):
    """Rows of uneven length. Chosen or good answers begin with "red" and the others with "blue"."""
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def row():
        prompt = [{"role": "system", "content": "the bird sings"}, {"role": "user", "content": text(20)}]
        if task == "sft":
            return {"messages": [*prompt, {"role": "assistant", "content": f"red {text(12)}"}]}
        if task == "kto":
            good = rng.random() < 0.6
            return {"prompt": prompt, "completion": f"{'red' if good else 'blue'} {text(12)}", "label": good}
        return {"prompt": prompt, "chosen": f"red {text(12)}", "rejected": f"blue {text(12)}"}

    Path(path).write_text("".join(json.dumps(row()) + "\n" for _ in range(count)))
    return str(path)


def argv(**flags):
    words = []
    for name, value in flags.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def run(recipe, **flags):
    """Runs a recipe module in this process. Its errors are raised, not turned into exit codes."""
    recipe.main(cli.parse(recipe.Config, argv(**flags)))
    return Finished(Path(flags["output_dir"]))


@dataclass
class Finished:
    folder: Path

    @property
    def record(self):
        return records.read_run(self.folder)

    @property
    def weights(self):
        paths = list(self.folder.glob("*model*.safetensors"))
        assert paths
        return {name: values for path in paths for name, values in load_file(path).items()}

    @property
    def audit(self):
        """What each check found. Its `ok` tells nothing, as a failed check would have stopped the run."""
        return {row["check"]: row["found"] for row in self.record["audit"]}

    def series(self, name):
        return [entry[name] for entry in records.read_metrics(self.folder) if name in entry]


def distance(ours, theirs):
    """The norm of the difference, over that of `theirs`. Takes tensors or dicts of them."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = (torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs))
    return float((ours.detach().double() - theirs.detach().double()).norm() / theirs.detach().double().norm())


def trainer_of(recipe, **flags):
    """The started trainer that `recipe.main` builds, taken at the moment that it would train."""

    class Taken(Exception):
        pass

    def take(self, trainer):
        trainer.start()
        raise Taken(trainer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Taken) as taken:
        patch.setattr(Run, "train", take)
        run(recipe, **flags)
    return taken.value.args[0]


def wake(model):
    """Gives LoRA's B values, as after some training. With B at zero, A has no gradient to compare."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B.default" in name:
            weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator))
        elif "magnitude" in name:
            weight.data.mul_(1 + 0.1 * torch.randn(weight.shape, generator=generator).to(weight.device))


def step_of(trainer, count=6):
    """The loss and the gradients of one step on the first rows."""
    trainer.model.zero_grad()
    loss = trainer.training_step(trainer.model, {"rows": fetch(trainer.train_dataset, range(count))})
    return float(loss), gradients_of(trainer.model)


def attend_with_logsumexp(backend, query, key, value, layout, options):
    """What a FlashAttention kernel returns, from dense matrices."""
    sums = []
    for q, k in zip(query.split(layout.query_lengths), key.split(layout.key_lengths), strict=True):
        scores = options.scale * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.size(1) // k.size(1), 1))
        scores = options.softcap * (scores / options.softcap).tanh() if options.softcap else scores
        borrowed = len(k) - len(q)
        seen = torch.ones_like(scores).tril(borrowed).triu(borrowed - (options.window or len(k)) + 1)
        sums.append((scores + seen.log()).logsumexp(2).float())
    return attend_gathered(backend, query, key, value, layout, options).contiguous(), torch.cat(sums, 1)


def leave_to_stock(trainer):
    """From here on the trainer runs the stock modules on padded rows."""
    while trainer.forward.packed:
        trainer.forward.step_down("for the comparison")
    trainer.forward.use(trainer.forward.plan)
    return trainer


def stock_step_of(trainer, count=6):
    return step_of(leave_to_stock(trainer), count)


def without_stock_dropout(trainer):
    """Turns off the dropout of adapters outside the fused blocks, whose masks a second pass could not repeat."""
    fused = {member.dropout for projection, _ in trainer.forward.fused.projections() for member in projection.members}
    for name, module in trainer.model.named_modules():
        if name.endswith("lora_dropout.default") and module not in fused:
            module.p = 0.0


def roomy(plan):
    """A plan that takes a whole step in one micro-batch."""
    return replace(plan, capacity=2**20)


def assert_same_step(found, wanted, tolerance=2e-4):
    """Each weight's gradient is held to `tolerance`, but for those that are zero except for rounding."""
    assert found[0] == pytest.approx(wanted[0], rel=2e-5)
    least = 1e-3 * max(float(grad.norm()) for grad in wanted[1].values())
    assert least > 0 and found[1].keys() == wanted[1].keys()
    gaps = {
        name: float((found[1][name] - grad).norm()) / max(float(grad.norm()), least) for name, grad in wanted[1].items()
    }
    assert {name: gap for name, gap in gaps.items() if not gap < tolerance} == {}


def gradients_of(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}
