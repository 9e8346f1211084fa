"""Apply a context strategy to the turns of one policy."""

import dataclasses
from dataclasses import dataclass

from forkgym.agents.context import Context, Fits, estimated_tokens
from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.messages import Message
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import write_reply
from forkgym.core.task import digest
from forkgym.core.tree import UNFINISHED, Turn, offered


@dataclass
class Memory:
    """Decides what the model sees at each turn, by a `Context` strategy and a token budget."""

    context: Context
    renderer: Renderer | None = None
    """Counts a prompt's tokens. Without it they are estimated."""
    longest: int | None = None
    """The prompt's token budget, or None for no limit."""

    def prepare(self, turn: Turn) -> None:
        """Make a blank turn a summary if one is due, and otherwise give it its history."""
        if self.context.is_summary_due(turn.parent, self._fits(turn)):
            turn.kind = "summary"
            turn.prompt = (*turn.prompt, Message("user", self.context.summary_prompt))
        else:
            self.recall(turn)

    def recall(self, turn: Turn, *, anew: bool = False) -> None:
        """Set a turn's `history` by the strategy, without asking for a summary."""
        turn.history = self.context.history(turn.parent, self._fits(turn), anew=anew)

    def state_key(self, turn: Turn, key: str) -> str:
        """Combine the environment's state key with what the model remembers at this turn.

        The environment's key covers what it has revealed, but not what survives in the context. If
        states were merged across different summaries, a good summary would get no credit.
        """
        if self.context.strategy == "full" or turn.parent is None:
            return key
        seen = dataclasses.replace(turn, prompt=()).seen()
        return digest(key, turn.kind, [write_reply(m, PYTHON_CALLS) for m in seen])

    def _fits(self, turn: Turn) -> Fits:
        def fits(history: tuple[Message, ...] | None) -> bool:
            if self.longest is None:
                return True
            trial = dataclasses.replace(turn, history=history)
            if self.renderer:
                return len(self.renderer.rendered(trial).full_context()) <= self.longest
            return estimated_tokens(trial.seen(), offered(trial)) <= self.longest

        return fits


def as_summary(turn: Turn) -> None:
    """Mark a sampled turn as a summary, and make whatever the model wrote its text.

    No call in it is run, and a text that was cut off is accepted.
    """
    turn.kind = "summary"
    if said := turn.message:
        text = said.text or write_reply(said, PYTHON_CALLS)
        # If the reply ended inside its reasoning, that reasoning is all the summary there is.
        reasoning = said.reasoning if text.strip() else ""
        turn.message = Message("assistant", text.strip() or said.reasoning, reasoning=reasoning)
        turn.spans = [span for span in turn.spans if span[0] == "forced"]
        if turn.reason in ("turn_tokens", "context"):
            turn.truncated = False
            turn.reason = None
            turn.marks[UNFINISHED] = True
