"""Runs llama.cpp's converter and programs. Names and paths reach them as arguments, never through a shell."""

import base64
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fa2_recipes.errors import GuardError, require

CONTEXT = 2048
"""The most tokens in a chat without images that the server is given, with its answer."""
_CONVERTER = "convert_hf_to_gguf.py"
_CLONE = (
    "Clone and build https://github.com/ggml-org/llama.cpp as docs/serving.md shows, and add --llama_cpp llama.cpp."
)
_UNSUPPORTED = "Update the checkout, and check that llama.cpp supports this model. `merge` writes a standard model."
INSTALL = "Build llama.cpp in that checkout: `cmake -B build && cmake --build build --config Release`."


class LlamaCpp:
    """A checkout of llama.cpp. Its programs may be built in it, or be on the PATH."""

    CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
    """The types that the converter writes. Each other one needs llama-quantize."""

    def __init__(self, checkout: str | None) -> None:
        require(bool(checkout), "--format gguf needs llama.cpp's converter, which comes with its source.", _CLONE)
        self._folder = Path(str(checkout)).expanduser().resolve()
        require((self._folder / _CONVERTER).is_file(), f"{checkout} holds no {_CONVERTER}.", _CLONE)

    def program(self, name: str) -> str | None:
        built = os.pathsep.join(str(self._folder / place) for place in ("build/bin", "bin", "."))
        return shutil.which(name, path=built) or shutil.which(name)

    def check_type(self, kind: str | None) -> None:
        can_write = kind in (None, *self.CONVERTER_TYPES) or self.program("llama-quantize") is not None
        require(can_write, f"--quantize {kind} needs the program llama-quantize.", f"{INSTALL} q8_0 needs none.")

    def convert(self, model: Path, file: Path, kind: str, name: str) -> None:
        """Writes the transformers model in the folder `model` as the GGUF `file`, with tensors of the type `kind`."""
        command = self._converting(model, file, kind, name)
        if _drop_draft_layers(model / "config.json"):
            try:
                return _run("llama.cpp's converter", [*command, "--no-mtp"], _UNSUPPORTED)
            except GuardError as error:
                # A converter that refuses the flag for this model is from before it expected those layers.
                if "mtp" not in error.cause.replace(str(model.parent), ""):
                    raise
        return _run("llama.cpp's converter", command, _UNSUPPORTED)

    def convert_projector(self, model: Path, file: Path, kind: str, name: str) -> None:
        """As `convert`, for the model's towers and their projectors."""
        command = [*self._converting(model, file, kind, name), "--mmproj"]
        _run("llama.cpp's converter of vision towers", command, _UNSUPPORTED)

    def _converting(self, model: Path, file: Path, kind: str, name: str) -> list[str]:
        options = [f"--outfile={file}", f"--outtype={kind}", f"--model-name={name}"]
        return [sys.executable, str(self._folder / _CONVERTER), str(model), *options]

    def quantize(self, source: Path, file: Path, kind: str) -> None:
        command = [str(self.program("llama-quantize")), str(source), str(file), kind.upper()]
        _run("llama-quantize", command, "Check that it is as new as the checkout, or take --quantize q8_0.")

    @contextmanager
    def serving(self, file: Path, flags: Sequence[str] = (), context: int = CONTEXT) -> Iterator["Server"]:
        """Runs llama-server on `file`. It listens on a socket in a private folder, not on the network."""
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
            server = Server(f"{folder}/server.sock")
            command = [str(self.program("llama-server")), "--model", str(file), "--host", server.path, "--jinja"]
            process = subprocess.Popen(
                [*command, *flags, "--ctx-size", str(context), "--parallel", "1"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The user's own defaults for the server could name another model or template, or ask for a key.
                env={key: value for key, value in os.environ.items() if not key.startswith(("LLAMA_ARG", "LLAMA_API"))},
            )
            try:
                while not server.is_ready():
                    if process.poll() is not None:
                        log.seek(0)
                        raise ConnectionError(_failure(log.read()))
                    time.sleep(0.1)
                yield server
            finally:
                process.kill()
                process.wait()


class Server(http.client.HTTPConnection):
    """A connection to llama-server. A request that fails raises `ConnectionError`."""

    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self.path)

    def is_ready(self) -> bool:
        with suppress(ConnectionError, FileNotFoundError):
            return bool(self._ask("health"))
        return False

    def prompt_ids(self, chat: list[dict[str, str]], **variables: Any) -> list[int]:
        """The tokens that the file's own template and tokenizer make of `chat`."""
        text = self._ask("apply-template", messages=chat, chat_template_kwargs=variables)["prompt"]
        return self._ask("tokenize", content=text, add_special=True)["tokens"]

    def greedy(self, prompt: list[int], most: int) -> list[int] | None:
        """The answer's tokens, with the stop token. None if they are not valid text, which the server holds back."""
        return self._completed(prompt, most).get("tokens")

    def greedy_with_images(
        self, chat: list[dict[str, Any]], images: Sequence[bytes], most: int
    ) -> tuple[list[int] | None, int | None]:
        """As `greedy`, through the file's own template, and with the number of tokens that the prompt became.

        `images` are the files of the chat's image parts.
        """
        encoded = [base64.b64encode(image).decode() for image in images]
        parts = ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{one}"}} for one in encoded)

        def filled(content: Any) -> Any:
            return content if isinstance(content, str) else [one if "text" in one else next(parts) for one in content]

        text = self._ask("apply-template", messages=[turn | {"content": filled(turn["content"])} for turn in chat])
        answer = self._completed({"prompt_string": text["prompt"], "multimodal_data": encoded}, most)
        return answer.get("tokens"), answer.get("tokens_evaluated")

    def _completed(self, prompt: Any, most: int) -> dict[str, Any]:
        options = {"n_predict": most, "temperature": 0, "repeat_penalty": 1, "cache_prompt": False}
        try:
            return self._ask("completion", prompt=prompt, return_tokens=True, **options)
        except ConnectionError as error:
            if "Failed to parse input" not in str(error):
                raise
            return {}

    def _ask(self, route: str, **body: Any) -> Any:
        try:
            self.request("POST" if body else "GET", f"/{route}", json.dumps(body) if body else None)
            response = self.getresponse()
            text = response.read().decode(errors="replace")
        finally:
            self.close()
        if response.status != 200:
            raise ConnectionError(text)
        return json.loads(text)


def _drop_draft_layers(path: Path) -> bool:
    """Takes the layers for multi-token prediction (MTP) out of a config, since transformers never loads them.

    Returns whether the converter expects such layers all the same, as it does in Qwen3-Next and Qwen3.5.
    """
    config = json.loads(path.read_bytes())
    for part in (config, config.get("text_config") or {}):
        part |= dict.fromkeys(part.keys() & {"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"}, 0)
    path.write_text(json.dumps(config))
    return config["model_type"].startswith(("qwen3_next", "qwen3_5"))


def _run(what: str, command: list[str], fix: str) -> None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if done.returncode:
        said = _failure(done.stdout)
        if "No space left" in said or "iostream error" in said:
            fix = "Make room, or give another --output_dir."
        elif "No module named" in said:
            fix = "Install that module in this Python environment."
        raise GuardError(f"{what} failed with exit code {done.returncode}, so nothing was saved: {said}", fix)


def _failure(output: str) -> str:
    """The line of a program's output that says why a model did not load, or its last error, or its last line."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it printed nothing"]
    lines = [line for line in lines if "error loading model" in line or "clip_init: failed" in line][:1] or lines
    return next((line for line in reversed(lines) if "error" in line.lower() or "failed" in line), lines[-1])
