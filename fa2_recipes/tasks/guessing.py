"""A game in turns: the model guesses a number, and the environment answers as the user, with "higher" or "lower".

`python guessing.py` writes the games to guessing.jsonl, and `Guessing` is the environment.
"""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RULES = (
    "I am thinking of a whole number from {} to {}. You have six guesses, and after each I say higher or lower. "
    "Reply with one number and nothing else."
)
COST_OF_A_TURN = 0.05


class Guessing:
    """One object plays one game."""

    def reset(self, secret: int) -> None:
        """Gets the row's columns that it names."""
        self._secret, self._is_found = secret, False

    def user_turn(self, reply: str) -> str | None:
        """Answers each turn of the model. None ends the game."""
        numbers = re.findall("[0-9]+", reply)
        if len(numbers) != 1 or len(numbers[0]) > 9:
            return "Reply with one number."
        guess = int(numbers[0])
        self._is_found = guess == self._secret
        return None if self._is_found else "Higher." if guess < self._secret else "Lower."

    def turn_reward(self) -> float:
        """The episode's reward is the sum of these, so a quick win beats a slow one."""
        return 1.0 if self._is_found else -COST_OF_A_TURN


def games() -> Iterator[dict[str, Any]]:
    """No range occurs twice, so a prompt never gives its secret away. Halving finds each within six guesses."""
    generator = random.Random(0)
    for low in range(1, 51):
        for high in range(low + 10, low + 50):
            yield {"prompt": RULES.format(low, high), "secret": generator.randint(low, high)}


if __name__ == "__main__":
    Path("guessing.jsonl").write_text("".join(json.dumps(row) + "\n" for row in games()))
