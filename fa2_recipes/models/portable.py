"""Spells a saved model's config and tokenizer so that transformers 4.57 reads them as version 5 does.

llama.cpp's converter and many servers still use version 4. It ignores `rope_parameters` without a word, and fails on
a tokenizer as version 5 saves it. Both versions read the older spelling.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fa2_recipes.errors import InputError
from fa2_recipes.lookup import hub

# In version 4, other classes are missing or rebuild the tokenizer in their own way. The generic one takes it as saved.
_SAME_IN_BOTH = ("GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer")
# The families with two kinds of layers that version 4 knows.
_TWO_ROTARY_TABLES = ("gemma3_text", "gemma3n_text", "olmo3")
_SENTENCEPIECE = "tokenizer.model"


def respell(folder: Path, tokenizer: Any, sources: Iterable[tuple[str | None, str | None]]) -> None:
    """Rewrites the files in `folder`, where `tokenizer` was saved.

    `sources` are the names and revisions of the models that the tokenizer came from. The first that has a
    tokenizer.model gives it, since version 5 drops that file and llama.cpp needs it.
    """
    _edit(folder / "config.json", _respell_model)
    if (folder / "tokenizer.json").is_file():
        _edit(folder / "tokenizer_config.json", lambda config: _respell_tokenizer(config, tokenizer))
    for name, revision in sources:
        # A run of all weights outlives its base.
        with suppress(InputError):
            if name and (path := hub.find_file(name, _SENTENCEPIECE, revision)):
                (folder / _SENTENCEPIECE).write_bytes(path.read_bytes())
                return


def _edit(path: Path, change: Callable[[dict[str, Any]], None]) -> None:
    if path.is_file():
        content = json.loads(path.read_bytes())
        change(content)
        path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _respell_model(config: dict[str, Any]) -> None:
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or {}
    if text.get("model_type") in _TWO_ROTARY_TABLES and "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" in rope:
        plain = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        scaling = {name: value for name, value in rope.items() if name not in plain}
        if text.get("model_type") == "phi3" and "long_factor" in scaling:
            # Version 4 takes exactly three keys here, and the original length from beside them.
            scaling["type"] = scaling.pop("rope_type")
            text["original_max_position_embeddings"] = scaling.pop("original_max_position_embeddings")
        text |= plain | ({} if scaling == {"rope_type": "default"} else {"rope_scaling": scaling})
    if text is not config and "tie_word_embeddings" in config:
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    if "num_local_experts" in text and text.get("model_type", "").startswith("qwen"):
        text["num_experts"] = text["num_local_experts"]


def _respell_tokenizer(config: dict[str, Any], tokenizer: Any) -> None:
    if config.get("tokenizer_class") not in _SAME_IN_BOTH and "auto_map" not in config:
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": tokenizer.padding_side}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    plain, framed = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    config |= {
        "add_bos_token": framed[0] != plain[0] and framed[0] == tokenizer.bos_token_id,
        "add_eos_token": framed[-1] != plain[-1] and framed[-1] == tokenizer.eos_token_id,
        "added_tokens_decoder": {
            str(index): token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()
        },
        "model_input_names": tokenizer.model_input_names,
    }
