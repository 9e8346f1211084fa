"""The interfaces between forkgym's parts.

A part is written against these protocols, and `harness` passes in the real objects. The optional
attributes by which a part asks for more are in `contracts.py`.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from forkgym.core.batch import Path, TokenBatch
from forkgym.core.messages import Message
from forkgym.core.peers import PeerEpisode
from forkgym.core.sampling import Request
from forkgym.core.syntax.layout import Layout
from forkgym.core.task import Task
from forkgym.core.tree import Episode, Tree, Turn

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


Source = Literal["guide", "schemas"]
"""Where `Branch.suggest` gets its replies from."""


class Policy(Protocol):
    """Anything that turns a conversation into the next reply.

    Example:
        class Greeter:
            async def act(self, request: Request) -> Turn:
                return Turn(message=Message("assistant", "Hello."))
    """

    async def act(self, request: Request) -> Turn:
        """Produce the next turn of an episode.

        Args:
            request: The conversation so far, the tools and the sampling settings.

        Returns:
            A turn with its message, and with its tokens if the policy has them. A reply that a
            token limit cut off is marked `truncated`.

        Raises:
            ContextError: If the prompt does not fit.
            PolicyError: If the model call failed.
        """


class Node(Protocol):
    """A saved point of an episode, from which any number of branches can go on."""

    @property
    def tree(self) -> Tree: ...

    @property
    def turn(self) -> Turn | None:
        """The turn that led here; None at the root."""

    @property
    def seed(self) -> int:
        """A seed for a growth rule's own random choices."""


class Branch(Protocol):
    """An episode in progress, with its own live environment.

    Example:
        async with rollouts.branch(root) as branch:
            while not branch.done:
                await branch.commit(await branch.sample())
    """

    @property
    def done(self) -> bool: ...

    @property
    def last(self) -> Turn | None:
        """The branch's latest turn. At first, this is the turn of the node that it starts from."""

    async def sample(
        self,
        *,
        prefix: tuple[Turn, int] | None = None,
        advice: Sequence[Message] = (),
        forced: str = "",
        cue: str | None = None,
    ) -> Turn:
        """Ask the policy for a turn, which neither the environment nor the tree sees yet.

        Args:
            prefix: A turn sampled at the same point, and how many of its action ids to start with.
                This forks inside a reply.
            advice: Messages to show the model just before this turn. Not allowed with `prefix`.
            forced: Text that the reply starts with, after any prefix.
            cue: On a first turn, the text that follows the task, in place of the run's cue.

        Returns:
            The turn, to `commit` or to discard.

        Raises:
            UsageError: If the episode has ended, or `prefix` is from another point or comes with
                `advice`.
        """

    async def commit(self, turn: Turn) -> None:
        """Step the environment with a sampled turn, and add the turn to the tree.

        Raises:
            UsageError: If the episode has ended, or the turn was sampled at another point.
        """

    async def suggest(self, source: Source) -> list[Message]:
        """Ask for replies that could come next, none of which is played yet.

        Args:
            source: `guide` is the run's guide, which gives at most one. `schemas` makes up calls
                of each tool, with values that the policy chooses or that stand in the task.
        """

    async def take(self, reply: Message, source: str) -> Turn | None:
        """Commit a given reply, written in the policy's own tokens.

        Its tokens are labelled `forced`, and so carry no loss. No score counts its episode.

        Args:
            reply: What to say.
            source: A word for where it comes from, which is stored as `marks["guided"]`.

        Returns:
            The turn, or None if the reply does not fit the budgets or the policy's call syntax.
        """

    async def replay(self, turns: Sequence[Turn]) -> int:
        """Commit the first turns of a stored episode, as long as the environment answers as it did.

        They keep their tokens and log-probabilities, and carry a loss. So the rule must list
        `stale_tokens` in its `needs`. No score counts an episode that has any of them.

        Args:
            turns: The turns of an episode from `Rollouts.stored`, from its first on.

        Returns:
            How many were committed. That is 0 if the task begins otherwise than it did.

        Raises:
            UsageError: If the branch is not at the start of its episode.
        """

    async def save(self) -> Node:
        """Keep this point for later branches. No other method forks the environment.

        Returns:
            A node to give to `Rollouts.branch`.

        Raises:
            UsageError: If the episode has ended.
            ForkError: If the environment cannot be forked.
        """

    async def finish(self, *, save: bool = False) -> list[Node]:
        """Sample and commit turns until the episode ends.

        Args:
            save: Whether to keep the point after each turn but the last.

        Returns:
            The saved nodes in order, or an empty list without `save`.
        """


class Vocabulary(Protocol):
    """What the policy's token ids mean."""

    @property
    def size(self) -> int: ...

    @property
    def special(self) -> Collection[int]: ...

    @property
    def layout(self) -> Layout:
        """The markers round the model's reasoning."""

    def decode(self, ids: Sequence[int]) -> str:
        """Turn token ids into text."""

    def embed(self, ids: Sequence[int]) -> "NDArray[Any]":
        """The model's input embeddings, a row for each id."""


class Rollouts(Protocol):
    """What a growth rule uses to start trees and to play episodes in them.

    Example:
        root = rollouts.plant(task)
        async with rollouts.branch(root) as branch:
            nodes = await branch.finish(save=True)
        for node in nodes:  # fork once at each saved point
            async with rollouts.branch(node) as branch:
                await branch.finish()
    """

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def has_guide(self) -> bool: ...

    @property
    def forks_cheaply(self) -> bool:
        """Whether the environment forks by a copy, and not by a replay or not at all."""

    async def repeats(self, root: Node, episode: Episode) -> bool:
        """Whether an episode's replies lead to the same observations and rewards from a new reset.

        No model is called, and nothing is added to the tree.
        """

    async def plan(self, root: Node) -> list[Message]:
        """Look for a chain of look-ups that solves a task, by making calls in forks.

        No model is called, and nothing is added to the tree. One plan may be right by chance.

        Args:
            root: A root from `plant`.

        Returns:
            The replies of a success, to give to `Branch.take`, or an empty list.
        """

    def stored(self, task: Task) -> list[Tree]:
        """Copies of a task's earlier trees, for a rule that lists `store` in its `needs`."""

    def peer_group(self, task: Task) -> list[PeerEpisode]:
        """A task's group of episodes in the stored run that is the guide, failures included.

        It is the latest group with both outcomes, or else with a success. The list is empty if
        there is no such group, or the guide is no stored run.
        """

    def more_tasks(self, count: int) -> list[Task]:
        """Draw `count` further training tasks, beyond the step's batch."""

    async def demonstrations(
        self, count: int, *, failed: bool = False, cue: str | None = None
    ) -> list[Tree]:
        """Draw the run's next demonstrations, as trees in the policy's tokens.

        Args:
            count: How many to draw. Any that cannot be used are left out of the result.
            failed: Whether to draw failed episodes instead of good ones.
            cue: The text that follows each task, in place of the run's cue.

        Raises:
            UsageError: If no part lists `demonstrations` (for `failed`, `failures`) in its `needs`.
        """

    def plant(self, task: Task) -> Node:
        """Start a new tree for a task, and return its root."""

    def branch(
        self, node: Node, origin: str | None = None, *, blind: bool = False, tries: int = 1
    ) -> AbstractAsyncContextManager[Branch]:
        """Open an episode that goes on from a node, once the limit on concurrency allows.

        Do not wait for another branch inside the `async with` block, which holds one of the slots.

        Args:
            node: A root from `plant`, or a saved point.
            origin: The growth rule's word for this kind of fork. With it, a branch from the root
                counts as a fork too.
            blind: A promise that the fork was chosen without regard to how the episode that it
                leaves went on. It is stored as `Turn.blind`.
            tries: The most samples that the rule will draw for one turn.

        Returns:
            A context manager that gives the `Branch`. Once the tree has spent its token budget, the
            branch is `done` at once and adds nothing.
        """

    async def conclude(self, node: Node, instruction: str, *, number: int = 0) -> float | None:
        """Find what an episode would earn if it had to stop at a node, by a fork of one reply.

        The fork is in no tree, so it is never trained, scored or exported. Its tokens count among
        the tree's `discarded_tokens`. Like `branch`, this waits for a free slot.

        Args:
            node: A root from `plant`, or a saved point.
            instruction: The user's message that tells the model to answer now.
            number: Which of the node's conclusions this is. Each number has its own seed.

        Returns:
            The episode's whole reward. It is None after an error, once the token budget is spent,
            and where the environment goes on after the answer.
        """

    async def reflect(self, root: Node, prompt: Message, *, max_tokens: int) -> Turn | None:
        """Make a model call outside any episode, and store it in the tree as a reflection.

        Args:
            root: The tree's root.
            prompt: The only message that the model sees.
            max_tokens: The reply's token budget.

        Returns:
            The call's turn, or None once the tree has spent its token budget.
        """

    def add_unadvised(
        self, tree: Tree, episode: Episode, sibling: Turn, *, replace: bool = True
    ) -> Episode:
        """Add a copy of an episode without the advice that it was given, at any number of turns.

        Args:
            tree: The tree that holds the episode.
            episode: The advised episode.
            sibling: A turn that was taken without advice where the episode first had some.
            replace: Whether the copy takes the episode's place. Otherwise the episode stays, and
                the copy is in neither `Tree.scored` nor `Tree.kept`.

        Returns:
            The copy.
        """


class Growth(Protocol):
    """A growth rule decides where turns are sampled, and returns the trees that it has played.

    `GrowthContract` lists its optional attributes.

    Example:
        async def four_episodes(tasks, rollouts):
            roots = [rollouts.plant(task) for task in tasks]
            for root in roots * 4:
                async with rollouts.branch(root) as branch:
                    await branch.finish()
            return [root.tree for root in roots]
    """

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts, /) -> list[Tree]: ...


class Credit(Protocol):
    """A credit rule turns trees into paths, and so gives each token an advantage.

    `CreditContract` lists its optional attributes.

    Example:
        def raw_reward(trees):
            return [
                Path.per_episode(episode, episode.reward, group=group)
                for group, tree in enumerate(trees)
                for episode in tree.kept()
            ]
    """

    def __call__(self, trees: Sequence[Tree], /) -> list[Path]: ...


class Loss(Protocol):
    """A loss turns a batch into a scalar to minimise.

    `LossContract` lists its optional attributes.

    Example:
        def reinforce(batch):
            return -(batch.weights * batch.advantages * batch.logprobs).mean()
    """

    def __call__(self, batch: TokenBatch, /) -> "Tensor": ...


class Shaper(Protocol):
    """A shaper changes a batch on its way to the loss. It may be called many times for one update.

    It has the optional attributes of a `Loss`. `ShaperContract` lists the methods that it may have
    beside or in place of `__call__`.

    Example:
        def clamp_advantages(batch):
            return dataclasses.replace(batch, advantages=batch.advantages.clamp(-1, 1))
    """

    def __call__(self, batch: TokenBatch, /) -> TokenBatch: ...


class Curriculum(Protocol):
    """A curriculum chooses the tasks of each training step, and is shown how they went.

    `CurriculumContract` lists its optional attributes.

    Example:
        class Uniform:
            def __call__(self, tasks, count, seed):
                return random.Random(seed).choices(tasks, k=count)

            def observe(self, trees):
                pass
    """

    def __call__(self, tasks: Sequence[Task], count: int, seed: int, /) -> list[Task]:
        """Choose `count` of the tasks. In a mix of environments, it is asked once for each."""

    def observe(self, trees: Sequence[Tree], /) -> None:
        """Take note of the trees that a step has played."""


class Note(Protocol):
    """A note is what the teacher is told about an episode, after the task. The student is not.

    With None, the teacher does not read the episode. A note with `needs = ("privileged",)` is also
    given a function from a task to the environment's `privileged` text.

    Example:
        def hint(tree, episode):
            return None if episode.solved else f"A hint: {tree.task['hint']}"
    """

    def __call__(self, tree: Tree, episode: Episode, /) -> str | None: ...


OWN_TEACHERS = ("self", "start")
"""The teachers that are the trained model itself: with its current weights, and with its first."""

Scores = Mapping[Turn, "Tensor"]
"""Log-probabilities of each turn's action ids."""


class Learner(Protocol):
    """The model that is being trained and its optimiser, as a schedule sees them.

    Example:
        old = learner.score([turn for path in paths for turn in path.turns], loss)
        for _ in range(2):  # two epochs on one batch
            metrics = learner.update(paths, loss, old)
    """

    def score(self, turns: Sequence[Turn], loss: Loss | None = None) -> Scores:
        """Compute log-probabilities under the current weights, without gradients.

        Args:
            turns: The turns whose action ids to score.
            loss: Give the loss if the result is to serve as `old`, so that the loss's
                `old_reductions` are computed too.

        Returns:
            A tensor for each turn, with one log-probability for each action id.
        """

    def update(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None, *, moved: bool = False
    ) -> dict[str, float]:
        """Take one optimiser step.

        Args:
            paths: The batch to train on.
            loss: The loss to minimise.
            old: The result of `score` before the batch's first update. Without it, the batch is
                on-policy.
            moved: Whether `old` is from later weights than the sampler's, so that the two may
                differ.

        Returns:
            The step's metrics.

        Raises:
            MismatchError: If the sampler's log-probabilities are too far from the learner's.
        """


class Schedule(Protocol):
    """A schedule turns a batch of paths into optimiser steps, and returns their metrics.

    Example:
        def one_step(paths, loss, learner):
            return learner.update(paths, loss)
    """

    def __call__(
        self, paths: Sequence[Path], loss: Loss, learner: Learner, /
    ) -> dict[str, float]: ...


@runtime_checkable
class Stateful(Protocol):
    """A part with these methods is checkpointed with the run. Its state is JSON data."""

    def state_dict(self) -> dict[str, Any]:
        """Return the part's state as JSON data, for a checkpoint."""

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """Take over what `state_dict` returned, when a run resumes."""
