"""Train a recipe once for each combination of some settings, and rank the results.

python -m fa2_recipes.sweep sft --model MODEL --data chats.jsonl --try learning_rate=1e-4,3e-4,1e-3 lora_r=8,32

The first word is a recipe's name, or the file of a copied recipe. Each word after --try is a flag of that recipe with
its values. All other flags are the recipe's, and hold for every trial. --output_dir gets a run folder for each trial.
"""

import sys
from collections.abc import Sequence

from fa2_recipes import cli
from fa2_recipes.sweeping import trials


def main(words: Sequence[str]) -> None:
    if not words or {"-h", "--help"} & set(words):
        print(f"usage: fa2-recipes sweep RECIPE [its flags] --try FLAG=A,B,C [FLAG=A,B ...]\n\n{__doc__}")
        return
    grid = trials.parse(words)
    # Imported here, so that --help and a mistyped flag answer at once.
    from fa2_recipes.sweeping import series

    series.run(grid)


if __name__ == "__main__":
    with cli.reporting():
        main(sys.argv[1:])
