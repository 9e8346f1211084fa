"""Learn from a chat template how its model marks reasoning, and what frames a reply's parts."""

import re
from dataclasses import dataclass, replace

from forkgym.agents.rendering.probes import CALLING, REPLY, THOUGHT, Prober
from forkgym.core.messages import Message
from forkgym.core.syntax.fixed_text import TAG, common_prefix
from forkgym.core.syntax.harmony import HARMONY_LAYOUT
from forkgym.core.syntax.layout import KNOWN_LAYOUTS, THINK_TAGS, Layout, Part

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_REASONED = (replace(REPLY, reasoning=THOUGHT), replace(CALLING, reasoning=THOUGHT))
"""Gemma's template shows reasoning only before calls."""


def reasoning_key(prober: Prober) -> str:
    """The key of a message under which the template looks for its reasoning."""
    for key in _REASONING_KEYS:
        if _with_reasoning(prober.with_form(reasoning_key=key)):
            return key
    return _REASONING_KEYS[0]


def markers(prober: Prober) -> Layout:
    """A layout with the markers that open and close the model's reasoning."""
    source = str(prober.tokenizer.chat_template)
    if "<|channel|>" in source:
        return HARMONY_LAYOUT
    before, _, after = _with_reasoning(prober).partition(THOUGHT)
    closing, tags = TAG.match(after.lstrip()), [*TAG.finditer(before)]
    if not (closing and tags):
        named = (each for each in KNOWN_LAYOUTS if each.closing in source)
        return next(named, THINK_TAGS)
    opening = before.removeprefix(common_prefix(before, _header(prober)))
    if not TAG.search(opening):  # every reply opens reasoning, if only to close it at once
        opening = before[tags[-1].start() :]
    return Layout(opening.strip("\n"), closing[0])


@dataclass(frozen=True)
class ReplyTexts:
    """Renders a reply as its model would sample it: without the turn's header and end."""

    prober: Prober
    layout: Layout
    ends: tuple[str, ...]

    def of(self, reply: Message) -> str:
        """The reply's text, or "" if the template refuses it. Empty reasoning is left out."""
        text = self.prober.after_question(reply)
        header = common_prefix(text, _header(self.prober))
        text = text[len(header.partition(self.layout.opening)[0]) :]
        opening, closing = re.escape(self.layout.opening), re.escape(self.layout.closing)
        text = re.sub(rf"\A\s*(?:{opening})?\s*{closing}\n*", "", text)
        for end in self.ends:
            text = text.partition(end)[0]
        return text


def with_joints(texts: ReplyTexts, calls: str) -> Layout:
    """The layout with the text that the template writes between a reply's parts.

    `calls` is the text of the stand-in call, or "" if the template writes none.
    """
    layout = texts.layout
    if layout.joints:
        return layout
    words: dict[Part, str] = {"reasoning": THOUGHT, "answer": REPLY.content}
    words |= {"remark": REPLY.content, "calls": calls.rstrip(), "start": "\0start", "end": "\0end"}
    remarking = replace(CALLING, content=REPLY.content)
    cases: list[tuple[Message, Part, Part]] = [
        (REPLY, "start", "answer"),
        (REPLY, "answer", "end"),
        (_REASONED[0], "reasoning", "answer"),
        (_REASONED[0], "start", "reasoning"),
    ]
    if calls:
        cases += [
            (_REASONED[1], "start", "reasoning"),
            (_REASONED[1], "reasoning", "calls"),
            (remarking, "start", "remark"),
            (remarking, "remark", "calls"),
            (remarking, "calls", "remark"),
            (replace(remarking, reasoning=THOUGHT), "reasoning", "remark"),
        ]
    joints = _after_empty_reasoning(texts)
    for reply, before, after in cases:
        text = f"{words['start']}{texts.of(reply)}{words['end']}"
        joint, is_shown, _ = text.partition(words[before])[2].partition(words[after])
        if is_shown and not any(word and word in joint for word in words.values()):
            joints[before, after] = joint
    return replace(layout, joints=joints)


def _after_empty_reasoning(texts: ReplyTexts) -> dict[tuple[Part, Part], str]:
    """How reasoning closes, in a template that writes the closing marker but never a thought."""
    before_reply, _, _ = texts.prober.after_question(REPLY).partition(REPLY.content)
    closed = re.search(rf"{re.escape(texts.layout.closing)}\s*\Z", before_reply)
    if not closed or _with_reasoning(texts.prober):
        return {}
    following: tuple[Part, ...] = ("answer", "remark", "calls")
    return {("reasoning", part): closed[0] for part in following}


def _with_reasoning(prober: Prober) -> str:
    """A rendering of a reply that shows its reasoning, or "" if the template never does."""
    texts = (prober.after_question(reply) for reply in _REASONED)
    return next((text for text in texts if THOUGHT in text), "")


def _header(prober: Prober) -> str:
    """What stands between a question and any reply to it."""
    return common_prefix(prober.after_question(prompt=True), prober.after_question(REPLY))
