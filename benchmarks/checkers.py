"""The rewards and metrics of the benchmarks: one for a review's sentiment, and one that runs SQL."""

import random
import re
import sqlite3
from collections import Counter
from contextlib import closing

MOST_STEPS, ROWS = 100_000, 200  # of SQLite's virtual machine, and of each table
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


def sentiment(reply, row):
    return set(re.findall("positive|negative", reply.lower())) == {row["target"]}


def sql(reply, row):
    return sql_with_feedback(reply, row)[0]


def sql_with_feedback(reply, row):
    """0.25 for a query that runs, and 1 if it also returns what the row's own query does."""
    question, gold = (message["content"] for message in row["messages"])
    if not (query := re.search(r"(?is)\bselect\s.*?\sfrom\s.*?(?=;|```|\n\n|$)", reply)):
        return 0.0, "The reply has no SELECT query."
    with closing(sqlite3.connect(":memory:")) as database:
        try:
            _fill(database, question, gold)
            database.set_authorizer(
                lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY
            )
            database.set_progress_handler(lambda: True, MOST_STEPS)
            found, expected = (Counter(database.execute(own)) for own in (query[0].lower(), gold.lower()))
        except sqlite3.Error as error:
            return 0.0, f"The query fails: {error}."
    if found == expected and expected:
        return 1.0, "Right."
    return 0.25, "The query runs, but returns the wrong rows or columns."


def _fill(database, question, gold):
    """The data has no tables, so they are drawn from the values in the right query and a few others."""
    texts = [a or b for a, b in re.findall(r"'([^']*)'|\"([^\"]*)\"", gold.lower())]
    numbers = [float(number) for number in re.findall(r"(?<![\w.])\d+(?:\.\d+)?", gold)]
    values, generator = [*texts, *numbers, *(number + 1 for number in numbers), "other", 1], random.Random(0)
    for statement, table in re.findall(r"(CREATE TABLE (\w+) \(.*?\))(?:;|\n)", question):
        database.execute(statement)
        width = len(database.execute(f"SELECT * FROM {table}").description)
        rows = (generator.choices(values, k=width) for _ in range(ROWS))
        database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * width)})", rows)
