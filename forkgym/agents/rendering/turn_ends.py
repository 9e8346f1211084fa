"""The tokens with which a model ends its turn, as its chat template shows them."""

from dataclasses import dataclass, replace

from forkgym.agents.rendering.probes import (
    ASK_AGAIN,
    CALL,
    CALLING,
    REPLY,
    RESULT,
    THOUGHT,
    Prober,
    between,
)


@dataclass(frozen=True)
class TurnEnds:
    """Token ids, mostly equal ones. They are None if the template has no control tokens."""

    answer: int | None
    """What the model says to end a reply without calls."""
    past_answer: int | None
    """What the template writes in its place once the conversation has gone on."""
    calls: int | None
    """What the model says to end a reply with calls."""
    stops: frozenset[int]
    """Those of the three that never stand inside a reply."""


def turn_ends(prober: Prober, *, with_calls: bool) -> TurnEnds:
    """Find the ends of turn. Without `with_calls`, calls are written as an answer's text.

    Some templates, such as GLM's, close no turn. The model then ends its own by opening the next.
    """
    tokenizer = prober.tokenizer
    added = {id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

    def controls(text: str) -> list[int]:
        return [id for id in tokenizer.encode(text, add_special_tokens=False) if id in added]

    reasoned = prober.after_question(replace(REPLY, reasoning=THOUGHT))
    inner = set(controls(between(reasoned, THOUGHT, REPLY.content)))
    after_last = controls(prober.after_question(REPLY).rpartition(REPLY.content)[2])
    closer = next((id for id in after_last if id not in inner), None)
    gone_on = prober.after_question(REPLY, ASK_AGAIN)
    after_past = controls(between(gone_on, REPLY.content, ASK_AGAIN.content))
    past_answer = closer if closer in after_past else next(iter(after_past), closer)
    answer = past_answer if closer is None else closer

    calls = answer if past_answer in inner else past_answer  # a conversation goes on after calls
    if with_calls:
        value = CALL.arguments["probe_key"]
        after_call = controls(prober.after_question(CALLING).rpartition(value)[2])
        answered = prober.after_question(CALLING, RESULT)
        before_result = controls(between(answered, value, RESULT.content))
        if past_answer in before_result:
            calls = past_answer
        elif closer is None:
            calls = next(iter(before_result[len(after_call) :]), answer)
        elif after_call:
            calls = after_call[-1]
    stops = {answer, calls} | ({past_answer} - inner)
    return TurnEnds(answer, past_answer, calls, frozenset(id for id in stops if id is not None))
