"""Chat templates take an image as a part of a message's content. Some take nothing but lists of parts."""

import re
from typing import Any

import jinja2

from fa2_recipes.data.rows import IMAGE, Message
from fa2_recipes.data.tokens.added import adds_bos
from fa2_recipes.data.tokens.variables import edit_template

_QUESTION = {"type": "text", "text": "Question"}
_AS_PARTS = (
    "{%- set given = namespace(messages=[]) %}{%- for turn in messages %}"
    "{%- set parts = [{'type': 'text', 'text': turn['content']}] if turn['content'] is string else turn['content'] %}"
    "{%- set given.messages = given.messages + [{'role': turn['role'], 'content': parts}] %}"
    "{%- endfor %}{%- set messages = given.messages %}{#- text is taken as a part #}\n"
)


def as_parts(message: Message) -> Message:
    """A message whose text has the places of images, with its content as a list of parts. Any other as it is."""
    if not isinstance(content := message.get("content"), str) or IMAGE not in content:
        return message
    pieces = filter(None, re.split(f"({IMAGE})", content))
    return message | {
        "content": [{"type": "image"} if one == IMAGE else {"type": "text", "text": one} for one in pieces]
    }


def complete(tokenizer: Any, has_images: bool) -> None:
    """Makes a processor's template write by itself what the processor makes of it.

    LLaVA's reads only lists of parts, and leaves BOS to the tokenizer.
    """
    if wants_parts := "Question" not in _rendered(tokenizer, "Question") and "Question" in _rendered(
        tokenizer, [_QUESTION]
    ):
        edit_template(tokenizer, lambda source: _AS_PARTS + source)
    if (wants_parts or has_images) and _lacks_bos(tokenizer):
        edit_template(tokenizer, lambda source: "{{- bos_token }}" + source)


def is_complete(tokenizer: Any) -> bool:
    return writes_images(tokenizer) and not _lacks_bos(tokenizer)


def _lacks_bos(tokenizer: Any) -> bool:
    return adds_bos(tokenizer) and not _rendered(tokenizer, "Question").startswith(tokenizer.bos_token)


def writes_images(tokenizer: Any) -> bool:
    """Whether the template writes something for an image part, and does not only print the list."""
    text = _rendered(tokenizer, [{"type": "image"}, _QUESTION])
    return "Question" in text and repr(_QUESTION) not in text and text != _rendered(tokenizer, [_QUESTION])


def _rendered(tokenizer: Any, content: Any) -> str:
    try:
        return tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        return ""
