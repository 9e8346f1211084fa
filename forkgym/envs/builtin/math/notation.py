"""Rewrite a value, in any of the usual notations, as LaTeX that math-verify reads."""

import re
import unicodedata
from fractions import Fraction

FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp|pi"
NOT_WORDS = f"{FUNCTIONS}|abcd?|xyz|pqr"
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_FRACTIONS = "(?:half|third|quarter)"
_SMALL_NUMBERS = "(?:one|two|three|four|five|six|seven|eight|nine|ten)"
HEDGE = re.compile(
    r"\b(?:n?or|not|maybe|perhaps|between|at (?:least|most)|(?:more|less) than|(?:ov|und)er(?= \d)"
    r"|dozen|squared|cubed|factorial|halves|thirds|fourths|fifths|tenths"
    rf"|and (?:a|one)[ -]{_FRACTIONS}|(?:plus|minus|times|divided by) {_SMALL_NUMBERS})\b|n't\b"
    rf"|\b(?:{_FRACTIONS}|twice|double|triple|root)(?: of)? (?=[\d$\\])"
)
"""Words that make the number beside them something other than the answer."""

_SIGNS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u03c0": r"\pi "}
    | {"\u00b2": "^2", "\u00b3": "^3", "\u00b0": r"^\circ", "\u20ac": "", "\u00a3": ""}
)
_POWER = r"(?:\^\{?[23]\}?)?"
_IN_TEXT = re.compile(
    rf"(?P<value>.*\d.*?)(?:\\[ ,;]|~| )*\\(?:text\w*|mbox|mathrm) ?\{{(?! ?[ap]\.?m\b|[ei]\}})"
    rf"(?P<units>(?:[^\W\d_]|[ ./]){{1,40}})\}}{_POWER}",
    re.IGNORECASE,
)
# Outside \text, units are only words after a plain number, since other letters are variables.
_BARE = re.compile(
    rf"(?P<value>-?[\d.,/ ]*\d\\?%?) \(?(?P<units>(?!(?:{NOT_WORDS})\b)"
    rf"(?:[^\W\d_]{{3,}}|[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|sq)(?:[ ./][^\W\d_]+)*)\.?\)?{_POWER}"
)
_LONGEST_WITH_UNITS = 200
_GROUPED = re.compile(
    r"(?P<name>(?:[A-Za-z] ?= ?)?)(?P<number>-?\d{1,3}(?:(?:,|,\\!|\{,\}|\\,| )\d{3})+(?:\.\d+)?)"
)
_REPEATING = re.compile(r"(\d{0,20})\.(\d{0,20}) ?\\(?:overline|bar) ?\{(\d{1,20})\}")
_REWRITES = (
    (r"\\?\$|(?<!\\)\\[()\[\]]", ""),
    (r"\\(?:mathbf|mathit|boldsymbol|bm) ?\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    (r"^(?:\s|\\[,;! ])+", ""),
    (r"(?<=\d) ?\\q?quad ?(?=\d)", " "),
    (r"^\\text\w* ?\{[A-Za-z ]+\} ?= ?", ""),  # a label, as in `\text{Total} = 18`
    (r"(?<=\d) ?/ ?(\\(?:text\w*|mathrm) ?\{)(?=[A-Za-z]{2})", r" \1per "),  # as in `18/\text{day}`
    (r"(\\(?:text\w*|mathrm) ?\{ ?[A-Za-z/]+)\^\{?[23]\}?(?=\}$)", r"\1"),  # a unit's power
    (r"\*\*\s*(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"\*\*", "^"),
    (r"(?:(?<![\\a-z])sqrt|\u221a)\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\u221a(\d+|\w)", r"\\sqrt{\1}"),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})\b", r"\\\1"),
    (r" ?\\text ?\{ ?,? ?(?:or|and) ?\} ?", ", "),
    (r"(?<=\d) i\b", "i"),
)


def as_latex(text: str) -> str:
    """Rewrite a value as LaTeX, without its delimiters, money signs and units."""
    # Put a space before a fraction character first, or NFKC would turn 18 and a half into 181/2.
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", text.translate(_SIGNS))
    text = " ".join(unicodedata.normalize("NFKC", text).replace("\u2044", "/").split())
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text, scale = _without_units(text.strip())
    text = " ".join(re.sub(r"\\(?:text\w*|mbox|mathrm) ?\{([^{}]*)\}", r" \1", text).split())
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)  # a mixed number
    if grouped := _GROUPED.fullmatch(text):  # drop the separators of thousands
        text = grouped["name"] + re.sub(r"[^\d.-]", "", grouped["number"])
    text = _REPEATING.sub(_as_fraction, text)
    text = re.sub(r"^(-?)0+(?=\d+$)", r"\1", text)  # drop leading zeros
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\cdot 10^{\2\3}", text)  # as in 1e-5
    return f"({text}) \\cdot 10^{{{scale}}}" if scale else text


def _as_fraction(decimal: re.Match[str]) -> str:
    """Write a repeating decimal as a fraction, which math-verify can read."""
    whole, fixed, period = decimal.groups()
    repeated = Fraction(int(period), 10 ** len(period) - 1)
    value = (int(whole + fixed or 0) + repeated) / Fraction(10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _without_units(text: str) -> tuple[str, int]:
    """Strip a value's units. Also return the power of ten from a word such as "million"."""
    if len(text) >= _LONGEST_WITH_UNITS:
        return text, 0
    found = _IN_TEXT.fullmatch(text) or _BARE.fullmatch(text)
    if not found:
        return text, 0
    units = found["units"].lower()
    if HEDGE.search(units):
        return text, 0
    if found["units"].strip() == "k":  # a capital K is kelvin
        return found["value"].strip(), SCALES["thousand"]
    scale = sum(SCALES.get(word.rstrip("s"), 0) for word in re.findall("[a-z]+", units))
    return found["value"].strip(), scale
