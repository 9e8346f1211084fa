"""The shared types and protocols that you need to write your own part, such as a credit rule."""

from forkgym.core.batch import Logits, Path, TokenBatch
from forkgym.core.critics import Critic, CriticSpec, Judge, Target
from forkgym.core.errors import ContextError, ForkError, MismatchError, PolicyError
from forkgym.core.probes import Chances, Probe, Prober
from forkgym.core.protocols import (
    Branch,
    Credit,
    Curriculum,
    Growth,
    Learner,
    Loss,
    Node,
    Note,
    Policy,
    Rollouts,
    Schedule,
    Shaper,
    Stateful,
    Vocabulary,
)
from forkgym.core.sampling import Request, Sampling
from forkgym.core.syntax.replies import CallSyntax, Found
from forkgym.core.tree import Episode, Tree, Turn

__all__ = [
    "Branch",
    "CallSyntax",
    "Chances",
    "ContextError",
    "Credit",
    "Critic",
    "CriticSpec",
    "Curriculum",
    "Episode",
    "ForkError",
    "Found",
    "Growth",
    "Judge",
    "Learner",
    "Logits",
    "Loss",
    "MismatchError",
    "Node",
    "Note",
    "Path",
    "Policy",
    "PolicyError",
    "Probe",
    "Prober",
    "Request",
    "Rollouts",
    "Sampling",
    "Schedule",
    "Shaper",
    "Stateful",
    "Target",
    "TokenBatch",
    "Tree",
    "Turn",
    "Vocabulary",
]
