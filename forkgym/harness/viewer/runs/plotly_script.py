"""Plotly's JavaScript, which draws the charts. It comes with the installed `plotly` package."""

import functools
import importlib.util
from pathlib import Path


@functools.cache
def source() -> str:
    """The script, or nothing if the package is missing, in which case each chart says so."""
    package = importlib.util.find_spec("plotly")  # without importing it, which takes long
    if package is None or package.origin is None:
        return ""
    script = Path(package.origin).with_name("package_data") / "plotly.min.js"
    return script.read_text("utf-8") if script.is_file() else ""
