"""Tiny real tokenizers, and short ways to write rows and to read what is trained."""

import json
import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
END = "<|im_end|>"
# For each of TRL's templates: its BOS, its EOS, its end of turn, and its other control tokens.
STYLES = {
    "smollm2": (None, END, END, ["<|im_start|>"]),
    "qwen2_5_training": (None, "<|endoftext|>", END, ["<|im_start|>"]),
    "llama3": ("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"]),
    "llama3_2": ("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"]),
    "mistral": ("<s>", "</s>", "</s>", []),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>", ["<start_of_turn>"]),
    "gemma3": ("<bos>", "<eos>", "<end_of_turn>", ["<start_of_turn>"]),
    "qwen3": (None, END, END, ["<|im_start|>"]),
    "qwen3_8": (None, END, END, ["<|im_start|>"]),
    "phi3": ("<s>", "<|endoftext|>", "<|end|>", ["<|user|>", "<|assistant|>", "<|system|>"]),
    "deepseek_r1_distill": ("<s>", *["<\uff5cend\u2581of\u2581sentence\uff5c>"] * 2, []),
    "deepseekv3": ("<s>", *["<\uff5cend\u2581of\u2581sentence\uff5c>"] * 2, []),
    "gptoss": (None, "<|return|>", "<|return|>", ["<|start|>", "<|end|>", "<|call|>", "<|message|>", "<|channel|>"]),
}
_CORPUS = ["the user and the assistant\n\n\nthe  answer is here.\n\n  the end", "Hello there, what is it?\n \n"] * 5


@cache
def _vocabulary(sentencepiece):
    if sentencepiece:
        letters = sorted(set("\u2581theusrand."))
        tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, "\u2581t", "he", "\u2581the"]
        merges = [("\u2581", "t"), ("h", "e"), ("\u2581t", "he")]
        backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges, byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
        return backend.to_str()
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend.to_str()


def make_tokenizer(style="smollm2", template=True):
    """Mistral's style gets a tokenizer that, like SentencePiece, puts a space before the first word."""
    bos, eos, end, others = STYLES[style]
    backend = Tokenizer.from_str(_vocabulary(style == "mistral"))
    backend.add_special_tokens([token for token in (bos, eos, end, *others) if token])
    if style.startswith(("qwen3", "deepseek")):
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if bos:
        special = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special)
    source = (TEMPLATES / f"{style}.jinja").read_text(encoding="utf-8") if template else None
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=source)


def stock_tokenizer(name):
    """A tokenizer with one of TRL's templates, in which each tag that the template writes is a token."""
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tags = r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>|</?assistant>'
    backend = Tokenizer.from_str(_vocabulary(False))
    backend.add_special_tokens(["<bos>", "<eos>", *sorted(set(re.findall(tags, source)))])
    backend.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", source))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source)


def stock_model(name):
    """A model folder in the working directory, with `stock_tokenizer`."""
    tokenizer = stock_tokenizer(name)
    tokenizer.save_pretrained(name)
    LlamaConfig(vocab_size=len(tokenizer)).save_pretrained(name)
    return name


def make_model(folder, style="smollm2", template=True, **settings):
    """A model folder without weights, which `prepare` must not need."""
    tokenizer = make_tokenizer(style, template)
    tokenizer.save_pretrained(folder)
    LlamaConfig(**{"vocab_size": len(tokenizer), "max_position_embeddings": 8192} | settings).save_pretrained(folder)
    return str(folder)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def trained_spans(tokenizer, ids, labels):
    groups = groupby(zip(ids, labels, strict=True), lambda both: both[1] != -100)
    return [tokenizer.decode([label for _, label in group]) for trained, group in groups if trained]


def answers(prepared):
    """For each kept row, the trained spans without their end token."""
    spans = (trained_spans(prepared.tokenizer, row["input_ids"], row["labels"]) for row in prepared.kept)
    return [[span.removesuffix(END) for span in row] for row in spans]


def turns(prepared, index=0):
    """The roles and texts of a ChatML row or of a pair's prompt, without the template's own system prompt."""
    row = prepared.kept[index]
    text = prepared.tokenizer.decode(row.get("input_ids") or row["prompt_ids"])
    found = [tuple(turn.removeprefix("<|im_start|>").split("\n", 1)) for turn in text.split(END + "\n")]
    return [(role, said.removesuffix(END)) for role, said in found if said and "SmolLM" not in said]


def exchanges(prepared):
    """The question and the answer of each kept row."""
    return [(turns(prepared, at)[0][1], spans[0]) for at, spans in enumerate(answers(prepared))]
