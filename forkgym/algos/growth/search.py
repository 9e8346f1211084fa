"""Search as growth: play each distinct reply once, and go on from each distinct state once."""

import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pydantic import Field

from forkgym.algos.credit.expectation import BOOST, CHANCE, STATE
from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.core.concurrency import gather
from forkgym.core.task import digest
from forkgym.core.tree import Turn


@dataclass
class _State:
    """A state that the search has reached, with the chance that the policy gets there."""

    turn: Turn | None
    """The turn after which the search goes on from this state. `None` is the root."""
    mass: float


class SearchGrowth(PerTask):
    """Grows a tree one turn at a time, in which no reply and no state occurs twice.

    A flat group spends most of its episodes on the likeliest replies. Here each state's draws are
    merged, and each distinct reply is marked with its probability, so a rare reply is followed as
    far as a common one. The credit rule `expectation` reads these marks.

    A search is no fair sample of the policy. So plain episodes are also played, which count in the
    run's metrics and are not trained on.
    """

    draws: int = Field(8, ge=2)
    """The replies that are drawn at each state."""
    beam: int = Field(4, ge=1)
    """The most states that the search goes on from at each turn."""
    reported: int = Field(1, ge=1)
    """The plain episodes for each task."""

    async def grow(self, builder: TreeBuilder) -> None:
        await gather([self._report(builder), self._search(builder)])

    async def _report(self, builder: TreeBuilder) -> None:
        for episode in await builder.start(self.reported, save=False):
            episode.last.lineage()[0].dropped = "only reported"

    async def _search(self, builder: TreeBuilder) -> None:
        frontier = [_State(None, 1.0)]
        while frontier:
            drawn = await gather(self._draw(builder, state.turn) for state in frontier)
            replies = [
                (s, turn) for s, turns in zip(frontier, drawn, strict=True) for turn in turns
            ]
            played = await gather(_play(builder, turn) for _, turn in replies)
            going_on = [
                _State(turn, state.mass * turn.marks[CHANCE])
                for (state, turn), is_going_on in zip(replies, played, strict=True)
                if is_going_on
            ]
            frontier = _within_beam(_merged(going_on, builder.rng), self.beam, builder.rng)

    async def _draw(self, builder: TreeBuilder, after: Turn | None) -> list[Turn]:
        """Draw replies at a state, and return the distinct ones with their chances marked."""
        node = builder.nodes[after]
        async with builder.rollouts.branch(node, "search", tries=self.draws) as branch:
            if branch.done:
                return []
            draws = await gather(branch.sample() for _ in range(self.draws))
        return _distinct(draws)


def _distinct(draws: Sequence[Turn]) -> list[Turn]:
    """One reply for each thing that the draws do, marked with the chance of doing that.

    The first that was drawn stands for the others, since it is a fair sample of them.
    """
    chosen: dict[Hashable, Turn] = {}
    weights: dict[Hashable, float] = {}
    seen = set()
    for turn in draws:
        tokens = tuple(turn.action_ids)
        effect = _calls_of(turn) or tokens
        chosen.setdefault(effect, turn)
        if None in turn.logprobs or not tokens:
            weight = 1 / len(draws)
        elif tokens in seen:
            continue
        else:
            weight = _weight(math.exp(sum(filter(None, turn.logprobs))), len(draws))
        seen.add(tokens)
        weights[effect] = weights.get(effect, 0.0) + weight
    total = sum(weights.values())
    for effect, turn in chosen.items():
        turn.marks[CHANCE] = weights[effect] / total
    return [*chosen.values()]


def _calls_of(turn: Turn) -> str | None:
    """A key for a reply's calls, by which long replies that never repeat are still merged."""
    calls = turn.message.tool_calls if turn.message else ()
    if turn.done or turn.kind != "action" or not calls or any(call.error for call in calls):
        return None
    return digest([(call.name, call.arguments) for call in calls])


def _weight(probability: float, draws: int) -> float:
    """A reply's probability over the chance that it is drawn at all (Horvitz and Thompson, 1952).

    That is its probability for a likely reply, and one draw's share for a rare one.
    """
    if probability < 1e-12:
        return 1 / draws
    return probability / (1 - (1 - min(probability, 1.0)) ** draws)


async def _play(builder: TreeBuilder, turn: Turn) -> bool:
    """Play a drawn reply in a fork of its own, and return whether its episode goes on."""
    async with builder.rollouts.branch(builder.nodes[turn.parent], "search") as branch:
        if branch.done:
            return False
        await branch.commit(turn)
        if branch.done:
            return False
        builder.nodes[turn] = await branch.save()
        return True


def _merged(reached: Sequence[_State], rng: random.Random) -> list[_State]:
    """Merge the states that have one key. One way there is drawn by its mass, and is followed."""
    by_key: dict[str, list[_State]] = {}
    for state in reached:
        assert state.turn is not None
        by_key.setdefault(state.turn.next_state_key, []).append(state)
    merged = []
    for number, ways in enumerate(by_key.values()):
        for way in ways:
            assert way.turn is not None
            way.turn.marks[STATE] = number
        (followed,) = rng.choices(ways, [way.mass for way in ways])
        merged.append(_State(followed.turn, sum(way.mass for way in ways)))
    return merged


def _within_beam(states: list[_State], beam: int, rng: random.Random) -> list[_State]:
    """Keep at most `beam` states by priority sampling (Duffield, Lund and Thorup, 2007).

    Likely states are always kept. An unlikely one is kept by chance, and then stands for those that
    were not, which keeps the estimate unbiased where the likeliest alone would not.
    """
    if len(states) <= beam:
        return states
    priorities = [state.mass / (1 - rng.random()) for state in states]
    threshold = sorted(priorities, reverse=True)[beam]
    kept = []
    for state, priority in zip(states, priorities, strict=True):
        assert state.turn is not None
        if priority > threshold:
            state.turn.marks[BOOST] = max(1.0, threshold / state.mass)
            kept.append(_State(state.turn, max(state.mass, threshold)))
    return kept
