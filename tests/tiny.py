"""Real, tiny models and model-written rows for the tests."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fa2_recipes import cli, records
from fa2_recipes.attention.backends import attend_gathered
from fa2_recipes.batching.rows import fetch
from fa2_recipes.runs import Run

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
FAMILIES = {
    "llama": SHAPE,
    "mistral": SHAPE | dict(sliding_window=7),
    "qwen2": SHAPE | dict(tie_word_embeddings=True, use_sliding_window=True, sliding_window=7, max_window_layers=1),
    "qwen3": SHAPE,
    "gemma2": SHAPE | dict(sliding_window=7, attn_logit_softcapping=2.0),
    "gemma3_text": SHAPE | dict(sliding_window=7, layer_types=["sliding_attention", "full_attention"]),
    "phi3": SHAPE | dict(sliding_window=7, original_max_position_embeddings=512),
    "gpt2": dict(n_embd=128, n_layer=2, n_head=2, n_positions=512, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "qwen3_moe": SHAPE | EXPERTS,
    "qwen2_moe": SHAPE
    | EXPERTS
    | dict(use_sliding_window=True, sliding_window=7, max_window_layers=2, shared_expert_intermediate_size=64),
    "phimoe": SHAPE | dict(num_local_experts=4, sliding_window=7, router_jitter_noise=0.0),
    "gemma4_text": SHAPE
    | dict(
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=7,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=16,
    ),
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
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **FAMILIES[family] | ids | changes))
    for weight in model.parameters():
        # Norms of exactly 1 and biases of exactly 0 would hide a path that ignores them.
        if weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_rows(path, task, count=24, seed=0):
    """Rows of uneven length. Chosen answers begin with "red" and rejected ones with "blue", which can be learnt."""
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def row():
        prompt = [{"role": "system", "content": "the bird sings"}, {"role": "user", "content": text(20)}]
        if task == "sft":
            return {"messages": [*prompt, {"role": "assistant", "content": f"red {text(12)}"}]}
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
        (path,) = self.folder.glob("*model.safetensors")
        return load_file(path)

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


def step_of(trainer, count=6):
    """The loss and the gradients of one step on the first rows."""
    trainer.model.zero_grad()
    loss = trainer.training_step(trainer.model, {"rows": fetch(trainer.train_dataset, range(count))})
    return float(loss), gradients_of(trainer.model)


def attend_with_sums(backend, query, key, value, layout, options):
    """What a FlashAttention kernel returns, from dense matrices."""
    sums = []
    for q, k in zip(query.split(layout.query_lengths), key.split(layout.key_lengths), strict=True):
        scores = options.scale * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.size(1) // k.size(1), 1))
        borrowed = len(k) - len(q)
        seen = torch.ones_like(scores).tril(borrowed).triu(borrowed - (options.window or len(k)) + 1)
        sums.append((scores + seen.log()).logsumexp(2).float())
    return attend_gathered(backend, query, key, value, layout, options).contiguous(), torch.cat(sums, 1)


def gradients_of(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}
