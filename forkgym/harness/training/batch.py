"""What one training step learns from."""

from dataclasses import dataclass, field

from forkgym.core.tree import Tree
from forkgym.harness.training.step_clock import Wait


@dataclass(frozen=True)
class Batch:
    """The trees of one training step."""

    step: int
    """Counted from 1."""
    trees: list[Tree]
    """One for each task. In a supervised run, they are demonstrations."""
    demonstrations: list[Tree]
    """The demonstrations that a shaper mixes in with the sampled trees."""
    metrics: dict[str, int]
    """How stale the trees are, in an asynchronous run."""
    ready_at: float
    """When sampling ended, on the clock of `time.monotonic`."""
    wait: Wait
    """The wait for the sampled trees, and what their episodes spent it on."""
    replayed: list[Tree] = field(default_factory=list)
    """Stored trees of earlier steps, which are trained on again and enter no score."""
