"""Prompts and answers for generating and scoring, rendered by the code that renders the training rows.

Each function takes a tokenizer from `load_tokenizer`, which carries the run's template variables and special tokens.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fa2_recipes.data.images.gallery import Gallery
from fa2_recipes.data.images.picture import Picture
from fa2_recipes.data.images.processing import ImageProcessing
from fa2_recipes.data.layouts import media
from fa2_recipes.data.layouts import messages as spelling
from fa2_recipes.data.layouts.tools import schemas
from fa2_recipes.data.rows import BadRow, Chat, Dropped, Findings, Message
from fa2_recipes.data.tokens.encode import encode
from fa2_recipes.data.tokens.placing import Placing
from fa2_recipes.data.tokens.render import Rendering
from fa2_recipes.data.tokens.template import Template
from fa2_recipes.errors import InputError


class Exchange(NamedTuple):
    prompt: list[int]
    answer: list[int]
    pictures: list[Picture]
    """The images in `prompt`."""


def stop_token_ids(tokenizer: Any) -> list[int]:
    """The template's end-of-turn token, EOS, and the token that ends a turn with tool calls."""
    return _template(tokenizer).stop_token_ids()


def prompt_ids(tokenizer: Any, messages: Sequence[Message], tools: list[Any] | None = None) -> list[int]:
    """The ids after which the model answers `messages`."""
    return exchange(tokenizer, messages, None, tools).prompt


def answer_ids(
    tokenizer: Any, messages: Sequence[Message], answer: str | Message, tools: list[Any] | None = None
) -> tuple[list[int], list[int]]:
    """The ids of the prompt, and those of `answer` (text, or a whole message) with its end-of-turn token."""
    return exchange(tokenizer, messages, answer, tools)[:2]


def exchange(
    tokenizer: Any,
    messages: Sequence[Message],
    answer: str | Message | None = None,
    tools: list[Any] | None = None,
    images: Any = None,
    processing: Callable[[], ImageProcessing] | None = None,
) -> Exchange:
    """The ids of a prompt that may have images, and those of `answer` if there is one.

    `images` is one image or a list, which is placed as a row's column is. Messages may also hold their own.
    `processing` gives the model's processor, and is called only if there is an image.
    """
    last = [] if answer is None else [{"role": "assistant", "content": answer} if isinstance(answer, str) else answer]
    try:
        turns = spelling.conversation([*messages, *last], "the chat", Findings())
        turns = media.placed(turns, media.listed(images, "`images`"))
        files = list(map(Gallery(None).image, media.of_chat(turns)))
        if files and processing is None:
            raise BadRow("it holds an image, and only text is read here", "Leave the image out.")
        placing = Placing(processing(), files, tokenizer) if files and processing else None
        rendering = Rendering(_template(tokenizer), Chat(turns, schemas(tools)), Findings())
        pieces = rendering.exchange(len(rendering.read) - 1) if last else [rendering.prompt(), ""]
        (prompt, ids), pictures = placing.encode(pieces) if placing else (encode(tokenizer, [pieces])[0], [])
    except BadRow as error:
        raise InputError(f"Cannot render the chat: {error.cause}.", error.fix) from error
    except Dropped as reason:
        raise InputError(f"Cannot render the chat: {reason}.", "Change it to fit the template.") from reason
    return Exchange(prompt, ids, pictures)


def split_reasoning(tokenizer: Any, texts: Sequence[str]) -> list[tuple[str, str]]:
    """The reasoning and the visible reply of each generated text, which is decoded with its special tokens."""
    template = _template(tokenizer)
    # Some templates have the model write a header, such as gpt-oss's channel, before a reply without reasoning.
    plain = Chat([{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}])
    header = template.reasoning.split(Rendering(template, plain, Findings()).exchange(1)[1].partition("Answer")[0])[1]
    return [(thought, said.removeprefix(header)) for thought, said in map(template.reasoning.split, texts)]


def is_still_reasoning(tokenizer: Any, prompt_ids: list[int], text: str) -> bool:
    """Whether the generated `text` stops inside its reasoning, so that it has no reply yet."""
    template = _template(tokenizer)
    markers = template.reasoning.markers
    if markers is None or markers.end.strip() in text:
        return False
    begun = template.open_answer(tokenizer.decode(prompt_ids))
    return text.lstrip().startswith(markers.start.strip()) or markers.is_open_in(begun)


def _template(tokenizer: Any) -> Template:
    """Probing takes some twenty renderings, so the last template is kept while its tokenizer is unchanged."""
    return _probed(tokenizer, repr(tokenizer.chat_template), len(tokenizer), tokenizer.eos_token)


@lru_cache(maxsize=1)
def _probed(tokenizer: Any, *state: object) -> Template:
    return Template(tokenizer)
