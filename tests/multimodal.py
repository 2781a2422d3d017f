"""Real, tiny multimodal checkpoints, saved as the published ones are: with towers and the processor's files."""

import json
from pathlib import Path

import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

TEXT = tiny.SHAPE | dict(vocab_size=tiny.VOCABULARY, pad_token_id=0, bos_token_id=None, eos_token_id=2)
WINDOWS = dict(sliding_window=7, layer_types=["sliding_attention", "full_attention"])
VISION = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
QWEN_VISION = dict(
    depth=1, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=128, patch_size=4,
    num_position_embeddings=16,
)  # fmt: skip
# Past the vocabulary, so that no text holds them.
MEDIA = dict(image_token_id=tiny.VOCABULARY, video_token_id=tiny.VOCABULARY + 1)
FAMILIES = {
    "gemma3": dict(
        text_config=TEXT | WINDOWS,
        vision_config=VISION | dict(image_size=16, patch_size=4, vision_use_head=False),
        mm_tokens_per_image=4,
        image_token_index=tiny.VOCABULARY,
    ),
    "gemma4": dict(
        text_config=TEXT
        | WINDOWS
        | dict(global_head_dim=128, vocab_size_per_layer_input=tiny.VOCABULARY, hidden_size_per_layer_input=64),
        vision_config=VISION | dict(num_key_value_heads=2, head_dim=32, patch_size=8, position_embedding_size=16),
        audio_config=dict(hidden_size=64, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=64),
    ),
    "gemma4_unified": dict(
        text_config=TEXT
        | WINDOWS
        | dict(global_head_dim=128, attention_k_eq_v=True, num_global_key_value_heads=1, final_logit_softcapping=30.0),
        vision_config=dict(patch_size=8, pooling_kernel_size=1, mm_embed_dim=64, mm_posemb_size=8, output_proj_dims=64),
        audio_config=dict(audio_embed_dim=64),
    ),
    "mistral3": dict(
        text_config=TEXT | dict(model_type="mistral", sliding_window=None),
        vision_config=VISION | dict(model_type="pixtral", head_dim=32, image_size=16, patch_size=4),
        image_token_index=tiny.VOCABULARY,
        tie_word_embeddings=False,
    ),
    "qwen3_vl": MEDIA
    | dict(
        text_config=TEXT | dict(rope_parameters=dict(rope_type="default", rope_theta=5e5, mrope_section=[12, 10, 10])),
        vision_config=QWEN_VISION | dict(deepstack_visual_indexes=[0]),
    ),
    "qwen3_5": MEDIA
    | dict(
        text_config=TEXT
        | dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=32, linear_value_head_dim=32)
        | dict(linear_num_key_heads=2, linear_num_value_heads=2),
        vision_config=QWEN_VISION,
    ),
}
# With experts, as Qwen3.5-35B-A3B and Gemma-4-26B-A4B.
WITH_EXPERTS = {
    "qwen3_5_moe": MEDIA | dict(text_config=TEXT | tiny.FAMILIES["qwen3_5_moe_text"], vision_config=QWEN_VISION),
    "gemma4_moe": dict(
        model_type="gemma4",
        text_config=TEXT | tiny.FAMILIES["gemma4_moe"],
        vision_config=FAMILIES["gemma4"]["vision_config"],
    ),
}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def save_model(folder, family, dtype=torch.float32, **text_changes):
    """`text_changes` go into the config of the text model."""
    settings = json.loads(json.dumps((FAMILIES | WITH_EXPERTS)[family]))
    settings["text_config"] |= text_changes
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**{"model_type": family} | settings))
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    tiny.lengthen_memory(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    if family == "qwen3_5":
        # The published checkpoints have layers for speculative decoding, which transformers does not load.
        extra = {"mtp.fc.weight": torch.randn(128, 256).to(dtype)}
        save_file(tensors(folder) | extra, Path(folder, "model.safetensors"), {"format": "pt"})
    _save_processor(folder, family)
    return str(folder)


def save_in_4_bits(folder, source, unquantized=None):
    """The checkpoint `source`, stored in NF4 but for the layers in `unquantized`."""
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=unquantized)
    model = load(source, quantization_config=nf4)
    model.save_pretrained(folder)
    _save_processor(folder, model.config.model_type)
    return str(folder)


def load(folder, **options):
    """The whole checkpoint, as plain transformers loads it."""
    options = dict(device_map="cpu", use_kernels=False, attn_implementation="eager") | options
    return AutoModelForImageTextToText.from_pretrained(folder, **options)


def tensors(folder):
    files = Path(folder).glob("model*.safetensors")
    return {key: value.clone() for file in files for key, value in load_file(file).items()}


def tower_tensors(folder):
    """All that is stored beside the text model and its head."""
    return {
        key: value
        for key, value in tensors(folder).items()
        if not {"language_model", "lm_head", "score"} & set(key.split("."))
    }


def _save_processor(folder, family):
    tiny.tokenizer().save_pretrained(folder)
    for name in PROCESSOR_FILES:
        Path(folder, name).write_text(json.dumps({"do_resize": True, "made_for": family}))
