"""Models of real shapes with random 4-bit weights. Speed and memory do not depend on the values."""

import sys
from pathlib import Path

COMMON = {"max_position_embeddings": 32768, "rope_theta": 500000.0, "rms_norm_eps": 1e-5}
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SHAPES = {
    "llama-3-8b": ("llama", 128256, False, (4096, 14336, 32, 32, 8)),
    "qwen2.5-3b": ("qwen2", 151936, True, (2048, 11008, 36, 16, 2)),
    "qwen2.5-14b": ("qwen2", 152064, False, (5120, 13824, 48, 40, 8)),
    "tiny": ("llama", 49152, False, (128, 256, 2, 2, 1)),
}
SHAPES = {
    name: {"model_type": family, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    | dict(zip(_FIELDS, sizes, strict=True))
    for name, (family, vocabulary, tied, sizes) in _SHAPES.items()
}


def frozen_weights(shape: str) -> tuple[int, int]:
    """The weights in the layers' matrices, and those in the head."""
    hidden, inner, layers, heads, key_heads = (SHAPES[shape][name] for name in _FIELDS)
    per_layer = hidden * (3 * inner + 2 * hidden + 2 * hidden // heads * key_heads)
    return layers * per_layer, hidden * SHAPES[shape]["vocab_size"]


def save(shape: str, tokenizer_name: str, folder: Path, quantized: bool = True) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=COMMON["max_position_embeddings"])
    # Unsloth wants a pad token other than the EOS.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**SHAPES[shape], **COMMON, **ids)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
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
