"""Text-to-SQL on SQLite, with a reward for each turn and a `submit` tool.

The agent may make scratch tables, so each fork needs a database of its own. A connection cannot be
deep-copied; `snapshot` and `restore` carry its bytes instead.
"""

import random
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import forkgym
from forkgym import Message, ToolCall

SCHEMA = """\
CREATE TABLE products (name TEXT, category TEXT, price INTEGER);
CREATE TABLE orders (customer TEXT, product TEXT, quantity INTEGER);"""
PRODUCTS = {
    "tools": ["hammer", "saw", "drill", "wrench"],
    "garden": ["hose", "rake", "shovel", "seeds"],
    "kitchen": ["pan", "kettle", "knife", "bowl"],
}
CUSTOMERS = [f"c{number}" for number in range(1, 13)]
MAX_STEPS = 200_000
"""SQLite's own steps for one statement: a limit that does not depend on the machine's speed."""


@forkgym.register("demo/Shop-v0")
class Shop(forkgym.ToolEnv):
    """Write a SQLite query that answers the question. Try it with run, then submit it.
    products(name, category, price)
    orders(customer, product, quantity)"""

    worked_examples = (
        Message("user", "What is the price of the tent?"),
        Message(
            "assistant",
            tool_calls=(
                ToolCall("run", {"sql": "SELECT price FROM products WHERE name = 'tent'"}),
            ),
        ),
        Message("tool", "80", name="run"),
        Message(
            "assistant",
            tool_calls=(
                ToolCall("submit", {"sql": "SELECT price FROM products WHERE name = 'tent'"}),
            ),
        ),
        Message("tool", "Submitted.", name="submit"),
    )

    def load_tasks(self) -> Iterator[dict[str, str]]:
        for question, sql in questions():
            yield {"question": question, "sql": sql}

    def setup(self) -> None:
        self.db = connect(shop(0))

    def start(self, task: forkgym.Task) -> str:
        self.db.close()
        self.db = connect(shop(0))
        self.explored = False
        return task["question"]

    @forkgym.tool
    def run(self, sql: str) -> str:
        """Run a statement and see its first rows."""
        try:
            rows = execute(self.db, sql)
        except (sqlite3.Error, ValueError):
            self.reward(-0.05, name="invalid_sql")
            raise
        if rows and not self.explored:  # paid once, or repeating a query would earn without end
            self.explored = True
            self.reward(0.1, name="valid_sql")
        return "\n".join(", ".join(map(str, row))[:200] for row in rows[:5]) or "No rows."

    @forkgym.tool
    def submit(self, sql: str) -> str:
        """Give the final query."""
        self.finish(sql)
        return "Submitted."

    def score(self, answer: str) -> dict[str, float | bool]:
        # On shops that the agent has not seen, so that `SELECT 42` with a value it read fails.
        right = all(self._agrees(answer, seed) for seed in range(1, 6))
        return {"correct": float(right), "success": right}

    def _agrees(self, sql: str, seed: int) -> bool:
        with closing(connect(shop(seed))) as db:
            expected = Counter(execute(db, self.task["sql"]))
            try:
                return Counter(execute(db, sql)) == expected
            except (sqlite3.Error, ValueError):
                return False

    def snapshot(self) -> dict[str, bytes]:
        return {"db": self.db.serialize()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.db = connect(snapshot["db"])

    def close(self) -> None:
        self.db.close()


def questions() -> Iterator[tuple[str, str]]:
    for category, names in PRODUCTS.items():
        where = f"FROM products WHERE category = '{category}'"
        yield f"Which products are in the category {category}?", f"SELECT name {where}"
        yield f"What is the highest price in the category {category}?", f"SELECT MAX(price) {where}"
        for name in names:
            sold = f"FROM orders WHERE product = '{name}'"
            price = f"SELECT price FROM products WHERE name = '{name}'"
            yield f"What is the price of the {name}?", price
            yield f"How many orders are there for the {name}?", f"SELECT COUNT(*) {sold}"
            yield f"What total quantity of the {name} was ordered?", f"SELECT SUM(quantity) {sold}"
    for customer in CUSTOMERS:
        theirs = f"FROM orders WHERE customer = '{customer}'"
        yield f"How many orders has customer {customer} made?", f"SELECT COUNT(*) {theirs}"


def shop(seed: int) -> bytes:
    rng = random.Random(seed)
    products = [(n, kind, rng.randint(2, 99)) for kind, names in PRODUCTS.items() for n in names]
    products += [(f"{kind} kit {seed}", kind, rng.randint(2, 99)) for kind in PRODUCTS]
    orders = [
        (rng.choice(CUSTOMERS), rng.choice(products)[0], rng.randint(1, 9)) for _ in range(120)
    ]
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(SCHEMA)
        db.executemany("INSERT INTO products VALUES (?, ?, ?)", products)
        db.executemany("INSERT INTO orders VALUES (?, ?, ?)", orders)
        db.commit()
        return db.serialize()


def connect(image: bytes) -> sqlite3.Connection:
    """A database in memory, from which SQL can reach no file and cannot grow without limit."""
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.deserialize(image)
    db.execute("PRAGMA max_page_count = 256")
    db.execute("PRAGMA temp_store = MEMORY")
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 2_000)
    db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    db.set_authorizer(authorize)
    return db


def authorize(action: int, _: str | None, __: str | None, database: str | None, ___: Any) -> int:
    # Temporary tables and open transactions would be missing from a snapshot.
    outside = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA)
    unsaved = (sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_SAVEPOINT)
    refused = action in outside + unsaved or database == "temp"
    return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


def execute(db: sqlite3.Connection, sql: str) -> list[tuple[Any, ...]]:
    ticks = iter(range(MAX_STEPS // 1000))
    db.set_progress_handler(lambda: next(ticks, None) is None, 1000)
    return db.execute(sql).fetchall()
