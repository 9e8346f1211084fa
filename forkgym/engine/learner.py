"""The learner: gradients of any loss over trees of turns, one pack at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from forkgym.core.batch import Logits, Path, Reduction
from forkgym.core.contracts import TEACHER_NEEDS, LossContract
from forkgym.core.errors import MismatchError, UsageError
from forkgym.core.protocols import Loss, Scores
from forkgym.core.tree import Turn
from forkgym.engine.attention import Plan
from forkgym.engine.descent import Descent
from forkgym.engine.layout import Layout
from forkgym.engine.metrics import update_metrics
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.packing import Pack, numbered
from forkgym.engine.settings import Learning
from forkgym.engine.teacher import Lesson, Teacher, TeacherStates, lessons, read_by_teacher
from forkgym.engine.team import Team
from forkgym.engine.traversal import Traversal
from forkgym.engine.trie import RunTrie, Trie
from forkgym.engine.work import LocalWork, Work

_Model = Literal["policy", "reference", "teacher"]


class Scored(dict[Turn, Tensor]):
    """Each turn's log-probabilities, and in `reduced` the results of a loss's old reductions."""

    def __init__(self, names: Sequence[str]) -> None:
        self.reduced: dict[str, dict[Turn, Tensor]] = {name: {} for name in names}


@dataclass(frozen=True)
class _Reading:
    """What each pass over a batch computes."""

    model: _Model
    reductions: tuple[Reduction, ...] = ()
    needs_teacher_logits: bool = False
    teacher_runs_apart: bool = False
    """Whether those logits come from `TeacherStates`, and not from a pass over the same packs."""


class PackedLearner(Descent):
    """The `Learner` that trains the policy, by running the model over one pack at a time.

    The loss always sees the whole batch, so its divisors cannot depend on how the batch is packed.
    """

    def __init__(
        self,
        network: Network,
        settings: Learning,
        *,
        temperature: float = 1.0,
        reference: bool = False,
        teacher: Network | Literal["self", "start"] | None = None,
        decode: Callable[[list[int]], str] | None = None,
        team: Team | None = None,
        orders: Orders | None = None,
        name: str = "policy",
    ) -> None:
        """Set up the learner and its optimiser.

        Args:
            network: The model to train.
            settings: The settings of the optimiser and of the packs.
            temperature: The sampling temperature, by which the logits are divided.
            reference: Whether to keep a copy of the trained weights as they are now.
            teacher: The model for a loss that needs `teacher` or `teacher_logits`. `self` is the
                network with its current weights, and `start` with those that it has now.
            decode: A function from token ids to text, for a loss that needs `sentences`.
            team: The ranks that share the work; by default this process alone.
            orders: The channel from the first rank to the others, if there are any.
            name: What tells this learner's orders from another's.
        """
        super().__init__(network, settings, team=team, orders=orders, name=name)
        self._fresh = 0
        self.temperature = temperature
        self._initial = self._copies() if reference or teacher == "start" else []
        self._teacher: Teacher | None = None
        if isinstance(teacher, Network):
            self._teacher = Teacher(teacher)
        elif teacher == "start":
            self._teacher = Teacher(network, partial(self._using, self._initial))
        elif teacher == "self":
            self._teacher = Teacher(network)
        self._teacher_states: TeacherStates | None = None
        self.register("teach", self._teach)
        self._decode = decode

    @property
    def teacher_context(self) -> int | None:
        """The most tokens that the teacher can read, or None if that is not known."""
        return self._teacher.network.max_context if self._teacher else None

    def score(self, turns: Sequence[Turn], loss: Loss | None = None) -> Scores:
        """Compute the log-probabilities of the turns' action ids, without a gradient.

        With a `loss`, its `old_reductions` are computed too, so that the result can serve as `old`.
        """
        reductions = LossContract.of(loss).old_reductions
        return self._packer.within_memory(lambda: self._score("policy", turns, reductions))

    def begin_step(self) -> None:
        """Mark the start of a training step, after which tokens from earlier weights are stale.

        Stale tokens are left out of `logprob_gap`, since their gap says nothing about the sampler.
        """
        self._fresh = self.network.version

    def reference(self, turns: Sequence[Turn]) -> Scores:
        """Compute the turns' log-probabilities under the weights that training started from."""
        if not self._initial:
            raise UsageError("The loss needs a reference: build the learner with reference=True.")
        return self._packer.within_memory(lambda: self._score("reference", turns, {}))

    def update(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None, *, moved: bool = False
    ) -> dict[str, float]:
        """Take one optimiser step on the paths, and return its metrics.

        No step is taken if there is no token to train on. `Learner.update` describes the arguments.

        Raises:
            MismatchError: If the sampler's log-probabilities are too far from the learner's.
        """
        try:
            metrics = self._packer.within_memory(lambda: self.backward(paths, loss, old))
            if moved:
                metrics = {k: v for k, v in metrics.items() if not k.startswith("logprob_gap")}
            if not metrics["trained_tokens"]:
                # Adam's momentum would move the weights although the batch says nothing.
                return metrics
            if (gap := metrics.get("logprob_gap_trimmed", 0.0)) > self.settings.max_logprob_gap:
                raise MismatchError(
                    f"The sampler's log-probabilities differ from the learner's by {gap:.3g} a "
                    f"token, over learner.max_logprob_gap = {self.settings.max_logprob_gap}. It "
                    "is probably serving other weights, or sampling with other settings."
                )
            return metrics | {"grad_norm": self._step()}
        finally:
            self._teacher_states = None
            self.optimizer.zero_grad()

    def backward(
        self, paths: Sequence[Path], loss: Loss, old: Scores | None = None
    ) -> dict[str, float]:
        """Add the loss's gradient to the parameters, and return the batch's metrics."""
        contract = LossContract.of(loss)
        layout = Layout(
            paths,
            self.network.device,
            only_advantaged=contract.needs_advantage,
            decode=self._decode if "sentences" in contract.needs else None,
            needs=contract.needs,
        )
        if not layout.computed:
            return {"trained_tokens": 0}

        fixed = self._constants(layout, contract, old)
        informed: dict[Turn, Turn] = {}
        has_notes = any(path.informed is not None for path in paths)
        if self._teacher and contract.needs & TEACHER_NEEDS:
            informed = read_by_teacher(paths, layout.computed)
            if has_notes:
                fixed["taught"] = layout.mask(informed)
            if "teacher" in contract.needs:
                fixed["teacher"] = self._teacher_logprobs(informed, layout)
        reductions = _reductions(contract, on_policy=old is None)
        reads_teacher = "teacher_logits" in contract.needs
        apart = reads_teacher and self._teacher_runs_apart(contract, has_notes)
        reading = _Reading("policy", (*reductions.values(),), reads_teacher, apart)
        work = self._work(Trie(layout.computed), reading)
        if apart:
            by_rank = self._ranks.turns if self._ranks else [[*layout.computed]]
            self.on_all_ranks(
                "teach", lessons(informed, by_rank), "teacher_start" in contract.needs
            )
        scores = layout.recorded.new_zeros(1 + len(reductions), len(layout.recorded))
        scores[0] = fixed["old"] if old is not None else layout.blank()

        def value_of(scores: Tensor) -> Tensor:
            named = dict(zip(("logprobs", *reductions), scores, strict=True))
            return loss(layout.batch(fixed | named))

        if self._must_score_first(contract, layout, work):
            work.forward(scores)
            value, slopes = _with_gradient(value_of, scores)
            work.backward(scores, lambda columns: slopes.index_select(1, columns))
        else:
            value = None
            work.backward(scores, lambda columns: _with_gradient(value_of, scores)[1][:, columns])

        metrics = {
            "loss": (value_of(scores) if value is None else value).item(),
            "packed_tokens": work.packed_tokens,
            "prefix_tokens": work.prefix_tokens,
        }
        named = dict(zip(("logprobs", *reductions), scores, strict=True))
        for name in contract.old_reductions:
            named.pop(name, None)
        of_teacher = contract.teacher_reductions
        return metrics | update_metrics(layout, named, fixed, self._fresh, of_teacher)

    def _must_score_first(self, contract: LossContract, layout: Layout, work: Work) -> bool:
        """Whether to score all packs without a gradient, and then evaluate the loss only once.

        Otherwise the loss is evaluated after each pack, with stand-ins for the scores yet to come.
        """
        if not contract.separable:
            # A token's gradient may depend on any other pack. If a rank runs out of memory, it cuts
            # even a single pack into several without coming back here.
            return work.packs > 1 or self.team.size > 1
        if work.packs == 1:
            return False
        # Each evaluation of the loss reads the whole batch, so their total cost grows with the
        # square of the batch's size.
        forward_cost = self._costs.forward(min(self.pack_tokens, work.packed_tokens))
        # The first rank evaluates it for every rank's pass, unless the ranks all ask together.
        evaluations = 1 if self.team.is_sharded else self.team.size
        return evaluations * self._costs.loss(layout.size) > forward_cost

    def _constants(
        self, layout: Layout, contract: LossContract, old: Scores | None
    ) -> dict[str, Tensor]:
        """Gather by column the loss's inputs that do not depend on the current weights."""
        turns = [*layout.computed]
        found: dict[str, Scores] = {}
        if old is not None:
            found["old"] = old
            for name in contract.old_reductions:
                if not isinstance(old, Scored) or name not in old.reduced:
                    raise UsageError("For this loss, a schedule must call score(turns, loss).")
                found[name] = old.reduced[name]
        if "reference" in contract.needs:
            found["reference"] = self.reference(turns)
        return {name: layout.spread(scores) for name, scores in found.items()}

    def _teacher_logprobs(self, informed: Mapping[Turn, Turn], layout: Layout) -> Tensor:
        """Score the turns in the teacher's contexts, and arrange that by the student's columns."""
        scores = self._score("teacher", [*informed.values()], {}) if informed else {}
        unread = layout.blank()
        by_turn = {turn: unread[: turn.action_length] for turn in layout.computed}
        return layout.spread(by_turn | {turn: scores[copy] for turn, copy in informed.items()})

    def _teacher_runs_apart(self, contract: LossContract, has_notes: bool) -> bool:
        """Whether the teacher needs passes of its own. A second model can read the student's."""
        if self._teacher is None:
            return False
        is_own = self._teacher.network is self.network
        apart = has_notes or is_own or "teacher_start" in contract.needs
        if apart and self.team.is_sharded:
            # Ranks call the output layer unequally often, so they cannot fetch it in step.
            raise UsageError("This teacher's whole distribution cannot be read under FSDP.")
        return apart

    def _teach(self, all_lessons: Sequence[Lesson], with_start: bool) -> None:
        """Run the teacher over this rank's lesson, and keep its states. All ranks call this."""
        assert self._teacher is not None
        self._teacher_states = None  # to free the last batch's
        share, rows = all_lessons[self.team.rank]
        (trie,) = share.tries()
        teachers = [self._teacher]
        if with_start:
            network = self._teacher.network
            teachers.append(Teacher(network, network.model.disable_adapter))

        def make_passes() -> None:
            packing = self._packer.pack(trie, shared=self._shares_prefixes)
            columns = int(share.action_lengths.sum())
            tables = [(teacher, teacher.states(packing, columns)) for teacher in teachers]
            self._teacher_states = TeacherStates(tables, rows)

        if self._ranks:
            self._packer.retrying(make_passes)
        else:
            make_passes()  # `update` starts the whole batch over if memory runs out

    def _score(
        self, model: _Model, turns: Sequence[Turn], reductions: Mapping[str, Reduction]
    ) -> Scores:
        columns = numbered(turns)
        lengths = [turn.action_length for turn in columns]
        table = torch.zeros(1 + len(reductions), sum(lengths), device=self.network.device)
        self._work(Trie(columns), _Reading(model, (*reductions.values(),))).forward(table)
        scores = Scored([*reductions])
        for own, row in zip((scores, *scores.reduced.values()), table, strict=True):
            own.update(zip(columns, row.split(lengths), strict=True))
        return scores

    def _local_work(self, trie: RunTrie, reading: _Reading, /) -> LocalWork:
        packing = self._packer.pack(trie, shared=self._shares_prefixes)
        scored = self._teacher if reading.model == "teacher" else Teacher(self.network)
        assert scored is not None
        network = scored.network
        score = partial(network.score, temperature=self.temperature, reductions=reading.reductions)
        if reading.teacher_runs_apart:

            def read(pack: Pack, plan: Plan | None) -> Tensor:
                assert self._teacher_states is not None
                return score(pack, plan, taught=self._teacher_states.for_pack(pack, network.device))

            # Turns that begin alike may have different notes.
            traversal = Traversal(packing, [network], read, self.team, unmerged=True)
        elif reading.needs_teacher_logits and self._teacher:
            beside = self._teacher.network
            read_both = partial(score, teacher=beside)
            traversal = Traversal(packing, [network, beside], read_both, self.team)
        else:
            traversal = Traversal(packing, [network], score, self.team)
        if reading.model == "reference":
            return LocalWork(packing, traversal, partial(self._using, self._initial))
        return LocalWork(packing, traversal, scored.weights)

    @property
    def _shares_prefixes(self) -> bool:
        """Whether packs may share prefixes. A teacher reads the same packs, so it must allow it."""
        return self.network.packs and (self._teacher is None or self._teacher.network.packs)


def _with_gradient(value_of: Callable[[Tensor], Tensor], scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and its gradient with respect to a table of scores."""
    leaf = scores.detach().requires_grad_()
    value = value_of(leaf)
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
        raise UsageError("A loss must return a scalar tensor that has a gradient.")
    return value.detach(), torch.autograd.grad(value, leaf)[0]


def _reductions(contract: LossContract, *, on_policy: bool) -> dict[str, Reduction]:
    """List by name the reductions of the logits to compute in the pass that has a gradient."""
    found: dict[str, Reduction] = dict(contract.reductions)
    if "entropy" in contract.needs:
        found["entropy"] = entropy
    if on_policy:  # the old logits are then the current ones
        for name, reduce in contract.old_reductions.items():
            found[name] = partial(_without_gradient, reduce)
    return found


def _without_gradient(reduce: Reduction, logits: Logits) -> Tensor:
    with torch.no_grad():
        return reduce(logits)


def entropy(logits: Logits) -> Tensor:
    """The entropy of the whole next-token distribution at each token."""
    logprobs = logits.own.log_softmax(-1)
    return -(logprobs.exp() * logprobs.clamp_min(-1e4)).sum(-1)
