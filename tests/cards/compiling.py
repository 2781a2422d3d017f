"""Compiles every launch of training and generating for a card that is not here, and prints what each needs.

PYTHONPATH=tests python tests/cards/compiling.py 86

The models run on the CPU. Each operation has its kernel compiled and not launched, and then runs its reference. The
choices that depend on the card see its published properties.
"""

import functools
import json
import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from fa2_recipes.ops import dispatch

# The shared memory that a block may ask for, in KiB, by compute capability. From CUDA's programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 120: 99}
WIDE = dict(hidden_size=512, intermediate_size=1408, num_attention_heads=8, num_key_value_heads=2, head_dim=128)
DELTA_HEADS = dict(linear_key_head_dim=128, linear_value_head_dim=128)
# The family, its changes from the tiny shape, and the flags.
MODELS = [
    ("llama", WIDE | dict(num_hidden_layers=1), {}),
    ("llama", WIDE | dict(num_hidden_layers=1), dict(lora_dropout=0.1)),
    ("gemma2", dict(head_dim=256), {}),
    ("gemma4_unified_text", dict(head_dim=256, global_head_dim=512), {}),
    ("qwen3", dict(head_dim=256, num_hidden_layers=1), dict(method="full")),
    ("gpt_oss", dict(num_attention_heads=8), {}),
    ("qwen3_5_text", DELTA_HEADS, {}),
]


def pretend(capability):
    """Call it before the operations are imported. Returns the most shared memory of each kernel compiled so far."""
    needs, run, target = {}, JITFunction.run, GPUTarget("cuda", capability, 32)
    answers = dict(get_current_device=0, get_current_stream=0, get_current_target=target)
    driver.set_active(SimpleNamespace(**{name: lambda *_, one=one: one for name, one in answers.items()}))

    def compile_only(self, *args, grid, warmup, **options):
        shared = run(self, *args, grid=grid, warmup=True, **options).metadata.shared
        name = f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}"
        needs[name] = max(shared, needs.get(name, 0))

    JITFunction.run = compile_only
    dispatch.by_device = lambda kernel, reference: lambda *args: (kernel(*args), reference(*args))[1]
    properties = SimpleNamespace(shared_memory_per_block_optin=1024 * SHARED_MEMORY[capability])
    torch.cuda.get_device_capability = lambda _: divmod(capability, 10)
    torch.cuda.get_device_properties = lambda _: properties

    def on_card(module, *names):
        for name in names:
            asks = functools.partial(getattr(module, name), torch.device("cuda"))
            setattr(module, name, lambda _, *args, asks=asks: asks(*args))

    from fa2_recipes.ops import segments, tiles

    on_card(tiles, "suits")
    on_card(segments, "suits", "tile")
    from fa2_recipes.ops import attention_forward, cell_copy, nf4, paged_attention

    on_card(paged_attention, "_settings")
    attend, dequantize, copy = attention_forward.kernel, nf4.reference, cell_copy.reference
    attention_forward.kernel = lambda *args: [one.zero_() for one in attend(*args)]
    nf4.reference = lambda jobs, *rest: (nf4.kernel(jobs, *rest)(), dequantize(jobs, *rest))

    def copy_cells(cells, sources):
        if all(cell.dim() == 2 and cell.stride(1) == 1 for cell in cells) and cells:
            cell_copy.kernel(cells, sources)()
        copy(cells, sources)

    cell_copy.reference = copy_cells
    return needs


def exercise(folder, dtype, flags):
    """A training pass on rows that share a prompt, and decoding steps with dense and with stored weights."""
    import tiny

    from fa2_recipes import cli, models, precision, sft
    from fa2_recipes.batching import Row, TokenSequence
    from fa2_recipes.execution.forward import Forward
    from fa2_recipes.execution.route import ForwardSettings
    from fa2_recipes.generation.engine import Engine
    from fa2_recipes.generation.requests import Request, Sampling

    products = flags.pop("frozen_products", None)
    model = models.load(cli.parse(sft.Config, tiny.argv(model=folder, **flags)), dtype)
    precision.set_compute_dtype(model, dtype)
    precision.cast_frozen(model, dtype)
    forward = Forward(model.train(), dtype, ForwardSettings(frozen_products=products))
    # The self-check would refuse kernels that compute nothing.
    forward._is_checked = True
    forward.fuse()
    rows = [Row([TokenSequence.of(range(5, 14), range(first, first + 5)) for first in (20, 30)])]
    sum(one.sum() for one in forward.log_probs(rows)[0]).backward()
    model.eval()
    for cached in (0, len(forward.fused.layers)) if forward.fused else ():
        forward.fused.cache(cached)
        with torch.no_grad():
            requests = [Request(list(range(5, 14)), 2, (at,)) for at in range(2)]
            Engine(forward).generate(requests, Sampling(temperature=1.0), lambda _: None)


def beside_the_models(dtype):
    """The launches that a CPU's run does not reach: the convolution before TRL's scan, and distillation's loss."""
    from fa2_recipes.attention.delta import Heads
    from fa2_recipes.attention.layout import Layout
    from fa2_recipes.fused import delta_kernels
    from fa2_recipes.ops import divergence, head_sums

    heads, layout = Heads(2, 4, 128, 128), Layout([9], [torch.arange(9).numpy()], torch.device("cpu"))
    qkv, weight = (torch.ones(shape, dtype=dtype, requires_grad=True) for shape in ((9, 1024), (1024, 4)))
    parts = delta_kernels._Convolution.apply(qkv, weight, heads, delta_kernels._plan(layout, 4)[1], False)
    sum(part.sum() for part in parts).backward()
    head_sums.add_up(torch.ones(2, 9, 2, 2, 128, dtype=dtype), torch.ones(9, 2, 128, dtype=dtype))
    logits, plain = torch.zeros(2, 151936, dtype=dtype), (1.0, None)
    divergence.kernel(logits, logits, torch.zeros(2).long(), torch.zeros(2, 4), True, 0.5, (plain, plain))


def main(capability):
    needs, dtype = pretend(capability), torch.bfloat16 if capability >= 80 else torch.float16
    import tiny

    from fa2_recipes.fused.fp8_projection import Fp8Projection
    from fa2_recipes.generation import engine

    def product(_, rows, weight, scales, out=None):
        return torch.zeros(len(rows.values), weight.size(1), dtype=dtype) if out is None else out.zero_()

    Fp8Projection._product = product
    # Attention's kernel computes nothing here, which the engine's check would notice.
    engine._TOLERANCE[2] = math.inf
    in_fp8 = [(*MODELS[0][:2], dict(frozen_products="fp8"))] * (capability >= 89)
    with tempfile.TemporaryDirectory() as scratch:
        for at, (family, shape, flags) in enumerate(MODELS + in_fp8):
            exercise(tiny.save_model(Path(scratch, str(at)), family, **shape), dtype, flags)
    beside_the_models(dtype)
    print(json.dumps(needs))


if __name__ == "__main__":
    main(int(sys.argv[1]))
