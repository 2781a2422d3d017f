"""Countdown, as in TinyZero: combine three or four numbers into a target, using each once.

`python countdown.py` writes the puzzles to countdown.jsonl, and `solved` is the reward.
"""

import argparse
import ast
import json
import operator
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

QUESTION = (
    "Combine the numbers {nums} with +, -, * and / so that they make {target}. Use each number exactly once. "
    "Think step by step. Then end with the expression alone in answer tags, as in <answer>(8 - 2) * 5</answer>."
)
OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
FOR_THE_TAGS = 0.1


def solved(replies: list[str], nums: list[list[int]], target: list[int], **_: Any) -> list[float]:
    """1 for a right expression in the last answer tags, 0.1 for anything else in them, and 0 without tags."""
    scores = []
    for reply, numbers, goal in zip(replies, nums, target, strict=True):
        answers = re.findall(r"<answer>([^<]*)</answer>", reply)
        scores.append(0.0 if not answers else 1.0 if is_solution(answers[-1], numbers, goal) else FOR_THE_TAGS)
    return scores


def is_solution(expression: str, numbers: list[int], target: int) -> bool:
    """Whether `expression` uses each number once and equals `target` exactly. It is parsed, and never run."""
    expression = " ".join(expression.split())
    if not re.fullmatch(r"[0-9+\-*/() ]{1,100}", expression):
        return False
    if sorted(map(int, re.findall("[0-9]+", expression))) != sorted(numbers):
        return False
    try:
        return _value(ast.parse(expression, mode="eval").body) == target
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_value(left), _value(right))
    raise ValueError("not one of the four operations")


def puzzles(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Each is made from its `solution`, which no reward reads. No two are alike, so the held-out ones are new."""
    generator, seen = random.Random(seed), set[tuple[int, ...]]()
    while len(seen) < count:
        numbers = [generator.randint(1, 99) for _ in range(generator.choice([3, 4]))]
        terms = list(map(str, numbers))
        while len(terms) > 1:
            generator.shuffle(terms)
            terms.append(f"({terms.pop()} {generator.choice('+-*/')} {terms.pop()})")
        try:
            target = _value(ast.parse(terms[0], mode="eval").body)
        except ZeroDivisionError:
            continue
        if target.denominator == 1 and 1 <= target <= 100 and (key := (int(target), *sorted(numbers))) not in seen:
            seen.add(key)
            puzzle = {"nums": numbers, "target": int(target)}
            yield {"prompt": QUESTION.format(**puzzle), **puzzle, "solution": terms[0][1:-1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    Path("countdown.jsonl").write_text("".join(json.dumps(row) + "\n" for row in puzzles(parser.parse_args().count)))
