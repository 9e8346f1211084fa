"""SynPlanResearch: random plans of tool use push the model to try more than it would alone."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.core.concurrency import gather
from forkgym.core.errors import UsageError
from forkgym.core.messages import Message
from forkgym.core.tree import NO_HELP, Episode, offered

_PLAN = "Plan to use the tools in this order: {tools}."
_CUE = "It may help to call {tool} now."


class SynPlanGrowth(PerTask):
    """SynPlanResearch-R1 (arXiv 2603.07853) plays each try under a random sequence of tools.

    The task shows the plan, and a cue before the k-th turn leans towards the plan's k-th tool. The
    model stays free to do otherwise. Ours gives the cue as a message, where the authors begin the
    model's reasoning with it. So a success can be copied without plan and cues, and its tokens stay
    as they were sampled. The copies are meant for the credit rule `best`.
    """

    forks: ClassVar[bool] = False
    steers_turns: ClassVar[bool] = True

    episodes: int = Field(1, ge=1)
    """The episodes without a plan. Only these are reported."""
    tries: int = Field(16, ge=1)
    """The episodes with a plan, each with its own."""
    least_calls: int = Field(3, ge=1)
    most_calls: int = Field(6, ge=1)
    """A plan's length is drawn uniformly from `least_calls` to this."""
    first_tool: str | None = None
    """The tool that begins every plan, such as a search. By default it is drawn like the others."""

    @model_validator(mode="after")
    def _lengths_are_in_order(self) -> Self:
        if self.least_calls > self.most_calls:
            raise ValueError("least_calls must not be over most_calls")
        return self

    async def grow(self, builder: TreeBuilder) -> None:
        # The plain episodes come first, since only a reset tells which tools there are.
        plain = [e for e in await builder.start(self.episodes, save=False) if e.turns]
        if not plain:
            return
        opening = plain[0].turns[0]
        tools = [tool["function"]["name"] for tool in offered(opening)]
        if not tools:
            builder.tree.meta[NO_HELP] = "The environment offers no tools to make a plan of."
            return
        plans = [self._draw(builder, tools) for _ in range(self.tries)]
        for episode in filter(None, await gather(_play(builder, plan) for plan in plans)):
            if episode.last.error is None and episode.is_good():
                builder.rollouts.add_unadvised(builder.tree, episode, opening)
            else:
                episode.last.dropped = "hinted"

    def _draw(self, builder: TreeBuilder, tools: list[str]) -> list[str]:
        plan = builder.rng.choices(tools, k=builder.rng.randint(self.least_calls, self.most_calls))
        if self.first_tool is None:
            return plan
        if self.first_tool not in tools:
            raise UsageError(
                f"growth.first_tool is {self.first_tool!r}, but the task {builder.tree.task.id} "
                f"has the tools {', '.join(tools)}."
            )
        return [self.first_tool, *plan[1:]]


async def _play(builder: TreeBuilder, plan: list[str]) -> Episode | None:
    cues = [_CUE.format(tool=tool) for tool in plan]
    cues[0] = f"{_PLAN.format(tools=', '.join(plan))} {cues[0]}"
    async with builder.rollouts.branch(builder.root, "hinted") as branch:
        for cue in cues:
            if not branch.done:
                await branch.commit(await branch.sample(advice=[Message("user", cue)]))
        await branch.finish()
        last = branch.last
    return Episode.ending_at(last) if last else None
