"""The parts that a config has chosen, as the checks for conflicts read them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_TITLES = {"growth": "growth rule", "credit": "credit rule"}


@dataclass(frozen=True)
class Chosen:
    """Parts and their names, both keyed by kind. A shaper's kind starts with `shaping.`."""

    parts: Mapping[str, Any]
    names: Mapping[str, str]

    @property
    def titles(self) -> dict[str, str]:
        """What a message calls each part, by its kind, as in "the credit rule 'grpo'"."""
        return {kind: f"the {_title(kind)} {name!r}" for kind, name in self.names.items()}

    @property
    def shapers(self) -> dict[str, Any]:
        """The shapers by their titles."""
        titles = self.titles
        return {titles[kind]: part for kind, part in self.parts.items() if _is_shaper(kind)}

    def messages(self, reasons: Mapping[str, bool], **words: str) -> list[str]:
        """The reasons that hold, with each `{kind}` as its part's title, and with `words`."""
        return [text.format(**self.titles, **words) for text, holds in reasons.items() if holds]


def is_ours(part: object) -> bool:
    """Whether a part is built in. A user's part is unknown, so it gets the benefit of the doubt."""
    return type(part).__module__.startswith("forkgym.")


def _is_shaper(kind: str) -> bool:
    return kind.startswith("shaping.")


def _title(kind: str) -> str:
    return "shaper" if _is_shaper(kind) else _TITLES.get(kind, kind)
