"""What the index holds of one tree: its own row, and each episode's row and labels.

Episodes are counted as `metrics.stats.Tally` counts them, so that a summary's count leads to as
many rows.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from forkgym.core.redaction import masked_error
from forkgym.core.task import ENV
from forkgym.core.tree import Episode, Tree, Turn, acts
from forkgym.harness.metrics.attempts import last_attempts
from forkgym.harness.metrics.stats import cause_of, tag_values
from forkgym.harness.runs.tree_store import ORIGINAL, problem_of
from forkgym.harness.viewer import links
from forkgym.harness.viewer.index import text
from forkgym.harness.viewer.index.text import Passage, one_line

Row = dict[str, Any]
Label = tuple[str, str]
KINDS = "set outcome role error crash truncated tool tool_error env tag origin dropped".split()
"""The kinds of label by which episodes are filtered."""
_REPLY_CHARACTERS = 140


@dataclass
class IndexedTree:
    """A tree's rows for the tables of schema.sql."""

    row: Row
    episodes: list[tuple[Row, list[Label]]]
    passages: list[Passage]


def indexed(set_name: str, tree: Tree, tag_fields: Sequence[str]) -> IndexedTree:
    """The rows of a tree, whose task's `tag_fields` become labels."""
    ids = links.turn_ids(tree)
    counted = {e.last for e in last_attempts(tree) if "copy" not in e.last.marks}
    task_labels = _task_labels(tree, tag_fields)
    episodes = []
    for episode in tree.episodes():
        row = _episode_row(episode, _role(episode, counted), ids)
        labels = [("set", set_name), *task_labels, *_episode_labels(episode, row)]
        episodes.append((row, sorted({(kind, _label_text(value)) for kind, value in labels})))
    task = one_line(tree.task.id)
    tags = [one_line(value) for _, value in task_labels]
    row = {
        "key": links.tree_key(set_name, tree),
        "step": tree.meta.get("step"),
        "problem": tree.meta.get(ORIGINAL) or problem_of(tree),
        "task": task,
        "task_order": re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), task.lower()),
        "env": one_line(str(tree.task[ENV])) if ENV in tree.task else None,
        "tags": "; ".join(tags),
        **_totals(tree),
        **_scores([row for row, _ in episodes]),
    }
    return IndexedTree(row, episodes, text.passages(tree, ids, [task, *tags]))


def _label_text(value: str) -> str:
    """A label's value. In an address, an empty one would mean no filter, and a star any value."""
    line = one_line(value)
    return {"": "(blank)", "*": "(*)"}.get(line, line)


def _role(episode: Episode, counted: set[Turn]) -> str:
    """Whether an episode enters the scores, only the counts, or neither, as an earlier attempt."""
    if episode.last not in counted:
        return "uncounted"
    return "fork" if episode.forked else "sample"


def _outcome(episode: Episode) -> str:
    if episode.last.error is not None:
        return "error"
    if not episode.last.done:
        return "unfinished"
    return "solved" if episode.success else "failed"


def _episode_row(episode: Episode, role: str, ids: dict[Turn, str]) -> Row:
    last, outcome = episode.last, _outcome(episode)
    is_error = outcome == "error"
    ending = last.error if is_error else episode.crash or last.reason
    return {
        "role": role,
        "outcome": outcome,
        "reward": None if is_error else episode.reward,
        "turns": len(acts(episode.turns)),
        "tokens": sum(turn.sampled_tokens for turn in episode.turns),
        "is_crash": bool(episode.crash) and not is_error,
        "is_truncated": last.truncated and not is_error,
        "last_turn": ids[last],
        "ending": one_line(cause_of(masked_error(ending))) if ending else "",
        "reply": _last_reply(episode),
    }


def _last_reply(episode: Episode) -> str:
    if not episode.turns or (message := episode.turns[-1].message) is None:
        return ""
    calls = [f"{call.name}(…)" for call in message.tool_calls]
    return one_line(" ".join([message.content, *calls]))[:_REPLY_CHARACTERS]


def _task_labels(tree: Tree, tag_fields: Sequence[str]) -> list[Label]:
    task = tree.task
    labels = [("env", str(task[ENV]))] if ENV in task else []
    for field in tag_fields:
        labels += [("tag", f"{field}: {value}") for value in tag_values(task, field)]
    return labels


def _episode_labels(episode: Episode, row: Row) -> list[Label]:
    labels = [("role", row["role"]), ("outcome", row["outcome"])]
    if row["outcome"] == "error":
        labels.append(("error", row["ending"]))
    if row["is_crash"]:
        labels.append(("crash", row["ending"]))
    if row["is_truncated"]:
        labels.append(("truncated", episode.last.reason or "no reason given"))
    lineage = episode.last.lineage()
    for turn in lineage:
        labels += [("tool", name) for name in _tools_called(turn)]
        labels += [("tool_error", name) for name in _tools_that_failed(turn)]
        if turn.is_fork:
            labels.append(("origin", turn.origin))
    if reason := next((turn.dropped for turn in lineage if turn.dropped), None):
        labels.append(("dropped", reason))
    return labels


def _tools_called(turn: Turn) -> list[str]:
    return [call.name for call in turn.message.tool_calls] if turn.message else []


def _tools_that_failed(turn: Turn) -> list[str]:
    # An outside agent's results first show in the prompt of its next call.
    messages = (*turn.observation, *(turn.prompt if turn.follows else ()))
    return [message.name for message in messages if message.role == "tool" and message.is_error]


def _totals(tree: Tree) -> Row:
    """A tree's tokens, and whether its environment said of any episode that it succeeded or not."""
    crashed = {episode.last for episode in tree.episodes() if episode.crash}
    played = [turn for turn in tree.turns() if "copy" not in turn.marks]
    graded = [turn for turn in played if turn not in crashed]
    return {
        "tokens": sum(turn.sampled_tokens for turn in played),
        "has_verdict": any(turn.success is not None for turn in graded),
    }


def _scores(episodes: Sequence[Row]) -> Row:
    """A task's scores. They leave out forks, which are no fair sample."""
    samples = [row for row in episodes if row["role"] == "sample"]
    scored = [row for row in samples if row["outcome"] != "error"]
    return {
        "forks": sum(row["role"] == "fork" for row in episodes),
        "samples": len(samples),
        "solved": sum(row["outcome"] == "solved" for row in samples),
        "errors": len(samples) - len(scored),
        "truncated": sum(row["is_truncated"] for row in samples),
        "reward": fmean(row["reward"] for row in scored) if scored else None,
        "turns": fmean(row["turns"] for row in scored) if scored else None,
    }
