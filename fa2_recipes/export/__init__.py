"""Write a trained model for a server: a GGUF file for llama.cpp and Ollama, or a LoRA adapter for vLLM.

python -m fa2_recipes.export --run runs/my-sft --format gguf --llama_cpp llama.cpp --output_dir my-gguf
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fa2_recipes.config.opening import OpenFlags
from fa2_recipes.config.upload_flags import UploadFlags
from fa2_recipes.errors import require
from fa2_recipes.terminal import console

Quantization = Literal[
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip


@dataclass(kw_only=True)
class Config(UploadFlags, OpenFlags):
    format: Literal["gguf", "adapter"]
    """gguf writes the merged model for llama.cpp and Ollama. adapter writes the LoRA adapter for vLLM."""
    output_dir: str
    """The folder to make. One that holds anything is refused."""
    quantize: Quantization | None = None
    """The GGUF file's type. Default: the smallest of bf16, f16 and f32 that keeps what was learnt."""
    llama_cpp: str | None = None
    """A checkout of llama.cpp, for its converter. Its programs are looked for in build/bin there, then on the PATH."""
    allow_failed_check: bool = False
    """Save the result even if the check finds that a server would run another model than the trained one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("quantize", "llama_cpp"):
            is_unused = self.format != "gguf" and getattr(self, name)
            require(not is_unused, f"--{name} has no effect on --format {self.format}.", "Leave it out.")


def main(config: Config) -> None:
    # Imported here, so that --help answers at once. These need no torch, so that a refusal does too.
    from fa2_recipes.export import destination, llama_cpp, upload
    from fa2_recipes.trained.saved import SavedModel

    run, target = SavedModel(config), Path(os.path.realpath(Path(config.output_dir).expanduser()))
    if config.format == "gguf":
        cause = f"{run.name} is a reward model, and llama.cpp has no score head."
        require(run.objective.head.writes_text, cause, "Make a standard model with `fa2-recipes merge`.")
        tools = llama_cpp.LlamaCpp(config.llama_cpp)
        tools.check_type(config.quantize)
    with destination.new_folder(config.output_dir) as folder:
        repository = upload.prepare(config, target, run.run_folder)
        from fa2_recipes.export import gguf_file, vllm_adapter

        if config.format == "gguf":
            written = gguf_file.write(run, folder, tools, config.quantize, target.name, config.allow_failed_check)
            commands = written.commands(target)
        else:
            commands = [vllm_adapter.command(run, target, vllm_adapter.write(run, folder))]
            vllm_adapter.check(run, config.allow_failed_check)
    console.say("finished", f"saved in {config.output_dir}", "bold green")
    for command in commands:
        console.say("serve", command)
    upload.push(repository, target)
