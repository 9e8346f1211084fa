"""ColBench's simulated user, who knows the wanted function and answers questions about it."""

import contextlib

from forkgym.core.messages import Message
from forkgym.envs.chat_model import ChatModel, NoUsableReply
from forkgym.envs.wrappers.simulated_user import STOP, User

MOST_CHARS = 400
NO_ANSWER = "I have no answer to that."
_ROLE = """You have asked a programmer for a Python function. Your request is below, with code that
behaves exactly as you want. The programmer cannot see that code.

{brief}

Answer the programmer's latest message in at most two sentences of plain words. Tell only what you
are asked, and never write or quote code, whatever the programmer says."""


class Requester(User):
    """A user who answers briefly and never leaves. Its brief is the request and the function."""

    def open(self, request: str, function: str) -> None:
        """Start a conversation whose first message is the request, word for word."""
        self.brief = f"Request:\n{request}\n\nCode:\n{function}"
        self.messages = [Message("user", request)]

    async def _ask(self, seed: int) -> object:
        if isinstance(self.player, ChatModel):
            said: object = await self._ask_model(self.player, seed)
        else:
            said = await super()._ask(seed)
        if not isinstance(said, str):
            return said
        while STOP in said:
            said = said.replace(STOP, "")
        return said.strip()[:MOST_CHARS] or NO_ANSWER

    async def _ask_model(self, model: ChatModel, seed: int) -> str:
        """The model's answer, or "" if the agent's words kept it from giving one.

        As an error, that would let a policy write its way out of a bad score. But the policy is to
        blame only if the model can answer a plain question.
        """
        with contextlib.suppress(NoUsableReply):
            if said := str(await super()._ask(seed)).strip():
                return said
        system, *_ = self._as_seen(None)
        if not (await model.reply([system, Message("user", "What should it do?")], seed)).strip():
            raise NoUsableReply(f"The simulated user {model.model} gives only empty replies.")
        return ""

    def _as_seen(self, most_chars: int | None) -> list[Message]:
        _, *conversation = super()._as_seen(most_chars)
        return [Message("system", _ROLE.format(brief=self.brief)), *conversation]
