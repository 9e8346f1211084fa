"""How the parts meet. Each takes a protocol from here, and `harness` passes the real thing in.

The optional attributes by which a part asks for more are in `contracts.py`.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from forkgym.core.batch import Path, TokenBatch
from forkgym.core.messages import Message
from forkgym.core.sampling import Request
from forkgym.core.task import Task
from forkgym.core.tree import Episode, Tree, Turn

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


class Policy(Protocol):
    async def act(self, request: Request) -> Turn:
        """A turn with its message, and its tokens where the policy has them.

        A reply cut off by a token limit comes back `truncated`. Raises `ContextError` for a
        prompt that does not fit and `PolicyError` for a call that failed.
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
        """For a growth rule's own random choices."""


class Branch(Protocol):
    """An episode in progress, with its own live environment."""

    @property
    def done(self) -> bool: ...

    @property
    def last(self) -> Turn | None:
        """Its latest turn: at first, that of the node that it goes on from."""

    async def sample(
        self,
        *,
        prefix: tuple[Turn, int] | None = None,
        advice: Sequence[Message] = (),
        forced: str = "",
        cue: str | None = None,
    ) -> Turn:
        """Ask the policy for a turn. Neither the environment nor the tree has seen it yet.

        It starts with so many action ids of the `prefix` turn, and then the `forced` text. On a
        first turn, `cue` takes the place of the run's.
        """

    async def commit(self, turn: Turn) -> None:
        """Step the environment with a sampled turn and add it to the tree."""

    async def save(self) -> Node:
        """Keep this point for later branches. This is the only move that costs a fork."""

    async def finish(self, *, save: bool = False) -> list[Node]:
        """Sample and commit to the episode's end. With `save`, keep each point on the way."""


class Vocabulary(Protocol):
    """What the policy's token ids mean."""

    @property
    def size(self) -> int: ...

    @property
    def special(self) -> Collection[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def embed(self, ids: Sequence[int]) -> "NDArray[Any]":
        """The model's input embeddings, a row for each id."""


class Rollouts(Protocol):
    """The moves that a growth rule spends its budget on."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def more_tasks(self, count: int) -> list[Task]:
        """Further training tasks, beyond the batch."""

    async def demonstrations(
        self, count: int, *, failed: bool = False, cue: str | None = None
    ) -> list[Tree]:
        """The run's next demonstrations in the policy's tokens, less any that cannot be used."""

    def plant(self, task: Task) -> Node:
        """The root of a new tree."""

    def branch(
        self, node: Node, origin: str | None = None, *, blind: bool = False, tries: int = 1
    ) -> AbstractAsyncContextManager[Branch]:
        """Go on from a node once a slot is free. Do not wait for another branch inside it.

        Once the tree has spent its tokens, the branch is `done` at once and adds nothing. `tries`
        is the most samples that it will draw for one turn. With an `origin`, a branch from the
        root is a fork too. `blind` is a promise: see `Turn.blind`.
        """

    async def reflect(self, root: Node, prompt: Message, *, max_tokens: int) -> Turn | None:
        """A model call outside any episode; None once the tree has spent its tokens."""

    def add_unadvised(self, tree: Tree, episode: Episode, sibling: Turn) -> Episode:
        """Replace an episode that had advice where `sibling` had none by a copy without it."""


class Growth(Protocol):
    """Decides where turns are sampled. `GrowthContract` lists its optional attributes."""

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts, /) -> list[Tree]: ...


class Credit(Protocol):
    """Gives each token an advantage. `CreditContract` lists its optional attributes."""

    def __call__(self, trees: Sequence[Tree], /) -> list[Path]: ...


class Loss(Protocol):
    """A scalar to minimise. `LossContract` lists its optional attributes."""

    def __call__(self, batch: TokenBatch, /) -> "Tensor": ...


class Shaper(Protocol):
    """Changes a batch on its way to the loss, and may be called many times for one update.

    It has the optional attributes of a `Loss`. `ShaperContract` lists the methods that it may have
    beside or in place of `__call__`.
    """

    def __call__(self, batch: TokenBatch, /) -> TokenBatch: ...


class Curriculum(Protocol):
    def __call__(self, tasks: Sequence[Task], count: int, seed: int, /) -> list[Task]:
        """Choose a step's tasks. In a mix it is asked once for each member."""

    def observe(self, trees: Sequence[Tree], /) -> None: ...


Scores = Mapping[Turn, "Tensor"]
"""Log-probabilities of each turn's action ids."""


class Learner(Protocol):
    def score(self, turns: Sequence[Turn], loss: Loss | None = None) -> Scores:
        """Under the current weights, without gradients. To serve as `old`, give the loss."""

    def update(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None, *, moved: bool = False
    ) -> dict[str, float]:
        """One optimiser step; returns its metrics. Without `old`, the batch is on-policy.

        `moved` says that `old` is from later weights than the sampler's, so the two may differ.
        """


class Schedule(Protocol):
    """Turns a batch of paths into optimiser steps."""

    def __call__(
        self, paths: Sequence[Path], loss: Loss, learner: Learner, /
    ) -> dict[str, float]: ...


@runtime_checkable
class Stateful(Protocol):
    """A part with these methods is checkpointed with the run. Its state is JSON data."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...
