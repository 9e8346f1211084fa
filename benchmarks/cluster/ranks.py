"""Measure what an update costs around the model, on more ranks than this machine could run.

The first rank's code runs as it is. The other ranks are played one after another in this process:
each builds its packs from the arrays that it would be sent. No model runs, and a pass's time is
worked out from its operations.
"""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forkgym.engine.costs import FORWARDS_IN_A_GRADIENT, Costs
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.packing import SharedPacking
from forkgym.engine.settings import Learning
from forkgym.engine.team import Team, aligned
from tests.support import kit

# The assumptions: a model in the shape of Qwen3-8B, on H100s at 40% of their dense bfloat16 peak.
WEIGHTS, LAYERS, WIDTH = 8.2e9, 36, 4096
OPERATIONS_A_SECOND = 400e12
MEMORY_BYTES_A_SECOND, SECONDS_A_KERNEL = 2e12, 10e-6
NETWORK_BYTES_A_SECOND = 1.25e9  # 10 Gbit/s, since shares travel over TCP
BUS_BYTES_A_SECOND = 5e9
UPLOADED_BYTES_A_TOKEN = 24  # its advantage, log-probability, version, column and score
PACK_TOKENS = 32768


@dataclass
class Rank:
    """What one rank was given, and what it made of it."""

    tokens: int = 0
    """The distinct tokens of its passes."""
    sampled_tokens: int = 0
    sent_bytes: int = 0
    """Its share, and the slopes for all its passes."""
    cpu_seconds: float = 0.0
    """Building its tries and packs."""
    rounds: list = field(default_factory=list)
    """For each round, its passes, each with its projected seconds in place of a pack."""

    @property
    def bytes_ratio(self):
        """The bytes sent, over 4 for each token and one number of 4 for each sampled token."""
        return self.sent_bytes / max(1, 4 * (self.tokens + self.sampled_tokens))

    @property
    def model_seconds(self):
        return sum(each.pack for passes in self.rounds for each in passes)


@dataclass
class Measured:
    """An update's costs. Those that are named CPU seconds or bytes are measured."""

    ranks: list[Rank]
    serial_cpu_seconds: float
    """The first rank's time before and after the passes, with all its tensor operations."""
    serial_seconds: float
    """The same, with the time that a GPU would take for the operations that would run there."""
    sending_seconds: float
    """The first rank's time to send all shares and receive all scores."""
    model_seconds: float
    """The passes' time, if they were spread perfectly."""
    passes_seconds: float
    """The passes' time, with the waits for the slowest rank and for the loss."""
    repeated_tokens: float
    """The tokens of all ranks over the batch's distinct tokens."""

    @property
    def rank_cpu_seconds(self):
        return max(rank.cpu_seconds for rank in self.ranks)


class _GpuTime(TorchDispatchMode):
    """Adds up the time that torch's operations would take on a GPU, where memory bounds them."""

    seconds = cpu_seconds = 0.0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        began = time.thread_time()
        result = operation(*args, **kwargs or {})
        self.cpu_seconds += time.thread_time() - began
        if not operation.is_view:
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
            self.seconds += SECONDS_A_KERNEL + moved / MEMORY_BYTES_A_SECOND
        return result


class _PlayedRanks:
    """Stands in for `forkgym.engine.ranks.Ranks`."""

    def __init__(self):
        self.gpu = _GpuTime()
        self.ranks, self.packs, self.packed_tokens, self.prefix_tokens = [], 0, 0, 0
        self.played_seconds = self.one_loss_seconds = 0.0
        """CPU time that the first rank would not spend, and the GPU time of one evaluation."""
        self.scores_first = False
        self._columns = []

    def share_out(self, assignments, reading):
        self._columns = [torch.from_numpy(each.columns) for each in assignments]
        self.ranks = [self._play(each.share) for each in assignments]
        self.packed_tokens = sum(rank.tokens for rank in self.ranks)
        self.packs = sum(len(passes) for rank in self.ranks for passes in rank.rounds)

    def forward(self, scores):
        self.scores_first = True

    def backward(self, scores, slopes):
        began = time.thread_time()
        before = (self.gpu.seconds, self.gpu.cpu_seconds)
        slopes(self._columns[0][:PACK_TOKENS])
        self.one_loss_seconds = self.gpu.seconds - before[0]
        tables = [scores[:, columns] for columns in self._columns]
        self.gpu.seconds, self.gpu.cpu_seconds = before
        self.played_seconds += time.thread_time() - began
        for rank, columns, table in zip(self.ranks, self._columns, tables, strict=True):
            rank.sent_bytes += table.nbytes  # the slopes have the shape of the scores
            scores.index_copy_(1, columns, table)

    def _play(self, share):
        began = time.thread_time()
        rank = Rank(sent_bytes=sum(array.nbytes for array in share))
        rank.sampled_tokens = int(share.action_lengths.sum())
        for trie in share.tries():
            rank.tokens += len(trie)
            passes = SharedPacking(trie, PACK_TOKENS).backward_passes()
            rank.rounds.append([each._replace(pack=_seconds(each)) for each in passes])
        rank.cpu_seconds = time.thread_time() - began
        self.played_seconds += rank.cpu_seconds
        return rank


def _seconds(a_pass):
    positions = a_pass.pack().positions
    operations = 2 * WEIGHTS * len(positions) + 4 * LAYERS * WIDTH * float(positions.sum())
    forwards = FORWARDS_IN_A_GRADIENT if a_pass.has_gradient else 1
    return forwards * operations / OPERATIONS_A_SECOND


class _FirstRank(PackedLearner):
    """The real learner, which takes its tiny model for an 8B one."""

    def __init__(self, ranks, sharded):
        team = Team()
        team.size, team.is_sharded = ranks, sharded
        settings = Learning(pack_tokens=PACK_TOKENS)
        super().__init__(Network(kit.model()), settings, team=team)
        self._ranks = self.played = _PlayedRanks()
        self._costs = Costs(WEIGHTS, LAYERS, WIDTH, is_on_gpu=True)

    def _work(self, trie, reading):
        self.distinct_tokens = len(trie)
        return super()._work(trie, reading)


def _in_lock_step(ranks):
    """The seconds of passes that all ranks make together, and how many have a gradient."""
    seconds, gradients = 0.0, 0
    for by_rank in zip(*(rank.rounds for rank in ranks), strict=True):
        kinds = [[each.has_gradient for each in passes] for passes in by_rank]
        for together in zip(*(aligned(passes, kinds) for passes in by_rank), strict=True):
            seconds += max(each.pack or 0 for each in together)
            gradients += together[0].has_gradient
    return seconds, gradients


def measure(paths, loss, ranks, *, sharded=False):
    """Take the paths through an update on so many ranks, under DDP or, with `sharded`, FSDP."""
    learner = _FirstRank(ranks, sharded)
    played = learner.played
    began = time.thread_time()
    with played.gpu:
        learner.backward(paths, loss)
    serial = time.thread_time() - began - played.played_seconds

    if sharded:
        slowest, evaluations = _in_lock_step(played.ranks)
        passes_seconds = slowest + evaluations * played.one_loss_seconds
    else:
        # The first rank's GPU evaluates the loss for every pass, and any other waits for its own.
        counts = [sum(each.has_gradient for each in rank.rounds[0]) for rank in played.ranks]
        counts[0] = sum(counts)
        own = np.array([rank.model_seconds for rank in played.ranks])
        passes_seconds = float((own + np.array(counts) * played.one_loss_seconds).max())
    model_seconds = sum(rank.model_seconds for rank in played.ranks) / ranks
    uploading = (
        UPLOADED_BYTES_A_TOKEN * sum(r.sampled_tokens for r in played.ranks) / BUS_BYTES_A_SECOND
    )
    extra_pass = 1 + played.scores_first / FORWARDS_IN_A_GRADIENT
    return Measured(
        ranks=played.ranks,
        serial_cpu_seconds=serial,
        serial_seconds=serial - played.gpu.cpu_seconds + played.gpu.seconds + uploading,
        sending_seconds=sum(r.sent_bytes for r in played.ranks[1:]) / NETWORK_BYTES_A_SECOND,
        model_seconds=model_seconds * extra_pass,
        passes_seconds=passes_seconds * extra_pass,
        repeated_tokens=played.packed_tokens / learner.distinct_tokens,
    )
