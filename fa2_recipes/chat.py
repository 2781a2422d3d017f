"""Talk to a trained model, with the template and the stop tokens of its training.

    python -m fa2_recipes.chat --run runs/my-sft

Each line is one message. /image FILE adds an image to the next one. /new forgets the conversation, and Ctrl-D ends it.
"""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from fa2_recipes import cli
from fa2_recipes.config.episode_flags import EpisodeFlags
from fa2_recipes.config.opening import ComputeFlags, check_generation
from fa2_recipes.errors import InputError, require
from fa2_recipes.terminal import console


@dataclass(kw_only=True)
class Config(EpisodeFlags, ComputeFlags):
    prompt: str | None = None
    """Answer this one message, and exit."""
    image: tuple[str, ...] = ()
    """Image files that go with the first message: before its text, or at its <image> marks."""
    system: str | None = None
    """A system message."""
    compare: bool = False
    """Let the base model answer too, in a conversation of its own."""
    max_new_tokens: int = 512
    """The most tokens in an answer."""
    temperature: float = 0.0
    """0 takes the likeliest token each time. Above 0, tokens are sampled."""
    chat_template_kwargs: tuple[str, ...] = ()
    """Variables of the chat template that overrule the run's, as in: enable_thinking=true."""
    row: tuple[str, ...] = ()
    """The columns that the reset of --environment gets, as in: secret=7. A value is read as JSON where it is JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generation(self.max_new_tokens, self.temperature)
        require(self.prompt is None or bool(self.prompt.strip()), "--prompt is empty.", "Give a message.")
        require(bool(self.environment) or not self.row, "--row sets an environment up.", "Add --environment.")
        for pair in self.row:
            require("=" in pair, f"--row got {pair!r}.", "Write NAME=VALUE, as in secret=7.")


def main(config: Config) -> None:
    from fa2_recipes.trained.saved import SavedModel

    run = SavedModel(config)
    fix = f"`fa2-recipes eval --run {config.run} --data PAIRS` scores pairs with it."
    require(run.objective.head.writes_text, f"{config.run} is a reward model, which writes no text.", fix)
    run.gets_images = bool(config.image)
    images = _checked(config.image)

    from fa2_recipes.data.tokens import variables
    from fa2_recipes.evaluation import played_rows
    from fa2_recipes.evaluation.conversation import Conversation
    from fa2_recipes.evaluation.played_chat import PlayedConversation
    from fa2_recipes.rollouts.playing import Player
    from fa2_recipes.trained.variants import BASE, TUNED, Variants, compute_dtype

    equipment = played_rows.equipment_for([run], config)
    variants = Variants(run, compute_dtype(run, config.precision), config.chat_template_kwargs)
    player, names = equipment and Player(equipment, variants.tokenizer), (BASE, TUNED) if config.compare else (TUNED,)

    def anew() -> Sequence[Conversation]:
        stack.close()
        if not player:
            return [Conversation(variants, name, config.system) for name in names]
        stage, row = stack.enter_context(player.equipment.stage()), variables.parse(config.row)
        return [PlayedConversation(variants, name, config.system, player, stage, row) for name in names]

    with ExitStack() as stack:
        sides = anew()
        for text in _typed() if config.prompt is None else [config.prompt]:
            if config.prompt is None and text == "/new":
                sides, images = anew(), list(config.image)
                continue
            is_image = config.prompt is None and text.split()[0] == "/image"
            try:
                if is_image:
                    images += _checked(_paths(text.removeprefix("/image").strip()))
                    continue
                shown, images = images, []
                for side in sides:
                    if config.compare:
                        console.terminal(stderr=False).print(f"{side.name}: ", style="bold cyan", end="")
                    side.reply(text, config.max_new_tokens, config.temperature, shown)
            except InputError as error:
                # An episode that was broken off has left its environment in an unknown state.
                if config.prompt is not None or not sys.stdin.isatty() or (config.environment and not is_image):
                    raise
                console.fail(str(error))


def _paths(typed: str) -> list[str]:
    """One path as it stands, or else paths as a shell reads them. A terminal quotes those that are dropped on it."""
    require(bool(typed), "/image names no file.", "Write /image FILE.")
    with suppress(ValueError):
        if not os.path.isfile(os.path.expanduser(typed)):  # noqa: PTH111, PTH113 (these never raise)
            return shlex.split(typed)
    return [typed]


def _checked(names: Sequence[str]) -> list[str]:
    """The images' paths. A broken one is refused at once."""
    if not names:
        return []
    from fa2_recipes.data.images.gallery import Gallery
    from fa2_recipes.data.rows import BadRow

    paths = [os.path.expanduser(name) for name in names]  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        for path in paths:
            Gallery(None).image(path)
    except BadRow as error:
        raise InputError(f"{error.cause[0].upper()}{error.cause[1:]}.", error.fix) from error
    return paths


def _typed() -> Iterator[str]:
    """The lines of standard input that are not empty."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and a history)
        console.say("chat", "each line is one message; /new forgets the conversation, and Ctrl-D ends it")
    while True:
        try:
            line = input("> " if is_terminal else "").strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not {error.encoding} text.", "Convert it, as with iconv.") from error
        if line:
            yield line


if __name__ == "__main__":
    cli.run(main, Config)
