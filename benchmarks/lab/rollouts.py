"""The moves of `forkgym.core.Rollouts` over a game and a table: a turn is one token."""

import dataclasses
import itertools
import math
import random
from collections import Counter
from contextlib import nullcontext

import numpy as np

from forkgym import Message, Task
from forkgym.core import Episode, Tree, Turn
from forkgym.core.syntax.layout import THINK_TAGS
from forkgym.core.tree import ADVISED
from lab.games import ACTIONS

KEYS = ("none", "history", "seen", "privileged")
TASK = Task(id="lab", skill="none")
_TOOLS = [{"function": {"name": "read_skill"}}]  # never called, so that SkillGate can run
_REPLY = Message("assistant")


class Vocabulary:
    size = len(ACTIONS)
    special = ()
    layout = THINK_TAGS
    _rows = np.random.default_rng(0).normal(size=(len(ACTIONS), 4))

    def decode(self, ids):
        return "go" * len(ids)

    def embed(self, ids):
        return self._rows[list(ids)]


@dataclasses.dataclass
class Node:
    tree: Tree
    turn: Turn | None
    seed: int
    state: tuple


class Rollouts:
    vocabulary = Vocabulary()
    has_guide = False

    def __init__(self, table, keys, seed):
        self.table, self.game, self.keys = table, table.game, keys
        self.rng = random.Random(seed)
        self.chances = table.chances.tolist()
        self.candidates = [
            sorted(enumerate(map(math.log, row)), key=lambda pair: -pair[1]) for row in self.chances
        ]
        self.sampled = 0
        """Turns, discarded ones and reflections too."""
        self.ranks = Counter()
        self.numbers = itertools.count()

    def more_tasks(self, count):
        return [TASK] * count

    def plant(self, task):
        return Node(Tree(task), None, self.rng.getrandbits(31), self.rng.choice(self.game.starts()))

    def branch(self, node, origin=None, *, blind=False, tries=1):
        origin = origin or ("fork" if node.turn else "start")
        return nullcontext(Branch(self, node, self._rank(node.tree, node.turn), origin, blind))

    async def reflect(self, root, prompt, *, max_tokens):
        """A table can neither reflect nor take advice, so it names a turn at random."""
        self.sampled += 1
        turn = self.rng.randint(1, prompt.content.count("Reward:"))
        report = Message("assistant", f"Verdict: retry\nAction: {turn}\nAdvice: none")
        rank = self._rank(root.tree, None)
        return root.tree.add(Turn(kind="reflection", origin="start", rank=rank, message=report))

    def add_unadvised(self, tree, episode, sibling):
        last = sibling.parent
        place = {"rank": self._rank(tree, last), "origin": "unadvised"}
        for turn in episode.turns[len(sibling.lineage()) - 1 :]:
            fresh = {"parent": last, "children": [], "marks": {}, "dropped": None}
            last, place = tree.add(dataclasses.replace(turn, **fresh, **place)), {}
        episode.last.dropped = ADVISED
        return Episode.ending_at(last)

    def key(self, state, history):
        """`history` is the key before, and the action taken."""
        if self.keys == "none":
            return f"#{next(self.numbers)}" if history else "start"
        if self.keys == "history":
            return f"{history}{self.game.seen(state)}"
        return str(getattr(self.game, self.keys)(state))

    def _rank(self, tree, turn):
        self.ranks[turn or tree] += 1
        return self.ranks[turn or tree] - (turn is None)


class Branch:
    def __init__(self, rollouts, node, rank, origin, blind):
        self.rollouts, self.tree, self.last, self.state = rollouts, node.tree, node.turn, node.state
        self.place = {"rank": rank, "origin": origin, "blind": blind}

    @property
    def done(self):
        return self.state is None

    async def sample(self, *, prefix=None, advice=(), forced=""):
        rollouts = self.rollouts
        rollouts.sampled += 1
        row = rollouts.table.row(self.state)
        (action,) = rollouts.rng.choices(ACTIONS, rollouts.chances[row])
        key = self.last.next_state_key if self.last else rollouts.key(self.state, "")
        return Turn(
            parent=self.last,
            prompt=() if self.last else (Message("user", key),),
            tools=None if self.last else _TOOLS,
            state_key=key,
            context_ids=[row],
            action_ids=[action],
            logprobs=[math.log(rollouts.chances[row][action])],
            top_logprobs=[rollouts.candidates[row]],
            message=_REPLY,
        )

    async def commit(self, turn):
        rollouts, (action,) = self.rollouts, turn.action_ids
        ways = rollouts.game.step(self.state, action)
        ((_, self.state, reward),) = rollouts.rng.choices(ways, [way[0] for way in ways])
        turn.reward, turn.terminated = float(reward), self.done
        if self.done:
            turn.success = reward >= 1
        else:
            turn.next_state_key = rollouts.key(self.state, f"{turn.state_key}:{action}:")
            turn.observation = (Message("user", turn.next_state_key),)
        vars(turn).update(self.place)
        self.last, self.place = self.tree.add(turn), {}

    async def suggest(self, source):
        return []

    async def save(self):
        return Node(self.tree, self.last, 0, self.state)

    async def finish(self, *, save=False):
        nodes = []
        while not self.done:
            await self.commit(await self.sample())
            if save and not self.done:
                nodes.append(await self.save())
        return nodes
