"""Loads the tokenizer, and gives it the special tokens and the chat template that training and inference share."""

import json
from pathlib import Path
from typing import Any

from fa2_recipes.config.data import is_jinja
from fa2_recipes.config.model import ModelConfig
from fa2_recipes.data.tokens import added, end_token, image_parts, system, variables, wrapping
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError
from fa2_recipes.lookup import hub

PLAIN = (
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}"
    "{{ 'Assistant:\\n' + message['content'] + eos_token + '\\n' }}"
    "{% else %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] + '\\n' }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
JOINED = (
    "{% for message in messages %}"
    "{{ message['content'] }}{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)


def load_tokenizer(config: ModelConfig) -> Any:
    """The tokenizer of --adapter or else of the base model, with a pad token and a chat template."""
    return load(config, hub.model_config(config))[0]


def load(config: ModelConfig, architecture: Any) -> tuple[Any, str]:
    """The tokenizer, and in words where its template comes from."""
    name, revision, owner = hub.base_name(config), hub.base_revision(config), "model"
    if config.adapter and hub.find_file(config.adapter, "tokenizer_config.json"):
        name, revision, owner = config.adapter, None, "adapter"
    tokenizer = _from_pretrained(
        name, revision=revision, trust_remote_code=config.trust_remote_code, config=architecture
    )
    if tokenizer.eos_token is None:
        raise InputError(f"The tokenizer of {name} has no EOS token.", "Set eos_token in its tokenizer_config.json.")
    if tokenizer.pad_token is None:
        # Labels come from spans and never from ids, so a pad that equals EOS hides no end of turn.
        tokenizer.pad_token = tokenizer.eos_token
    # Qwen2.5-VL's tokenizer has a template for text alone, and its processor one for images.
    has_template = tokenizer.chat_template and (not config.has_images or image_parts.writes_images(tokenizer))
    if not has_template and (file := hub.find_file(name, "chat_template.json", revision)):
        tokenizer.chat_template = _processor_template(file)
    origin = _choose_template(tokenizer, getattr(config, "chat_template", None), owner)
    variables.edit_template(tokenizer, wrapping.unwrapped)
    image_parts.complete(tokenizer, config.has_images)
    if system_prompt := getattr(config, "system_prompt", None):
        system.set_default(tokenizer, system_prompt)
        origin += ", with --system_prompt"
    pairs = getattr(config, "chat_template_kwargs", ())
    variables.set_defaults(tokenizer, variables.parse(pairs))
    origin += f", with {' '.join(pairs)}" * bool(pairs)
    if named := getattr(config, "special_tokens", ()):
        added.add(tokenizer, named, added.NAMED)
    if config.adds_end_token and (change := end_token.complete(tokenizer)):
        origin += f"; {change}"
    if added.named(tokenizer):
        added.reveal(tokenizer, tokenizer.convert_ids_to_tokens(Template(tokenizer).stop_token_ids()))
    return tokenizer, origin


def _choose_template(tokenizer: Any, choice: str | None, owner: str) -> str:
    """Sets the template that --chat_template names, and says where it comes from."""
    if choice is None and tokenizer.chat_template:
        return f"the {owner}'s own"
    bos = "{{ bos_token }}" if added.adds_bos(tokenizer) else ""
    if choice is None:
        tokenizer.chat_template = bos + PLAIN
        return f"a plain one that ends each answer in {tokenizer.eos_token}, as the {owner} has none"
    if choice.lower() == "none":
        tokenizer.chat_template = bos + JOINED
        return f"none: the turns are joined as they are, and each answer ends in {tokenizer.eos_token}"
    if is_jinja(choice):
        if "messages" not in choice:
            raise InputError("The text of --chat_template is no chat template.", "Give Jinja that renders `messages`.")
        tokenizer.chat_template = choice
        return "the one that --chat_template spells out"
    tokenizer.chat_template = _named_template(choice)
    return f"from {choice}"


def _processor_template(file: Path) -> str:
    """Some multimodal checkpoints keep their template only in the processor's file, which the tokenizer ignores."""
    try:
        return json.loads(file.read_bytes())["chat_template"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is damaged: it holds no chat template.", "Restore it from a copy.") from error


def _from_pretrained(name: str, **options: Any) -> Any:
    from transformers import AutoTokenizer

    hub.fetch(name, options.get("revision"), "tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
    with hub.explained(name):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without its files, a tokenizer still loads, and turns any text into nothing.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} holds no tokenizer files.", "Copy the model's tokenizer files into it.")
    return tokenizer


def _named_template(choice: str) -> Any:
    path = Path(choice)
    if path.is_file():
        try:
            template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read {choice} as UTF-8 text.", "Check the file after --chat_template.") from error
        if "messages" not in template or path.suffix == ".json":
            raise InputError(f"{choice} is not a chat template.", "Give a Jinja file that renders `messages`.")
        return template
    if "{" in choice or (path.suffix in (".jinja", ".jinja2", ".j2", ".txt") and not path.is_dir()):
        fix = "--chat_template takes a Jinja file, a model's name or folder, or `none`."
        raise InputError(f"The chat template file {choice[:80]} does not exist.", fix)
    if file := hub.find_file(choice, "chat_template.jinja"):
        return _named_template(str(file))
    if not (template := _from_pretrained(choice, trust_remote_code=False).chat_template):
        raise InputError(f"{choice} has no chat template.", "Give --chat_template an instruct model, or a Jinja file.")
    return template
