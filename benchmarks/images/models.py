"""Vision-language models of real shapes with random weights, saved with a tokenizer and their processor's files.

python -m benchmarks.images.models SHAPE TOKENIZER FOLDER
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.shapes import LONGEST, SHAPES


@dataclass(frozen=True)
class Shape:
    config: dict
    marks: dict[str, str]
    """The config's name for each special token's id, and the token."""
    placeholder: str
    """What the chat template writes for an image."""
    image_processor: dict
    processor: dict


def _qwen(text: dict, tower: dict, sections: list[int]) -> Shape:
    text = {name: value for name, value in text.items() if name not in ("model_type", "rope_theta")}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}}
    marks = {f"{name}_token_id": f"<|{name}|>" for name in ("vision_start", "vision_end")}
    return Shape(
        config={"model_type": "qwen2_5_vl", "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
        | {"vision_config": tower | {"out_hidden_size": text["hidden_size"]}},
        marks=marks | {f"{name}_token_id": f"<|{name}_pad|>" for name in ("image", "video")},
        placeholder="<|vision_start|><|image_pad|><|vision_end|>",
        image_processor={"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056},
        processor={"processor_class": "Qwen2_5_VLProcessor"},
    )


def _gemma(text: dict, tower: dict, tokens: int) -> Shape:
    side = tower["image_size"]
    return Shape(
        config={"model_type": "gemma3", "text_config": text, "mm_tokens_per_image": tokens}
        | {"vision_config": tower | {"patch_size": 14, "vision_use_head": False}},
        marks={"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
        | {"image_token_index": "<image_soft_token>"},
        placeholder="<start_of_image>",
        image_processor={"image_processor_type": "Gemma3ImageProcessor", "size": {"height": side, "width": side}},
        processor={"processor_class": "Gemma3Processor", "image_seq_length": tokens},
    )


_SIGLIP = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size")
_TINY = SHAPES["tiny"] | {"vocab_size": 49216, "tie_word_embeddings": True}
VISION_SHAPES = {
    "qwen2.5-vl-3b": _qwen(SHAPES["qwen2.5-3b"], {"hidden_size": 1280}, [16, 24, 24]),
    "gemma-3-4b": _gemma(SHAPES["gemma-3-4b"], dict(zip(_SIGLIP, (1152, 4304, 27, 16, 896), strict=True)), 256),
    # These two are small enough to try the benchmark on a CPU.
    "tiny-qwen": _qwen(_TINY, {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 2}, [8, 12, 12]),
    "tiny-gemma": _gemma(
        {name: value for name, value in _TINY.items() if name != "rope_theta"}
        | {"model_type": "gemma3_text", "head_dim": 64},
        dict(zip(_SIGLIP, (64, 64, 1, 2, 56), strict=True)),
        4,
    ),
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Every contender keeps these in 16 bits.
UNQUANTIZED = ["lm_head", "model.visual", "model.vision_tower", "model.multi_modal_projector"]


def save(shape: Shape, tokenizer_name: str, folder: Path) -> None:
    """Saves the model with its text layers in NF4."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

    # Gemma's processor asks the tokenizer for its marks by these names.
    named = {name.removesuffix("_index"): mark for name, mark in shape.marks.items() if name.endswith("_index")}
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=LONGEST, **named)
    tokenizer.add_tokens(list(shape.marks.values()), special_tokens=True)
    # Unsloth wants a pad token other than the EOS.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", shape.placeholder)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    marks = {name: tokenizer.convert_tokens_to_ids(mark) for name, mark in shape.marks.items()}
    config = AutoConfig.for_model(**shape.config | marks | {"text_config": shape.config["text_config"] | ids})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):
            weight.data.normal_(std=0.02)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        llm_int8_skip_modules=UNQUANTIZED,
    )
    options = {"quantization_config": four_bits, "dtype": torch.bfloat16, "device_map": {"": device}}
    model = type(model).from_pretrained(
        None, config=config, state_dict=model.state_dict(), use_kernels=False, **options
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(shape.image_processor | shape.processor))
    (folder / "processor_config.json").write_text(json.dumps(shape.processor))


if __name__ == "__main__":
    save(VISION_SHAPES[sys.argv[1]], sys.argv[2], Path(sys.argv[3]))
