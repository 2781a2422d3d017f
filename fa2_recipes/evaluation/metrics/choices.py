"""The metric choice: the answer names the right option of a multiple-choice question, by its letter or its text."""

import re
from collections.abc import Sequence
from itertools import pairwise

from fa2_recipes.errors import require
from fa2_recipes.evaluation.metrics import final_answer, text
from fa2_recipes.evaluation.metrics.metric import Attempt, Metric, Scores

Options = dict[str, str]
"""The text under each label."""

_LABEL = re.compile(r"(?:^[ \t]*(?:[-*] )?|(?<=\s))\(?([A-Za-z]|\d{1,2})[.):][ \t]+", re.MULTILINE)
_SEQUENCES = ("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz", [str(one) for one in range(1, 27)])
_LETTERS = dict.fromkeys("ABCDEFGHIJ", "")
_VERDICT = re.compile(
    r"(?i)\b(?:answer|(?:correct|right|best) (?:option|choice))\W{0,3}(?: is\b| would be\b|:)\W{0,3}?:?"
)
_DECORATION = re.compile(r"\\text\w*|[*${}`]")
_DENIED = re.compile(r"(?i:\bnot|n't) (?:option )?\(?[A-Z]\b|\b[A-Z]\)? is (?:wrong|incorrect|not (?:correct|right))")
_SENTENCE_END = re.compile(r"(?<=\w\w)[.!?]\s|\n|,? (?:not|because|since|as|while|but)\b")


def options_in(prompt: str) -> Options:
    """The last list in `prompt` whose labels run A, B, C, or else a, b, c, or else 1, 2, 3."""
    labels = list(_LABEL.finditer(prompt))
    # Labels that begin a line come first, since a name such as "John B. Watson" looks like one too.
    leading = [one for one in labels if one.start() == 0 or prompt[one.start() - 1] == "\n"]
    for sequence, found in ((sequence, found) for sequence in _SEQUENCES for found in (leading, labels)):
        runs: list[list[re.Match[str]]] = [[]]
        for label in found:
            if label[1] == sequence[0]:
                runs.append([label])
            elif 0 < len(runs[-1]) < len(sequence) and label[1] == sequence[len(runs[-1])]:
                runs[-1].append(label)
        if run := next((run for run in reversed(runs) if len(run) > 1), None):
            texts = [prompt[one.end() : after.start()] for one, after in pairwise(run)]
            texts.append(prompt[run[-1].end() :].partition("\n")[0])
            return {label[1]: said.strip(" \n,;.") for label, said in zip(run, texts, strict=True)}
    return {}


def picked(answer: str, options: Options) -> str | None:
    """The label of the one option that `answer` names. None if it names none, or several."""
    answer = _DECORATION.sub("", final_answer.marked(answer) or answer).strip()
    verdicts = [_SENTENCE_END.split(part.strip())[0] for part in _VERDICT.split(answer)[:0:-1]]
    # An answer may begin with its option, and go on to explain why the others are wrong.
    label = "|".join(options)
    begins = re.match(rf"\(?({label})(?:[.):]\s|\n)", answer) and not options_in(answer)
    opening = [_SENTENCE_END.split(answer)[0]] if begins else []
    named = next(filter(None, (_named(part, options) for part in (*verdicts, *opening, answer))), set())
    return named.pop() if len(named) == 1 else None


def _named(part: str, options: Options) -> set[str]:
    bare = part.strip(" \n.:()[]\"'")
    if bare in options and not bare.isdigit():
        return {bare}
    if exact := {label for label, said in options.items() if said and said.casefold() == bare.casefold()}:
        return exact
    if exact := {label for label in options if label.casefold() == bare.casefold()}:
        return exact
    # "red" is not named by "dark red", if that is an option too. The letters in "vitamin C" are no labels.
    by_text = set()
    for label, said in sorted(options.items(), key=lambda option: -len(option[1])):
        if said and said not in options and text.has_value(part, said):
            by_text.add(label)
            part = re.sub(re.escape(said), "…", part, flags=re.IGNORECASE)
    return {label for label in options if text.has_label(_DENIED.sub("", part), label)} or by_text


def _options(attempt: Attempt) -> Options:
    """Without a list in the prompt, the options are letters alone."""
    asked = [turn["content"] for turn in attempt.question.messages if turn["role"] == "user"]
    return options_in("".join(asked[-1:])) or _LETTERS


def _names_letter(reply: str, letter: str) -> bool:
    return picked(reply, _LETTERS) == letter


def _agree(one: Attempt, other: Attempt) -> bool | None:
    options = _options(one)
    first, second = (picked(each.reply, options) or each.reply.strip() for each in (one, other))
    return first == second if second in options or second.isdigit() else None


def metric() -> Metric:
    key = _Key()
    needs = "the letter or the text of an option"
    return Metric("choice", key.score, _names_letter, needs, lambda one: bool(key.right(one)), key.check, agree=_agree)


class _Key:
    """Knows the right options of a row. Whether references are indices, and from what, shows only in all of them."""

    def __init__(self) -> None:
        self._first_index: int | None = None

    def check(self, attempts: Sequence[Attempt]) -> None:
        if self._first_index is not None or not all(re.fullmatch(r"\d\d?", one.reference) for one in attempts):
            return
        rows = [(one.reference, _options(one)) for one in attempts]
        are_texts = all(index in options or index in options.values() for index, options in rows)
        if are_texts or any(int(index) > len(options) or not any(options.values()) for index, options in rows):
            return
        from_0, from_1 = any(int(index) == 0 for index, _ in rows), any(int(i) == len(options) for i, options in rows)
        cause = "The references of choice are numbers of options, and they do not show whether the first is 0 or 1."
        require(from_0 != from_1, cause, "Give each reference as the option's letter or text.")
        self._first_index = int(from_1)

    def right(self, attempt: Attempt) -> set[str]:
        options = _options(attempt)
        if self._first_index is not None:
            return {label for at, label in enumerate(options, self._first_index) if str(at) == attempt.reference}
        return {label for reference in attempt.references if (label := picked(reference, options))}

    def score(self, attempts: Sequence[Attempt]) -> Scores:
        rights = ((one, self.right(one)) for one in attempts)
        return [float(self._is_right(one, right)) if right else None for one, right in rights]

    def _is_right(self, attempt: Attempt, right: set[str]) -> bool:
        label = picked(attempt.reply, _options(attempt))
        # A model that was trained on references that are indices answers with one.
        return label in right if label else attempt.reply.strip() == attempt.reference
