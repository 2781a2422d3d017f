"""Writes --system_prompt into the chat template, so that whatever serves the model gives it as training did."""

import re
from typing import Any

import jinja2

from fa2_recipes.data.tokens import variables
from fa2_recipes.errors import InputError, refusing

_SIGNATURE = "{#- the system prompt of training #}\n"
_EARLIER = re.compile(rf"^.*{re.escape(_SIGNATURE)}", re.MULTILINE)
# Jinja would change line breaks that stand in a literal. These escapes are the ones that llama.cpp reads too.
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})


def set_default(tokenizer: Any, prompt: str) -> None:
    """Makes `prompt` the system message of each chat that has none, in place of that of an earlier run."""
    message = f"{{'role': 'system', 'content': '{prompt.translate(_ESCAPES)}'}}"
    line = f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = [{message}] + messages %}}{{%- endif %}}"
    line += _SIGNATURE
    variables.edit_template(
        tokenizer, lambda source: _EARLIER.sub(lambda _: line, source) if _SIGNATURE in source else line + source
    )
    fix = "Leave it out, or give a --chat_template that writes system messages."
    with refusing("The chat template refuses --system_prompt", fix, (jinja2.TemplateError,)):
        text = tokenizer.apply_chat_template([{"role": "user", "content": "Question"}], tokenize=False)
    # A template may act on a word such as /no_think and remove it.
    if prompt.split() and not any(word in text for word in prompt.split()):
        raise InputError("The chat template leaves --system_prompt out.", fix)
