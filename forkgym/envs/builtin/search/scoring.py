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
_SIGNIFICANT = re.compile(r"(?<=[\w+])[+#]|(?<=\d)[-./:](?=\d)|(?<![^\s($])[-.](?=\d)")
"""Signs that change a name's meaning: C++ is not C, 1.5 is not 15, and -5 is not 5."""
_DASHES = str.maketrans("\u2010\u2011\u2013\u2014\u2212", "-----")
_TO_FULL_WIDTH = 0xFEE0
"""The distance from an ASCII sign to its full-width form, which `normal` does not remove."""
_MAX_RUN = 8
"""The most pieces of a line that are joined again, to find a name that holds the separator."""


def normal(text: str) -> str:
    """Normalise an answer to lower case, without punctuation and articles.

    Unlike the official function, this keeps a text that has nothing else, such as the band
    "The The", since an empty answer would otherwise match it.
    """
    words = _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()
    return " ".join(words or text.lower().split())


def exact_match(given: str, answers: Sequence[str]) -> bool:
    return normal(given) in map(normal, answers)


def f1(right: int, given: int, wanted: int, *, strict: bool = False) -> float:
    """The F1 of `given` items, of which `right` are among the `wanted` ones.

    Plain F1 pays something for any list of guesses that holds a right one. With `strict`, a list
    that is longer than the wanted one counts as its worst part of that length.
    """
    surplus = max(0, given - wanted) if strict else 0
    return 2 * max(0, right - surplus) / (given - surplus + wanted)


def word_f1(
    given: str, answers: Sequence[str], *, strict_yes_no: bool, strict: bool = False
) -> float:
    """The F1 of the given answer's words against the right answer that suits it best.

    With `strict_yes_no`, as in HotpotQA, a yes or a no has no partial credit. `strict` is as for
    `f1`.
    """
    given = normal(given)
    best = 0.0
    for answer in map(normal, answers):
        is_yes_or_no = given in _VERDICTS or answer in _VERDICTS
        if strict_yes_no and is_yes_or_no and given != answer:
            continue
        given_words, answer_words = given.split(), answer.split()
        common = (Counter(given_words) & Counter(answer_words)).total()
        best = max(best, f1(common, len(given_words), len(answer_words), strict=strict))
    return best


def name_key(name: str) -> str:
    """Normalise a name as `normal` does, and also drop its typographic quotes.

    Signs that change a name's meaning are kept.
    """
    return normal(with_signs_kept(unicodedata.normalize("NFKC", name).strip()))


def with_signs_kept(text: str) -> str:
    """Rewrite the signs that change a text's meaning, so that `normal` does not remove them.

    Emphasis and quotes of any kind are dropped, and all dashes become one.
    """
    text = re.sub("[*`\u2018\u2019\u201c\u201d\"']", "", text).translate(_DASHES)
    return _SIGNIFICANT.sub(lambda sign: chr(_TO_FULL_WIDTH + ord(sign[0])), text)


def set_scores(reply: str, entities: Sequence[Sequence[str]]) -> dict[str, float]:
    """The precision, recall and F1 of the names in a reply against the right entities.

    Each entity is a list of its names. A name counts for one entity, and an entity counts once.
    `strict_f1` is the F1 that pays no surplus guesses.
    """
    import networkx as nx

    owners: dict[str, set[int]] = {}
    for number, names in enumerate(entities):
        for name in names:
            owners.setdefault(name_key(name), set()).add(number)
    given = _items(reply, owners)
    graph: nx.Graph[Any] = nx.Graph()
    graph.add_edges_from((item, number) for item in given for number in owners.get(item, ()))
    matching = nx.bipartite.maximum_matching(graph, given & owners.keys())
    right = len(matching) // 2  # the matching lists each pair in both directions
    claimed = right + len(given - owners.keys())
    return {
        "precision": right / claimed if claimed else 0.0,
        "recall": right / len(entities),
        "f1": f1(right, claimed, len(entities)),
        "strict_f1": f1(right, claimed, len(entities), strict=True),
    }


def _items(reply: str, known: Collection[str]) -> set[str]:
    """Split a reply into normalised names. `known` holds the right answers' normalised names.

    The reply is a JSON list, or names separated by lines or semicolons. Commas separate names
    only if the reply has neither.
    """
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

    def name_at(pieces: list[str], start: int) -> list[str]:
        """The pieces of the name at `start`, which are several if it holds the separator."""
        for length in range(_MAX_RUN, 1, -1):
            run = pieces[start : start + length]
            if key(separator.join(run)) in known and not all(key(piece) in known for piece in run):
                return run
        return [pieces[start]]

    items: list[str] = []
    for line in set(reply.splitlines()):
        pieces = line.split(separator)
        # Split the end of "A, B and C", unless that "and" is part of a known name.
        tails = (separator.join(pieces[-count:]) for count in range(1, _MAX_RUN))
        if separator == "," and not any(key(tail) in known for tail in tails):
            pieces[-1:] = re.split(r"(?<= )and ", pieces[-1], maxsplit=1)
        start = 0
        while start < len(pieces):
            run = name_at(pieces, start)
            items.append(key(separator.join(run)))
            start += len(run)
    return set(items) - {""}


def mentioned(entities: Sequence[Sequence[str]], text: str) -> list[str]:
    """List the entities that a text names in whole words, each under the first of its names."""

    def spaced(phrase: str) -> str:
        """A phrase's words with a space on both sides of each, so that only whole words match."""
        words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", phrase).casefold())
        return " ".join(["", *words, ""])

    page = spaced(text)

    def is_named(names: Sequence[str]) -> bool:
        return any(name.strip() and name in page for name in map(spaced, names))

    return [names[0] for names in entities if is_named(names)]
