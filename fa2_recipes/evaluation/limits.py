"""How many tokens an answer may have when it is scored."""

import math
from collections.abc import Sequence

from fa2_recipes.config.scoring import LEAST_NEW_TOKENS
from fa2_recipes.data import Question
from fa2_recipes.terminal import console

# A right answer may be wordier than its reference.
_ROOM = 1.5


def choose(given: int | None, questions: Sequence[Question], sampled: int) -> int:
    """The limit that is `given`, or else one with room for every reference and for the answers of training.

    `sampled` is the limit of the answers that training samples, or 0 if it samples none.
    """
    lengths = [len(question.answer_ids) for question in questions]
    longest = max(lengths, default=0)
    if given is None:
        reasons = {
            math.ceil(longest * _ROOM): f"room for the longest reference, of {longest:,}",
            sampled: "the run's --max_completion_length",
            LEAST_NEW_TOKENS: "the default",
        }
        console.say("answers", f"up to {max(reasons):,} tokens: {reasons[max(reasons)]}")
        return max(reasons)
    if given < sampled:
        console.warn(
            f"Answers are cut off after {given:,} tokens, and the run trains on up to {sampled:,}. "
            f"--max_new_tokens {sampled} scores them whole"
        )
    if count := sum(length > given for length in lengths):
        console.warn(
            f"{count:,} of {len(lengths):,} references are longer than --max_new_tokens {given}, so "
            f"answers like them are cut off. The longest has {longest:,} tokens"
        )
    return given
