"""A context strategy at work for one policy, whose tokens say what fits."""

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
    context: Context
    renderer: Renderer | None = None
    longest: int | None = None
    """The prompt's budget."""

    def prepare(self, turn: Turn) -> None:
        """Make a blank turn a summary if one is due, and otherwise give it its history."""
        if self.context.is_summary_due(turn.parent, self._fits(turn)):
            turn.kind = "summary"
            turn.prompt = (*turn.prompt, Message("user", self.context.summary_prompt))
        else:
            self.recall(turn)

    def recall(self, turn: Turn, *, anew: bool = False) -> None:
        turn.history = self.context.history(turn.parent, self._fits(turn), anew=anew)

    def state_key(self, turn: Turn, key: str) -> str:
        """An environment's key vouches for what it has revealed, but not for what is remembered.

        Merged across summaries, states would leave no credit for a good one.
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
    """Whatever the model wrote is its summary: no call is run, and a cut-off text will do."""
    turn.kind = "summary"
    if said := turn.message:
        text = said.text or write_reply(said, PYTHON_CALLS)
        # One that ends inside its reasoning has nothing else to remember by.
        reasoning = said.reasoning if text.strip() else ""
        turn.message = Message("assistant", text.strip() or said.reasoning, reasoning=reasoning)
        turn.spans = [span for span in turn.spans if span[0] == "forced"]
        if turn.reason in ("turn_tokens", "context"):
            turn.truncated, turn.reason, turn.marks[UNFINISHED] = False, None, True
