"""GRPO's rows where an environment sets each episode up from its row. The environment may write the prompt too."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fa2_recipes.data.layouts.columns import Header
from fa2_recipes.data.layouts.examples import Reading
from fa2_recipes.data.rows import Prompt
from fa2_recipes.data.shapes import prompts

SEEDS = [{"seed": seed} for seed in range(1000)]
"""The rows of a run that has an environment and no --data."""
_ASKING = {"messages", "prompt", "input"}
_COUNTER = re.compile(r"id|idx|index|uu?id", re.IGNORECASE)


def recognise(header: Header) -> tuple[str, Sequence[str]]:
    if not header.found.keys() & _ASKING:
        header.found["prompt"] = []
        roles = prompts.recognise(header)[1]
        del header.found["prompt"]
        return "tasks without a prompt", roles
    return prompts.recognise(header)


class Tasks(prompts.Prompts):
    wanted = replace(prompts.Prompts.wanted, recognise=recognise)
    needs_question = False

    def example(self, reading: Reading) -> Prompt:
        # The environment may read any column, and decides itself what the model sees of it.
        reading.found.unused_columns.clear()
        reading.layout = replace(reading.layout, hinted={})
        if not reading.cells.keys() & _ASKING:
            reading.cells["prompt"] = ""
        return super().example(reading)

    def identity(self, example: Prompt, cells: dict[str, Any]) -> Prompt:
        """Rows with one prompt may differ in what the environment hides, such as a number to guess."""
        hidden = {name: cell for name, cell in cells.items() if not _COUNTER.fullmatch(name)}
        said = json.dumps(dict(sorted(hidden.items())), default=str)
        return replace(example, messages=[*example.messages, {"role": "user", "content": said}])
