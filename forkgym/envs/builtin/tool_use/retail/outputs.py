"""Has the agent told the customer what the task requires?"""

import re
from collections.abc import Sequence

_BETWEEN = re.compile(r"[,;\n]| or ")


def tells(replies: Sequence[str], outputs: Sequence[str], known: Sequence[str]) -> bool:
    """`known` is what tools and the customer have said."""
    wanted = [_plain(output) for output in outputs]
    facts = "\n".join([*wanted, *map(_plain, known)])
    said = "\n".join(_without_guesses(_plain(reply), wanted, facts) for reply in replies)
    return all(_holds(said, output) for output in wanted)


def _without_guesses(reply: str, wanted: Sequence[str], facts: str) -> str:
    """Bare values beside one that comes from nowhere, as in `9, 10 or 11`, are guesses."""
    items = [item.strip(" .$") for item in _BETWEEN.split(reply)]
    bare = {item for item in items if item in wanted or re.fullmatch(r"[\w.]+", item)}
    if all(_holds(facts, item) for item in bare):
        return reply
    return "\n".join(item for item in items if item not in bare)


def _holds(text: str, value: str) -> bool:
    """As a whole word or number, so that 110 does not tell 10."""
    return bool(re.search(rf"(?<!\w)(?<!\d\.){re.escape(value)}(?!\w|\.\d)", text))


def _plain(text: str) -> str:
    text = re.sub(r"[*`]|(?<=\d),(?=\d{3})", "", text.lower())
    return re.sub(r"(?<=\d)\.\d+", lambda decimals: decimals[0].rstrip("0").rstrip("."), text)
