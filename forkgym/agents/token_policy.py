"""A policy over token ids, for the built-in sampler and for vLLM."""

from forkgym.agents.renderer import Renderer
from forkgym.core.errors import ContextError, UsageError
from forkgym.core.sampling import Request, Sampler
from forkgym.core.tree import Turn


class TokenPolicy:
    def __init__(self, renderer: Renderer, sampler: Sampler) -> None:
        self.renderer = renderer
        self.sampler = sampler

    async def act(self, request: Request) -> Turn:
        if request.prefix:
            turn = _continuing(*request.prefix)
        else:
            extends, new = self.renderer.context(request)
            turn = Turn(extends=extends, context_ids=new)
        context = turn.full_context()
        used = len(context) + turn.reused
        limit = min(filter(None, (request.max_context, self.sampler.max_context)), default=None)
        if limit and used >= limit:
            raise ContextError(f"The prompt has {used} tokens, and the context holds {limit}.")
        budget = max(1, request.sampling.max_tokens - turn.reused)
        room = min(budget, limit - used) if limit else budget

        completion = await self.sampler.complete(
            context + turn.action_ids,
            request.sampling.model_copy(update={"max_tokens": room}),
            seed=request.seed,
            stop_ids=self.renderer.stop_ids,
        )
        turn.action_ids += completion.ids
        turn.logprobs += completion.logprobs
        turn.versions += completion.versions
        turn.top_logprobs += completion.top_logprobs
        turn.sampled_tokens, turn.prompt_tokens = len(completion.ids), used
        turn.message = self.renderer.read(context, turn.action_ids, request.tools)
        if not completion.stopped:
            turn.truncated, turn.reason = True, "context" if room < budget else "turn_tokens"
        return turn


def _continuing(sibling: Turn, count: int) -> Turn:
    if not 0 <= count < len(sibling.action_ids):
        raise UsageError(f"Cannot fork after {count} of a turn's {len(sibling.action_ids)} tokens.")
    return Turn(
        extends=sibling.extends,
        context_ids=sibling.context_ids,
        action_ids=sibling.action_ids[:count],
        logprobs=sibling.logprobs[:count],
        versions=sibling.versions[:count],
        top_logprobs=sibling.top_logprobs[:count],
        spans=[(label, a, min(b, count)) for label, a, b in sibling.spans if a < count],
        reuses=sibling,
        reused=count,
    )
