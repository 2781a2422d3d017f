"""Lists the Python files that --trust_remote_code lets transformers import. Imports none of them."""

import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fa2_recipes.config.model import ModelConfig
from fa2_recipes.lookup import hub
from fa2_recipes.terminal import console

_MODEL_CLASSES = ("AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification")
# transformers imports this file from a trusted model, although no config names it.
_GENERATE = "custom_generate/generate.py"


class CodeFile(NamedTuple):
    owner: str
    """A folder, or a repository on the Hub."""
    name: str
    revision: str | None

    def __str__(self) -> str:
        is_local = Path(self.owner).is_dir()
        return str(Path(self.owner).resolve() / self.name) if is_local else f"{self.name} of {self.owner} on the Hub"


def named_files(config: ModelConfig) -> list[CodeFile]:
    """The files that hold the classes of the model and of its tokenizer. They may import others."""
    base = hub.base_name(config), hub.base_revision(config)
    has_tokenizer = config.adapter and hub.find_file(config.adapter, "tokenizer_config.json")
    files = _mapped(*base, "config.json", _MODEL_CLASSES)
    files += _mapped(
        *((str(config.adapter), None) if has_tokenizer else base), "tokenizer_config.json", ("AutoTokenizer",)
    )
    if hub.find_file(base[0], _GENERATE, base[1]):
        files.append(CodeFile(base[0], _GENERATE, base[1]))
    return list(dict.fromkeys(files))


def announce(config: ModelConfig) -> None:
    """Prints a line for each file that is about to be imported, also for those that the named files import."""
    if not config.trust_remote_code:
        return
    from transformers.dynamic_module_utils import get_relative_imports

    files = named_files(config)
    for file in files:
        console.say("code", f"--trust_remote_code imports {file}")
        if path := hub.find_file(*file):
            with hub.explained(file.owner):
                modules = sorted(get_relative_imports(path))
            beside = (file._replace(name=str(PurePosixPath(file.name).with_name(f"{one}.py"))) for one in modules)
            files += [one for one in beside if one not in files]


def _mapped(owner: str, revision: str | None, settings: str, classes: tuple[str, ...]) -> list[CodeFile]:
    """The files that the `auto_map` in `settings` gives for these classes, as MODULE.CLASS or REPO--MODULE.CLASS."""
    if not (path := hub.find_file(owner, settings, revision)):
        return []
    with hub.explained(owner):
        auto_map = json.loads(path.read_bytes()).get("auto_map") or {}
    # A tokenizer has a slow and a fast class. Older files list the two without a key.
    entries = [auto_map.get(name) for name in classes] if isinstance(auto_map, dict) else [auto_map]
    files = []
    for entry in entries:
        for reference in filter(None, entry if isinstance(entry, list) else [entry]):
            other, _, module = reference.rpartition(".")[0].rpartition("--")
            files.append(CodeFile(other or owner, f"{module}.py", revision if other in ("", owner) else None))
    return files
