"""One value, however it is written, as LaTeX that math-verify reads."""

import re
import unicodedata

FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp|pi"
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
HEDGE = re.compile(r"\b(?:n?or|not|maybe|perhaps|between|at (?:least|most)|(?:more|less) than)\b")

_SIGNS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u03c0": r"\pi "}
    | {"\u00b2": "^2", "\u00b3": "^3", "\u00b0": r"^\circ", "\u20ac": "", "\u00a3": ""}
)
_UNIT = rf"(?:(?!(?:{FUNCTIONS})\b)[^\W\d_]{{3,}}|[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|sq|[mgLsh])\b"
_UNITS = re.compile(
    rf"(?<=[\d}})%i])(?:\s|\\[ ,;]|~)+\(?{_UNIT}(?:[ ./]+[^\W\d_]+)*\.?\)?(?:\^\{{?[23]\}}?)?$"
)
_REWRITES = (
    (r"\\?\$|(?<!\\)\\[()\[\]]", ""),
    (r"\*\*\s*(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"\*\*", "^"),
    (r"(?:(?<![\\a-z])sqrt|\u221a)\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\u221a(\d+|\w)", r"\\sqrt{\1}"),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})\b", r"\\\1"),
    (r"\s*\\text\s*\{\s*,?\s*(?:or|and)\s*\}\s*", ", "),
    (r"\\(?:text\w*|mbox|mathrm)\s*\{([^{}]*)\}", r" \1"),
)


def as_latex(text: str) -> str:
    """Without delimiters, money signs and units, and with other notations translated."""
    # Before the rest is normalised, or 18 and a half would become 181/2.
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", text.translate(_SIGNS))
    text = unicodedata.normalize("NFKC", text).replace("\u2044", "/")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text, scale = " ".join(text.split()), 0
    if (units := _UNITS.search(text)) and not HEDGE.search(units[0]):
        scale = sum(
            SCALES.get(word.rstrip("s"), 0) for word in re.findall("[a-z]+", units[0].lower())
        )
        text = text[: units.start()]
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    if re.fullmatch(r"-?\d{1,3}(?:(?:,|,\\!|\{,\}|\\,| )\d{3})+(?:\.\d+)?", text):
        text = re.sub(r"[^\d.-]", "", text)
    text = re.sub(r"^(-?)0+(?=\d+$)", r"\1", text)
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\cdot 10^{\2\3}", text)
    return f"({text}) \\cdot 10^{{{scale}}}" if scale else text
