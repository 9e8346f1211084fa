"""The rollout tree: every turn sampled for one task."""

import bisect
import statistics
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.task import Task

if TYPE_CHECKING:
    import networkx as nx

Kind = Literal["action", "summary", "reflection", "captured"]
CUT_OFF = ("turn_tokens", "episode_tokens", "context")
"""The reasons for which a reply may have been stopped before its end."""
UNFINISHED = "unfinished"
"""Marks a summary or a captured reply that was cut off, although its episode went on."""
ADVISED = "advised"
"""Why an episode is dropped whose copy without the advice takes its place."""
_TYPECODES = {"context_ids": "I", "action_ids": "I", "logprobs": "d", "versions": "I"}


@dataclass(eq=False, kw_only=True)
class Turn:
    """One model call and the step it caused. Turns compare by identity, not by their tokens.

    A turn without a `message` records an episode that ended before the model answered.
    """

    kind: Kind = "action"
    parent: "Turn | None" = field(default=None, repr=False)
    """The turn before this one in the episode."""
    children: list["Turn"] = field(default_factory=list, repr=False)
    rank: int = 0
    """Its place among its siblings. Below the root, 0 continues the episode and the rest fork."""
    origin: str = "continue"
    """Why it was sampled: `start`, `continue`, or a growth rule's word for a fork."""
    blind: bool = False
    """For a fork: it was decided without regard to how the episode that it leaves went on."""
    dropped: str | None = None
    """Why the growth rule left it, and every episode through it, out of training."""
    marks: dict[str, Any] = field(default_factory=dict, repr=False)
    """JSON data that a growth rule leaves for a credit rule."""

    prompt: tuple[Message, ...] = ()
    """Messages added just before the call: the task on a first turn, advice on a later one."""
    history: tuple[Message, ...] | None = field(default=None, repr=False)
    """Where it was rewritten: what the model saw before `prompt`, and not the episode so far."""
    follows: "Turn | None" = field(default=None, repr=False)
    """With a `history`: the earlier call whose messages and reply come before that."""
    tools: list[ToolSchema] | None = field(default=None, repr=False)
    """The tools on offer from this turn on; None where they did not change."""
    state_key: str = ""
    """The state in which the turn was taken."""

    extends: "Turn | None" = field(default=None, repr=False)
    """The turn whose tokens come before `context_ids`; None where the context starts afresh."""
    context_ids: list[int] = field(default_factory=list, repr=False)
    action_ids: list[int] = field(default_factory=list, repr=False)
    logprobs: list[float | None] = field(default_factory=list, repr=False)
    """The sampler's, one per action id. None where the server gave none."""
    versions: list[int] = field(default_factory=list, repr=False)
    """How many updates the weights had seen, one per action id."""
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list, repr=False)
    spans: list[tuple[str, int, int]] = field(default_factory=list, repr=False)
    """Labelled ranges of action ids. Tokens labelled `forced` carry no loss."""
    reuses: "Turn | None" = field(default=None, repr=False)
    """For a fork inside an action: the sibling whose first `reused` action ids it starts with."""
    reused: int = 0
    sampled_tokens: int = 0
    """Newly sampled, which a chat endpoint reports without giving ids."""
    prompt_tokens: int = 0
    cost: float = 0.0
    """By the user's prices, with the calls of judges and simulated users."""
    message: Message | None = None

    observation: tuple[Message, ...] = ()
    reward: float = 0.0
    rewards: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the environment reported without paying for it, such as an F1 or a diff."""
    terminated: bool = False
    truncated: bool = False
    reason: str | None = None
    """Why the episode was cut short."""
    success: bool | None = None
    error: str | None = None
    """What went wrong in the infrastructure. Such an episode has no score."""
    next_state_key: str = ""
    advantages: list[tuple[int, float | None]] = field(default_factory=list, repr=False)
    """What training gave the action ids, as runs of a length and a value; None is no loss."""

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated or self.error is not None

    @property
    def is_fork(self) -> bool:
        """Whether it leaves another episode, and neither continues nor starts one."""
        if self.parent is None and self.origin not in ("start", "continue"):
            return True
        return bool(self.reuses or (self.parent and self.rank))

    def lineage(self) -> list["Turn"]:
        """The episode's turns from its first down to this one."""
        turns = [self]
        while (parent := turns[-1].parent) is not None:
            turns.append(parent)
        return turns[::-1]

    def conversation(self) -> list[Message]:
        """Every message of the episode up to and including this turn's observation."""
        return [
            message
            for turn in self.lineage()
            for message in (*turn.prompt, turn.message, *turn.observation)
            if message is not None
        ]

    def seen(self) -> list[Message]:
        """The messages that the model was given for this turn."""
        pieces: list[Iterable[Message | None]] = []
        turn: Turn | None = self
        while turn is not None:
            pieces += [turn.prompt, turn.lead]
            turn = turn.continues
            pieces.append([turn.message if turn else None])
        return [message for piece in reversed(pieces) for message in piece if message]

    @property
    def continues(self) -> "Turn | None":
        """The turn whose messages and reply open this one's."""
        return self.parent if self.history is None else self.follows

    @property
    def lead(self) -> tuple[Message, ...]:
        """What the model saw between that reply and `prompt`."""
        if self.history is None:
            return self.parent.observation if self.parent else ()
        return self.history

    def full_context(self) -> list[int]:
        """Exactly the ids that the sampler saw before this turn's action."""
        pieces = [stored(self, "context_ids")]
        turn = self.extends
        while turn is not None:
            pieces += [stored(turn, "action_ids"), stored(turn, "context_ids")]
            turn = turn.extends
        context: list[int] = []
        for piece in reversed(pieces):
            context += piece
        return context

    @property
    def action_length(self) -> int:
        """How many action ids it has."""
        return len(stored(self, "action_ids"))

    if not TYPE_CHECKING:  # or mypy would accept any misspelt attribute

        def __getattr__(self, name: str) -> list[Any]:
            """Called only for a missing attribute, which the lists are after `compact`."""
            if name not in vars(self).get("_arrays", ()):
                raise AttributeError(f"'Turn' object has no attribute {name!r}")
            return vars(self).setdefault(name, self._arrays[name].tolist())


def compact(turn: Turn, names: Iterable[str] = tuple(_TYPECODES)) -> None:
    """Keep a turn's lists of numbers as arrays, which take a seventh of the memory.

    A field that is read as an attribute becomes a list again, so no reader can tell. Code that goes
    over every token of a step uses `stored` and `action_length`, which leave the arrays alone.
    """
    fields = vars(turn)
    arrays = dict(fields.get("_arrays", ()))
    for name in names:
        if not fields.get(name):
            continue  # an empty list stays one, and so equals the field's default
        numbers = array(_TYPECODES[name])
        try:
            numbers.fromlist(fields[name])
        except TypeError:  # some log-probabilities are None
            continue
        arrays[name] = numbers
        del fields[name]
    fields["_arrays"] = arrays


def stored(turn: Turn, name: str) -> Sequence[Any]:
    """One of a turn's fields as it is kept, be that an array or a list. It must not be changed."""
    fields = turn.__dict__
    values: Sequence[Any] = fields[name] if name in fields else fields["_arrays"][name]
    return values


def stored_fields(turn: Turn) -> dict[str, Any]:
    """All of a turn's fields by name, each as `stored` gives it."""
    fields = vars(turn)
    return {**fields.get("_arrays", {}), **fields}


def offered(turn: Turn | None) -> list[ToolSchema]:
    """The tools on offer at a turn, which stores them only where they changed."""
    while turn is not None and turn.tools is None:
        turn = turn.parent
    return (turn and turn.tools) or []


def calls_made(turn: Turn) -> tuple[ToolCall, ...]:
    """Empty where the reply was cut off. An outside agent may keep the results to itself."""
    made = turn.observation or (turn.kind == "captured" and UNFINISHED not in turn.marks)
    return turn.message.tool_calls if turn.message and made else ()


def acts(turns: Iterable[Turn]) -> list[Turn]:
    """Without the summaries, which no limit on turns counts."""
    return [turn for turn in turns if turn.kind != "summary"]


@dataclass(frozen=True)
class Episode:
    """A path from the root to a leaf."""

    turns: list[Turn]
    """The turns in which the model answered."""
    last: Turn

    @classmethod
    def ending_at(cls, last: Turn) -> "Episode":
        return cls([turn for turn in last.lineage() if turn.message is not None], last)

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.turns)

    @property
    def success(self) -> bool:
        return bool(self.last.success)

    @property
    def forked(self) -> bool:
        """Whether it left another episode midway. Only the others are a fair sample."""
        return any(turn.is_fork for turn in self.last.lineage())

    @property
    def inherited(self) -> int:
        """How many action tokens it took over from the episode that it left last."""
        turns = self.last.lineage()
        at = max((t for t, turn in enumerate(turns) if turn.is_fork), default=0)
        return sum(turn.action_length for turn in turns[:at]) + turns[at].reused

    @property
    def solved(self) -> bool:
        """Its success or, where the environment does not say, an ending that earned 1 or more."""
        if self.last.success is None:
            return self.last.terminated and self.reward >= 1
        return self.last.success

    def is_good(self, min_reward: float | None = None) -> bool:
        """Fit to imitate: it ended by itself, solved or else with so much reward."""
        enough = self.solved if min_reward is None else self.reward >= min_reward
        return enough and self.last.terminated

    def returns(self, gamma: float) -> list[float]:
        """Each turn's discounted return-to-go."""
        returns = [0.0]
        for turn in reversed(self.turns):
            returns.append(turn.reward + gamma * returns[-1])
        return returns[:0:-1]


def values_below(episodes: Iterable[Episode]) -> dict[Turn, float]:
    """For each turn, the mean reward of those episodes that pass through it."""
    rewards: dict[Turn, list[float]] = {}
    for episode in episodes:
        for turn in episode.last.lineage():
            rewards.setdefault(turn, []).append(episode.reward)
    return {turn: statistics.mean(each) for turn, each in rewards.items()}


@dataclass(eq=False)
class Tree:
    """The turns of one task. A flat group of episodes is a tree that forks only at the root."""

    task: Task
    roots: list[Turn] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)

    def add(self, turn: Turn) -> Turn:
        """Hang a turn below its parent, by rank, so that order never depends on timing."""
        siblings = self.roots if turn.parent is None else turn.parent.children
        bisect.insort(siblings, turn, key=lambda sibling: sibling.rank)
        return turn

    def turns(self) -> Iterator[Turn]:
        """Depth first, parents before children."""
        stack = self.roots[::-1]
        while stack:
            turn = stack.pop()
            yield turn
            stack += turn.children[::-1]

    def episodes(self) -> list[Episode]:
        return [Episode.ending_at(turn) for turn in self.turns() if not turn.children]

    def scored(self) -> list[Episode]:
        """The episodes that may enter a baseline: finished, not by an error, and each once."""
        ended = (e for e in self.episodes() if e.last.done and e.last.dropped != ADVISED)
        return [episode for episode in ended if episode.last.error is None]

    def kept(self) -> list[Episode]:
        """The scored episodes that the growth rule has not dropped from training."""
        return [e for e in self.scored() if not any(turn.dropped for turn in e.last.lineage())]

    def to_networkx(self, *, merge: bool = False) -> "nx.MultiDiGraph[Any]":
        """The tree as a graph whose edges carry their `turn` and `reward`.

        Nodes are `"root"` and turn numbers, in the order of `turns()`. With `merge` they are state
        keys, so paths may join and loop; each episode's end stays a node of its own.
        """
        import networkx as nx

        graph: nx.MultiDiGraph[Any] = nx.MultiDiGraph(task=self.task.id)
        nodes: dict[Turn | None, int | str] = {None: "root"}
        if not merge:
            graph.add_node("root")
        for number, turn in enumerate(self.turns()):
            source = nodes[turn.parent]
            nodes[turn] = number
            if merge:
                source = turn.state_key or source
                if not turn.done:
                    nodes[turn] = turn.next_state_key or number
            if nodes[turn] == number:
                graph.add_node(number, turn=turn)
            graph.add_edge(source, nodes[turn], turn=turn, reward=turn.reward)
        return graph
