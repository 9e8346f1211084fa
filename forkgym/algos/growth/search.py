"""Search as growth: play each distinct reply once, and go on from each distinct state once."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic import Field, model_validator

from forkgym.algos.credit.expectation import CHANCE
from forkgym.algos.growth import guided
from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.algos.growth.draws import allotted, chances, effect_of, rounded
from forkgym.algos.growth.planned import Plans
from forkgym.core.concurrency import gather
from forkgym.core.messages import Message
from forkgym.core.tree import GUIDED, Episode, Turn, calls_made, only_fails

SEARCHED = "searched"
"""The key in `Tree.meta` of a tree that a search grew."""
_GROWTH = 4
"""Each round draws this many times as many replies as the round before."""
_AFTER_A_MISTAKE = 0.03
"""The factor on a state's share of the draws, for each failed or repeated call on the way there."""
_MADE_UP_CHANCE = 1e-3
"""The chance that a made-up reply counts as having, so that the policy's own are preferred."""
_MADE_UP_TURNS = 4
_MADE_UP_STATES = 2


class SearchGrowth(PerTask):
    """Plays one plain episode and, if it fails, searches for a success in ever wider rounds.

    A flat group loses most of its episodes in their first turns, and plays the likeliest replies
    many times. A round here goes one turn at a time, and shares all its draws among the states that
    are still open, as sequential Monte Carlo does. Each episode that ends is marked with the chance
    that the policy plays it, which the credit rule `expectation` reads.

    Only the plain episode is a fair sample of the policy, so it alone enters the run's scores.
    """

    least_draws: int = Field(4, ge=1)
    """The replies that the first round draws at each turn."""
    most_draws: int = Field(64, ge=1)
    """The replies that the widest round draws at each turn."""
    distinct: int = Field(5, ge=1)
    """No wider round starts once some turn has had this many different replies. Equal draws cost
    little, so only a policy that repeats itself gets the widest rounds."""
    until_solved: bool = True
    """Whether to stop at the first success. Otherwise every task gets one round of `most_draws`."""
    guided: bool = True
    """Whether the run's guide, and calls made up from the tools' schemas, help where the policy
    fails alone."""
    thorough: bool = False
    """Whether to look harder: rounds widen up to four times `distinct`, and every tool is tried at
    the first turns, even by a policy that writes valid calls."""

    @model_validator(mode="after")
    def _widens(self) -> Self:
        if self.least_draws > self.most_draws:
            raise ValueError("least_draws must not be over most_draws")
        return self

    async def grow(self, builder: TreeBuilder, plans: Plans | None = None) -> None:
        """Grow a task's tree. `plans` lets the planner help too, which only `auto` does."""
        builder.tree.meta[SEARCHED] = True
        plain = await builder.play(None, save=True)
        if plain is None or plain.last.error:
            return
        search = Search(builder, reads_rewards=self.until_solved)
        if not self.until_solved:
            await search.round(self.most_draws)
            return
        search.take_in(plain)
        if not search.is_solved:
            await self._look_for_success(builder, search, plans)

    async def _look_for_success(
        self, builder: TreeBuilder, search: "Search", plans: Plans | None
    ) -> None:
        """Try the cheapest means first, and stop at the first that succeeds."""
        if self.guided:
            if await self._with_guide(builder, search):
                return
            if plans and await self._with_plan(builder, plans):
                return
            await self._with_made_up_calls(builder, search)
        distinct = self.distinct * _GROWTH if self.thorough else self.distinct
        draws = self.least_draws
        while not search.is_solved and draws <= self.most_draws:
            if search.most_distinct >= distinct:
                return
            await search.round(draws)
            draws *= _GROWTH

    async def _with_made_up_calls(self, builder: TreeBuilder, search: "Search") -> None:
        if self.thorough and guided.suits_bare_calls(builder.tree):
            await search.round_of_made_up_calls(_MADE_UP_TURNS)
        elif guided.lacks_the_form(builder.tree):
            await search.round_of_made_up_calls(turns=1)

    async def _with_plan(self, builder: TreeBuilder, plans: Plans) -> bool:
        """Have the planner solve the task, and return whether it did."""
        shown = await plans.play(builder) if guided.suits_bare_calls(builder.tree) else None
        if shown is not None:
            _imitate(shown)
        return shown is not None

    async def _with_guide(self, builder: TreeBuilder, search: "Search") -> bool:
        """Have the guide solve the task, and return whether that gave something to learn."""
        shown = await guided.play_guide(builder)
        if shown is None:
            return False
        if guided.is_fit_to_imitate(shown, builder.tree):
            _imitate(shown)
            return True
        # Jump-Start: the policy takes over ever earlier, for as long as it still succeeds. The
        # distance doubles, so that all tries together cost at most twice the last.
        shown.last.dropped = GUIDED
        earliest = None
        for doublings in range((len(shown.turns) - 1).bit_length()):
            later = Search(builder, start=shown.turns[-1 - 2**doublings])
            await later.round(self.least_draws)
            if not later.is_solved:
                break
            if earliest is not None:
                earliest.forget()
            earliest = later
        return earliest is not None


def _imitate(shown: Episode) -> None:
    """Mark an episode that the policy did not sample as the search's find."""
    for turn in shown.turns:
        guided.make_trainable(turn)
    shown.last.marks[CHANCE] = 1.0


@dataclass(eq=False)
class _State:
    """A state that the search has gone on from."""

    turn: Turn | None
    """The turn after which it was saved. `None` is the root."""
    draws: list[Turn] = field(default_factory=list)
    """All replies that the policy has drawn here, equal ones included."""
    played: dict[Hashable, Turn] = field(default_factory=dict)
    """The one reply that was played for each effect."""


class Search:
    """One task's search. A round builds on the replies and states of the rounds before it."""

    def __init__(
        self, builder: TreeBuilder, *, start: Turn | None = None, reads_rewards: bool = True
    ) -> None:
        """`start` is the saved turn to search from, or None for the root.

        A search that `reads_rewards` stops at a success. Any other knows only what the agent does.
        """
        self.is_solved = False
        self._builder = builder
        self._start = _State(start)
        self._reads_rewards = reads_rewards
        self._states: dict[Hashable, _State] = {}
        self._ends: list[Turn] = []

    @property
    def most_distinct(self) -> int:
        """The number of different replies at the turn that has had the most."""
        replies: defaultdict[int, set[Hashable]] = defaultdict(set)
        for state in (self._start, *self._states.values()):
            depth = len(state.turn.lineage()) if state.turn else 0
            replies[depth].update((state, tuple(turn.action_ids)) for turn in state.draws)
        return max(map(len, replies.values()))

    def take_in(self, episode: Episode) -> None:
        """Count the turns of an episode that was played from the start as draws of this search."""
        state = self._start
        for turn in episode.last.lineage():
            state.draws.append(turn)
            state.played[effect_of(turn)] = turn
            if not turn.done:
                state = self._states[self._key(turn)] = _State(turn)
        self._mark_end(episode.last, 1.0)

    def forget(self) -> None:
        """Take the marks off the episodes that this search has found, so that none is trained."""
        while self._ends:
            self._ends.pop().marks.pop(CHANCE)

    async def round(self, draws: int) -> None:
        """Go from the start to the episodes' ends, with `draws` new replies at each turn."""
        self.forget()
        frontier = {self._start: 1.0}
        shares = {self._start: draws}
        while frontier:
            await gather(self._draw(state, count) for state, count in shares.items() if count)
            reached = self._follow(frontier)
            if self.is_solved and self._reads_rewards:
                return
            frontier, shares = self._next_frontier(reached, draws)

    async def round_of_made_up_calls(self, turns: int) -> None:
        """Like `round`, with calls that are made up from the tools' schemas and not drawn."""
        self.forget()
        frontier = {self._start: 1.0}
        shares = {self._start: 1}
        for _ in range(turns):
            await gather(self._make_up(state) for state, count in shares.items() if count)
            reached = self._follow(frontier)
            if self.is_solved:
                return
            frontier, shares = self._next_frontier(reached, _MADE_UP_STATES)

    async def _make_up(self, state: _State) -> None:
        node = self._builder.nodes[state.turn]
        async with self._builder.rollouts.branch(node, "search") as branch:
            replies = [] if branch.done else await branch.suggest("schemas")
        distinct = {effect_of(Turn(message=reply)): reply for reply in replies}
        new = [reply for effect, reply in distinct.items() if effect not in state.played]
        await self._play_all(state, new)
        _drop_guesses([turn for turn in state.played.values() if GUIDED in turn.marks])

    async def _draw(self, state: _State, count: int) -> None:
        """Draw replies at a state, and play those whose effect is new there."""
        node = self._builder.nodes[state.turn]
        async with self._builder.rollouts.branch(node, "search", tries=count) as branch:
            if branch.done:
                return
            draws = await gather(branch.sample() for _ in range(count))
        state.draws += draws
        new: dict[Hashable, Turn] = {}
        for turn in draws:
            if effect_of(turn) not in state.played:
                new.setdefault(effect_of(turn), turn)
        await self._play_all(state, [*new.values()])

    async def _play_all(self, state: _State, replies: Sequence[Turn | Message]) -> None:
        for turn in await gather(self._play(state, reply) for reply in replies):
            if turn is not None:
                state.played[effect_of(turn)] = turn

    async def _play(self, state: _State, reply: Turn | Message) -> Turn | None:
        """Play one reply in a fork of its own. Returns its turn, or None if it was not played."""
        builder = self._builder
        async with builder.rollouts.branch(builder.nodes[state.turn], "search") as branch:
            if branch.done:
                return None
            if isinstance(reply, Turn):
                turn = reply
                await branch.commit(turn)
            elif (taken := await branch.take(reply, "schemas")) is not None:
                turn = taken
                guided.make_trainable(turn)
            else:
                return None
            if not branch.done:
                builder.nodes[turn] = await branch.save()
        return turn

    def _follow(self, frontier: dict[_State, float]) -> dict[Turn, float]:
        """Pass each state's mass on to its replies, and return those whose episodes go on."""
        reached = {}
        for state, mass in frontier.items():
            known = chances(state.draws)
            for effect, turn in state.played.items():
                chance = mass * known.get(effect, _MADE_UP_CHANCE)
                if turn.done:
                    self._mark_end(turn, chance)
                else:
                    reached[turn] = chance
        return reached

    def _mark_end(self, turn: Turn, chance: float) -> None:
        turn.marks[CHANCE] = rounded(chance)
        self._ends.append(turn)
        self.is_solved |= not (turn.error or turn.dropped) and Episode.ending_at(turn).solved

    def _next_frontier(
        self, reached: dict[Turn, float], draws: int
    ) -> tuple[dict[_State, float], dict[_State, int]]:
        """Merge the turns that lead to one state, and share the draws among the states.

        Returns the mass of each state that the search goes on from, and its number of draws.
        """
        rng = self._builder.rng
        ways: defaultdict[Hashable, list[Turn]] = defaultdict(list)
        for turn in reached:
            ways[self._key(turn)].append(turn)
        states, masses = {}, {}
        for key, turns in ways.items():
            (followed,) = rng.choices(turns, [reached[turn] for turn in turns])
            states[key] = self._states.get(key) or _State(followed)
            masses[key] = sum(reached[turn] for turn in turns)
        promise = [masses[key] * _AFTER_A_MISTAKE ** _mistakes(states[key].turn) for key in ways]
        frontier, shares = {}, {}
        for key, (count, expected) in zip(ways, allotted(promise, draws, rng), strict=True):
            if key not in self._states:
                if not count:
                    continue
                # A state that got a draw by chance stands for those like it that got none.
                masses[key] /= min(1.0, expected)
            state = self._states[key] = states[key]
            frontier[state], shares[state] = masses[key], count
        return frontier, shares

    def _key(self, turn: Turn) -> Hashable:
        """What two turns share if their episodes are alike after them: time, state and earnings."""
        turns = turn.lineage()
        earned = round(math.fsum(each.reward for each in turns), 9) if self._reads_rewards else 0
        # The environment's key does not know what a summary has kept.
        summaries = tuple(effect_of(each) for each in turns if each.kind == "summary")
        return len(turns), turn.next_state_key, earned, summaries


def _drop_guesses(made_up: Sequence[Turn]) -> None:
    """Of the made-up calls of one tool that end the episode, keep only the first.

    One of many is often paid by luck, and would teach the model to answer without looking.
    """
    tried = set()
    for turn in made_up:
        if turn.done and (calls := calls_made(turn)):
            if calls[0].name in tried:
                turn.dropped = "a guess"
            tried.add(calls[0].name)


def _mistakes(turn: Turn | None) -> int:
    """How many turns up to this one failed, or only repeated a call with the same result."""
    turns = turn.lineage() if turn else []
    worked = [each for each in turns if calls_made(each) and not only_fails(each)]
    outcomes = Counter((effect_of(t), tuple(m.content for m in t.observation)) for t in worked)
    repeats = outcomes.total() - len(outcomes)
    return min(repeats + sum(map(only_fails, turns)), 8)  # capped, so that no weight rounds to 0
