"""Finds a row's images in its columns and its messages, and gives each a place in the text. Refuses video and sound.

In a message's `content`, `IMAGE` stands for each image. Its `images` lists them as the row gives them.
"""

import re
import sys
from collections.abc import Sequence
from itertools import count
from typing import Any

from fa2_recipes.data.layouts.cells import first, fold, folded
from fa2_recipes.data.layouts.material import unspelled
from fa2_recipes.data.rows import IMAGE, IMAGE_MARK, MAX_DEPTH, MOVING, STILL, BadRow, Findings, Message

_COLUMN = re.compile(
    r"(?:decoded)?(?P<kind>image|img|picture|photo|video|audio)s?"
    r"(?:(?P<number>\d+)|path|file|filename|bytes|data|base64|(?P<reference>url|id|name))?s?"
)
_FILE = re.compile(rf"\.({STILL}|{MOVING})\b", re.IGNORECASE)
_NOT_STILL = re.compile(rf"\Adata:(video|audio)|\.({MOVING})\Z", re.IGNORECASE)
_IMAGE_FILE = re.compile(rf"[^\n]{{1,1000}}\.({STILL})", re.IGNORECASE)
# The start of a data URL, or of a JPEG, PNG, GIF, WebP, BMP or TIFF file in base64.
_ENCODED = re.compile(r"data:[\w/.+-]*[;,]|(/9j/|iVBOR|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A)[\w+/=\s]{40}[^.]*\Z")
_PLACEHOLDER = re.compile(r"<\|?(image|img)(?:[ _]?\w+)?\|?>|\[IMG\]|<start_of_image>")
_OTHER_PLACEHOLDER = re.compile(r"<\|?(video|audio)(?:[ _]?\w+)?\|?>")
# LLaVA puts a mark on a line of its own. That line break is no part of the question.
_MARKS = re.compile(r"\n?<image(?:[ _]?(\d+))?>\Z|<image(?:[ _]?(\d+))?>\n?")
_LLAVA_MARK = re.compile(r"\A<image>\S|\A<image>\n|\n<image>\Z")
_QWEN_TAG = re.compile(rf"<img>[^<>\n]{{1,1000}}\.({STILL})</img>", re.IGNORECASE)
# Where each vendor keeps an image inside a part. Names are folded.
_INSIDE = ["bytes", "data", "base64", "image", "imageurl", "source", "inlinedata", "filedata", "s3location"]
_INSIDE += ["url", "path", "imagepath", "uri", "fileuri", "fileid", "value"]
_KINDS = ("image", "imageurl", "inputimage")
_ABOUT = ("type", "text", "index", "detail", "mimetype", "cachecontrol")
_SIZES = ("minpixels", "maxpixels", "resizedheight", "resizedwidth")
_WITHOUT = "If the text stands without it, give --columns image=none."


def is_column(name: str) -> bool:
    return bool(_COLUMN.fullmatch(fold(name)))


def is_for_images(name: str) -> bool:
    """Whether a column's name promises an image itself, and not an id, an address, a video or a sound."""
    about = _COLUMN.fullmatch(fold(name))
    return about is not None and about["kind"] not in ("video", "audio") and not about["reference"]


def is_encoded(text: str) -> bool:
    """Whether `text` holds an image itself, and not its path."""
    return bool(_ENCODED.match(text))


def is_file_name(value: Any) -> bool:
    """Whether `value` is the name of an image's file, which may not exist."""
    return isinstance(value, str) and bool(_IMAGE_FILE.fullmatch(value))


def is_pillow(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def is_part(part: Any, strictly: bool = False) -> bool:
    """Whether a part of a message is an image, or the place for one.

    `strictly` is for a tool's result, whose own JSON may have the type "image". A part has no other keys than ours.
    """
    fields = folded(part) if isinstance(part, dict) else {}
    if "type" in fields:
        return fold(str(fields["type"])) in _KINDS and (not strictly or fields.keys() <= {*_INSIDE, *_ABOUT, *_SIZES})
    if isinstance(inner := first(fields, "inlinedata", "filedata"), dict):  # Vertex
        return str(folded(inner).get("mimetype", "image")).startswith("image")
    return fields.keys() in ({"image"}, {"imageurl"}) and _is_file(fields)


def add_part(message: Message, part: dict[str, Any], found: Findings) -> None:
    """A part without an image of its own takes one from the row's column: that of its `index`, or else the next."""
    fields = folded(part)
    found.unused_keys += [key for key in part if fold(str(key)) in fields.keys() & _SIZES]
    index = fields.get("index")
    message["content"] += IMAGE
    message["images"] = [*message.get("images", ()), _source(part) or (index if type(index) is int else None)]


def of_columns(
    record: dict[str, Any], names: Sequence[str], named: bool, said: str, found: Findings
) -> dict[str, list[Any]]:
    """The images in the columns `names`, by column. `said` is the row's text. `named`: --columns names them."""
    certain, possible = {}, {}
    for name in names:
        if not (sources := listed(record[name], name)):
            continue
        about = _COLUMN.fullmatch(fold(name))
        if named or about is None:
            certain[name] = sources
        elif about["kind"] in ("video", "audio"):
            if (_is_file(sources) and not about["reference"]) or _OTHER_PLACEHOLDER.search(said):
                raise _not_still(repr(name))
        elif all(map(_is_content, sources)) or (
            not about["reference"] and (_is_file(sources) or "://" in str(sources))
        ):
            certain[name] = sources
        elif _has_place(said) or all(isinstance(one, str) and found.has_file(one) for one in sources):
            possible[name] = sources  # An address or a number beside the text may only say where the row comes from.
    columns = certain or dict(list(possible.items())[:1])
    if not named and len(columns) > 1:
        numbers = {name: about["number"] for name in columns if (about := _COLUMN.fullmatch(fold(name)))}
        if all(numbers.values()):
            return {name: columns[name] for name in sorted(columns, key=lambda name: int(numbers[name]))}
        # A table often has an image's content in one column, and the name of its file in another.
        columns = {name: one for name, one in columns.items() if all(map(_is_content, one))} or columns
        if any(one != next(iter(columns.values())) for one in columns.values()):
            flags = " ".join(f"image={name}" for name in columns)
            raise BadRow(f"{' and '.join(map(repr, columns))} hold images", f"Name those to show: --columns {flags}.")
        return dict(list(columns.items())[:1])
    return columns


def of_message(fields: dict[str, Any], message: Message, what: str) -> None:
    """Places the images that a message has beside its text, as Ollama's do."""
    cell = fields.get("images") or (fields["image"] if _is_file(fields.get("image")) else None)
    if sources := listed(cell, what):
        message.update(placed([message | {"role": "user"}], sources)[0], role=message["role"])


def placed(chat: list[Message], sources: list[Any]) -> list[Message]:
    """`chat` with `sources` in its image parts, or else at its marks, or else before its first question."""
    chat = [dict(turn) for turn in chat]
    if any("images" in turn for turn in chat):
        _fill_parts(chat, sources)
    elif sources:
        _fill_marks(chat, sources)
    for turn in (turn for turn in chat if "images" in turn):
        if turn["role"] == "assistant":
            raise BadRow("an answer holds an image, and the model writes only text", "Move it into the user's turn.")
        if any(isinstance(one, str) and _NOT_STILL.search(one[:300]) for one in turn["images"]):
            raise _not_still("the row")
    return chat


def refuse_bare_marks(chat: list[Message], has_column: bool) -> None:
    """For a row without images. Its text may speak of <image>, unless that is clearly the place for one."""
    said = [turn["content"] for turn in chat if turn["role"] != "assistant"]
    if any(IMAGE_MARK in text if has_column else _LLAVA_MARK.search(text) for text in said):
        fix = "Add the image, or name its column with --columns image=COLUMN. If it is text, give --columns image=none."
        raise BadRow(f"the text has an {IMAGE_MARK} mark, and the row has no image", fix)
    if tag := next(filter(None, map(_QWEN_TAG.search, said)), None):
        fix = f"Write {IMAGE_MARK} there, and put the path in a column `images`. {_WITHOUT}"
        raise BadRow(f"the text names an image as {tag[0][:200]}, which is not read", fix)


def refuse_unread(unused: dict[str, Any], found: Findings) -> None:
    """For a row without images. One of its `unused` cells may hold the image that its text is about."""
    for name, cell in unused.items():
        is_named = bool((about := _COLUMN.fullmatch(fold(name))) and about["kind"] not in ("video", "audio"))
        for one in cell if isinstance(cell, list) else [cell]:
            is_path, is_address = is_file_name(one), isinstance(one, str) and "://" in one
            is_file = is_path and found.has_file(one)
            is_promised = is_for_images(name) and not isinstance(one, bool)
            if (is_promised or (is_named and (is_path or is_address))) and not is_file:
                fault = "an address, and nothing is fetched" if is_address else "not a file in the data's folder"
                fix = f"Give the path of its file, and the folder that it starts from with --image_root. {_WITHOUT}"
                raise BadRow(f"the image {str(one)[:200]!r} in {name!r} is {fault}", fix)
            is_inside = is_pillow(one) or (isinstance(one, str) and one.startswith("data:image/"))
            if is_inside or is_file:
                raise unread(name)


def unread(name: str) -> BadRow:
    cause = f"{name!r} holds an image, and is not known as a column of images"
    return BadRow(cause, f"To show it to the model, give --columns image={name}. {_WITHOUT}")


def of_chat(chat: Sequence[Message]) -> list[Any]:
    return [one for turn in chat for one in turn.get("images", ())]


def identify(chat: Sequence[Message], hashes: Sequence[str]) -> None:
    """Puts the hash of each image's bytes in place of what the row gives for it."""
    taken = iter(hashes)
    for turn in (turn for turn in chat if "images" in turn):
        turn["images"] = [next(taken) for _ in turn["images"]]


def as_text(message: Message) -> Message:
    """A message for users' functions and for people: its text has a mark for each image."""
    if "images" not in message:
        return message
    return {key: one for key, one in message.items() if key != "images"} | {
        "content": message["content"].replace(IMAGE, IMAGE_MARK)
    }


def marks_of(chat: Sequence[Message]) -> list[int]:
    """Which of the marks that `as_text` leaves in `chat` stand for images. The others were typed as text."""
    found = [mark for turn in chat for mark in re.findall(f"{IMAGE}|{IMAGE_MARK}", turn["content"])]
    return [at for at, mark in enumerate(found) if mark == IMAGE]


def from_text(chat: Sequence[Message], marks: Sequence[int]) -> list[Message]:
    """Undoes `as_text`, so that the messages can be rendered again."""
    places = (IMAGE if at in marks else IMAGE_MARK for at in count())
    chat = [turn | {"content": re.sub(IMAGE_MARK, lambda _: next(places), turn["content"])} for turn in chat]
    return [turn | {"images": []} if IMAGE in turn["content"] else turn for turn in chat]


def without_content(cell: Any, depth: int = 0) -> Any:
    """A cell with None in place of the bytes of each image."""
    if isinstance(cell, dict) and depth < MAX_DEPTH:
        return {key: without_content(item, depth + 1) for key, item in cell.items()}
    if isinstance(cell, list) and depth < MAX_DEPTH:
        return [without_content(item, depth + 1) for item in cell]
    return None if _is_content(cell) else cell


def _fill_parts(chat: list[Message], sources: list[Any]) -> None:
    own = of_chat(chat)
    if not (empty := [one for one in own if one is None or isinstance(one, int)]):
        if sources and sources != own:
            fix = "Keep them in one place. --columns image=none reads only those in the messages."
            raise BadRow("both the messages and a column hold images, and they differ", fix)
        return
    # Some writers give every part the index 0.
    is_indexed = set(empty) == set(range(len(sources)))
    if not is_indexed and len(empty) != len(sources):
        raise _miscounted(len(empty), "image part", sources)
    taken = iter([sources[index] for index in empty if index is not None] if is_indexed else sources)
    for turn in (turn for turn in chat if "images" in turn):
        turn["images"] = [next(taken) if one is None or isinstance(one, int) else one for one in turn["images"]]


def _fill_marks(chat: list[Message], sources: list[Any]) -> None:
    turns = [turn for turn in chat if turn["role"] != "assistant"]
    marks = [["".join(mark) for mark in _MARKS.findall(turn["content"])] for turn in turns]
    if not (numbers := [number for own in marks for number in own]):
        if (asking := next((turn for turn in turns if turn["role"] == "user"), None)) is None:
            at = next((at for at, turn in enumerate(chat) if turn["role"] != "system"), len(chat))
            chat.insert(at, asking := {"role": "user", "content": ""})
        asking |= {"content": IMAGE * len(sources) + asking["content"], "images": sources}
        return
    least = min(map(int, numbers)) if all(numbers) else None
    if least is None and len(numbers) == len(sources):
        taken = iter(sources)
    elif least in (0, 1) and {int(number) - least for number in numbers} == set(range(len(sources))):
        taken = iter([sources[int(number) - least] for number in numbers])
    else:
        raise _miscounted(len(numbers if least is None else set(numbers)), f"{IMAGE_MARK} mark", sources)
    for turn, own in zip(turns, marks, strict=True):
        if own:
            turn |= {"content": _MARKS.sub(IMAGE, turn["content"]), "images": [next(taken) for _ in own]}


def _miscounted(places: int, kind: str, sources: list[Any]) -> BadRow:
    cause = f"the row has {places} {kind}{'s' * (places != 1)} and {len(sources)} image{'s' * (len(sources) != 1)}"
    return BadRow(cause, "Give one image for each." + " Name their column with --columns image=COLUMN." * (not sources))


def _not_still(what: str) -> BadRow:
    cause = f"{what} holds a video or a sound, and only text is trained, with or without images"
    return BadRow(cause, f"Leave such rows out. {_WITHOUT}")


def _has_place(said: str) -> bool:
    return bool(_PLACEHOLDER.search(said) or re.search(r"""["']type["']: ?["']image["']""", said))


def listed(cell: Any, what: str) -> list[Any]:
    """The images in a cell that holds none, one or a list of them."""
    cell = list(cell) if isinstance(cell, tuple) else unspelled(cell, what)
    return [source for item in (cell if isinstance(cell, list) else [cell]) if (source := _source(item, what))]


def _source(value: Any, what: str = "an image part") -> Any:
    """The path, the text in base64, the bytes or the Pillow image in a cell or a part, or None."""
    for _ in range(MAX_DEPTH):
        if not isinstance(value, dict):
            break
        if not (fields := folded(value)).keys() & _INSIDE and _is_file(fields):
            break
        value = next((fields[key] for key in _INSIDE if key in fields and fields[key] not in ("", b"")), None)
    if isinstance(value, list | dict):
        raise BadRow(f"{what} holds no path, data URL or bytes of an image", f"Give one of these. {_WITHOUT}")
    if value is None or isinstance(value, bytes) or is_pillow(value):
        return value
    return bytes(value) if isinstance(value, bytearray) else str(value).strip() or None


def _is_content(value: Any) -> bool:
    return is_encoded(value) if isinstance(value, str) else isinstance(value, bytes | bytearray) or is_pillow(value)


def _is_file(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(_is_file, cell.values() if isinstance(cell, dict) else cell))
    return _is_content(cell) or (isinstance(cell, str) and bool(_FILE.search(cell)))
