"""Ask a chat endpoint for a reply that fits its context, and tell how that reply ended."""

from dataclasses import dataclass
from typing import Any, Literal

from forkgym.core.errors import ContextError, PolicyError
from forkgym.core.llm_client import controls
from forkgym.core.llm_client.apis.base import Body
from forkgym.core.llm_client.client import Client, InternalError, Rejected, UnreadableCall
from forkgym.core.llm_client.controls import Refusal

Ending = Literal["whole", "turn_tokens", "context", "filtered"]
"""`whole` if the model ended its reply itself, and otherwise what stopped it."""

_WHOLE = ("stop", "eos", "eos_token", "end", "end_turn", "stop_sequence")
_CALLS = ("tool_calls", "function_call", "tool_use")
_OUT_OF_BUDGET = ("length", "max_tokens")
_OUT_OF_CONTEXT = ("model_length", "model_context_window_exceeded")
_KNOWN_REPLY = "ready"


@dataclass(frozen=True)
class ChatReply:
    """A chat endpoint's first choice, with its counts of tokens, which are 0 if it gave none."""

    choice: dict[str, Any]
    prompt_tokens: int
    sampled_tokens: int
    ending: Ending


class ChatEndpoint:
    """Gets replies from one server, for a policy, a judge or a simulated user."""

    def __init__(self, client: Client, *, vllm: bool = False) -> None:
        """`vllm` says that the server is vLLM, whose `stop` never hides a reply that was cut."""
        self.client = client
        self._vllm = vllm
        self._whole = {*_WHOLE, *_CALLS}

    async def reply(self, body: Body) -> ChatReply:
        """Send a chat completion request. A reply whose budget is refused gets the room left.

        Raises:
            ContextError: If the prompt alone is too long for the server.
            UnreadableCall: If the server cannot pass on the model's tool call.
            PolicyError: If the server has failed, or the cause is not known.
        """
        budget = controls.budget_of(body)
        assert budget is not None
        try:
            choice, usage = await self.client.chat(body)
        except (Rejected, InternalError) as refusal:
            return await self._after_refusal(body, budget, refusal)
        return await self._read(choice, usage, body, budget)

    async def _after_refusal(self, body: Body, budget: int, refusal: Refusal) -> ChatReply:
        # Most servers give a request without a budget all the room that they have.
        reply = await self._with_budget(body, budget, None)
        if reply is None:
            await self._check_prompt(body, refusal)
            if await controls.is_call_unreadable(self.client, body):
                raise UnreadableCall("")
        elif reply.ending != "context":
            return reply
        if isinstance(refusal, InternalError):
            raise refusal  # it may fail on any long reply, and a cut-off one would be scored
        # Others need a budget, or have a small one of their own. A refusal costs nothing, so
        # small steps down find nearly all the room with one generation.
        reached = reply.sampled_tokens if reply else 0
        smaller = budget
        while (smaller := smaller * 7 // 8) > reached:
            if fitted := await self._with_budget(body, budget, smaller):
                return fitted
        if reply is None:
            raise refusal
        return reply

    async def _check_prompt(self, body: Body, refusal: Refusal) -> None:
        """Raise `ContextError`, or else `refusal`, if even a reply of one token is refused."""
        again = await controls.refusal_of(self.client, controls.with_budget(body, 1))
        if again is None:
            return
        if await controls.is_prompt_too_long(self.client, body, again):
            raise ContextError(str(again))
        raise refusal

    async def _with_budget(self, body: Body, budget: int, sent: int | None) -> ChatReply | None:
        """The reply with the budget `sent` in place of the caller's, or None if it is refused."""
        body = controls.with_budget(body, sent)
        try:
            choice, usage = await self.client.chat(body, final=(InternalError,))
        except (Rejected, InternalError):
            return None
        return await self._read(choice, usage, body, budget)

    async def _read(self, choice: Any, usage: Any, body: Body, budget: int) -> ChatReply:
        """Read the answer to `body`, which may have had another budget than the caller's."""
        with self.client.reading():
            prompt_tokens = int(usage.get("prompt_tokens") or 0)
            sampled = int(usage.get("completion_tokens") or 0)
            has_calls = bool((choice.get("message") or {}).get("tool_calls"))
        finish, sent = _finish_of(choice), controls.budget_of(body)
        # Some servers report a normal end for a reply that was cut, as vLLM does if it has a call.
        is_stopped = choice.get("stop_reason") is not None or (self._vllm and finish == "stop")
        is_spent = sampled == sent and not is_stopped
        may_overrun = sent is None or sent < self.client.api.least_budget
        ending: Ending
        if finish == "content_filter":
            ending = "filtered"
        elif may_overrun and sampled > budget:
            ending = "turn_tokens"
        elif finish in _OUT_OF_CONTEXT:
            ending = "context"
        elif finish in _OUT_OF_BUDGET or is_spent:
            ending = "turn_tokens" if sent == budget else "context"
        elif "malformed_function_call" in finish or (finish in _CALLS and not has_calls):
            raise UnreadableCall("")
        elif await self._means_whole(finish, body):
            ending = "whole"
        else:
            raise PolicyError(
                f"{self.client.url} ended a reply with {choice.get('finish_reason')!r:.80}, "
                "so it may be broken off."
            )
        return ChatReply(choice, prompt_tokens, sampled, ending)

    async def _means_whole(self, finish: str, body: Body) -> bool:
        """Whether a finish reason is a normal end, or is what a reply known to be whole gets."""
        if finish not in self._whole:
            control = controls.with_prompt(body, f"Reply with only this word: {_KNOWN_REPLY}")
            choice, _ = await self.client.chat(control)
            with self.client.reading():
                said = str(choice["message"]["content"]).rpartition("</think>")[2]
            if said.strip(" \n.!*\"'").lower() == _KNOWN_REPLY:
                self._whole.add(_finish_of(choice))
        return finish in self._whole


def _finish_of(choice: dict[str, Any]) -> str:
    return str(choice.get("finish_reason") or "").lower()
