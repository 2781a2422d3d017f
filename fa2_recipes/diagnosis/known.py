"""The errors and warnings that fine-tuning usually meets. docs/errors.md lists the same ones, and a test holds that."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Known:
    title: str
    texts: tuple[str, ...]
    """Parts of the message, as the libraries print it."""
    cause: str
    fix: str
    harmless: bool = False


_RULE = "In your own script, keep what trains in fp32, cast what is frozen to bf16, and run under bf16 autocast."

KNOWN = (
    Known(
        "fp32 reached FlashAttention",
        ("FlashAttention only support fp16 and bf16 data type",),
        "The kernel got fp32 queries, keys or values. They come from fp32 weights outside autocast, as in an "
        "`evaluate()` before `train()`, or from the fp32 norms and embeddings that `prepare_model_for_kbit_training` "
        "makes.",
        "Drop `prepare_model_for_kbit_training`, call `precision.cast_frozen`, and put every call of the model under "
        "`torch.autocast`. Do not cast what trains to bf16. The recipes do all of this.",
    ),
    Known(
        "Attention got mixed dtypes",
        (
            "query and key must have the same dtype",
            "query and value must have the same dtype",
            "Expected query, key, and value to have the same dtype",
        ),
        "fp32 rotary tables made the queries and keys fp32, while the values stayed in half precision. Autocast does "
        "not cast for a kernel from outside PyTorch.",
        "Call `precision.cast_frozen`. A custom attention function must cast all three to the autocast dtype.",
    ),
    Known(
        "A layer got the wrong dtype",
        (
            "mat1 and mat2 must have the same dtype",
            "expected m1 and m2 to have the same dtype",
            "expected mat1 and mat2 to have the same dtype",
            "expected scalar type Float but found",
            "expected scalar type BFloat16 but found",
            "expected scalar type Half but found",
        ),
        "An fp32 weight met half-precision inputs, or the reverse, outside autocast. A trainer's autocast covers the "
        "model's `forward` only, and only once training has begun.",
        "Put the call under `torch.autocast`, also `generate`.",
    ),
    Known(
        "fp16 weights under the gradient scaler",
        ("Attempting to unscale FP16 gradients",),
        "`fp16=True` scales the loss and needs fp32 weights to train, and these were loaded in fp16.",
        "Load what trains in fp32 and keep `fp16=True`. `--precision fp16` does that. Turning `fp16` off hides the "
        "error and gives NaN weights.",
    ),
    Known(
        "bf16 weights under the gradient scaler",
        ("_amp_foreach_non_finite_check_and_unscale_cuda",),
        "`fp16=True` met trainable weights in bf16.",
        "Make what trains fp32, as `precision.fp32_trainable` does. On a GPU with bf16, take `bf16=True` instead.",
    ),
    Known(
        "A loss of 0 and a gradient of NaN",
        ("'grad_norm': nan", "'grad_norm': 'nan'"),
        "With a loss of 0 at every step, the weights are NaN and the Trainer's `logging_nan_inf_filter` hides it. "
        "Pure fp16 does this in one step, because Adam's squared gradients underflow. Under `fp16=True`, a few such "
        "steps with a sound loss are only the scaler settling.",
        f"Throw the result away, and set `logging_nan_inf_filter=False`. {_RULE}",
    ),
    Known(
        "The GPU has no bf16",
        ("Your setup doesn't support bf16/gpu",),
        "`bf16=True`, which is TRL's default, was asked of a GPU before Ampere, or PyTorch finds no GPU.",
        "Take `--precision auto`: fp16 with loss scaling on such a GPU. `fa2-recipes doctor` shows what PyTorch finds.",
    ),
    Known(
        "A 4-bit model was cast",
        ("You cannot cast a bitsandbytes model in a new",),
        "`model.to(dtype)` was called on a quantized model. On any model it would also round the rotary frequencies.",
        "Call `precision.set_compute_dtype` and `precision.cast_frozen`, which cast parameters only.",
    ),
    Known(
        "The 4-bit layers compute in fp32",
        ("but bnb_4bit_compute_dtype=torch.float32",),
        "fp32 is bitsandbytes' default. The results are right, and slow.",
        "Call `precision.set_compute_dtype`. It works also on a pre-quantized checkpoint, which ignores your config.",
    ),
    Known(
        "Nothing is trainable",
        (
            "does not require grad and does not have a grad_fn",
            "You cannot perform fine-tuning on purely quantized models",
        ),
        "The model has no adapter, its adapter was loaded frozen, or reentrant checkpointing cut it off from the loss.",
        "Load the adapter with `is_trainable=True`, and checkpoint with `use_reentrant=False`. `--adapter` does both.",
    ),
    Known(
        "Merging into 4 bits",
        ("Merge lora module to 4-bit linear may get different generations",),
        "PEFT quantizes the sum again, which can round much of the adapter away.",
        "Use `fa2-recipes merge`, which adds in fp32 and measures what is lost.",
    ),
    Known(
        "flash-attn was built for another PyTorch",
        ("flash_attn_2_cuda",),
        "Its compiled part is missing, or does not fit the installed PyTorch or CUDA.",
        "Run `pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir flash-attn`, or uninstall "
        "it: `--attention auto` then takes the same kernel from PyTorch.",
    ),
    Known(
        "flash-attn is missing",
        ("has been toggled on, but it cannot be used", "No module named 'flash_attn'"),
        "`flash_attention_2` was asked for, and the package is not installed or has no GPU.",
        "Take `--attention auto`, which needs no flash-attn. In your own script, take `sdpa`.",
    ),
    Known(
        "The GPU is too old for FlashAttention-2",
        ("FlashAttention only supports Ampere GPUs or newer",),
        "The kernel needs compute capability 8.0. A T4 or a V100 has less.",
        "Take `--attention auto`, which is sdpa there.",
    ),
    Known(
        "A kernel from the Hub is missing",
        ("of 'kernels-community/",),
        "On a GPU, `from_pretrained` fetches kernels from the Hub, and that fails without a network.",
        "Pass `use_kernels=False`, as the recipes do, or set `USE_HUB_KERNELS=NO`.",
    ),
    Known(
        "The build does not know this GPU",
        ("no kernel image is available for execution on the device",),
        "PyTorch, flash-attn or bitsandbytes was compiled without this GPU's architecture.",
        "Install a build that has it. `fa2-recipes doctor` shows which library fails.",
    ),
    Known(
        "Triton has no compiler",
        ("Failed to find C compiler", "Python.h: No such file or directory"),
        "Triton compiles a small launcher the first time that it runs.",
        "Install gcc and Python's headers (python3-dev). Without them the recipes leave Triton out, and are slower.",
    ),
    Known(
        "Out of memory",
        ("CUDA out of memory",),
        "The weights, the optimizer's state and one micro-batch do not fit, or another process took the room.",
        "`fa2-recipes plan` shows what is needed. Lower `--max_length` or `--max_memory`, or take `--method qlora`.",
    ),
    Known(
        "fp32 weights with FlashAttention",
        ("only supports torch.float16 and torch.bfloat16 dtypes",),
        "transformers sees fp32 weights while loading, and cannot know that autocast will follow.",
        "None, if the model runs under autocast. Do not load it in bf16 to silence this: full fine-tuning then loses "
        "most of its updates.",
        harmless=True,
    ),
    Known(
        "Inputs were cast back for FlashAttention",
        ("Casting fp32 inputs back to", "The input hidden states seems to be silently casted in float32"),
        "fp32 norms or embeddings sent fp32 to attention, and transformers cast it down.",
        "None in full fine-tuning. With an adapter, `precision.cast_frozen` saves the memory and the casts.",
        harmless=True,
    ),
    Known(
        "The model is not on the GPU yet",
        ("with a model not initialized on GPU. Please",),
        "The model was loaded on the CPU, and the trainer will move it.",
        "None.",
        harmless=True,
    ),
    Known(
        "The cache is off under checkpointing",
        ("is incompatible with gradient checkpointing",),
        "Training needs no key-value cache, so transformers turns it off.",
        "None.",
        harmless=True,
    ),
    Known(
        "The special tokens were aligned",
        ("The tokenizer has new PAD/BOS/EOS tokens",),
        "The Trainer copied the tokenizer's special tokens into the model's config.",
        "None.",
        harmless=True,
    ),
    Known(
        "An optional CPU kernel is missing",
        ("Failed to load CPU gemm_4bit_forward",),
        "bitsandbytes looked for a faster inference kernel on the Hub, and uses its own instead.",
        "None.",
        harmless=True,
    ),
)


def explain(text: str) -> list[Known]:
    """Everything that `text` holds, errors first. Case, quotes, colours and line breaks do not matter."""
    words = _words(text)
    return [one for one in KNOWN if any(_words(part) in words for part in one.texts)]


def _words(text: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", re.sub(r"\x1b\[[\d;]*m", "", text).lower()))
