"""Makes sure that the chat template ends an answer with a token, so that the model can learn to stop."""

from typing import Any

from fa2_recipes.data.tokens import added
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.data.tokens.variables import edit_template

_EOS = "{% if not add_generation_prompt and messages[-1]['role'] == 'assistant' %}{{ eos_token }}{% endif %}"


def complete(tokenizer: Any) -> str:
    """Adds what is missing to the tokenizer or to its template. Returns a clause that says what, or ""."""
    template = Template(tokenizer)
    if not template.ends.tokens:
        # Jinja drops a template's last newline.
        edit_template(tokenizer, lambda source: source.removesuffix("\n") + _EOS)
        return f"it ends no turn with a token, so {tokenizer.eos_token} is put after the last answer"
    if (end := template.ends.tokens[0]) not in template.controls:
        added.add(tokenizer, [end], added.ENDS)
        return f"it ends a turn with {end}, which is added to the model's tokens"
    return ""
