"""The replay buffer of past turns that ArCHer learns from."""

import json
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from forkgym.core.critics import before
from forkgym.core.tree import Turn


class Transition(NamedTuple):
    """A stored turn and the states that it led to."""

    turn: Turn
    """A copy of the turn that holds only its tokens and its reward."""
    following: list[Turn]
    """Stand-ins for the states that it led to; none after an episode's end."""


class Replay:
    """A replay buffer of about `capacity` turns, from which the oldest tree leaves first.

    It holds whole trees, so that their turns still share tokens.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._trees: deque[tuple[str, list[Transition]]] = deque()
        self._size = 0

    def add(self, following: Mapping[Turn, list[Turn]]) -> None:
        """Store one tree, given as `successors` returns it: each turn with those that follow it."""
        turns = dict.fromkeys([*following, *(t for later in following.values() for t in later)])
        numbers: dict[Turn | None, int] = {turn: number for number, turn in enumerate(turns)}
        rows = [
            [
                numbers.get(turn.extends),
                turn.context_ids if turn.extends in numbers else turn.full_context(),
                turn.action_ids,
                turn.reward,
                [numbers[each] for each in following[turn]] if turn in following else None,
            ]
            for turn in turns
        ]
        if rows:
            self.load(json.dumps(rows, separators=(",", ":")))

    def load(self, text: str) -> None:
        """Store one tree from its JSON text, as `texts` returns it."""
        rows = json.loads(text)
        turns: list[Turn] = []
        for earlier, context, action, reward, _ in rows:
            extends = None if earlier is None else turns[earlier]
            turns.append(
                Turn(extends=extends, context_ids=context, action_ids=action, reward=reward)
            )
        transitions = [
            Transition(turn, [before(turns[number]) for number in following])
            for turn, (_, _, _, _, following) in zip(turns, rows, strict=True)
            if following is not None
        ]
        self._trees.append((text, transitions))
        self._size += len(transitions)
        while self._size > self._capacity and len(self._trees) > 1:
            _, evicted = self._trees.popleft()
            self._size -= len(evicted)

    def texts(self) -> list[str]:
        """Each stored tree as JSON text, oldest first, for a checkpoint."""
        return [text for text, _ in self._trees]

    def transitions(self) -> list[Transition]:
        return [each for _, transitions in self._trees for each in transitions]
