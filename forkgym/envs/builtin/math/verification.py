"""Ask math-verify, in a sandbox."""

from forkgym.core.errors import EnvError
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.warm import warm


async def verify(sandbox: Sandbox, expected: str, given: str, seconds: float) -> bool | None:
    """None if the answer ran the checker out of time or memory. Its own failures raise."""
    async with warm(sandbox, "verifier", seconds) as program:
        if (read := await program.ask(expected)) is None:
            raise await program.failure("read the right answer")
        if not read["readable"]:
            raise EnvError(f"math-verify cannot read the right answer {expected!r:.80}.")
        verdict = await program.ask(given)
    return None if verdict is None else bool(verdict["same"])
