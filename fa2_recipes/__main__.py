"""`fa2-recipes NAME ...` is `python -m fa2_recipes.NAME ...`."""

import runpy
import sys

from fa2_recipes import __version__, cli
from fa2_recipes.errors import InputError, did_you_mean

COMMANDS = {
    "sft": "teach a model the answers in your data",
    "dpo": "teach a model to prefer chosen answers",
    "kto": "teach a model from answers labelled good or bad",
    "grpo": "teach a model from rewards for its own answers",
    "distill": "teach a small model from a large one",
    "reward": "train a reward model on pairs",
    "sweep": "train a recipe with several settings, and rank them",
    "new": "copy a recipe out, to edit",
    "preview": "show the rows as the model will see them",
    "plan": "show the memory needed and the settings that would be chosen",
    "doctor": "show what works on this machine, and the fix for what does not",
    "eval": "compare a finished run with its base",
    "generate": "answer a file of rows",
    "chat": "talk to a finished run",
    "merge": "make a standard model from a finished run",
    "export": "write a GGUF file for llama.cpp and Ollama, or an adapter for vLLM",
    "report": "write the HTML report of one or more runs",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        del sys.argv[1]
        runpy.run_module(f"fa2_recipes.{name}", run_name="__main__", alter_sys=True)
        return
    with cli.reporting():
        if name == "--version":
            print(__version__)
        elif name in ("-h", "--help"):
            print("usage: fa2-recipes COMMAND [--help]\n")
            print(*(f"  {command:<9}{job}" for command, job in COMMANDS.items()), sep="\n")
        else:
            raise InputError(f"There is no command {name!r}.", did_you_mean(name, COMMANDS) or "See --help.")


if __name__ == "__main__":
    main()
