"""How much does the GPU's fast accumulation change the FP8 products of a trained model?

    python -m benchmarks.fp8_accumulation --data gsm8k-train.jsonl --operands operands.safetensors --output sums.json

A forward and a backward pass give the operands of each kind of product, in a few layers. They are kept in --operands,
so that a machine without the model can multiply them. That needs a GPU with FP8.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import stored
from fa2_recipes.ops import fp8

# The layers that the fused blocks multiply as one.
PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
LAYERS, TOKENS, SAMPLE = 6, 384, 32
# The samples are repeated to this size. A small product would be split along its sums, which shortens them.
SIZE = 4096


def sample(rows: Tensor, weight: fp8.Rounded, by_power: bool = False) -> dict[str, Tensor]:
    """Some tokens and outputs of `rows @ weight.T`. Terms of one sign make large sums, so half are the largest."""
    exact = rows @ weight.values.float().T
    tokens, outputs = (
        torch.cat([sizes.topk(SAMPLE // 2).indices, torch.linspace(0, len(sizes) - 1, SAMPLE // 2).long()])
        for sizes in (exact.norm(dim=1), (exact * weight.scales).norm(dim=0))
    )
    rounded = fp8.rounded(rows[tokens], by_power=by_power)
    return {
        "rows": rounded.values,
        "weight": weight.values[outputs],
        "scales": rounded.scales[:, None] * weight.scales[outputs],
        "unrounded": (exact * weight.scales)[tokens][:, outputs],
    }


def operands(name: str, data: Path) -> dict[str, Tensor]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    rows = map(json.loads, data.read_bytes().splitlines()[:8])
    sides = (("user", "question"), ("assistant", "answer"))
    chat = [{"role": role, "content": row[column]} for row in rows for role, column in sides]
    ids, seen = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"][:, :TOKENS], {}

    def note(module: torch.nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        output.retain_grad()
        seen[module] = inputs[0].detach()[0], output

    layers = model.requires_grad_(False).model.layers
    groups = {
        (index, kind): [layers[index].get_submodule(one) for one in names]
        for index in torch.linspace(0, len(layers) - 1, LAYERS).round().long().tolist()
        for kind, names in PRODUCTS.items()
    }
    for module in (module for group in groups.values() for module in group):
        module.register_forward_hook(note)
    model.enable_input_require_grads()
    model(input_ids=ids, labels=ids).loss.backward()
    found = {}
    for (index, kind), group in groups.items():
        weight = fp8.rounded(torch.cat([module.weight for module in group]))
        # The last token predicts nothing.
        dy = torch.cat([seen[module][1].grad[0, :-1] for module in group], dim=1)
        transposed = fp8.Rounded(weight.values.T, torch.ones(weight.values.size(1)))
        # The activation's kernels round their results by powers of two.
        passes = {"forward": sample(seen[group[0]][0], weight, by_power=kind == "down")}
        passes["backward"] = sample(dy * weight.scales, transposed, by_power=kind == "gate_up")
        for way, parts in passes.items():
            found |= {f"{kind}, {way}/{index}/{part}": values.contiguous() for part, values in parts.items()}
    return found


def errors(rows: Tensor, weight: Tensor, scales: Tensor, unrounded: Tensor) -> dict[str, float]:
    """Each is relative to the exact sums of the rounded operands."""
    exact, ones = rows.double() @ weight.double().T * scales, torch.ones(SIZE, 1, device=rows.device)
    left, right = (one.view(torch.uint8).repeat(SIZE // SAMPLE, 1).view(fp8.E4M3) for one in (rows, weight))
    found = {"terms": rows.size(1), "rounding": float((unrounded - exact).norm() / exact.norm())}
    for name, is_fast in (("fast", True), ("full", False)):
        sums = torch._scaled_mm(left, right.T, ones, ones.T, out_dtype=torch.bfloat16, use_fast_accum=is_fast)
        sums = sums[:SAMPLE, :SAMPLE].double() * scales
        found[name] = float((sums - exact).norm() / exact.norm())
        found[f"{name}_shrinks"] = 1 - float((sums * exact).sum() / exact.square().sum())
    return found


def of_one_sign(terms: int) -> dict[str, Tensor]:
    """The worst case, which shows that the measurement sees the loss."""
    rows, weight = torch.randn(2, SAMPLE, terms, generator=torch.Generator().manual_seed(0)).abs()
    return sample(rows, fp8.rounded(weight))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="laid out as a Llama")
    parser.add_argument("--data", type=Path, help="JSON Lines of question and answer")
    parser.add_argument("--operands", type=Path, required=True, help="written, unless it exists")
    parser.add_argument("--output", type=Path, help="default: only write the operands")
    options = parser.parse_args()
    if not options.operands.exists():
        save_file(operands(options.model, options.data), options.operands)
    if not options.output:
        return
    samples, products = defaultdict(dict, {("one sign", "0"): of_one_sign(16384)}), defaultdict(dict)
    for key, values in load_file(options.operands).items():
        product, layer, part = key.split("/")
        samples[product, layer][part] = values
    for (product, layer), parts in samples.items():
        products[product][layer] = errors(**{part: values.cuda() for part, values in parts.items()})
    stored.write(options.output, {"model": options.model, "products": products})
    for product, layers in products.items():
        print(product, max(layers.values(), key=lambda one: one["fast"]))


if __name__ == "__main__":
    main()
