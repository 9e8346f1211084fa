"""What the model sees of a tool's result."""

import dataclasses
import sqlite3

import pytest

from forkgym.envs.tool import result_text


@dataclasses.dataclass
class Output:
    stdout: bytes


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ("café\n".encode(), "café\n"),
        (bytearray(b"caf\xe9"), "caf\\xe9"),
        (b"\x89PNG\0\0", "[6 bytes of binary data, which cannot be shown as text]"),
        ({"lines": (b"a", 1)}, '{"lines": ["a", 1]}'),
        (Output(b"\xff"), '{"stdout": "\\\\xff"}'),
    ],
)
def test_bytes_are_shown_as_text_or_named_as_binary(result, text):
    assert result_text(result) == text


def test_a_blob_in_a_database_row_is_named_as_binary():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    rows = database.execute("select x'ff00' as image").fetchall()
    database.close()
    assert "2 bytes of binary data" in result_text(rows)
