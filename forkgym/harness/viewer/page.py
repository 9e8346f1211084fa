"""The viewer's page as one piece of HTML, which loads nothing else."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.harness.runs import atomic
from forkgym.harness.viewer.run_data import RunData

_SCRIPTS = ("parts.js", "chart.js", "run.js", "tree.js", "main.js")


def html(data: dict[str, Any] | None = None) -> str:
    """The viewer's HTML. With `data` it is a standalone report; without, it asks its server."""
    script, style = "\n".join(map(_asset, _SCRIPTS)), _asset("style.css")
    # Only this script and style are allowed, so even text that was not escaped could run nothing.
    policy = (
        f"default-src 'none'; script-src '{_hash(script)}'; style-src '{_hash(style)}'; "
        f"connect-src '{'none' if data else 'self'}'; img-src data:; base-uri 'none'"
    )
    embedded = json.dumps(data).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>forkgym</title>
<style>{style}</style>
<body>
<script type="application/json" id="data">{embedded}</script>
<script>{script}</script>
"""


def write_report(source: RunData, path: str, most: int) -> str:
    """Write a standalone HTML report, and return a line to print about it.

    The report has all rows of the tables, and an even spread of at most `most` trees.
    """
    if not str(path).endswith((".html", ".htm")):
        raise UsageError(f"A report's name must end in .html, unlike {path}.")
    file = atomic.own_destination(path, b"<title>forkgym</title>")
    tasks: dict[str, Any] = {}
    for name, index in source.indexes.items():
        found = index.rows()
        while not found["whole"]:  # each call reads a further part of the file
            found = index.rows()
        tasks[name] = found
    latest: list[tuple[str, int]] = []
    for name, found in tasks.items():
        # A later row with the same key replaces the earlier one.
        offsets = {key: offset for key, offset, *_ in found["rows"]}
        latest += [(name, offset) for offset in offsets.values()]
    count = min(most, len(latest))
    chosen = [latest[number * len(latest) // count] for number in range(count)]
    trees = {f"{name}:{offset}": source.tree(name, offset) for name, offset in chosen}
    data = {"run": source.overview(), "tasks": tasks, "trees": trees}
    atomic.replace(file, [html(data)])
    return f"Wrote {path}, with {count} of {len(latest)} trees."


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
