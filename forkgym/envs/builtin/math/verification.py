"""Compare two answers with math-verify, which runs in a sandbox."""

from forkgym.core.errors import EnvError
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.warm import warm


async def verify(sandbox: Sandbox, expected: str, given: str, seconds: float) -> bool | None:
    """Check whether the given answer equals the expected one.

    Returns:
        math-verify's verdict, or None if the given answer ran it out of time or memory.

    Raises:
        EnvError: If the checker itself fails, or cannot read the expected answer.
    """
    async with warm(sandbox, "verifier", seconds) as program:
        if (read := await program.ask(expected)) is None:
            raise await program.failure("read the right answer")
        if not read["readable"]:
            raise EnvError(f"math-verify cannot read the right answer {expected!r:.80}.")
        verdict = await program.ask(given)
    return None if verdict is None else bool(verdict["same"])
