"""The frames between forkgym and a supervisor: a kind, a length, and that many bytes."""

import struct

HEADER = struct.Struct("!cI")
JOB, INPUT, END_INPUT, STOP = b"J", b"I", b"C", b"S"
READY, OUTPUT, ERRORS, FILE, SAME_FILE, EXIT = b"R", b"O", b"E", b"F", b"K", b"X"
SAVED = 77
"""The exit code of a notebook's cell whose variables were saved."""


def frame(kind: bytes, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(body)) + body
