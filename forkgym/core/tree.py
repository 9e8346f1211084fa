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
CUT_OFF = ("turn_tokens", "episode_tokens", "context", "filtered")
"""The reasons for which a reply may have been stopped before its end."""
CRASHES = {
    "crash": "The environment crashed.",
    "score_timeout": "The environment's score timed out.",
    "timeout": "A call of the environment timed out.",
    "server_stopped": "A call stopped the environment's server.",
}
"""The reasons for which a reply may have kept its episode from being graded, with their words."""
UNFINISHED = "unfinished"
"""The key in `Turn.marks` of a summary or captured reply that was cut off but ended no episode."""
ADVISED = "advised"
"""The `Turn.dropped` of an advised episode that was replaced by a copy without the advice.

Where the advised episode keeps its place, the copy has it instead.
"""
ORIGINAL = "original"
"""The key in `Turn.marks` of the first turn of such a copy: the rank of the turn that it copies."""
NO_HELP = "no_help"
"""The key in `Tree.meta` of a sentence that says why no guide or hint could help with the task."""
GUIDED = "guided"
"""The key in `Turn.marks` of a reply that the policy did not sample. Its value names the source."""
ADDED = "added"
"""The key in `Turn.marks` of a turn that was made in the viewer. Its value names who replied."""
CONTEXT_ONLY = "context_only"
"""The key in `Turn.marks` of a demonstration's reply that the model is shown but does not learn."""
APPROVED = "approved"
"""The key in `Tree.meta` of an episode that a user saved to be imitated, whatever its outcome."""
INEXACT_FORK = "inexact_fork"
"""The detail by which a fork says that it lacks some of its original's state, such as processes.

Its outcome says little about the turns before the fork, so it is left out of training.
"""
UNREPEATABLE = "it went otherwise when played again"
"""The `Turn.dropped` of a searched tree whose best episode could not be repeated from a reset.

That episode was luck, or came from state that the forks share.
"""
REPLAYED = "replayed"
"""The key in `Tree.meta` of a stored tree that is trained on again."""
STORED = "stored"
"""The key in `Turn.marks` of a turn that was sampled in an earlier step, and is played again."""
OFFLINE_ADVANTAGE = "offline_advantage"
"""The key in `Tree.meta` of a demonstration's reward less its task's mean, in its own run."""
_TYPECODES = {"context_ids": "I", "action_ids": "I", "logprobs": "d", "versions": "I"}


@dataclass(eq=False, kw_only=True)
class Turn:
    """One model call and the environment step that it caused.

    Turns compare by identity, not by their tokens. A turn without a `message` records an episode
    that ended before the model answered.

    Example:
        for turn in episode.turns:
            print(turn.message.content, turn.action_length, turn.reward)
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
    """Whether this fork was chosen without regard to how the episode that it leaves went on."""
    dropped: str | None = None
    """Why the growth rule left it, and every episode through it, out of training."""
    marks: dict[str, Any] = field(default_factory=dict, repr=False)
    """JSON data that a growth rule leaves for a credit rule."""

    prompt: tuple[Message, ...] = ()
    """Messages added just before the call: the task on a first turn, advice on a later one."""
    history: tuple[Message, ...] | None = field(default=None, repr=False)
    """What the model saw before `prompt`, if that was rewritten. None means the episode so far."""
    follows: "Turn | None" = field(default=None, repr=False)
    """The earlier call whose messages and reply come before `history`, if there is one."""
    tools: list[ToolSchema] | None = field(default=None, repr=False)
    """The tools on offer from this turn on; None where they did not change."""
    state_key: str = ""
    """A key for the state in which the turn was taken."""

    extends: "Turn | None" = field(default=None, repr=False)
    """The turn whose tokens come before `context_ids`; None where the context starts afresh."""
    context_ids: list[int] = field(default_factory=list, repr=False)
    """The prompt's token ids, less those that come from `extends`. See `full_context`."""
    action_ids: list[int] = field(default_factory=list, repr=False)
    """The reply's token ids."""
    logprobs: list[float | None] = field(default_factory=list, repr=False)
    """The sampler's log-probability of each action id. None where the server gave none."""
    versions: list[int] = field(default_factory=list, repr=False)
    """For each action id, how many updates the weights that sampled it had seen."""
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list, repr=False)
    spans: list[tuple[str, int, int]] = field(default_factory=list, repr=False)
    """Labelled ranges of action ids. Tokens labelled `forced` carry no loss."""
    reuses: "Turn | None" = field(default=None, repr=False)
    """For a fork inside an action: the sibling whose first `reused` action ids it starts with."""
    reused: int = 0
    sampled_tokens: int = 0
    """How many tokens were newly sampled. A chat endpoint reports this without giving ids."""
    prompt_tokens: int = 0
    cost: float = 0.0
    """The turn's cost at the configured prices, including calls of judges and simulated users."""
    message: Message | None = None

    observation: tuple[Message, ...] = ()
    reward: float = 0.0
    rewards: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the environment reported apart from the reward, such as an F1 or a diff."""
    terminated: bool = False
    truncated: bool = False
    reason: str | None = None
    """Why the episode was cut short, or why it ended without a grade."""
    success: bool | None = None
    error: str | None = None
    """What went wrong in the infrastructure. Such an episode has no score."""
    next_state_key: str = ""
    advantages: list[tuple[int, float | None]] = field(default_factory=list, repr=False)
    """The advantages that training gave the action ids, as (length, value) runs.

    A value of None marks tokens that carried no loss.
    """

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated or self.error is not None

    @property
    def is_fork(self) -> bool:
        """Whether the turn branches off another episode, rather than continuing or starting one."""
        if GUIDED in self.marks:  # so that no score counts an episode that was helped
            return True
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
        """The messages that the model saw between the reply of `continues` and `prompt`."""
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
        """The number of action ids. Unlike `len(action_ids)`, it turns no array into a list."""
        return len(stored(self, "action_ids"))

    if not TYPE_CHECKING:  # hidden from mypy, which would then accept any misspelt attribute

        def __getattr__(self, name: str) -> list[Any]:
            """Turn a field that `compact` stored as an array back into a list when it is read."""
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
    """Read a turn's field as it is stored, be that an array or a list. Do not change the result."""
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
    """The tool calls of a turn that were run. A reply that was cut off has none.

    A turn captured from an outside agent needs no observation, since the agent may keep the results
    to itself.
    """
    made = turn.observation or (turn.kind == "captured" and UNFINISHED not in turn.marks)
    return turn.message.tool_calls if turn.message and made else ()


def only_fails(turn: Turn) -> bool:
    """Whether a turn made tool calls, and each of them came back as an error."""
    results = [message for message in turn.observation if message.role == "tool"]
    return bool(results) and all(message.is_error for message in results)


def acts(turns: Iterable[Turn]) -> list[Turn]:
    """The given turns without the summaries, which count towards no limit on turns."""
    return [turn for turn in turns if turn.kind != "summary"]


@dataclass(frozen=True)
class Episode:
    """The turns from a tree's root to one of its leaves.

    Example:
        best = max(tree.scored(), key=lambda episode: episode.reward)
        messages = best.last.conversation()
    """

    turns: list[Turn]
    """The turns in which the model answered."""
    last: Turn
    """The leaf, which records how the episode ended. It may have no message."""

    @classmethod
    def ending_at(cls, last: Turn) -> "Episode":
        """The episode that leads from the root to `last`."""
        return cls([turn for turn in last.lineage() if turn.message is not None], last)

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.turns)

    @property
    def success(self) -> bool:
        return bool(self.last.success)

    @property
    def crash(self) -> str | None:
        """What went wrong, if the user's code raised or overran on a reply and so gave no grade.

        Unlike an error, such an episode is scored, as a failure.
        """
        if self.last.reason == "crash":
            return str(self.last.details.get("crash", CRASHES["crash"]))
        return CRASHES.get(self.last.reason or "")

    @property
    def forked(self) -> bool:
        """Whether the episode branched off another. Only unforked episodes are a fair sample."""
        return any(turn.is_fork for turn in self.last.lineage())

    @property
    def guided(self) -> bool:
        """Whether some reply was given to the episode, and not sampled from the policy."""
        return any(GUIDED in turn.marks for turn in self.turns)

    @property
    def inherited(self) -> int:
        """How many of the episode's action tokens come before its last fork."""
        turns = self.last.lineage()
        at = max((t for t, turn in enumerate(turns) if turn.is_fork), default=0)
        return sum(turn.action_length for turn in turns[:at]) + turns[at].reused

    @property
    def solved(self) -> bool:
        """Whether the episode succeeded.

        If the environment does not say, this means that it terminated with a reward of 1 or more.
        """
        if self.last.success is None:
            return self.last.terminated and self.reward >= 1
        return self.last.success

    def is_good(self, min_reward: float | None = None) -> bool:
        """Whether the episode is fit to imitate: it terminated, and did well enough.

        Args:
            min_reward: The least reward that is enough. By default the episode must be `solved`.
        """
        enough = self.solved if min_reward is None else self.reward >= min_reward
        return enough and self.last.terminated

    def returns(self, gamma: float) -> list[float]:
        """The return-to-go of each of `turns`, discounted by `gamma` a turn."""
        returns = [0.0]
        for turn in reversed(self.turns):
            returns.append(turn.reward + gamma * returns[-1])
        return returns[:0:-1]


def learnable_turns(episode: Episode) -> list[Turn]:
    """An episode's turns, without a last reply that was cut off and so has no ending to learn."""
    turns = episode.turns
    if turns and turns[-1].reason in CUT_OFF and not turns[-1].observation:
        return turns[:-1]
    return turns


def values_below(episodes: Iterable[Episode]) -> dict[Turn, float]:
    """For each turn, the mean reward of those episodes that pass through it."""
    rewards: dict[Turn, list[float]] = {}
    for episode in episodes:
        for turn in episode.last.lineage():
            rewards.setdefault(turn, []).append(episode.reward)
    return {turn: statistics.mean(each) for turn, each in rewards.items()}


@dataclass(eq=False)
class Tree:
    """Every turn sampled for one task. A flat group of episodes forks only at the root.

    Example:
        rewards = [episode.reward for episode in tree.scored()]
    """

    task: Task
    roots: list[Turn] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)

    def add(self, turn: Turn) -> Turn:
        """Hang a turn below its parent, by rank, so that order never depends on timing."""
        siblings = self.roots if turn.parent is None else turn.parent.children
        bisect.insort(siblings, turn, key=lambda sibling: sibling.rank)
        return turn

    def turns(self) -> Iterator[Turn]:
        """Yield every turn depth first, with parents before their children."""
        stack = self.roots[::-1]
        while stack:
            turn = stack.pop()
            yield turn
            stack += turn.children[::-1]

    def episodes(self) -> list[Episode]:
        """One episode for each leaf, including the unfinished, failed and dropped ones."""
        return [Episode.ending_at(turn) for turn in self.turns() if not turn.children]

    def scored(self) -> list[Episode]:
        """The episodes that may enter a baseline: those that ended without an error.

        Of an advised episode and its copy, one is left out, so that each counts once. So is an
        episode through an inexact fork.
        """
        ended = (e for e in self.episodes() if e.last.done and e.last.dropped != ADVISED)
        exact = (e for e in ended if not any(INEXACT_FORK in turn.details for turn in e.turns))
        return [episode for episode in exact if episode.last.error is None]

    def unforked(self) -> list[Episode]:
        """The scored episodes that the policy played from the start, unhelped: a fair sample."""
        return [episode for episode in self.scored() if not episode.forked]

    def kept(self) -> list[Episode]:
        """The scored episodes that the growth rule has not dropped from training."""
        return [e for e in self.scored() if not any(turn.dropped for turn in e.last.lineage())]

    def own(self) -> list[Episode]:
        """The scored episodes that are the policy's own work, and so fit to export or imitate.

        These have no guide's turn, and are no fork whose outcome could not be repeated.
        """
        episodes = (e for e in self.scored() if not e.guided)
        if any(root.dropped == UNREPEATABLE for root in self.roots):
            return [episode for episode in episodes if not episode.forked]
        return list(episodes)

    def to_networkx(self, *, merge: bool = False) -> "nx.MultiDiGraph[Any]":
        """Convert the tree to a graph whose edges carry their `turn` and `reward`.

        Args:
            merge: Whether the nodes are state keys, so that paths may join and loop. Each episode's
                end stays a node of its own.

        Returns:
            The graph. Without `merge`, its nodes are `"root"` and the turns' numbers, in the order
            of `turns()`.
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
