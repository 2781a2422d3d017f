"""The tokenizer that is saved with a reward model. It writes a chat as training did, up to the token that is scored.

A server scores the last token that the template writes. The model's own template goes on after the end of the turn,
often with a newline, and may open the last answer otherwise than the prompt of training did.
"""

import copy
from typing import Any

from fa2_recipes.data.rows import Chat, Findings
from fa2_recipes.data.tokens import added, wrapping
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.data.tokens.template import Setting, Template, undated
from fa2_recipes.data.tokens.variables import edit_template

_CHAT = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
# Keeps the end of the prompt and the start of the answer from becoming one token. Unicode reserves it for such uses.
_BORDER = "\ufdd0"
# `header` and `written_end` are what the template writes around a last answer. Training had `opening` and `lead`
# before it, and `scored_end` after it.
_BODY = """\
{%- if not add_generation_prompt and messages[-1]['role'] == 'assistant' %}
    {%- set ending = scored_end if text.endswith(written_end) else '' %}
    {%- set text = text.removesuffix(written_end) if text.endswith(written_end) else text.rstrip() %}
    {%- set before, found, said = text.rpartition(header) if header else ('', '', '') %}
    {%- set is_plain = found and messages[-2]['role'] == 'user' and not (think_end and think_end in said) %}
    {%- if is_plain and header != opening + lead %}
        {%- if think_end and think_end in messages[-1]['content'] %}
            {%- set thought = messages[-1]['content'].partition(think_end)[0].lstrip().removeprefix(think_start) %}
            {%- set lead = thought_start + thought.strip('\\n') + thought_end %}
            {%- set said = said.lstrip('\\n') %}
        {%- endif %}
        {%- set text = before + opening + lead + said %}
    {%- endif %}
    {%- set text = text + ending %}
{%- endif %}
{{- text }}"""


def tokenizer_for_servers(tokenizer: Any) -> Any:
    """A copy of a reward model's `tokenizer`, whose `apply_chat_template` gives the tokens that the run scores."""
    template = Template(tokenizer)
    prompt, answer = Rendering(template, Chat(_CHAT), Findings()).exchange(1)
    apart, (joined,) = encode(tokenizer, [[prompt, answer], [prompt + answer]])
    needs_border = apart[0] + apart[1] != joined
    served = _with_border(tokenizer) if needs_border else copy.copy(tokenizer)

    header, _, written_end = template.render(_CHAT, Setting()).rpartition("Question")[2].rpartition("Answer")
    lead, _, scored_end = answer.rpartition("Answer")
    start, end = markers if (markers := template.reasoning.markers) else ("", "")
    values = {
        "header": header,
        "opening": prompt.rpartition("Question")[2] + _BORDER * needs_border,
        "lead": lead,
        "written_end": written_end,
        # Training scores the last token that is not the pad token, as transformers does. vLLM scores the last.
        "scored_end": scored_end.removesuffix(tokenizer.pad_token),
        "think_start": start.strip(),
        "think_end": end.strip(),
        "thought_start": "" if markers and markers.opened_by(prompt) else start,
        "thought_end": end,
    }
    body = "".join(f"{{%- set {name} = {value!r} %}}\n" for name, value in values.items()) + _BODY
    edit_template(served, lambda source: wrapping.wrapped(undated(source), body))
    return served


def _with_border(tokenizer: Any) -> Any:
    """A copy that splits the text at `_BORDER` and drops it. It has the generic class, as others rebuild that step."""
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    steps = [pre_tokenizers.Split(_BORDER, "removed"), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    settings = {name: getattr(tokenizer, name) for name in ("chat_template", "model_max_length", "padding_side")}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, **settings, **tokenizer.special_tokens_map, **added.listings(tokenizer)
    )
