"""Tiny models with real chat templates, and a sampler that draws given tokens. The engine and its cache are real."""

import json
import re
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import episode_tools
import tiny
import torch
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from fa2_recipes import cli, data, models, sft
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.generation import decoding_step, fallback, sampler
from fa2_recipes.generation.engine import Engine
from fa2_recipes.generation.requests import Sampling
from fa2_recipes.rollouts.equipment import Equipment
from fa2_recipes.rollouts.playing import Player, Rules

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ENDS = {"llama3_1": "<|eot_id|>", "gptoss": "<|return|>", "gemma3": "<end_of_turn>", "gemma4": "<turn|>"}
ENDS |= {"glm4moe": "<|endoftext|>", "olmo3_instruct": "<|endoftext|>", "mistral_large_4": "</s>"}
END = "<|im_end|>"


def tokenizer_of(template):
    """Each tag that the template writes is a token."""
    source, tokenizer = (TEMPLATES / f"{template}.jinja").read_text(), tiny.tokenizer()
    if template == "qwen2_5":
        # Whole phrases as tokens keep the prompts with tools short.
        texts = [source, *(json.dumps(get_json_schema(tool)) for tool in (episode_tools.add, episode_tools.echo))]
        phrases = re.findall(r"[A-Z][\w ,.:]{20,}|(?:\"[a-z]+\": [{\"]\w*\"?,? ?){2,}", " ".join(texts))
        tokenizer.add_tokens(sorted(set(phrases)))
    tags = sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]', source)))
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": tags})
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response|function_calls)>", source))))
    tokenizer.chat_template, tokenizer.eos_token = source, ENDS.get(template, END)
    return tokenizer


def save_model(folder, template, family="llama"):
    tokenizer = tokenizer_of(template)
    shape = dict(vocab_size=384, max_position_embeddings=4096, eos_token_id=tokenizer.eos_token_id)
    tiny.save_model(folder, family, **shape)
    tokenizer.save_pretrained(folder)
    return str(folder)


def call(name, **arguments):
    """As Qwen writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def ids_of(tokenizer, turns):
    return [tokenizer.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn for turn in turns]


def script(patch, tokens_of):
    """Each episode draws `tokens_of(request)`, turn after turn. The engine's self-check still draws at random."""
    batch, load, begin = [], decoding_step.DecodingStep.load, fallback._Draw.__init__

    def loading(step, running, *others):
        batch[:] = [held.request for held in running]
        load(step, running, *others)

    def beginning(draw, requests, *others):
        batch[:] = requests
        begin(draw, requests, *others)

    def sample(logits, uniform, seen, sampling, *others):
        if not batch[0].pauses:
            return sampler.sample(logits, uniform, seen, sampling, *others)
        tokens = torch.tensor([[*chain(*tokens_of(one)), 0][len(one.drawn)] for one in batch])
        return tokens, (logits.float() / (sampling.temperature or 1)).log_softmax(1).gather(1, tokens[:, None])[:, 0]

    patch.setattr(decoding_step.DecodingStep, "load", loading)
    patch.setattr(fallback._Draw, "__init__", beginning)
    for module in (decoding_step, fallback):
        patch.setattr(module, "sample", sample)


def question(text="What now?", **columns):
    messages, reference = [{"role": "user", "content": text}], {"role": "assistant", "content": ""}
    return data.Question("rows line 1", messages, None, reference, columns, [], [])


class Table:
    """A model, on which scripted episodes are played."""

    def __init__(self, folder, **settings):
        model = models.load(cli.parse(sft.Config, tiny.argv(model=folder, method="lora")), torch.float32)
        tiny.wake(model)
        self.engine = Engine(Forward(model.eval(), torch.float32, ForwardSettings(**settings)))
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def play(self, patch, scripts, tools=(), environment=None, tokens=900, rows=None, rules=None, **flags):
        player = Player(Equipment(tools, environment, EpisodeFlags(**flags)), self.tokenizer)
        scripts = [ids_of(self.tokenizer, turns) for turns in scripts]
        rules = Rules(tokens, Sampling(temperature=1.0), **rules or {})
        with patch.context() as own, player.equipment.stage() as stage:
            script(own, lambda request: scripts[request.seed[0]])
            opened = player.open(stage, rows or [question()] * len(scripts))
            return player.play(stage, self.engine, opened, rules, [(at,) for at in range(len(scripts))])
