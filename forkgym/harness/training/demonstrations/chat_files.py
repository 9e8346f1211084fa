"""Conversations in the chat formats that trainers share, as episodes without tokens."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.core.errors import UsageError, describe
from forkgym.core.messages import Message, ToolSchema, parameters
from forkgym.core.task import Task, digest
from forkgym.core.tree import Tree, Turn
from forkgym.envs.data.rows import is_arrow, read_rows
from forkgym.envs.data.splits import role_of
from forkgym.harness.training.demonstrations.chat_rows import ChatRow, template_arguments
from forkgym.harness.training.demonstrations.loss_flags import is_wanted_row

log = logging.getLogger(__name__)


def read_chats(
    source: str, columns: Mapping[str, str], template_args: Mapping[str, Any]
) -> Iterator[tuple[Task, Tree]]:
    """Yield a file's rows with their chats, without rows that are held out or labelled as bad.

    Raises:
        UsageError: If a row cannot be learnt as it is meant, or is for other `template_args`.
    """
    is_filled, left_out, unread = is_arrow(source), 0, set[str]()
    for row in read_rows(source, columns):
        if is_filled:
            row = Task.at(row.origin, _without_nulls(dict(row)))
        with _reading(row):
            if role_of(row.split) != "train" or not is_wanted_row(row):
                left_out += 1
                continue
            arguments = template_arguments(row)
        if arguments and arguments != template_args:
            raise UsageError(f"{row.origin} is for chat.template_args = {arguments}. Set that.")
        yield row, read_chat(row, unread)
    if left_out:
        log.warning(
            "%d rows of %s are left out, by their `split`, a false `label` or a weight of 0.",
            left_out,
            source,
        )
    if unread:
        log.warning(
            "These fields of %s are not learnt from: %s.", source, ", ".join(sorted(unread))
        )


def read_chat(row: Task, unread: set[str] | None = None) -> Tree:
    """Turn a chat into a tree of one episode, with a turn for each reply to learn.

    The names of the fields that have no effect are added to `unread`.
    """
    with _reading(row):
        chat = ChatRow(row)
        said, tools = chat.said, chat.tools
        taught = [place for place, (_, is_taught) in enumerate(said) if is_taught]
        if not taught:
            raise ValueError("it has no assistant's message to learn")
        if not any(message.content.strip() for message, _ in said[: taught[0]]):
            raise ValueError("its first reply follows no prompt. To keep it, give it a weight of 0")
        for place in taught:
            _check(said[place].message, tools)
    if unread is not None:
        unread |= chat.unread()
    messages = [message for message, _ in said]
    tree, last = Tree(Task(id=str(row.get("id") or digest(row)))), None
    tree.task.origin = row.origin
    unheard: tuple[Message, ...] = ()
    for place, end in zip(taught, [*taught[1:], taught[-1] + 1], strict=True):
        between = messages[place + 1 : end]
        # A reply that is not trained on, and what follows it, is the next turn's prompt.
        cut = next((i for i, m in enumerate(between) if m.role == "assistant"), len(between))
        turn = Turn(
            parent=last, prompt=unheard, message=messages[place], observation=tuple(between[:cut])
        )
        if last is None:
            turn.prompt, turn.tools, turn.origin = tuple(messages[:place]), tools or None, "start"
        unheard = tuple(between[cut:])
        last = tree.add(turn)
    assert last is not None
    last.terminated = True
    return tree


@contextlib.contextmanager
def _reading(row: Task) -> Iterator[None]:
    """Turn an error in reading a row into a `UsageError` that names the row's place."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        reason = str(error) if type(error) is ValueError else describe(error)
        raise UsageError(f"{row.origin}: {reason}.") from None


def _check(reply: Message, tools: list[ToolSchema]) -> None:
    if not (reply.content.strip() or reply.reasoning or reply.tool_calls):
        raise ValueError("a reply to learn is empty")
    for call in reply.tool_calls:
        if call.error:
            raise ValueError(f"a call is broken, so give its message a weight of 0: {call.error}")
        if call.name not in parameters(tools):
            raise ValueError(f"a reply calls {call.name!r}, which is not among the row's `tools`")


def _without_nulls(value: Any) -> Any:
    """Drop null fields, which Arrow adds to give all objects in a column the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
