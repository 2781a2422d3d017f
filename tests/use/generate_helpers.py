"""Model-written rows for the tests of `generate`, and the files that hold them."""

import csv
import json

import tiny
from pyarrow import parquet

COLOURS = {"cat": "red", "dog": "blue", "bird": "green"}
PETS = [{"id": at, "prompt": f"{tiny.WORDS[6 + at]} over the a {pet}"} for at, pet in enumerate([*COLOURS] * 2)]


def jsonl(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def rows_in(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    with path.open(newline="") as file:
        return list(csv.DictReader(file)) if path.suffix == ".csv" else list(map(json.loads, file))


def function(folder, body, name="score"):
    (folder / f"{name}.py").write_text(f"def {name}(replies, **columns):\n    return {body}\n")
    return f"{folder / name}.py:{name}"
