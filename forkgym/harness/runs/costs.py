"""What an evaluation has spent on paid endpoints, kept in a file as it goes."""

from pathlib import Path

from forkgym.core.errors import UsageError
from forkgym.core.llm_client.spending import Account
from forkgym.harness.runs import atomic

SPENDING = "spending.txt"


def open_account(folder: Path, limit: float | None) -> Account:
    """The account of an evaluation's costs, starting from what its folder has recorded.

    Each call's cost is written at once, so that episodes which were lost still count.
    """
    path = folder / SPENDING

    def record(amount: float) -> None:
        with atomic.writing(path), path.open("a") as file:
            file.write(f"{amount:.12f}\n")

    return Account(limit, spent_in(folder), record)


def spent_in(folder: Path) -> float:
    """The total cost that an evaluation's folder has recorded."""
    if not (path := folder / SPENDING).exists():
        return 0.0
    try:
        with path.open() as file:
            return sum(float(line) for line in file if line.strip())
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
