"""Turns a dataclass into a command: its fields are the flags and the YAML keys, their docstrings the help."""

import dataclasses
import errno
import logging
import re
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import tyro

from fa2_recipes.config import fields, hints, porting, published_configs, recipes, trl_fields, yaml_file
from fa2_recipes.config.data import NAME_DATA
from fa2_recipes.config.fields import key_values
from fa2_recipes.config.porting import Flags, Given
from fa2_recipes.errors import GuardError, InputError, RecipeError, Stopped, all_at_once
from fa2_recipes.terminal import console

__all__ = ["parse", "run"]

C = TypeVar("C")

# Their words are KEY=VALUE, and a flag replaces only the keys that it names.
_BY_KEY = {"trainer_args", "columns", "chat_template_kwargs"}
_PATHS = ("model", "adapter", "run", "data", "eval_data", "chat_template", "output_dir", "output", "llama_cpp")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def run(main: Callable[[C], object], config_class: type[C], argv: Sequence[str] | None = None) -> None:
    """Calls `main` with the parsed flags. Our own errors become a message and an exit code."""
    with reporting():
        main(parse(config_class, argv, description=main.__globals__.get("__doc__")))


@contextmanager
def reporting() -> Iterator[None]:
    """Wraps a whole command."""
    # On a CPU, importing bitsandbytes asks for an inference kernel from the Hub that training must not use anyway.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with console.surviving("stderr"):
        try:
            with _explaining_files():
                yield
        except Stopped as stop:
            console.say("run", stop.cause)
            sys.exit(stop.exit_code)
        except RecipeError as error:
            console.fail(str(error))
            sys.exit(error.exit_code)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:
            # The reader (`| head`) has left.
            sys.exit(141)
        finally:
            # Discards what cannot be written. Python would fail on it again when it flushes at exit.
            with console.surviving("stdout"):
                pass


@contextmanager
def _explaining_files() -> Iterator[None]:
    """Names the faults of files that any command can meet: a full disk, a loop of links, a missing permission."""
    try:
        try:
            yield
        finally:
            # A short result is still in the buffer, and must not be lost behind the exit code 0.
            if sys.stdout:
                sys.stdout.flush()
    except (OSError, RuntimeError) as error:
        # Before Python 3.13, `Path.resolve` reports a loop as a RuntimeError.
        fault = error if isinstance(error, OSError) else error.__context__
        if isinstance(fault, OSError) and fault.errno in _NO_ROOM:
            cause = f"Cannot write {fault.filename or 'the output'}: {fault.strerror}."
            raise GuardError(cause, "Make room, or write it to another disk.") from error
        if isinstance(fault, OSError) and fault.errno == errno.ELOOP:
            raise _loop(fault.filename) from error
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.ENAMETOOLONG) and error.filename:
            raise InputError(f"Cannot use {error.filename}: {error.strerror}.", "Mend it, or name another.") from error
        raise


def _check_links(flags: Flags) -> None:
    """Most code takes a loop of links for a path that does not exist, and so for a name on the Hub."""
    for word in (word for name in _PATHS for word in flags.get(name, ())):
        try:
            Path(word).expanduser().stat()
        except (OSError, ValueError, RuntimeError) as error:
            if getattr(error, "errno", None) == errno.ELOOP:
                raise _loop(word) from error


def _loop(path: str) -> InputError:
    return InputError(f"{path} leads into a loop of symbolic links.", "Mend the link, or name the real path.")


def parse(config_class: type[C], argv: Sequence[str] | None = None, description: str | None = None) -> C:
    """Builds `config_class` from `argv` and from the YAML file that `--config` names. Flags win."""
    words = list(sys.argv[1:] if argv is None else argv)
    types = _types(config_class)
    usage = "--config FILE.yaml holds the same keys as the flags, and flags win."
    usage += " The flags and keys of TRL's scripts work too." * ("trainer_args" in types)

    def build(flags: Flags) -> C:
        return tyro.cli(
            config_class,
            args=[word for name, values in flags.items() for word in _spell(name, values, types.get(name))],
            description=f"{description or ''}\n\n{usage}",
            use_underscores=True,
            config=(tyro.conf.FlagConversionOff,),
        )

    if {"-h", "--help"} & set(words):
        return build({"help": []})
    # A command may also take the file of another, and then uses the keys that it has itself.
    has_file = any(word.partition("=")[0] == "--config" for word in words)
    source = getattr(config_class, "takes_file_of", config_class) if has_file else config_class
    reader = _Reader(_types(source) | types, recipes.foreign_fields(getattr(source, "recipe_objective", None)))
    flags = reader.read(words)
    if others := sorted(flags.keys() - types.keys()):
        reader.report.pass_over("only training reads them", others)
    flags = {name: values for name, values in flags.items() if name in types}
    if reader.report.problems:
        reader.report.problems += _refusals(config_class, build, flags)
    reader.report.show()
    _check_links(flags)
    try:
        config = build(flags)
    except InputError as error:
        if (error.cause, error.fix) in (found := _refusals(config_class, build, flags)):
            raise all_at_once(found) from error
        raise
    if hasattr(config, "typed_flags"):
        config.typed_flags = frozenset(flags)
        config.command_flags = reader.command_flags  # type: ignore[attr-defined]
    if reader.borrows_max_length:
        config.borrows_max_length = True  # type: ignore[attr-defined]
    return config


def _types(config_class: Any) -> dict[str, Any]:
    annotations = typing.get_type_hints(config_class)
    return {field.name: annotations[field.name] for field in dataclasses.fields(config_class)}


def _refusals(config_class: Any, build: Callable[[Flags], object], flags: Flags) -> list[tuple[str, str]]:
    """What the checks of a Config have against `flags`. It stops at its first, so it is built again without those."""
    types, found = _types(config_class), list[tuple[str, str]]()
    flags = {name: values for name, values in flags.items() if fields.is_plain(types[name])}
    unset = (one for one in dataclasses.fields(config_class) if one.default is one.default_factory)
    needed = {one.name for one in unset}
    while needed <= flags.keys():
        try:
            build(flags)
            break
        except InputError as error:
            named = set(re.findall(r"--(\w+)", error.cause))
            if any(word.startswith(f"{error.cause.split()[0]}=") for word in flags.get("trainer_args", ())):
                named = {"trainer_args"}
            if not named & flags.keys():
                break
            # One that names a default may only follow from a flag that was misspelt or is left out here.
            found += [(error.cause, error.fix)] if named <= flags.keys() else []
            flags = {name: values for name, values in flags.items() if name not in named}
    return found


class _Reader:
    """Reads the command line and the file, and reports all their unknown and refused names together."""

    def __init__(self, types: dict[str, Any], foreign: set[str]) -> None:
        self._types = types
        self._trl = trl_fields.known(types) - foreign if "trainer_args" in types else set()
        self.report = porting.Report()
        self._problems = self.report.problems
        self.borrows_max_length = False
        self.command_flags = frozenset[str]()

    def read(self, words: Sequence[str]) -> Flags:
        command = self._command(words)
        self.command_flags = frozenset(command.flags)
        file = self._file(command.flags.pop("config")) if "config" in command.flags else Given()
        self.borrows_max_length = bool(file.trl) and command.flags.keys() & {"model", "max_length"} == {"model"}
        published_configs.adopt(file, command, self.report)
        self._problems += porting.refusals(Given({}, file.trl | command.trl))
        for given in (file, command):
            with self.report.noting():
                porting.move_to_words(given)
        flags = file.flags | command.flags
        for name in _BY_KEY & file.flags.keys() & command.flags.keys():
            merged = key_values(name, file.flags[name] + command.flags[name])
            flags[name] = [f"{key}={value}" for key, value in merged.items()]
        if flags.get("data") == []:
            self._problems.append(("--data is empty.", NAME_DATA))
        if command.flags.get("eval_data") == []:
            self._problems.append(("--eval_data is empty.", "Name the rows, or leave it out."))
        # As from a shell variable that is not set.
        for name in (name for name in _PATHS if command.flags.get(name) == [""] and name != "model"):
            self._problems.append((f"--{name} is empty.", "Give it a name. A shell variable may not be set."))
        if self._trl:
            porting.translate(flags, file, command, self.report)
        for name in filter(self._types.__contains__, flags):
            with self.report.noting():
                _spell(name, flags[name], self._types[name])
        return flags

    def _command(self, words: Sequence[str]) -> Given:
        flags: Flags = {}
        values = None
        for word in map(self._without_no, words):
            if found := _FLAG.fullmatch(word):
                name = "config" if found[1] == "config" else self._name(found[1], f"The flag --{found[1]}", "--")
                # Given again, a list goes on and any other flag is replaced.
                values = flags[name] = flags.get(name, []) if fields.is_list(self._types.get(name)) else []
                values += [] if found[2] is None else [found[2]]
            elif values is None:
                raise InputError(f"{word!r} follows no flag.", "Write --NAME VALUE; --help lists the names.")
            else:
                values.append(word)
        trl = {name: " ".join(flags.pop(name) or ["true"]) for name in list(flags) if name in self._trl}
        return Given(flags, trl)

    def _without_no(self, word: str) -> str:
        """TRL's scripts turn a switch off with --no_NAME."""
        name = word.replace("-", "_").removeprefix("__no_")
        is_switch = name in self._trl or bool in fields.options(self._types.get(name))
        return f"--{name}=false" if word.startswith("--no") and is_switch and f"no_{name}" not in self._types else word

    def _file(self, paths: list[str]) -> Given:
        if len(paths) != 1:
            raise InputError("--config takes one file.", "Write --config FILE.yaml.")
        given, keys = Given(), dict[str, str]()
        content = yaml_file.read(paths[0])
        foreign = {*trl_fields.PUBLISHED, *trl_fields.OLDER_NAMES} - self._types.keys()
        given.is_published = bool(self._trl) and not foreign.isdisjoint(content)
        for key, value in content.items():
            name = self._name(key, f"The key {key!r} in {paths[0]}", "")
            if value is None:
                # TRL's own default for dataset_name is null, and says nothing.
                given.flags |= {name: []} if key == "data" else {}
                continue
            if content[keys.setdefault(name, key)] != value:
                self._problems.append(
                    (f"The key {key!r} in {paths[0]} repeats {keys[name]!r}.", "Keep one of the two.")
                )
            elif name in self._types:
                with self.report.noting():
                    given.flags[name] = yaml_file.flag_words(name, value, self._types[name])
            elif name in self._trl and (text := yaml_file.trl_word(name, value)) != "None":
                given.trl[name] = text
        return given

    def _name(self, written: str, what: str, prefix: str) -> str:
        """Our name for a flag or key. An unknown one is noted."""
        name = written.replace("-", "_")
        if "use_vllm" in self._trl and name not in self._types and trl_fields.is_unused(name):
            self._trl.add(name)
        if name not in self._types and trl_fields.RENAMED.get(name) in {*self._types, *self._trl}:
            return trl_fields.RENAMED[name]
        if name not in self._types and name not in self._trl:
            self._problems.append((f"{what} is unknown.", hints.for_unknown(name, [*self._types, *self._trl], prefix)))
        return name


def _spell(name: str, values: list[str], kind: Any) -> list[str]:
    """One flag as tyro wants it. Values of plain types are checked here, with the messages that Python callers get."""
    is_none = values == ["None"] and type(None) in fields.options(kind)
    if fields.is_plain(kind) and not is_none:
        if fields.is_list(kind):
            values = [str(value) for value in fields.convert(name, values, kind)]
        elif len(values) == 1 or bool in fields.options(kind):
            values = [str(fields.convert(name, " ".join(values or ["true"]), kind))]
        else:
            fix = "Give it one value, in quotes if it holds spaces."
            raise InputError(f"--{name} got {' '.join(map(repr, values)) or 'no value'}.", fix)
    if len(values) == 1 and values[0].startswith("-"):
        return [f"--{name}={values[0]}"]
    return [f"--{name}", *values]
