"""A tree's outline: a short entry for each turn, from which the page draws the tree."""

import json
from statistics import fmean
from typing import Any

from forkgym.core.messages import Message, ToolCall
from forkgym.core.redaction import masked
from forkgym.core.task import digest
from forkgym.core.tree import GUIDED, Episode, Turn, values_below
from forkgym.harness.viewer.reading.preformatted import COLOUR_CODE
from forkgym.harness.viewer.workbench import ShownTree

_LABEL_LENGTH = 100
_PLAIN_FIELDS = ("origin", "dropped", "done", "truncated", "reason", "rewards", "reused")


def outline(shown: ShownTree) -> list[dict[str, Any]]:
    """An entry for each turn, with parents before their children.

    Every entry has `id`, `parent`, `kind`, `added`, `label` and `reward`. Other fields are left out
    where they are empty.
    """
    turns = [*shown.tree.turns()]
    values = _values(shown)
    prompts = first_with_same_prompt(turns)
    attempts = shown.tree.meta.get("attempts", 1)
    entries = []
    for turn in turns:
        entry = _entry(turn) | {
            "id": shown.ids[turn],
            "parent": shown.ids[turn.parent] if turn.parent else None,
            "added": turn in shown.added,
        }
        links = {"prompt": prompts.get(turn), "follows": turn.follows, "extends": turn.extends}
        entry |= {name: shown.ids[other] for name, other in links.items() if other in shown.ids}
        if turn in values:
            entry["value"] = values[turn]
        if attempts > 1 and turn.parent is None and turn not in shown.added:
            entry["attempt"] = turn.rank % attempts + 1
        entries.append(entry)
    return entries


def first_with_same_prompt(turns: list[Turn]) -> dict[Turn, Turn]:
    """For each turn that has a prompt or changes the tools, the first turn with the same of both.

    A tree's episodes mostly begin alike, and the page then asks for that beginning only once.
    """
    first: dict[str, Turn] = {}
    return {
        turn: first.setdefault(digest([*map(_said, turn.prompt)], turn.tools), turn)
        for turn in turns
        if turn.prompt or turn.tools is not None
    }


def _values(shown: ShownTree) -> dict[Turn, float]:
    """Each turn's value. Episodes that were made in the viewer count only for their own turns."""
    added = (e for e in shown.tree.scored() if e.last in shown.added) if shown.added else ()
    below = values_below(added)
    return {turn: below[turn] for turn in shown.added if turn in below} | dict(shown.values)


def _entry(turn: Turn) -> dict[str, Any]:
    """The part of a turn's entry that depends on no other turn's id."""
    said = digest(turn.message and _said(turn.message), [*map(_said, turn.observation)], turn.error)
    optional = {name: getattr(turn, name) for name in _PLAIN_FIELDS} | {
        "guided": turn.marks.get(GUIDED),
        "error": turn.error is not None,
        "tool_errors": sum(message.is_error for message in turn.observation),
        "tokens": turn.action_length,
        "rewritten": turn.history is not None,
    }
    entry: dict[str, Any] = masked({name: value for name, value in optional.items() if value})
    entry |= {
        "kind": turn.kind,
        "label": _label(turn),
        "reward": turn.reward,
        "said": said,  # equal for equal siblings
        "stamp": _stamp(turn, said),
    }
    if turn.success is not None:
        entry["success"] = turn.success
    if turn.done:
        entry["total"] = Episode.ending_at(turn).reward
    trained = [(length, value) for length, value in turn.advantages if value is not None]
    if trained:
        lengths, advantages = zip(*trained, strict=True)
        entry["advantage"] = fmean(advantages, lengths)
        entry["largest_advantage"] = max(map(abs, advantages))
    return entry


def _stamp(turn: Turn, said: str) -> str:
    """A hash by which the page keeps its answers about a turn.

    A turn's id alone would not do: a resumed run plays its last steps again, under the same ids.
    """
    given = [*map(_said, (*(turn.history or ()), *turn.prompt))]
    tokens = [len(turn.context_ids), turn.action_length, sum(filter(None, turn.logprobs))]
    return digest(said, given, turn.tools, tokens, turn.details, turn.advantages)


def _said(message: Message) -> list[Any]:
    """What a message says, without the ids of its calls, which differ between equal samples."""
    calls = [[call.name, call.arguments, call.error, call.text] for call in message.tool_calls]
    texts = [message.content, message.reasoning, message.text]
    return [message.role, message.name, message.is_error, texts, calls]


def _label(turn: Turn) -> str:
    """The start of a turn's calls, or else of its reply, on one line."""
    if turn.message is None:
        return "(no reply)"
    text = " ".join(map(_written, turn.message.tool_calls)) or turn.message.content
    start = masked(COLOUR_CODE.sub("", text)).lstrip()[: 10 * _LABEL_LENGTH]
    return " ".join(start.split())[:_LABEL_LENGTH] or "(empty)"


def _written(call: ToolCall) -> str:
    """A call as Python would write it. A lone argument needs no name."""
    if call.error:
        return str(masked(call.text or call.name))
    values = {
        name: f'"{value}"' if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in masked(call.arguments).items()
    }
    named = [f"{name}={value}" for name, value in values.items()]
    return f"{masked(call.name)}({', '.join(named if len(named) > 1 else values.values())})"
