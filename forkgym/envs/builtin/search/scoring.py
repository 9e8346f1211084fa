"""Exact match and F1 as SQuAD defined them (Rajpurkar et al., 2016), and their form for sets."""

import contextlib
import functools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from forkgym.envs.data import fields

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_VERDICTS = ("yes", "no", "noanswer")
_BULLET = re.compile(r"^\s*(?:[-*\u2022]|\d{1,3}[.)])\s+")
_SIGNIFICANT = re.compile(r"(?<=[\w+])[+#]|(?<=\d)\.(?=\d)|^-(?=\d)")
_MAX_RUN = 8


def normal(text: str) -> str:
    """Lower case, without punctuation and articles.

    Unlike the official function, it keeps a text of nothing else, such as the band "The The",
    or an empty answer would match it.
    """
    words = _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()
    return " ".join(words or text.lower().split())


def exact_match(given: str, answers: Sequence[str]) -> bool:
    return normal(given) in map(normal, answers)


def word_f1(given: str, answers: Sequence[str], *, strict_yes_no: bool) -> float:
    """The best over the answers. In HotpotQA's form, a yes or a no has no partial credit."""
    best, ours = 0.0, normal(given)
    for theirs in map(normal, answers):
        if ours == theirs or not (strict_yes_no and (ours in _VERDICTS or theirs in _VERDICTS)):
            common = (Counter(ours.split()) & Counter(theirs.split())).total()
            best = max(best, 2 * common / (len(ours.split()) + len(theirs.split())))
    return best


def name_key(name: str) -> str:
    """As `normal`, without typographic quotes, but C++ is not C, and 1.5 is not 15."""
    name = re.sub("[\u2018\u2019\u201c\u201d]", "", unicodedata.normalize("NFKC", name)).strip()
    return normal(_SIGNIFICANT.sub(lambda sign: chr(0xFEE0 + ord(sign[0])), name))


def set_scores(reply: str, entities: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each entity is a list of its names. A name counts for one entity, and an entity once."""
    import networkx as nx

    owners: dict[str, set[int]] = {}
    for number, names in enumerate(entities):
        for name in names:
            owners.setdefault(name_key(name), set()).add(number)
    given = _items(reply, owners)
    graph: nx.Graph[Any] = nx.Graph()
    graph.add_edges_from((item, number) for item in given for number in owners.get(item, ()))
    right = len(nx.bipartite.maximum_matching(graph, given & owners.keys())) // 2
    claimed = right + len(given - owners.keys())
    return {
        "precision": right / claimed if claimed else 0.0,
        "recall": right / len(entities),
        "f1": 2 * right / (claimed + len(entities)),
    }


def _items(reply: str, known: Collection[str]) -> set[str]:
    """A JSON list, or items apart by lines or semicolons; by commas only if there are neither."""
    reply = re.sub(r"(?m)^```\w*$", "", reply).strip()
    reply = re.sub(r"(?i)^\W*(?:the |final )?answers?(?: is| are)?[*\s]*:", "", reply).strip()
    opening, end = re.search(r"(?m)^\[", reply), reply.rfind("]")
    with contextlib.suppress(ValueError):  # it may only look like a list
        if opening and isinstance(parsed := fields.nested(reply[opening.start() : end + 1]), list):
            return {name_key(fields.as_text(item, "")) for item in parsed} - {""}

    @functools.cache
    def key(piece: str) -> str:
        whole = name_key(piece)
        return whole if whole in known else name_key(_BULLET.sub("", piece))

    separator = ";" if re.search(r"[;\n]", reply) else ","
    items: list[str] = []
    for pieces in (line.split(separator) for line in set(reply.splitlines())):
        tails = (separator.join(pieces[-count:]) for count in range(1, _MAX_RUN))
        if separator == "," and not any(key(tail) in known for tail in tails):
            pieces[-1:] = re.split(r"(?<= )and ", pieces[-1], maxsplit=1)
        start = 0
        while start < len(pieces):
            # A name may hold the separator itself.
            runs = (pieces[start:end] for end in range(start + _MAX_RUN, start + 1, -1))
            names = (run for run in runs if key(separator.join(run)) in known)
            run = next((r for r in names if not all(key(p) in known for p in r)), [pieces[start]])
            items.append(key(separator.join(run)))
            start += len(run)
    return set(items) - {""}


def mentioned(entities: Sequence[Sequence[str]], text: str) -> list[str]:
    """The first names of the entities that a text names, in whole words."""

    def spaced(words: str) -> str:
        return " ".join(
            ["", *re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", words).casefold()), ""]
        )

    page = spaced(text)
    return [
        names[0] for names in entities if any(n.strip() and n in page for n in map(spaced, names))
    ]
