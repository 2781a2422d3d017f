"""Works out which column plays which role, and refuses where a guess could drop the question."""

import difflib
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from fa2_recipes.data.layouts import labels, masks, material, media, preferences
from fa2_recipes.data.layouts.cells import fold
from fa2_recipes.data.readers import split_column
from fa2_recipes.data.rows import BadRow
from fa2_recipes.errors import InputError, did_you_mean

ROLES = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history",),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "user", "human"),
    "input": ("input", "inputs"),
    "context": ("context", "passage"),
    "document": ("documents", "body", "article", "paragraph", "story", "contexts", "passages"),
    "choices": ("options", "answer_choices", "answer_options", "endings"),
    "reasoning": ("reasoning_content",),
    "answer": ("answer", "completion", "response", "output", "outputs", "solution", "reply", "assistant", "target"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred_output", "preferred"),
    "rejected": (
        *("rejected", "rejected_response", "response_rejected", "non_preferred_output", "dispreferred"),
        *("rejected_answer", "rejected_messages", "rejected_output", "rejected_completion"),
    ),
    "tools": ("tools", "functions", "tool_config"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "enable_thinking": (),
    "reasoning_effort": (),
    "text": ("text",),
}
_ROLE_OF = {name.replace("_", ""): role for role, names in ROLES.items() for name in (role, *names)}
del _ROLE_OF["reasoning"]  # Such a column often holds a grader's notes, so it is read only when --columns says so.
# Names with other uses too, each with the roles that must be vacant for it to count.
_FALLBACKS = {
    "contents": ("messages", "prompt", "input", "text"),
    "toolconfig": ("tools",),
    "systeminstruction": ("system",),
    **dict.fromkeys(("rejectedanswer", "rejectedmessages", "rejectedoutput", "rejectedcompletion"), ("rejected",)),
}
VARIABLES = ("enable_thinking", "reasoning_effort")
"""The chat template's variables that may have a column of their own."""
SETTINGS = ("tools", "chat_template_kwargs", *VARIABLES)
MATERIAL = ("context", "document", "choices")
QUESTION = ("system", "history", "prompt", "input", *MATERIAL)
_NONE = "none"
# Columns that cannot hold a question, and so may stand beside raw text.
_BOOKKEEPING = re.compile(
    r"(\w*_)?(id|idx|index|uuid|url|source|meta|metadata|date|timestamp|lang|language|score|count|length|path|split)"
    r"|title|license|dump|contest|unnamed:_0|__index_level_0__"
)


@dataclass(frozen=True)
class ColumnLayout:
    name: str
    columns: dict[str, str]
    """The column of each role."""
    unused: tuple[str, ...]
    verdicts: tuple[str, ...]
    """The columns that may mark a row as not to be trained."""
    options: tuple[str, ...]
    """The columns that each hold one choice."""
    hinted: dict[str, str]
    """The unused columns whose name hints at a document or at choices, each with that role."""
    media: tuple[str, ...]
    """The columns that may hold an image, a video or a sound. They are among `unused`."""
    asks_by_image: bool
    """Whether an image alone may be the question, as no other column could hold one."""

    @cached_property
    def title(self) -> str:
        roles = (role if role == column else f"{role}={column}" for role, column in self.columns.items())
        return f"{self.name} ({', '.join([*roles, *self.options])})"


@dataclass(frozen=True)
class Header:
    """The names of a row's columns, and the roles that they could play."""

    names: Sequence[str]
    found: dict[str, list[str]]
    """The columns that could play each role."""
    named: set[str]
    """The roles in `found` that --columns has filled."""
    columns: "Columns"

    @property
    def unnamed(self) -> list[str]:
        """The columns that --columns does not name."""
        taken = [name for role in self.named for name in self.found[role]]
        return [name for name in self.names if fold(name) not in map(fold, taken)]

    @property
    def asks_by_image(self) -> bool:
        """Whether an image alone may be the question: a column may hold one, and no unknown column a question."""
        columns = self.columns
        others = [name for name in self.names if not columns.is_media(name)]
        is_raw = [name for name in self.names if not is_bookkeeping(name)] == self.found.get("text")
        if is_raw and not (columns.images or any(map(media.is_for_images, self.names))):
            return False  # Beside raw text, a `video_id` or an `image_url` says where it comes from.
        is_clear = all(columns.known(name) or is_bookkeeping(name) or fold(name) == "caption" for name in others)
        return len(others) < len(self.names) and (is_clear or "prompt" in columns.vacant)

    def lacks(self, missing: Sequence[str], need: str, more: str = "") -> BadRow:
        """The error for a row without the `missing` roles. `need` opens its cause, and `more` ends its fix."""
        strangers = [name for name in self.names if not self.columns.known(name)]
        usual = [name for aliases in ROLES.values() for name in aliases]
        unusual = (name for name in strangers[:20] if fold(name) not in _ROLE_OF)
        hints = [f"{name!r}: Did you mean {hint}? " for name in unusual if (hint := _mistyped(name, usual))]
        absent = (column for column in self.columns.named.values() if fold(column) not in map(fold, self.names))
        hints += [f"There is no column {column!r}. " for column in absent]
        fix = f"{''.join(hints)}Name the columns with {example(missing, strangers)}.{more}"
        return BadRow(f"{need}, but the columns are {listed(self.names)}", fix)


@dataclass(frozen=True)
class Wanted:
    """What a shape of rows looks for among the columns."""

    recognise: Callable[[Header], tuple[str, Sequence[str]]]
    """Gives the layout's name and the roles that it reads. Raises BadRow."""
    own_roles: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Its roles beside `ROLES`, with their usual columns. `recognise` puts those in `Header.found`."""
    has_verdicts: bool = False
    """Whether a column may mark a row as not to be trained."""
    unfold: Callable[[dict[str, Any]], dict[str, Any]] = preferences.as_columns
    """Gives what a row keeps inside another cell a column of its own."""


class Columns:
    """Recognises the layouts that are `wanted`, with the columns that --columns names."""

    def __init__(
        self,
        wanted: Wanted,
        pairs: Sequence[str],
        good_if: Sequence[str] = (),
        reads_images: bool = False,
        ignored: Sequence[str] = (),
    ) -> None:
        """`reads_images` says whether the model does. The columns in `ignored` play no role, whatever their name."""
        self.wanted, self.ignored = wanted, ignored
        self.good_if = {fold(name): labels.word(value) for name, value in (pair.split("=", 1) for pair in good_if)}
        self.named: dict[str, str] = {}
        self.vacant: set[str] = set()
        """The roles that no column is to play, as ROLE=none says."""
        self.images: list[str] = []
        """The columns that --columns names as images, in order."""
        self.reads_images = reads_images
        roles = [*{**ROLES, **wanted.own_roles}, "image", split_column.NAME]
        self._optional: set[str] = set()
        """The columns that the rows need not have, as ROLE?=COLUMN says."""
        for written, column in (pair.split("=", 1) for pair in pairs):
            if (key := written.removesuffix("?")) != written:
                self._optional.add(column)
            role = key if key in roles else "image" if key == "images" else _ROLE_OF.get(fold(key))
            if role is None:
                fix = f"{did_you_mean(key, roles)} The roles are: {', '.join(roles)}. Write ROLE=COLUMN."
                raise InputError(f"--columns names the unknown role {key!r}.", fix.strip())
            if column == _NONE:
                self.vacant.add(role)
                continue
            if role == split_column.NAME:
                cause = f"--columns got {written}={column}. Only a column named split gives a row's split."
                raise InputError(cause, "Rename the column to split, and leave this pair out.")
            if role == "image":
                self.images.append(column)
                continue
            if role in self.named or fold(column) in map(fold, self.named.values()):
                raise InputError(f"--columns names {role} or {column} twice.", "Give each role one column of its own.")
            self.named[role] = column
        self._named_role = {fold(column): role for role, column in self.named.items()}
        own = (fold(name) for names in wanted.own_roles.values() for name in names)
        # A file may as well keep its rows under "documents" or "body", so these names do not show what is a row.
        telling = (name for name, role in _ROLE_OF.items() if role not in ("document", "choices", *VARIABLES))
        self._known = {*telling, *self._named_role, *own}
        self._met: set[str] = set()
        self.layout = lru_cache(maxsize=1024)(self._layout)

    @property
    def reads_split(self) -> bool:
        """Whether a column named `split` gives each row's split. It does unless a flag ignores or uses it."""
        return not any(map(split_column.is_column, (*self.vacant, *self.ignored, *self._named_role, *self.good_if)))

    def known(self, name: str) -> bool:
        return fold(name) in self._known or fold(name) in map(fold, self.images)

    def role_of(self, name: str) -> str | None:
        """The role that --columns or its own name gives a column."""
        return self._named_role.get(fold(name)) or _ROLE_OF.get(fold(name))

    def used(self, name: str) -> bool:
        """Whether a table's column is read. Vertex keeps both sides of a pair in `completions`."""
        has_role = self.known(name) or fold(name) in _ROLE_OF or name == "completions"
        is_material = bool(material.choice_label(name) or material.possible_role(name))
        return has_role or is_material or self._is_verdict(name) or self.is_media(name)

    def require_named(self) -> None:
        """After the last row: a column that no row has used is a mistake in the flag."""
        for role, column in [*self.named.items(), *(("image", column) for column in self.images)]:
            if (fold(column) if role == "image" else role) not in self._met and column not in self._optional:
                raise InputError(f"No row uses --columns {role}={column}.", "Check the column's name and its role.")

    def _layout(self, names: tuple[str, ...], unanswered: bool = False) -> ColumnLayout:
        """`unanswered` says that the row's messages end before the answer, which must then be in a column."""
        names = tuple(name for name in names if name not in self.ignored)
        found: dict[str, list[str]] = {}
        for name in sorted(names, key=lambda name: fold(name) in _FALLBACKS):
            is_free = fold(name) not in self._named_role and not found.keys() & _FALLBACKS.get(fold(name), ())
            is_free &= not self.is_media(name)
            if is_free and fold(name) in _ROLE_OF and _ROLE_OF[fold(name)] not in self.vacant:
                found.setdefault(_ROLE_OF[fold(name)], []).append(name)
        named = {self._named_role[fold(name)]: [name] for name in names if fold(name) in self._named_role}
        found |= named
        header = Header(names, found, set(named), self)
        title, roles = self.wanted.recognise(header)
        roles = [*roles, "answer"] if unanswered else roles
        for role in roles:
            if len(candidates := found.get(role, [])) > 1:
                cause = f"both {candidates[0]!r} and {candidates[1]!r} could be the {role}"
                both = " To join them, name the second as input=COLUMN." if role == "prompt" else ""
                raise BadRow(cause, f"Say which with --columns {role}=COLUMN.{both}")
        columns = {role: found[role][0] for role in roles if role in found}
        strangers = [name for name in names if not (self.known(name) or is_bookkeeping(name) or self.is_media(name))]
        if strangers and "prompt" not in named and fold(asker := columns.get("prompt", "")) in ("user", "human"):
            cause = f"{asker!r} may hold the question or only who asked it, beside {listed(strangers)}"
            raise BadRow(cause, "Say which is the question with --columns prompt=COLUMN.")
        self._met |= named.keys() & columns.keys()
        others = [name for name in names if name not in columns.values()]
        verdicts = tuple(filter(self._is_verdict, others))
        takes_options = "choices" in roles and "choices" not in {*columns, *self.vacant}
        options = material.choice_columns(others) if takes_options else ()
        unused = tuple(name for name in others if name not in (*verdicts, *options))
        if "prompt" in roles:
            self._refuse_near_misses([name for name in unused if name in strangers], columns)
        images = [name for column in self.images for name in unused if fold(name) == fold(column)]
        self._met |= set(map(fold, images))
        shown = tuple(images if self.images else filter(self.is_media, unused))
        filled = {*columns, *self.vacant, *["choices"] * bool(options)}
        open_roles = {"choices", *["document"] * filled.isdisjoint({"document", "context"})} - filled
        hints = {name: material.possible_role(name) for name in unused if columns.keys() & {"prompt", "input"}}
        hinted = {name: role for name, role in hints.items() if role in open_roles}
        return ColumnLayout(title, columns, unused, verdicts, options, hinted, shown, header.asks_by_image)

    def _refuse_near_misses(self, unused: Sequence[str], columns: dict[str, str]) -> None:
        parts = {"input": "input", "instruction": "input", "context": "context", "system": "system"}
        parts |= {"choices": "choices", "options": "choices"}
        for name in unused:
            role = parts.get(_mistyped(name, list(parts)))
            if role and role not in {*columns, *self.vacant} and fold(name) not in _ROLE_OF:
                raise undecided(name, role)

    def _is_verdict(self, name: str) -> bool:
        """Whether a column may say that its row is not to be trained, as the `label` of thumbs-up data does."""
        return self.wanted.has_verdicts and (masks.may_judge(name) or fold(name) in self.good_if)

    def is_media(self, name: str) -> bool:
        if self.images:
            return fold(name) in map(fold, self.images)
        return "image" not in self.vacant and fold(name) not in self._named_role and media.is_column(name)


def undecided(column: str, role: str) -> BadRow:
    """The error for an unused column that may play `role`."""
    fix = f"Give --columns {shlex.quote(f'{role}={column}')} if it is, or --columns {role}={_NONE} if it is not."
    return BadRow(f"the column {column!r} may be a part of the question", fix)


def example(roles: Sequence[str], strangers: Sequence[str]) -> str:
    """The --columns flag for `roles`. It names a column only where just one is a misspelling of the role."""
    pairs = []
    for role in roles:
        close = [name for name in strangers if _mistyped(name, ROLES.get(role, labels.COLUMNS))]
        pairs.append(f"{role}={close[0] if len(close) == 1 and close[0].isalpha() else 'COLUMN'}")
    return "--columns " + " ".join(pairs)


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name.strip().lower().replace(" ", "_")))


def _mistyped(name: str, usual: Sequence[str]) -> str:
    """The usual name that `name` may be a misspelling of, or ""."""
    name = name.lower()
    alike = [other for other in usual if other[0] == name[:1] and abs(len(other) - len(name)) < 2]
    return "".join(difflib.get_close_matches(name, alike, n=1, cutoff=0.8))


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20) or "none"
