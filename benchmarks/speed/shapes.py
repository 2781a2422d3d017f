"""Models of real shapes with random weights. Speed and memory do not depend on the values.

python benchmarks/speed/shapes.py SHAPE TOKENIZER FOLDER [--bf16]
"""

import functools
import sys
from pathlib import Path

LONGEST = 131072
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_LLAMA = {"rope_theta": 500000.0, "rms_norm_eps": 1e-5}
_GEMMA_3 = {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 1024}
_GEMMA_4 = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
_E4B = _GEMMA_4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18}
_12B = _GEMMA_4 | {"sliding_window": 1024, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_31B = _12B | {"num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0}
_HEADS_128 = {"head_dim": 128}
_EXPERTS = _HEADS_128 | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN_3_5 = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_GPT_OSS = {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
_A3B = _QWEN_3_5 | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_A4B = _12B | {"num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
_A4B |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_SHAPES = {
    "llama-3-8b": ("llama", 128256, False, (4096, 14336, 32, 32, 8), _LLAMA),
    "llama-3-70b": ("llama", 128256, False, (8192, 28672, 80, 64, 8), _LLAMA),
    "mistral-7b": ("mistral", 32768, False, (4096, 14336, 32, 32, 8), {"sliding_window": None}),
    "mistral-small-24b": ("mistral", 131072, False, (5120, 32768, 40, 32, 8), _HEADS_128 | {"sliding_window": None}),
    "qwen2.5-0.5b": ("qwen2", 151936, True, (896, 4864, 24, 14, 2), _LLAMA),
    "qwen2.5-3b": ("qwen2", 151936, True, (2048, 11008, 36, 16, 2), _LLAMA),
    "qwen2.5-7b": ("qwen2", 152064, False, (3584, 18944, 28, 28, 4), _LLAMA),
    "qwen2.5-14b": ("qwen2", 152064, False, (5120, 13824, 48, 40, 8), _LLAMA),
    "qwen3-8b": ("qwen3", 151936, False, (4096, 12288, 36, 32, 8), _HEADS_128),
    "qwen3-32b": ("qwen3", 151936, False, (5120, 25600, 64, 64, 8), _HEADS_128),
    "qwen3-30b-a3b": ("qwen3_moe", 151936, False, (2048, 6144, 48, 32, 4), _EXPERTS),
    "qwen3-30b-a3b-8-layers": ("qwen3_moe", 151936, False, (2048, 6144, 8, 32, 4), _EXPERTS),
    "gpt-oss-20b": ("gpt_oss", 201088, False, (2880, 2880, 24, 64, 8), _GPT_OSS),
    "gpt-oss-20b-8-layers": ("gpt_oss", 201088, False, (2880, 2880, 8, 64, 8), _GPT_OSS),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", 248320, False, (2048, 512, 40, 16, 2), _A3B),
    "qwen3.5-4b": ("qwen3_5_text", 248320, True, (2560, 9216, 32, 16, 4), _QWEN_3_5),
    "qwen3.5-27b": (
        "qwen3_5_text",
        248320,
        False,
        (5120, 17408, 64, 24, 4),
        _QWEN_3_5 | {"linear_num_value_heads": 48},
    ),
    "gemma-2-9b": ("gemma2", 256000, True, (3584, 14336, 42, 16, 8), {"head_dim": 256}),
    "gemma-3-4b": ("gemma3_text", 262208, True, (2560, 10240, 34, 8, 4), _GEMMA_3),
    "gemma-3-12b": ("gemma3_text", 262208, True, (3840, 15360, 48, 16, 8), _GEMMA_3),
    "gemma-4-e4b": ("gemma4_text", 262144, True, (2560, 10240, 42, 8, 2), _E4B),
    "gemma-4-12b": ("gemma4_unified_text", 262144, True, (3840, 15360, 48, 16, 8), _12B),
    "gemma-4-26b-a4b": ("gemma4_text", 262144, True, (2816, 2112, 30, 16, 8), _A4B),
    "gemma-4-31b": ("gemma4_text", 262144, True, (5376, 21504, 60, 32, 16), _31B),
    "phi-4": ("phi3", 100352, False, (5120, 17920, 40, 40, 10), {}),
    "granite-3-8b": ("granite", 49159, True, (4096, 12800, 40, 32, 8), {}),
    "olmo-3-7b": ("olmo3", 100278, False, (4096, 11008, 32, 32, 32), {}),
    "smollm3-3b": ("smollm3", 128256, True, (2048, 11008, 36, 16, 4), {}),
    "glm-4-9b": ("glm4", 151552, False, (4096, 13696, 40, 32, 2), {}),
    "tiny": ("llama", 49152, False, (128, 256, 2, 2, 1), _LLAMA),
    "tiny-teacher": ("llama", 49280, False, (192, 256, 2, 3, 1), _LLAMA),
    "tiny-experts": ("gpt_oss", 49152, False, (128, 64, 2, 2, 1), _GPT_OSS | {"num_local_experts": 8}),
}
SHAPES = {
    name: {"model_type": family, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    | {"max_position_embeddings": LONGEST, **more}
    | dict(zip(_FIELDS, sizes, strict=True))
    for name, (family, vocabulary, tied, sizes, more) in _SHAPES.items()
}


@functools.cache
def matrix_weights(shape: str) -> tuple[int, int]:
    """The weights of the decoder's matrices that one token meets, and those in the head."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from fa2_recipes.models import experts

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]))
    linears = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear))
    routed = sum(experts.active(model.config) * stack.shape[1:].numel() for _, stack in experts.all_stacks(model))
    return sum(linear.weight.numel() for linear in linears) + routed, model.get_output_embeddings().weight.numel()


def save(shape: str, tokenizer_name: str, folder: Path, quantized: bool = True) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=LONGEST)
    # Unsloth wants a pad token other than the EOS.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**SHAPES[shape], **ids)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for attention in (layer.self_attn for layer in model.get_decoder().layers if hasattr(layer, "self_attn")):
        # Gemma 4 does not scale its scores. In a trained model the keys' norm does.
        if attention.scaling == 1 and hasattr(attention, "k_norm"):
            attention.k_norm.weight.data.fill_(attention.head_dim**-0.5)
    if quantized:
        four_bits = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        options = {"quantization_config": four_bits, "dtype": torch.bfloat16, "device_map": {"": device}}
        model = type(model).from_pretrained(
            None, config=config, state_dict=model.state_dict(), use_kernels=False, **options
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    save(sys.argv[1], sys.argv[2], Path(sys.argv[3]), quantized="--bf16" not in sys.argv)
