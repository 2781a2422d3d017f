"""The variables of a chat template, such as `enable_thinking`, which --chat_template_kwargs or a column sets."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

import jinja2
from jinja2 import meta

from fa2_recipes.config import fields
from fa2_recipes.errors import InputError, did_you_mean

# transformers sets these itself, or takes them as options of `apply_chat_template`.
_RESERVED = re.compile(
    r"messages|conversation|tools|chat_template|add_generation_prompt|continue_final_message|tokenize|padding"
    r"|truncation|max_length|return_\w+|tokenizer_kwargs|self|raise_exception|strftime_now|(bos|eos|pad|unk)_token"
)
_SIGNATURE = "{#- the default in training #}"
_DATE_DEFAULT = re.compile(rf"set date_string = (.*) %\}}\{{%- endif %\}}{re.escape(_SIGNATURE)}")
_QUESTION = [{"role": "user", "content": "Question"}]
_WORD = re.compile(r"[a-z_]{1,20}")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse(pairs: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE words as variables. A value is read as JSON where it is JSON, and else as text."""
    return with_switch({key: _value(text) for key, _, text in (pair.partition("=") for pair in pairs)})


def with_switch(variables: dict[str, Any]) -> dict[str, Any]:
    """`variables` with enable_thinking as a boolean. A template would take "no", "false" or 0 for true."""
    if (value := variables.get("enable_thinking")) is None:
        return variables
    try:
        return variables | {"enable_thinking": fields.convert("enable_thinking", value, bool)}
    except InputError as error:
        raise InputError(
            f"chat_template_kwargs sets enable_thinking to {value!r:.40}.", "Give true or false."
        ) from error


def _value(text: str) -> Any:
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else json.loads(text, parse_constant=str)
    except ValueError:
        return text


def read_by(tokenizer: Any) -> set[str]:
    """The variables that the tokenizer's chat template takes from its caller."""
    sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    return {name for source in sources for name in _undeclared(source) if not _RESERVED.fullmatch(name)}


@lru_cache(maxsize=8)
def _undeclared(source: str) -> set[str]:
    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # Only transformers knows this tag.
    try:
        return meta.find_undeclared_variables(jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))
    except jinja2.TemplateSyntaxError as error:
        cause = f"Even on a plain question and answer, the chat template fails: {error.message}"
        raise InputError(cause, "Give another one with --chat_template.") from error


def has_default(source: str, name: str) -> bool:
    """Whether `set_defaults` has set `name` in a template, in this run or in an earlier one."""
    ours = takewhile(lambda line: line.startswith("{%- if ") and line.endswith(_SIGNATURE), source.splitlines())
    return any(line.startswith(f"{{%- if {name} ") for line in ours)


def set_defaults(tokenizer: Any, variables: dict[str, Any]) -> None:
    """Writes `variables` into the template as its defaults, so that whatever serves the model uses them too."""
    if not variables:
        return
    known = read_by(tokenizer)
    for name in variables:
        if name not in known:
            fix = f"{did_you_mean(name, known)} Leave it out, or give a --chat_template that reads it."
            raise InputError(f"--chat_template_kwargs sets {name}, which the chat template does not take.", fix.strip())
    lines = (
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}{_SIGNATURE}\n"
        for name, value in variables.items()
    )
    start = "".join(lines)
    edit_template(tokenizer, lambda source: start + source.removeprefix(start))


def fix_for_llama_cpp(tokenizer: Any) -> None:
    """Makes the template keep the values of training for the variables that llama-server and Ollama always set.

    They turn thinking on for any template that knows it. A request can still do so, with `force_thinking`.
    """
    source = tokenizer.get_chat_template()
    lines = [f"{{%- set date_string = {value} %}}\n" for value in _DATE_DEFAULT.findall(source)[:1]]
    usual_prompt, on, off = (
        tokenizer.apply_chat_template(_QUESTION, tokenize=False, add_generation_prompt=True, **switch)
        for switch in ({}, {"enable_thinking": True}, {"enable_thinking": False})
    )
    if usual_prompt == off != on:
        lines.append("{%- set enable_thinking = force_thinking is defined and force_thinking %}\n")
    edit_template(tokenizer, lambda source: "".join(lines) + source)


def of_row(variables: dict[str, Any] | None) -> set[str]:
    """A row's variables as KEY=VALUE words. Longer text is left out, since it must not end up in a saved template."""
    return {
        f"{name}={json.dumps(value)}"
        for name, value in (variables or {}).items()
        if isinstance(value, int) or (isinstance(value, str) and _WORD.fullmatch(value))
    }


def usual(counts: Mapping[str, int], rows: int, given: Sequence[str]) -> list[str]:
    """The words from `of_row` that at least half of the `rows` have, but for the variables in `given`."""
    ranked = sorted(counts, key=lambda word: (counts[word], word))
    commonest = {word.partition("=")[0]: word for word in ranked if 2 * counts[word] >= rows}
    return sorted(word for name, word in commonest.items() if name not in parse(given))


def edit_template(tokenizer: Any, change: Callable[[str], str]) -> None:
    """Changes the tokenizer's chat template, or each one if it has several."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: change(source) for name, source in template.items()}
    else:
        tokenizer.chat_template = change(template)
