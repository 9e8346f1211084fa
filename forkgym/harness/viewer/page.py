"""The viewer's page as one piece of HTML, which loads nothing from elsewhere."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from forkgym.harness.viewer.runs import plotly_script

_ASSETS = Path(__file__).with_name("assets")


def served() -> str:
    """The page that asks its server."""
    return _page(connects_to="'self'")


def report(answers: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """The pieces of a page that holds these answers, by their questions' keys.

    Each stands in an element of its own, so the page parses only those that it shows.
    """
    yield _page(connects_to="'none'")
    for key, answer in answers:
        data = json.dumps(answer, separators=(",", ":")).replace("<", "\\u003c")
        question = html.escape(json.dumps(key))
        yield f'<script type="application/json" data-question="{question}">{data}</script>\n'


def _page(connects_to: str) -> str:
    script, style = _joined(".js"), _joined(".css")
    # Only these scripts and styles are allowed, so even text that was not escaped could run
    # nothing. The page adds Plotly when it needs it, and Plotly fills an empty style sheet.
    scripts = f"'{_hash(script)}' '{_hash(plotly_script.source())}'"
    styles = f"'{_hash(style)}' '{_hash('')}'"
    policy = (
        f"default-src 'none'; script-src {scripts}; style-src {styles}; "
        f"connect-src {connects_to}; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<link rel="icon" href="data:,">
<title>forkgym</title>
<style>{style}</style>
<body>
<script type="module">{script}</script>
"""


def _joined(suffix: str) -> str:
    """All scripts or all styles. Those of the shell come first, since the pages build on them."""
    files = sorted(_ASSETS.glob(f"*/*{suffix}"), key=lambda f: (f.parent.name != "shell", f))
    return "\n".join(file.read_text("utf-8") for file in files)


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
