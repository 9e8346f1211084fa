"""How a model lays out the parts of a reply: its reasoning, its text and its calls."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from forkgym.core.syntax.fixed_text import TAG

Part = Literal["start", "reasoning", "answer", "remark", "calls", "end"]
"""A reply's text is its `answer` if it has no calls, and a `remark` beside them otherwise."""
Joints = Mapping[tuple[Part, Part], str]


@dataclass(frozen=True)
class Layout:
    """The markers round a model's reasoning, and whatever else it writes between a reply's parts.

    Example:
        mistral = Layout("[THINK]", "[/THINK]")
    """

    opening: str = "<think>"
    closing: str = "</think>"
    joints: Joints = field(default_factory=dict)
    """The fixed text between two parts, markers included. Line breaks stand in for any missing."""

    @cached_property
    def closings(self) -> dict[str, str]:
        """The marker that closes reasoning, by the one that opens it.

        Think tags count for every model, since a prompt can ask for them.
        """
        return {"<think>": "</think>", self.opening: self.closing}

    @cached_property
    def framing(self) -> frozenset[str]:
        """The fixed texts that belong to no part, such as the header of a channel."""
        texts = []
        for (before, after), joint in self.joints.items():
            if before == "reasoning":
                texts.append(joint.partition(self.closing)[2])
            elif after == "reasoning":
                texts.append(joint.partition(self.opening)[0])
            else:
                texts.append(joint)
        return frozenset(text.strip("\n") for text in texts if TAG.search(text))

    @cached_property
    def landmarks(self) -> re.Pattern[str]:
        """Matches whatever interrupts a reply's plain text, other than a call."""
        texts = sorted({*self.closings, *self.framing, "<answer>"}, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, texts)))

    def tidied(self, text: str) -> str:
        """A reply with its framing spelt as in `joints`, where a model has many spellings."""
        return text

    def joint(self, before: Part, after: Part) -> str:
        """The fixed text between two parts of a reply."""
        if (before, after) in self.joints:
            return self.joints[before, after]
        if after == "reasoning":
            return f"{self.opening}\n"
        if before == "reasoning":
            return f"\n{self.closing}\n\n"
        return "\n" if (before, after) == ("remark", "calls") else ""

    def write(self, reasoning: str, text: str, calls: str, *, thinking: bool = False) -> str:
        """Join a reply's parts. `thinking` says that the prompt has already opened reasoning."""
        parts: dict[Part, str] = {} if thinking else {"start": ""}
        if reasoning or thinking:
            parts["reasoning"] = reasoning
        if not calls:
            parts["answer"] = text
        elif text and ("calls", "remark") in self.joints:
            parts |= {"calls": calls, "remark": text}
        elif text:
            parts |= {"remark": text, "calls": calls}
        else:
            parts["calls"] = calls
        parts["end"] = ""
        pairs = itertools.pairwise(parts)
        return "".join(parts[before] + self.joint(before, after) for before, after in pairs)


THINK_TAGS = Layout()
KNOWN_LAYOUTS = (Layout("[THINK]", "[/THINK]"), Layout("<|channel>thought", "<channel|>"))
"""Mistral's and Gemma's markers, for where no template shows them."""
