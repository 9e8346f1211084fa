"""What a run shows on the terminal. Nothing here reads users' or models' text as markup."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import rich.console
from rich.cells import cell_len, set_cell_size
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from forkgym.core.messages import Message, well_formed
from forkgym.core.tree import Episode
from forkgym.envs.spaces import Reply
from forkgym.harness.metrics.with_errors import counting_errors

TOKEN_LIMITS = {
    "turn_tokens": "sampling.max_tokens",
    "episode_tokens": "max_episode_tokens",
    "context": "the context's length",
}
"""The limit behind each reason for which a reply is cut off."""
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Console:
    """Prints a run's lines, tables and progress bars, or nothing if it is `quiet`."""

    def __init__(self, quiet: bool = False) -> None:
        self._rich = rich.console.Console(
            quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def say(self, text: str) -> None:
        """Print a line, with control characters and unencodable characters escaped."""
        encoding = self._rich.encoding
        self._rich.print(harmless(text).encode(encoding, "backslashreplace").decode(encoding))

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Print plain columns, which are never wrapped or cut, whatever the terminal's width."""
        cells = [[harmless(" ".join(self.cell(c).split())) for c in row] for row in (header, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        self.say("")
        for row in cells:
            self.say("  ".join(map(set_cell_size, row, widths)).rstrip())

    @staticmethod
    def cell(value: object) -> str:
        """A value as a table shows it: `-` for None, and three decimals for a float."""
        if value is None:
            return "-"
        if isinstance(value, float):
            return f"{value:.3f}"
        return str(value)

    def members(self, stats: Mapping[str, Any]) -> None:
        """Print a line of scores for each environment of a mix."""
        for name, own in stats.get("by_env", {}).items():
            self.say(f"  {name}: {headline(own)}")

    @contextmanager
    def bar(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
        """Show a progress bar, on a terminal only. Yields a function to call for each unit done."""
        columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        hidden = not self._rich.is_terminal or self._rich.quiet
        with Progress(*columns, console=self._rich, transient=True, disable=hidden) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda: bar.advance(task)


def harmless(text: str) -> str:
    """The text with its control characters escaped, so that it cannot drive the terminal."""
    return _CONTROL.sub(
        lambda match: json.dumps(match[0])[1:-1].replace("\x7f", r"\x7f"), well_formed(text)
    )


def headline(stats: Mapping[str, Any]) -> str:
    """One line with the main means and counts of a set of episodes. Errors count as failures."""
    words = ["MOSTLY CUT OFF"] if mostly_cut_off(stats) else []
    stats = counting_errors(stats)
    means = {"reward": "mean_reward", "success": "success_rate", "turns": "mean_turns"}
    words += [f"{name} {stats[key]:.2f}" for name, key in means.items() if stats[key] is not None]
    counts = ("episodes", "forks", "truncated", "errors", "crashes")
    words += [f"{key} {stats[key]}" for key in counts if stats.get(key)]
    if "with_errors" in stats:
        words.append("(counted as failures)")
    return "  ".join(words)


def mostly_cut_off(stats: Mapping[str, Any]) -> bool:
    """Whether a limit on tokens ended most episodes, so that a score measures the limit."""
    cut_off = sum(stats["truncated_by"].get(reason, 0) for reason in TOKEN_LIMITS)
    return bool(2 * cut_off > stats["episodes"])


def message_lines(message: Message, width: int | None = None) -> str:
    """A message as indented text after its role, cut to `width` characters if that is given."""
    text = message.text or Reply.of(message)
    if width and len(text) > width:
        text = f"{text[:width]} [{len(text) - width} more characters]"
    return f"{message.role:>11}: " + text.strip().replace("\n", "\n" + " " * 13)


def transcript(episode: Episode) -> str:
    """An episode from its task on, without the system prompt and worked examples."""
    turns = episode.last.lineage()
    task_index = max(len(turns[0].prompt) - 1, 0)  # the task is the first prompt's last message
    messages = episode.last.conversation()[task_index:]
    ending = episode.last.error or episode.crash or episode.last.reason
    result = f"{'reward':>11}: {episode.reward:g}" + (f" ({ending})" if ending else "")
    return "\n".join([*(message_lines(message, 400) for message in messages), result])


def with_interval(value: float, low: float | None, high: float | None, sign: str = "") -> str:
    """Format a value and its interval, if it has one, as in `0.420 [0.318, 0.529]`."""
    bounds = "" if low is None else f" [{low:{sign}.3f}, {high:{sign}.3f}]"
    return f"{value:{sign}.3f}{bounds}"
