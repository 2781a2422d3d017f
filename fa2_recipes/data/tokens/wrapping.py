"""Puts a chat template inside another one, which gets its output as `text`, and takes it out again."""

_START = "{%- set text %}{#- the template of training #}\n"
_END = "{% endset %}{#- end of the template of training #}\n"


def wrapped(source: str, body: str) -> str:
    # Jinja drops a template's last newline.
    return _START + source.removesuffix("\n") + _END + body


def unwrapped(source: str) -> str:
    """The template that `wrapped` was given. Any other is returned as it is."""
    return source.removeprefix(_START).rpartition(_END)[0] + "\n" if source.startswith(_START) else source
