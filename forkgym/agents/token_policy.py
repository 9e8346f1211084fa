"""A policy over token ids, for the built-in sampler and for vLLM."""

import math
from array import array
from collections.abc import Sequence

from forkgym.agents.rendering import encode_reply
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.rendering.spans import call_spans
from forkgym.agents.token_contexts import Contexts
from forkgym.core.errors import ContextError, UsageError
from forkgym.core.sampling import Completion, Request, Sampler
from forkgym.core.tree import Turn, compact

_LONGEST_TOKEN = 256


class TokenPolicy:
    """Renders a request as token ids, has a sampler continue them, and parses the reply."""

    def __init__(self, renderer: Renderer, sampler: Sampler) -> None:
        self.renderer = renderer
        self.sampler = sampler
        self._contexts = Contexts()

    async def act(self, request: Request) -> Turn:
        limit = min(filter(None, (request.max_context, self.sampler.max_context)), default=None)
        if request.prefix:
            turn = _continuing(*request.prefix)
        else:
            turn = request.blank()
            size = sum(len(message.content) for message in (*turn.lead, *turn.prompt))
            if limit and size > limit * _LONGEST_TOKEN:  # encoding it would hold up every episode
                raise ContextError(
                    f"The prompt has {size} characters, and the context holds {limit} tokens."
                )
            self.renderer.rendered(turn)
            compact(turn, ["context_ids"])  # now, so that the whole context is built from an array
        if request.reply is not None:
            return self._write(turn, request, limit)
        if request.forced:
            self._force(turn, request)
        context = self._contexts.of(turn)
        used = len(context) + len(turn.action_ids)
        if limit and used >= limit:
            raise ContextError(f"The prompt has {used} tokens, and the context holds {limit}.")
        budget = max(1, request.sampling.max_tokens - len(turn.action_ids))
        room = min(budget, limit - used) if limit else budget

        prompt = context
        if turn.action_ids:  # a fork inside a reply, or forced text
            prompt = context + array("I", turn.action_ids)
        sampling = request.sampling
        if room != sampling.max_tokens:
            sampling = sampling.model_copy(update={"max_tokens": room})
        completion = await self.sampler.complete(
            prompt, sampling, seed=request.seed, stop_ids=self.renderer.stop_ids
        )
        sampled = len(completion.ids)
        if request.sampling.stop and (turn.action_ids or len(set(completion.versions)) > 1):
            completion = self._stopped(turn.action_ids, completion, request.sampling.stop)
        turn.action_ids += completion.ids
        turn.logprobs += completion.logprobs
        turn.versions += completion.versions
        turn.top_logprobs += completion.top_logprobs
        turn.sampled_tokens, turn.prompt_tokens = sampled, used
        turn.message = self.renderer.read(context, turn.action_ids, request.tools)
        if request.label_calls:
            turn.spans += call_spans(self.renderer, turn, request.tools)
        if not completion.stopped:
            turn.truncated, turn.reason = True, "context" if room < budget else "turn_tokens"
        compact(turn)
        return turn

    def _write(self, turn: Turn, request: Request, limit: int | None) -> Turn:
        """Give a turn the request's own reply, or no message if the model cannot say it."""
        assert request.reply is not None
        context = turn.full_context()
        reply = encode_reply.in_own_words(self.renderer, request.reply, request.tools)
        ids = encode_reply.spell(self.renderer, context, reply, request.tools)
        room = min(request.sampling.max_tokens, (limit or math.inf) - len(context))
        if ids is None or len(ids) > room:
            return turn
        turn.action_ids, turn.spans = ids, [("forced", 0, len(ids))]
        turn.logprobs, turn.versions = [None] * len(ids), [0] * len(ids)
        turn.message = self.renderer.read(context, ids, request.tools)
        return turn

    def _stopped(self, begun: list[int], new: Completion, stops: Sequence[str]) -> Completion:
        """Cut a completion at a stop string that began in earlier tokens of the reply.

        A sampler sees only the tokens that it samples itself, and so misses such a string.
        """
        start = len(self.renderer.decode(begun))
        span = max(map(len, stops)) * 4  # a character takes at most four tokens
        # New weights may have cut the reply into several requests, anywhere.
        reach = len(new.ids) if len(set(new.versions)) > 1 else span
        ids = begun + new.ids
        for count in range(1, min(len(new.ids), reach) + 1):
            end = len(begun) + count
            # Decoding all of a long reply at each of its tokens would hold up every episode.
            tail = self.renderer.decode(ids[max(0, end - span - 4) : end])
            if not any(stop in tail for stop in stops):
                continue
            text = self.renderer.decode(ids[:end])
            if any(stop in text[max(0, start - len(stop) + 1) :] for stop in stops):
                del new.ids[count:], new.logprobs[count:]
                del new.versions[count:], new.top_logprobs[count:]
                new.stopped = True
                break
        return new

    def _force(self, turn: Turn, request: Request) -> None:
        ids = self.renderer.tokenizer.encode(request.forced, add_special_tokens=False)
        turn.spans.append(("forced", len(turn.action_ids), len(turn.action_ids) + len(ids)))
        turn.action_ids += ids
        turn.logprobs += [None] * len(ids)
        turn.versions += [turn.versions[-1] if turn.versions else 0] * len(ids)
        turn.top_logprobs += [[] for _ in ids if request.sampling.top_logprobs]


def _continuing(sibling: Turn, count: int) -> Turn:
    """A new turn with a sibling's context and its first `count` action ids."""
    if not 0 <= count < len(sibling.action_ids):
        raise UsageError(f"Cannot fork after {count} of a turn's {len(sibling.action_ids)} tokens.")
    return Turn(
        extends=sibling.extends,
        context_ids=sibling.context_ids,
        action_ids=sibling.action_ids[:count],
        logprobs=sibling.logprobs[:count],
        versions=sibling.versions[:count],
        top_logprobs=sibling.top_logprobs[:count],
        # The labels of calls are not inherited, since the new ending may change the calls.
        spans=[(s, a, min(b, count)) for s, a, b in sibling.spans if s == "forced" and a < count],
        reuses=sibling,
        reused=count,
    )
