"""Questions about a small shop, which the model answers by querying its SQLite database.

`python shop.py` writes the questions to shop.jsonl, and `query` is the tool. The shop is made up.
"""

import functools
import itertools
import json
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

SCHEMA = """CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, price INTEGER);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER, product_id INTEGER, quantity INTEGER, month INTEGER);
"""
SYSTEM = f"Answer by querying this SQLite database. End with the number in \\boxed{{}}.\n\n{SCHEMA}"
NAMES = ("Ada", "Ben", "Chen", "Dara", "Emil", "Fatima", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena", "Mina", "Noor")
CITIES = ("Accra", "Lima", "Oslo", "Perth", "Pune")
PRODUCTS = ("bowl", "candle", "chair", "clock", "kettle", "lamp", "mirror", "pillow", "rug", "towel", "tray", "vase")
# Each question, with the sum that answers it and the columns that it names.
QUESTIONS = {
    "How many orders did {} place in month {}?": ("count(*)", "c.name, month"),
    "How many units of the product '{1}' did {0} order?": ("sum(quantity)", "c.name, p.name"),
    "How much did the customers in {} spend in month {}?": ("sum(quantity * price)", "city, month"),
    "How many different customers ordered the product '{}' in month {}?": ("count(DISTINCT c.id)", "p.name, month"),
    "How much did the customers in {} spend on the product '{}'?": ("sum(quantity * price)", "city, p.name"),
}

MOST_ROWS, MOST_BYTES, MOST_INSTRUCTIONS = 20, 1000, 500_000
FUNCTIONS = {"abs", "avg", "coalesce", "count", "ifnull", "length", "like", "lower", "max", "min", "round", "sum"}
FUNCTIONS |= {"substr", "total", "trim", "upper"}


def query(sql: str) -> str:
    """Runs one SELECT statement on the shop's database, and returns the first rows.

    Args:
        sql: The statement, in SQLite's dialect.
    """
    # The model wrote `sql`. It gets a copy of the database, may only read it, and is stopped if it takes long.
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(_shop())
        database.set_authorizer(_only_reading)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MOST_BYTES)
        database.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MOST_BYTES)
        database.set_progress_handler(lambda: True, MOST_INSTRUCTIONS)
        rows = database.execute(sql).fetchmany(MOST_ROWS + 1)
    lines = [" | ".join(map(str, row))[:MOST_BYTES] for row in rows[:MOST_ROWS]]
    return "\n".join(lines + ["(and more rows)"] * (len(rows) > MOST_ROWS)) or "(no rows)"


def _only_reading(action: int, _: str | None, function: str | None, *__: str | None) -> int:
    is_harmless_call = action == sqlite3.SQLITE_FUNCTION and str(function).lower() in FUNCTIONS
    is_read = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
    return sqlite3.SQLITE_OK if is_read or is_harmless_call else sqlite3.SQLITE_DENY


@functools.cache
def _shop() -> bytes:
    """The database's file. For a database of your own, return its bytes."""
    draw = random.Random(0).randint
    customers = zip(NAMES, itertools.cycle(CITIES))
    orders = [(draw(1, len(NAMES)), draw(1, len(PRODUCTS)), draw(1, 9), draw(1, 12)) for _ in range(2000)]
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(SCHEMA)
        database.executemany("INSERT INTO customers VALUES (NULL, ?, ?)", customers)
        database.executemany("INSERT INTO products VALUES (NULL, ?, ?)", [(name, draw(3, 90)) for name in PRODUCTS])
        database.executemany("INSERT INTO orders VALUES (NULL, ?, ?, ?, ?)", orders)
        database.commit()
        return database.serialize()


def questions() -> Iterator[dict[str, str]]:
    tables = "orders JOIN customers c ON c.id = customer_id JOIN products p ON p.id = product_id"
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(_shop())
        for question, (total, columns) in QUESTIONS.items():
            for answer, *names in database.execute(f"SELECT {total}, {columns} FROM {tables} GROUP BY {columns}"):
                yield {"system": SYSTEM, "prompt": question.format(*names), "answer": str(answer)}


if __name__ == "__main__":
    Path("shop.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions()))
