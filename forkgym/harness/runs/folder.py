"""Read a run's folder. The run may still be going."""

import codecs
import json
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, describe
from forkgym.envs.data.splits import role_of

FORMAT = 1
"""The version of the format of a run's config and summary."""


@dataclass(frozen=True)
class StoredRun:
    """A run's folder and the contents of its `config.toml`."""

    folder: Path
    config: dict[str, Any]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "StoredRun":
        """Read a run's config. Raises `UsageError` if the folder is not a run that can be read."""
        folder = Path(path).expanduser()
        if not (folder / "config.toml").is_file():
            inner = sorted(str(each.parent) for each in folder.glob("*/*/config.toml"))
            hint = f" Give one of its runs, such as {inner[0]}." if inner else ""
            raise UsageError(f"{folder} is not a run folder: it has no config.toml.{hint}")
        try:
            config = tomllib.loads((folder / "config.toml").read_text("utf-8-sig"))
            version, _ = int(config["record"]["format"]), config["record"]["kind"]
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise UsageError(
                f"{folder / 'config.toml'} is not a run's own config ({describe(error)})."
            ) from None
        if version > FORMAT:
            raise UsageError(f"{folder} was written by a newer forkgym. Upgrade to open it.")
        return cls(folder, config)

    @property
    def kind(self) -> str:
        return str(self.config["record"]["kind"])

    @property
    def plays_only_held_out_tasks(self) -> bool:
        """Whether it scores a benchmark, or the tasks that a training run holds out."""
        file = os.path.basename(self.config.get("data", ""))
        if "holdout" in self.config or file in HELD_OUT_FILES:
            return True
        is_by_name = self.kind == "eval" and "benchmark" in self.config
        # With a `split`, the tasks name theirs. A copy of the training file is no test set either.
        return is_by_name and "split" not in self.config and role_of(file) != "train"

    def summary(self) -> dict[str, Any] | None:
        """The contents of `summary.json`, or None until the run has ended."""
        try:
            return dict(json.loads((self.folder / "summary.json").read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.folder / 'summary.json'} is damaged: {error}.") from None

    def lines(self, name: str) -> list[dict[str, Any]]:
        """The rows of one of the run's JSON Lines files, less a last one still being written."""
        try:
            with (self.folder / name).open("rb") as file:
                lines = file.read().removeprefix(codecs.BOM_UTF8).split(b"\n")
            if not is_whole_row(lines[-1]):
                lines.pop()
            # As one array, which is parsed several times faster.
            return list(json.loads(b"[%s]" % b",".join(line for line in lines if line.strip())))
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise UsageError(f"{self.folder / name} is damaged: {error}.") from None


def is_whole_row(line: bytes) -> bool:
    """Whether a line of JSON Lines has been written to its end. An editor may drop the newline."""
    try:
        return line.endswith(b"\n") or isinstance(json.loads(line), dict)
    except ValueError:
        return False


GROWING = ("trees.jsonl", "metrics.jsonl", "validation_trees.jsonl", "validation.jsonl")

VALIDATION_TASKS = "validation_tasks.jsonl"
EVALUATION_TASKS = "evaluation_tasks.jsonl"
HELD_OUT_FILES = (EVALUATION_TASKS, VALIDATION_TASKS)
"""A training run's held-out tasks. Evaluating the run plays the first of these that it has."""

WARM_START = "warm_start"
"""The name of the warm start's folder, inside the folder of the whole run."""
