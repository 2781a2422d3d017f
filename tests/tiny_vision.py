"""Real, tiny vision-language models in their published layouts, with drawn images and model-written rows.

Each folder holds weights, a tokenizer with the family's image tokens, a chat template and the processor's files.
"""

import copy
import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import multimodal
import tiny
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from tokenizers import processors
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    BaseImageProcessor,
    PreTrainedTokenizerFast,
    ProcessorMixin,
)
from transformers.utils import is_torchvision_available

VOCABULARY = 384
load = multimodal.load


@dataclass
class Layout:
    """What a family's published folder holds. A value in `config` that is one of `tokens` becomes that token's id."""

    config: dict
    tokens: list[str]
    template: str
    image_processor: dict
    processor: dict
    eos: str = "<|im_end|>"
    bos: str | None = None
    adds_bos: bool = True
    named_tokens: dict = field(default_factory=dict)
    plain_tokens: tuple = ()


def _content(image, text="part.text", string="m.content"):
    """The part of a template that writes a message's content: a string, or a list of parts."""
    return (
        f"{{% if m.content is string %}}{{{{ {string} }}}}{{% else %}}{{% for part in m.content %}}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'text' %}}{{{{ {text} }}}}{{% endif %}}"
        "{% endfor %}{% endif %}"
    )


QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    + _content("<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Gemma 3 has no system turn: that text opens the first user turn.
GEMMA_3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% for m in messages if m.role != 'system' %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if loop.first and system %}{{ (system if system is string else system[0].text) + '\\n\\n' }}{% endif %}"
    + _content("<start_of_image>", "part.text | trim", "m.content | trim")
    + "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
GEMMA_4_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    + _content("<|image|>", "part.text | trim", "m.content | trim")
    + "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ {'system': '[SYSTEM_PROMPT]', 'user': '[INST]'}.get(m.role, '') }}"
    + _content("[IMG]")
    + "{{ {'system': '[/SYSTEM_PROMPT]', 'user': '[/INST]'}.get(m.role, eos_token) }}{% endfor %}"
)
# Like the first published ones, these two read only lists of parts, and write nothing for a plain string.
SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
# LLaVA puts a turn's images before its text, and writes neither a start token nor an end token.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)

TEXT = tiny.SHAPE | dict(vocab_size=VOCABULARY)
VISION = multimodal.VISION | dict(num_hidden_layers=2, image_size=16, patch_size=4)
PIXELS = dict(do_convert_rgb=True, do_resize=True, do_rescale=True, do_normalize=True, resample=3)
PIXELS |= dict(image_mean=[0.5, 0.5, 0.5], image_std=[0.5, 0.5, 0.5])


def _qwen(processor, text, vision):
    """A token covers 8 x 8 pixels, and an image has 4 to 64 tokens."""
    marks = {f"{name}_token_id": f"<|{name}|>" for name in ("vision_start", "vision_end")}
    marks |= {f"{name}_token_id": f"<|{name}_pad|>" for name in ("image", "video")}
    tower = dict(depth=2, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=128, patch_size=4)
    limits = dict(size=dict(shortest_edge=256, longest_edge=4096))
    if processor == "Qwen2_5_VLProcessor":
        limits = dict(min_pixels=256, max_pixels=4096)
    return Layout(
        config=marks | dict(text_config=TEXT | text, vision_config=tower | vision),
        tokens=list(marks.values()),
        template=QWEN_TEMPLATE,
        image_processor=PIXELS
        | limits
        | dict(image_processor_type="Qwen2VLImageProcessor", patch_size=4, merge_size=2, temporal_patch_size=2),
        processor=dict(processor_class=processor),
    )


def _gemma_4(text, vision):
    """An image has up to 70 tokens, the least that the processor allows."""
    names = dict(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>")
    names |= dict(boa_token="<|audio>", audio_token="<|audio|>", eoa_token="<audio|>")
    ids = {f"{name}_{'index' if name == 'eoa_token' else 'id'}": token for name, token in names.items()}
    tower = multimodal.FAMILIES["gemma4"]["vision_config"] | dict(patch_size=4, pooling_kernel_size=2)
    return Layout(
        config=ids
        | dict(model_type="gemma4", video_token_id="<|video|>", text_config=TEXT | text | dict(vocab_size=VOCABULARY))
        | dict(vision_config=tower | dict(position_embedding_size=160) | vision),
        tokens=["<bos>", "<|turn>", "<turn|>", "<|video|>", *names.values()],
        template=GEMMA_4_TEMPLATE,
        image_processor=dict(
            image_processor_type="Gemma4ImageProcessor", patch_size=4, pooling_kernel_size=2, max_soft_tokens=70
        )
        | dict(image_mean=[0.0, 0.0, 0.0], image_std=[1.0, 1.0, 1.0]),
        processor=dict(
            processor_class="Gemma4Processor",
            image_seq_length=70,
            feature_extractor=dict(feature_extractor_type="Gemma4AudioFeatureExtractor"),
            video_processor=dict(video_processor_type="Gemma4VideoProcessor"),
        ),
        eos="<turn|>",
        bos="<bos>",
        adds_bos=False,
        named_tokens=names,
    )


def _llava(processor, image_processor, **tiles):
    """CLIP's tower. A tile of 16 x 16 pixels has 16 tokens."""
    return Layout(
        config=tiles
        | dict(text_config=TEXT | dict(model_type="llama"), image_token_index="<image>", image_seq_length=16)
        | dict(vision_config=VISION | dict(model_type="clip_vision_model", num_hidden_layers=3)),
        tokens=["<s>", "</s>", "<image>"],
        template=LLAVA_TEMPLATE,
        image_processor=PIXELS
        | tiles
        | dict(image_processor_type=image_processor, size=dict(shortest_edge=16), crop_size=dict(height=16, width=16)),
        processor=dict(processor_class=processor, patch_size=4, num_additional_image_tokens=1)
        | dict(image_token="<image>", vision_feature_select_strategy="default"),
        eos="</s>",
        bos="<s>",
        named_tokens=dict(image_token="<image>"),
    )


def _rope(sections, **others):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=1e3, mrope_section=sections, **others))


GEMMA_3_TOKENS = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
MISTRAL_IMAGE_TOKENS = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
SMOLVLM_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
LAYOUTS = {
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor", _rope([8, 12, 12]), dict(window_size=16, fullatt_block_indexes=[1], tokens_per_second=2)
    ),
    # The tower's first two layers also feed the first two of three text layers.
    "qwen3_vl": _qwen(
        "Qwen3VLProcessor",
        _rope([12, 10, 10], mrope_interleaved=True) | dict(num_hidden_layers=3),
        dict(depth=3, num_position_embeddings=16, deepstack_visual_indexes=[0, 1]),
    ),
    "qwen3_5": _qwen(
        "Qwen3VLProcessor",
        tiny.DELTA_NET | _rope([3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.25),
        dict(num_position_embeddings=16, deepstack_visual_indexes=[]),
    ),
    # 16 tokens an image, which is more than the window. The newlines around an image merge with their neighbours.
    "gemma3": Layout(
        config={f"{name}_index": token for name, token in GEMMA_3_TOKENS.items()}
        | dict(text_config=TEXT | tiny.WINDOWS, mm_tokens_per_image=16)
        | dict(vision_config=VISION | dict(image_size=32, vision_use_head=False)),
        tokens=["<bos>", "<start_of_turn>", "<end_of_turn>", *GEMMA_3_TOKENS.values()],
        template=GEMMA_3_TEMPLATE,
        image_processor=PIXELS | dict(image_processor_type="Gemma3ImageProcessor", size=dict(height=32, width=32)),
        processor=dict(processor_class="Gemma3Processor", image_seq_length=16),
        eos="<end_of_turn>",
        bos="<bos>",
        named_tokens=GEMMA_3_TOKENS,
        plain_tokens=("\n\n", "\n\n\n", "\n\n\n\n"),
    ),
    # As 31B: an image's tokens see each other in the sliding layers.
    "gemma4": _gemma_4(
        tiny.FAMILIES["gemma4_unified_text"]
        | dict(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
        dict(standardize=True),
    ),
    # As E2B and E4B: causal, with per-layer inputs and a tower whose linear layers clip.
    "gemma4_e2b": _gemma_4(
        tiny.FAMILIES["gemma4_text"] | dict(vocab_size_per_layer_input=VOCABULARY), dict(use_clipped_linears=True)
    ),
    # A token covers 8 x 8 pixels, and each row of them ends with a mark.
    "mistral3": Layout(
        config=dict(text_config=TEXT | dict(model_type="mistral", sliding_window=None), image_token_index="[IMG]")
        | dict(vision_config=VISION | dict(model_type="pixtral", head_dim=32, image_size=48))
        | dict(tie_word_embeddings=False),
        tokens=["<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", *MISTRAL_IMAGE_TOKENS],
        template=MISTRAL_TEMPLATE,
        image_processor=PIXELS
        | dict(image_processor_type="PixtralImageProcessor", patch_size=4, size=dict(longest_edge=48)),
        processor=dict(processor_class="PixtralProcessor", patch_size=4, spatial_merge_size=2),
        eos="</s>",
        bos="<s>",
    ),
    # Up to 2 x 2 tiles and one of the whole image, with 4 tokens each.
    "smolvlm": Layout(
        config=dict(model_type="idefics3", image_token_id="<image>", scale_factor=2, vision_config=VISION)
        | dict(text_config=TEXT | dict(model_type="llama", architectures=["VLlama3ForCausalLM"])),
        tokens=["<global-img>", *SMOLVLM_TILE_TOKENS, "<fake_token_around_image>", "<image>", "<end_of_utterance>"],
        template=SMOLVLM_TEMPLATE,
        image_processor=PIXELS
        | dict(image_processor_type="Idefics3ImageProcessor", resample=1, do_image_splitting=True, do_pad=True)
        | dict(size=dict(longest_edge=32), max_image_size=dict(longest_edge=16)),
        processor=dict(processor_class="Idefics3Processor", image_seq_len=4),
        eos="<end_of_utterance>",
        bos="<|im_start|>",
        adds_bos=False,
    ),
    "llava": _llava("LlavaProcessor", "CLIPImageProcessor"),
    "llava_next": _llava(
        "LlavaNextProcessor", "LlavaNextImageProcessor", image_grid_pinpoints=[[16, 32], [32, 16], [32, 32]]
    ),
}  # fmt: skip
# A family that the project does not describe, and which so takes the plain path.
OTHER = "llava_next"
FAMILIES = [name for name in LAYOUTS if name != OTHER]


def save_model(folder, family="smolvlm", dtype=torch.float32, **text_changes):
    """Saves the model of `LAYOUTS[family]`. `text_changes` go into the config of its text model."""
    layout = LAYOUTS[family]
    tokenizer = save_processor(folder, layout)
    settings = {
        name: tokenizer.convert_tokens_to_ids(value) if value in layout.tokens else copy.deepcopy(value)
        for name, value in layout.config.items()
    }
    ids = dict(pad_token_id=0, bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id)
    settings["text_config"] |= ids | text_changes
    if settings.get("model_type") == "idefics3":
        settings["pad_token_id"] = 0
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**{"model_type": family} | settings))
    _enliven(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.generation_config.update(**ids)
    model.save_pretrained(folder)
    if family == "qwen2_5_vl":
        _flatten_config(folder)
    if family in ("gemma3", "llava", "llava_next"):
        _nest_tower(folder)
    return str(folder)


def save_processor(folder, layout):
    """Writes the tokenizer, the template and the processor's files, and returns the tokenizer."""
    backend = tiny.tokenizer().backend_tokenizer
    backend.add_tokens(list(layout.plain_tokens))
    backend.add_special_tokens(layout.tokens)
    if layout.bos and layout.adds_bos:
        start = [(layout.bos, backend.token_to_id(layout.bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{layout.bos} $A", special_tokens=start)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=layout.bos,
        eos_token=layout.eos,
        pad_token="<|endoftext|>",
        chat_template=layout.template,
        **layout.named_tokens,
    )
    tokenizer.save_pretrained(folder)
    kind = dict(processor_class=layout.processor["processor_class"])
    files = {"preprocessor_config.json": layout.image_processor | kind, "processor_config.json": layout.processor}
    if "video_processor" in layout.processor:
        files = {"processor_config.json": layout.processor | dict(image_processor=layout.image_processor)}
    elif layout.processor == kind:
        del files["processor_config.json"]
    for name, settings in files.items():
        Path(folder, name).write_text(json.dumps(settings, indent=2))
    if layout.template == LLAVA_TEMPLATE:
        # Only LLaVA's processor has the template. Its tokenizer has none.
        Path(folder, "chat_template.jinja").unlink()
        Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": layout.template}))
    return tokenizer


def _enliven(model):
    """Replaces the initial values that would hide a mistake, such as a projector of zeros."""
    text = {id(weight) for weight in (*model.get_decoder().parameters(), *model.lm_head.parameters())}
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
        elif id(weight) not in text:
            weight.data.normal_(std=0.1)
        if model.config.model_type == "gemma4" and name.endswith("k_norm.weight"):
            weight.data *= len(weight) ** -0.5
    for name, buffer in model.named_buffers():
        if name.endswith(("std_scale", "layer_scalar")):
            buffer.fill_(0.9)
        elif name.endswith(("input_min", "output_min", "input_max", "output_max")):
            buffer.fill_(2.5 if name.endswith("max") else -2.5)
    tiny.lengthen_memory(model)


def _nest_tower(folder):
    """The published keys of SigLIP and CLIP have one more level, which transformers drops as it loads them."""
    stored = multimodal.tensors(folder)
    nested = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in stored.items()}
    save_file(nested, Path(folder, "model.safetensors"), {"format": "pt"})


def _flatten_config(folder):
    """Qwen2.5-VL's published config has the text model's settings at the top."""
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config |= dict(rope_theta=rope["rope_theta"], rope_scaling=dict(type="mrope", mrope_section=rope["mrope_section"]))
    path.write_text(json.dumps(config, indent=2))


def draw(width=40, height=24, seed=0):
    """An RGB image of coloured boxes, another one for each seed."""
    rng = random.Random(seed)
    image = Image.new("RGB", (width, height), tuple(rng.choices(range(256), k=3)))
    for _ in range(8):
        left, top = rng.randrange(width), rng.randrange(height)
        box = (left, top, left + rng.randint(2, max(2, width // 2)), top + rng.randint(2, max(2, height // 2)))
        ImageDraw.Draw(image).rectangle(box, fill=tuple(rng.choices(range(256), k=3)))
    return image


def save_rows(path, task="sft", count=12, seed=0):
    """Rows with one, one, two and no images in turn, of unequal sizes, which are saved beside `path`.

    The first two of each four rows have the same text. `task` is sft, dpo, kto or grpo.
    """
    rng, path, rows = random.Random(seed), Path(path), []
    for number in range(count):
        if number % 4 != 1:
            question, good, bad = (" ".join(rng.choices(tiny.WORDS, k=rng.randint(1, 6))) for _ in range(3))
        names = [f"{path.stem}-{number}-{place}.png" for place in range((1, 1, 2, 0)[number % 4])]
        for name in names:
            draw(rng.randint(16, 48), rng.randint(16, 48), rng.random()).save(path.parent / name)
        prompt = [{"role": "user", "content": [*({"type": "image"} for _ in names), *as_parts(question)]}]
        answers = {
            "sft": {"messages": [*prompt, {"role": "assistant", "content": as_parts(f"red {good}")}]},
            "dpo": {"prompt": prompt, "chosen": f"red {good}", "rejected": f"blue {bad}"},
            "kto": {"prompt": prompt, "completion": f"red {good}" if number % 3 else f"blue {bad}"}
            | {"label": bool(number % 3)},
            "grpo": {"prompt": prompt, "answer": "red"},
        }
        rows.append(answers[task] | {"images": names})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def as_parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def processor(folder):
    """The checkpoint's own processor, as plain transformers loads it.

    Without torchvision, those of Qwen and Gemma 4 lack their part for videos, and Mistral's is `PillowPixtral`.
    """
    if is_torchvision_available():
        return AutoProcessor.from_pretrained(folder)
    name = json.loads(next(Path(folder).glob("*processor_config.json")).read_text())["processor_class"]
    if name == "PixtralProcessor":
        return PillowPixtral.from_pretrained(folder)
    stock = getattr(transformers, name)
    if "video_processor" not in stock.get_attributes():
        return stock.from_pretrained(folder)
    unchecked = type(name, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked.from_pretrained(folder, video_processor=BaseImageProcessor())


class PillowPixtral(ProcessorMixin):
    """Mistral's layout of an image, over its Pillow image processor. The real processor imports torchvision."""

    image_token = "[IMG]"

    def __init__(self, image_processor, tokenizer, chat_template, patch_size, spatial_merge_size):
        self.side = patch_size * spatial_merge_size
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        image_processor.patch_size = self.side
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def replace_image_token(self, image_inputs, image_idx, **kwargs):
        height, width = image_inputs["image_sizes"][image_idx]
        return "[IMG_BREAK]".join(["[IMG]" * (width // self.side)] * (height // self.side)) + "[IMG_END]"


def stock_inputs(processor, messages, images=(), add_generation_prompt=False):
    """What plain transformers gives the model for one chat. `images` are Pillow's, one for each image part."""
    images = iter(images)

    def filled(content):
        return [part | {"image": next(images)} if part["type"] == "image" else part for part in as_parts(content)]

    chat = [message | {"content": filled(message["content"])} for message in messages]
    return processor.apply_chat_template(
        chat, add_generation_prompt=add_generation_prompt, tokenize=True, return_dict=True, return_tensors="pt"
    )
