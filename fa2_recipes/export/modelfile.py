"""Writes Ollama's Modelfile, with a Go template that is worked out from what the Jinja template writes.

Newer releases of Ollama pass it over for the GGUF file's own template, if that one knows tools or thinking.
"""

import calendar
import json
import re
import time
from dataclasses import dataclass
from typing import Any

import jinja2

from fa2_recipes.data.tokens.marks import MARK
from fa2_recipes.data.tokens.template import undated
from fa2_recipes.terminal import console

NAME = "Modelfile"
_READS_JINJA = "0.30.0"
_MONTH = '{{ if eq (slice currentDate 5 7) "%02d" }}%s{{ end }}'
# The parts of a date, from Ollama's `currentDate`, which is YYYY-MM-DD.
_DATE_PARTS = {
    "%Y": "{{ slice currentDate 0 4 }}",
    "%m": "{{ slice currentDate 5 7 }}",
    "%d": "{{ slice currentDate 8 10 }}",
    "%b": "".join(_MONTH % (number, calendar.month_abbr[number]) for number in range(1, 13)),
    "%B": "".join(_MONTH % (number, calendar.month_name[number]) for number in range(1, 13)),
}
_SYSTEM, _QUESTION, _ANSWER, _NEXT = (f"Probe{word}Text" for word in ("System", "Question", "Answer", "Next"))
_CHAT = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _NEXT},
]


@dataclass(frozen=True)
class _Frame:
    """What a chat template writes around the messages of a chat."""

    opening: str
    after_question: str
    after_answer: str
    closing: str
    """From the last question to where the model begins to write."""
    before_system: str
    after_system: str
    system_is_last: bool
    """Mistral's templates put the system message before the last question, not the first."""


def render(gguf_name: str, tokenizer: Any, stop_ids: list[int], context: int) -> str:
    """The Modelfile for the file `gguf_name` beside it. Ollama cuts a chat at `context` tokens."""
    lines = [f"FROM ./{gguf_name}", f"PARAMETER num_ctx {context}"]
    if frame := _frame(tokenizer):
        lines.append(f'TEMPLATE """{_go_template(frame)}"""')
    else:
        # An older Ollama would run the model without any template.
        lines.append(f"REQUIRES {_READS_JINJA}")
        console.say("ollama", f"this chat template has no simple Go form, so the {NAME} needs Ollama {_READS_JINJA}")
    stops = tokenizer.batch_decode([[index] for index in stop_ids])
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _frame(tokenizer: Any) -> _Frame | None:
    plain, single = _pieces(tokenizer, _CHAT), _pieces(tokenizer, _CHAT[:1])
    if plain[1::2] != [_QUESTION, _ANSWER, _NEXT] or single != [plain[0], _QUESTION, plain[-1]]:
        return None
    opening, after_question, after_answer, closing = plain[::2]
    pieces = _pieces(tokenizer, [{"role": "system", "content": _SYSTEM}, *_CHAT])
    if pieces[3:] == plain[1:] and pieces[1:2] == [_SYSTEM]:
        system = pieces[0], pieces[2], False
    elif pieces[:4] == plain[:4] and pieces[5:6] == [_SYSTEM] and pieces[7:] == plain[5:] and pieces[4] == after_answer:
        system = "", pieces[6], True
    else:
        # As in training, a template without a system role gets that text at the start of the first question.
        system = opening, "\n\n", False
    return _Frame(opening, after_question, after_answer, closing, *system)


def _pieces(tokenizer: Any, chat: list[dict[str, str]]) -> list[str]:
    """The prompt for `chat`, split into the template's own text and the messages. Empty if there is no such form."""
    try:
        text, dated = (
            tokenizer.apply_chat_template(chat, chat_template=source, tokenize=False, add_generation_prompt=True)
            for source in (undated(tokenizer.get_chat_template(), _today), None)
        )
    except jinja2.TemplateError:
        return []
    # A template may reckon with the date, as Mistral's does to name yesterday.
    if re.sub(f"{MARK}(%.){MARK}", lambda part: time.strftime(part[1]), text) != dated:
        return []
    if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        # Ollama adds it, as the tokenizer does.
        text = text.removeprefix(tokenizer.bos_token)
    return re.split(f"({_SYSTEM}|{_QUESTION}|{_ANSWER}|{_NEXT})", text)


def _today(layout: str) -> str:
    """Stands for `strftime_now`, and leaves a mark for each part of the date. A time of day has no Go form."""
    if not set(re.findall("%.", layout)) <= _DATE_PARTS.keys():
        raise jinja2.TemplateError(layout)
    return re.sub("%.", lambda part: MARK + part[0] + MARK, layout)


def _go_template(frame: _Frame) -> str:
    system = f"{_literal(frame.before_system)}{{{{ $.System }}}}{_literal(frame.after_system)}"
    if frame.system_is_last:
        start, before_question = _literal(frame.opening), "{{ if and $last $.System }}" + system + "{{ end }}"
    else:
        start, before_question = "{{ if .System }}" + system + "{{ else }}" + _literal(frame.opening) + "{{ end }}", ""
    return "".join(
        [
            start,
            "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{ if eq .Role "user" }}' + before_question + "{{ .Content }}",
            "{{ if $last }}" + _literal(frame.closing) + "{{ else }}" + _literal(frame.after_question) + "{{ end }}",
            '{{ else if eq .Role "assistant" }}{{ .Content }}',
            "{{ if not $last }}" + _literal(frame.after_answer) + "{{ end }}",
            "{{ end }}{{ end }}",
        ]
    )


def _literal(text: str) -> str:
    """`text` in a Go template, with the date of the request in place of its marks."""
    return "".join(_DATE_PARTS[part] if at % 2 else _quoted(part) for at, part in enumerate(text.split(MARK)))


def _quoted(text: str) -> str:
    """`text`, quoted if it could open an action or close the Modelfile's quotes."""
    if not re.search(r'[{"\r]', text):
        return text
    return '{{ "' + json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22") + '" }}'
