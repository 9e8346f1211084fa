"""Control requests, which find out why a chat endpoint refuses a request.

Every provider words its refusals differently. A control changes one thing about the request, so
whether the server accepts it shows what the cause is.
"""

import json
import re

from forkgym.core.llm_client.apis.base import Body
from forkgym.core.llm_client.client import Client, InternalError, Rejected, UnreadableCall

Refusal = Rejected | InternalError

_NAMES_CONTEXT = re.compile(
    r"context[ _](length|size|window)|maximum (model|prompt) length|max_model_len"
    r"|(prompt|input) is too long|token count.{0,40}exceeds|max_new_tokens.{0,5} must be <=",
    re.I,
)
_ROUNDS = 2
"""How often refusal and acceptance must alternate, which an outage would do only by chance."""


def budget_of(body: Body) -> int | None:
    """The most tokens that a request allows the reply, or None if it leaves that to the server."""
    return body.get("max_tokens")


def with_budget(body: Body, tokens: int | None) -> Body:
    """A copy of a request with another budget for the reply, or with none."""
    if tokens is None:
        return {name: value for name, value in body.items() if name != "max_tokens"}
    return body | {"max_tokens": tokens}


def with_prompt(body: Body, text: str) -> Body:
    """A copy of a request that has one message in place of its conversation and tools."""
    kept = {name: value for name, value in body.items() if name not in ("tools", "stop")}
    return kept | {"messages": [{"role": "user", "content": text}]}


async def refusal_of(client: Client, body: Body) -> Refusal | UnreadableCall | None:
    """Send a control, and return the server's refusal, or None. An outage is a `PolicyError`."""
    try:
        await client.chat(body, final=(InternalError,))
    except (Rejected, InternalError, UnreadableCall) as refusal:
        return refusal
    return None


async def is_prompt_too_long(client: Client, body: Body, refusal: Exception) -> bool:
    """Whether its prompt's length is why a request met `refusal` even with a budget of one token.

    It is if the server accepts a short run of filler, and refuses one as long as the prompt.
    """
    names_context = bool(_NAMES_CONTEXT.search(str(refusal)))
    if isinstance(refusal, Rejected) and names_context:
        return True
    if not (isinstance(refusal, Rejected) or names_context):
        return False  # a server that is short of memory also fails on long prompts alone
    one_token = with_budget(body, 1)
    prompt = json.dumps([body["messages"], body.get("tools")], ensure_ascii=False)
    # A token for every two bytes is more than nearly any text has.
    long = with_prompt(one_token, " z" * (len(prompt.encode()) // 2))
    short = with_prompt(one_token, " z")
    for _ in range(_ROUNDS):
        if await refusal_of(client, short):
            return False
        if not await refusal_of(client, long):
            return False
    return True


async def is_call_unreadable(client: Client, body: Body) -> bool:
    """Whether the server fails on the model's tool call, for a request whose prompt it accepts.

    It does if it writes a whole reply where there are no tools to call, and goes on refusing the
    request while it accepts the same one cut to one token.
    """
    if not body.get("tools"):
        return False
    if await refusal_of(client, _with_tools_as_text(body)):
        return False
    for _ in range(_ROUNDS):
        if not await refusal_of(client, body):
            return False
        if await refusal_of(client, with_budget(body, 1)):
            return False
    return True


def _with_tools_as_text(body: Body) -> Body:
    """A request of about the same length, in whose reply the server looks for no calls."""
    first, *rest = body["messages"]
    described = first | {"content": f"{first['content']}\n\n{json.dumps(body['tools'])}"}
    kept = {name: value for name, value in body.items() if name != "tools"}
    return kept | {"messages": [described, *rest]}
