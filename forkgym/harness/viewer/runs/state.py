"""Whether a run is going, has ended or has died."""

import datetime
import re
import socket
from pathlib import Path
from typing import Literal, NamedTuple

from forkgym.harness.runs import heartbeat
from forkgym.harness.runs.folder import WARM_START
from forkgym.harness.viewer.runs.results import Results

_EARLIER = re.compile(r"earlier-\d+")
_TO_RESUME = "To go on, run its command again, with the folder that it wrote to as --out."
_ENDINGS = {
    "token_limit": "It reached its token_limit.",
    "patience": "It ended early, since its last steps had nothing to learn from (patience).",
}


class State(NamedTuple):
    """A run's state, and a sentence or two about it where the word does not say all."""

    name: Literal["running", "finished", "incomplete", "stopped", "copied", "superseded"]
    note: str = ""


def state_of_process(folder: Path) -> State | None:
    """`running` if a process is at work in the folder, and otherwise None.

    Ask this before reading the results. The other way round, a run could end in between, and seem
    to have neither a process nor a summary.
    """
    beat = heartbeat.last_heartbeat(folder)
    if beat and beat.is_alive_elsewhere:
        return State("running", f"It is running on {beat.host}.")
    return State("running") if heartbeat.is_locked(folder) else None


def state_of(results: Results, process: State | None) -> State:
    """A run's state, given what `state_of_process` said just before its results were read."""
    folder, summary = results.run.folder.absolute(), results.summary
    if process:  # any summary is the last command's, and goes once the model has loaded
        if not results.steps_done and state_of_process(folder / WARM_START):
            return State("running", "It is in its warm start.")
        return process
    if _EARLIER.fullmatch(folder.name) and (folder.parent / "config.toml").exists():
        return State("superseded", "Other code graded these episodes, so they were set aside.")
    if summary is None:
        return _unfinished(folder)
    if summary.get("stopped_by") == "time_limit":
        return State("incomplete", f"Its time_limit ended it. {_TO_RESUME}")
    if not summary.get("complete", True):
        played = f"{summary['episodes']:,} of {summary['planned_episodes']:,} episodes"
        return State("incomplete", f"Its max_cost ended it at {played}.")
    return State("finished", _ENDINGS.get(summary.get("stopped_by", ""), ""))


def _unfinished(folder: Path) -> State:
    beat = heartbeat.last_heartbeat(folder)
    if beat is None:
        return State("stopped", f"No process is working in this folder. {_TO_RESUME}")
    when = datetime.datetime.fromtimestamp(beat.time).astimezone()
    seen = f"{when:%Y-%m-%d %H:%M %Z}"
    if beat.host != socket.gethostname():
        seen += f" on {beat.host}"
    if beat.is_copy:
        return State(
            "copied",
            f"This is a copy of a run that had not ended, and was last alive at {seen}. The "
            "original may have gone on.",
        )
    return State("stopped", f"Its process has died. It was last alive at {seen}. {_TO_RESUME}")
