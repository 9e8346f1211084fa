"""The check that the agent has told the customer what the task requires."""

import re
from collections.abc import Sequence

_BETWEEN = re.compile(r"[,;\n]| or ")


def tells(replies: Sequence[str], outputs: Sequence[str], known: Sequence[str]) -> bool:
    """Whether the agent's replies state every required output, other than as one of some guesses.

    Args:
        replies: What the agent said to the customer.
        outputs: The values that the task requires the agent to tell.
        known: What the tools and the customer have said.
    """
    wanted = [_plain(output) for output in outputs]
    facts = "\n".join([*wanted, *map(_plain, known)])
    said = "\n".join(_without_guesses(_plain(reply), wanted, facts) for reply in replies)
    return all(_holds(said, output) for output in wanted)


def _without_guesses(reply: str, wanted: Sequence[str], facts: str) -> str:
    """Drop a reply's bare values if one of them is not in `facts`, since they are then guesses.

    An example is `9, 10 or 11`, where only 10 has a source.
    """
    items = [item.strip(" .$") for item in _BETWEEN.split(reply)]
    bare = {item for item in items if item in wanted or re.fullmatch(r"[\w.]+", item)}
    if all(_holds(facts, item) for item in bare):
        return reply
    return "\n".join(item for item in items if item not in bare)


def _holds(text: str, value: str) -> bool:
    """Whether the text has the value as a whole word or number, so that 110 does not match 10."""
    return bool(re.search(rf"(?<!\w)(?<!\d\.){re.escape(value)}(?!\w|\.\d)", text))


def _plain(text: str) -> str:
    """Lower the case, and drop Markdown marks, thousands commas and trailing decimal zeros."""
    text = re.sub(r"[*`]|(?<=\d),(?=\d{3})", "", text.lower())
    return re.sub(r"(?<=\d)\.\d+", lambda decimals: decimals[0].rstrip("0").rstrip("."), text)
