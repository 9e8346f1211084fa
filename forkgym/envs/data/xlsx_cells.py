"""The text of a spreadsheet's cell, as its author typed it."""

import datetime
import math
import re
from decimal import Decimal

_DIGITS = 15
"""The significant digits that a spreadsheet keeps. Any further ones are noise from arithmetic."""
_DECORATION = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')
"""The parts of a number format that say nothing about the digits: words, colours and padding."""
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")
_RETYPE = "Give the column the format Text, and type the value again"


def cell_text(value: object, number_format: str) -> str:
    """Convert a cell's value to text. Raises `ValueError` if what was typed cannot be told."""
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
        return re.sub(r"\r\n?", "\n", text)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    # A format's first section is for positive numbers, and the others only vary it.
    pattern = _DECORATION.sub(" ", number_format).partition(";")[0].strip().lower()
    if isinstance(value, int | float):
        return _number_text(value, pattern)
    return _date_text(value, pattern)


def _number_text(value: float, pattern: str) -> str:
    """Write a number with the zeros and the percent sign that its cell shows, but never rounded."""
    is_scientific = "e+" in pattern or "e-" in pattern
    if not math.isfinite(value) or (abs(value) >= 10**_DIGITS and not is_scientific):
        raise ValueError(f"{value} has more than the {_DIGITS} digits that are kept. {_RETYPE}")
    number = Decimal(f"{value:.{_DIGITS}g}")
    if "%" in pattern:
        return f"{number.scaleb(2):f}%"
    if zeros := re.fullmatch(r"(0+)(?:\.(0+))?", pattern):  # as for 007 or 3.10
        whole, _, decimals = f"{abs(number):f}".partition(".")
        whole = whole.zfill(len(zeros[1]))
        decimals = decimals.ljust(len(zeros[2] or ""), "0")
        sign = "-" if number < 0 else ""
        return f"{sign}{whole}.{decimals}".removesuffix(".")
    is_fraction = "/" in pattern
    is_code = not is_scientific and pattern.partition(".")[0].count("0") > 1  # as in 000-0000
    if is_fraction or is_code:
        raise ValueError(f"it holds {number:f}, but shows a fraction or a code. {_RETYPE}")
    return f"{number:f}"


def _date_text(value: object, pattern: str) -> str:
    """Write a whole date in the ISO form. A time, or a part of a date, may never have been one."""
    shows_whole_date = "y" in pattern and "d" in pattern
    if not (isinstance(value, datetime.date) and shows_whole_date):
        raise ValueError(
            f"it holds {value}, shown as a time or a part of a date. A spreadsheet also makes "
            f"those of 1/2, 3-4 and 3:4. {_RETYPE}"
        )
    return str(value).removesuffix(" 00:00:00")
