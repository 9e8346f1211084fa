"""Figures about trees, added up one tree at a time, so that no run is too large."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.task import ENV, Task
from forkgym.core.tree import Episode, Tree, Turn, acts
from forkgym.harness.metrics.attempts import AttemptTally, last_attempts
from forkgym.harness.metrics.intervals import Mean, pass_at, pass_hat
from forkgym.harness.metrics.with_errors import WithErrors

USUAL_TAGS = ("tags", "tag", "category", "kind", "level", "difficulty")
_MOST_VALUES = 200
_MOST_CAUSES = 20
_EVERY_K = 8


class Tally:
    """Running counts and means over trees.

    Counts cover every episode. Means leave out episodes that ended in an error, and forks, which
    are not a fair sample. If there are errors or crashes, `with_errors` has the scores that count
    them against the model.
    """

    def __init__(self, samples: int | None = None) -> None:
        """Given `samples`, the episodes per task, the figures include intervals and pass@k."""
        self._counts: Counter[str] = Counter()
        self._cost = 0.0
        self._means: defaultdict[str, Mean] = defaultdict(Mean)
        self._parts: Counter[str] = Counter()
        self._details: Counter[str] = Counter()
        self._truncations: Counter[str | None] = Counter()
        self._errors: Counter[str] = Counter()
        self._crashes: Counter[str] = Counter()
        self._origins: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        self._attempts = AttemptTally()
        self._first_error: str | None = None
        self._overflow: str | None = None
        self._ks = pass_sizes(samples) if samples else None
        self._with_errors = WithErrors(self._ks or ())

    def add(self, tree: Tree) -> None:
        """Count the episodes of one task's tree."""
        episodes = [e for e in last_attempts(tree) if "copy" not in e.last.marks]
        fair = [e for e in episodes if not e.forked]
        scored = [e for e in fair if e.last.error is None]
        self._count(tree, episodes)
        self._counts["forks"] += len(episodes) - len(fair)
        self._count_growth(tree, episodes)
        self._attempts.add(tree)
        means = self._means
        means["mean_reward"].add(*(e.reward for e in scored))
        means["success_rate"].add(*(e.success for e in scored))
        self._with_errors.add(fair)
        means["mean_turns"].add(*(len(acts(e.turns)) for e in scored))
        means["mean_tokens"].add(*(sum(t.sampled_tokens for t in e.turns) for e in scored))
        means["mean_tool_errors"].add(
            *(sum(m.is_error for t in e.turns for m in t.observation) for e in scored)
        )
        wins = sum(e.success for e in scored)
        for k in self._ks or ():
            if k > len(scored):
                continue
            means[f"pass@{k}"].add(pass_at(k, wins, len(scored)))
            means[f"pass^{k}"].add(pass_hat(k, wins, len(scored)))
        for episode in scored:
            for turn in episode.turns:
                self._parts.update(turn.rewards)
            # The last value of each. An episode without one, as when it was cut short, counts as 0.
            last = {name: value for turn in episode.turns for name, value in turn.details.items()}
            self._details.update({k: v for k, v in last.items() if isinstance(v, int | float)})

    def _count(self, tree: Tree, episodes: list[Episode]) -> None:
        counts = self._counts
        counts.update(tasks=1, episodes=len(episodes))
        self._overflow = self._overflow or tree.meta.get("overflow")
        for episode in episodes:
            if (error := episode.last.error) is not None:
                self._first_error = self._first_error or error
                _count_cause(self._errors, error)
            elif episode.crash:
                _count_cause(self._crashes, episode.crash)
            if error is None and episode.last.truncated:
                self._truncations[episode.last.reason] += 1
        crashed = {episode.last for episode in episodes if episode.crash}
        for turn in _played(tree):
            self._parts.update(dict.fromkeys(turn.rewards, 0))
            self._cost += turn.cost
            counts["sampled_tokens"] += turn.sampled_tokens
            counts["prompt_tokens"] += turn.prompt_tokens
            for message in (*turn.observation, *(turn.prompt if turn.follows else ())):
                counts["tool_calls"] += message.role == "tool"
                counts["tool_errors"] += message.role == "tool" and message.is_error
            if turn.parent and turn.action_length:
                self._means["merged_turns"].add(turn.extends is not None)
            if turn in crashed:
                continue
            counts["judged"] += turn.success is not None
            counts["terminated"] += turn.terminated
            if not turn.children and turn.error is None and turn.kind != "reflection":
                counts["answered"] += bool(turn.message or turn.parent)

    def _count_growth(self, tree: Tree, episodes: list[Episode]) -> None:
        discarded = tree.meta.get("discarded_tokens", 0)
        self._counts.update(sampled_tokens=discarded, discarded_tokens=discarded)
        self._counts.update({name: tree.meta.get(name, 0) for name in ("unplayed", "stragglers")})
        for episode in episodes:
            reasons = [turn.dropped for turn in episode.last.lineage() if turn.dropped]
            if reasons:
                self._dropped[reasons[0]] += 1
        turns = _played(tree)
        self._dropped.update(t.dropped for t in turns if t.dropped and t.kind == "reflection")
        self._origins.update(turn.origin for turn in turns if turn.is_fork)
        ways = Counter(turn.next_state_key for turn in turns if turn.children)
        self._means["shared_states"].add(*(ways[t.state_key] > 1 for t in turns if t.parent))

    def growth_figures(self) -> dict[str, Any]:
        """Figures on how the trees grew: forks, dropped episodes, shared states and waste."""
        return {
            "forks_by": dict(self._origins),
            "dropped_by": dict(self._dropped),
            "shared_states": _number(self._means["shared_states"].value),
            **{name: self._counts[name] for name in ("unplayed", "stragglers", "discarded_tokens")},
        }

    @property
    def is_judged(self) -> bool:
        """False if the environment has ended episodes, and never said whether one succeeded."""
        return bool(self._counts["judged"] or not self._counts["terminated"])

    def figures(self, lowest_reward: float = 0.0, *, has_rates: bool = True) -> dict[str, Any]:
        """The counts and means so far, under the keys that a summary gives them.

        A lost episode earns at most `lowest_reward`, which for a breakdown is the whole run's.
        Without `has_rates`, the rates of success are None.
        """
        self._with_errors.lowest_reward = min(self._with_errors.lowest_reward, lowest_reward)
        counts, means = self._counts, self._means
        # An environment that never says whether an episode succeeded has no rate, not one of 0.
        judged = has_rates and self.is_judged
        rates = ["success_rate", *(f"pass{sign}{k}" for sign in "@^" for k in self._ks or ())]
        scores = ["mean_reward", *rates] if judged else ["mean_reward"]
        scored = self._scores({name: means[name] for name in scores})
        with_errors = self._scores({name: self._with_errors.mean(name) for name in scores})
        for name, charge in self._with_errors.charges_by_part().items():
            if name in with_errors["mean_rewards"]:
                with_errors["mean_rewards"][name] += charge
        plain = ("mean_turns", "mean_tokens", "mean_tool_errors", "merged_turns")
        totals = ("tool_calls", "tool_errors", "sampled_tokens", "prompt_tokens")
        figures: dict[str, Any] = {
            **{name: counts[name] for name in ("tasks", "episodes", "forks")},
            "errors": self._errors.total(),
            "crashes": self._crashes.total(),
            "truncated": self._truncations.total(),
            **dict.fromkeys(rates),
            **scored,
            **{name: _number(means[name].value) for name in plain},
            "lowest_reward": self._with_errors.lowest_reward,
            "truncated_by": dict(self._truncations),
            "errors_by": dict(self._errors),
            "crashes_by": dict(self._crashes),
            **{name: counts[name] for name in totals},
            "cost": self._cost,
            "first_error": self._first_error,
        }
        # These two are in every row, so that they can be drawn as curves.
        for name in ("mean_reward", "success_rate"):
            figures[f"{name}_with_errors"] = with_errors.get(name)
            if name in with_errors.get("estimates", ()):
                figures["estimates"][f"{name}_with_errors"] = with_errors["estimates"][name]
        if self._errors or self._crashes:
            figures["with_errors"] = with_errors
        return figures | self._attempts.figures()

    def _scores(self, means: dict[str, Mean]) -> dict[str, Any]:
        """The figures of these means, with the rewards' parts and details over their episodes."""
        count = max(1, means["mean_reward"].count)
        figures: dict[str, Any] = {name: _number(mean.value) for name, mean in means.items()}
        figures["mean_rewards"] = {name: self._parts[name] / count for name in sorted(self._parts)}
        figures["mean_details"] = {key: self._details[key] / count for key in sorted(self._details)}
        if self._ks:
            known = {name: mean for name, mean in means.items() if mean.count}
            figures["estimates"] = {name: _estimate(mean) for name, mean in known.items()}
        return figures

    def check(self) -> None:
        """Raise if no episode was played to a proper end, since the figures then mean nothing."""
        if self._counts["answered"]:
            return
        episodes = self._counts["episodes"]
        if crashes := self._crashes.total():
            how_many = "All" if crashes == episodes else f"{crashes} of"
            raise ForkgymError(
                f"{how_many} {episodes} episodes crashed, and none was graded. The first: "
                f"{next(iter(self._crashes))}"
            )
        if errors := self._errors.total():
            how_many = "All" if errors == episodes else f"{errors} of"
            raise ForkgymError(
                f"{how_many} {episodes} episodes ended in an error. The first: {self._first_error}"
            )
        if self._overflow:
            raise UsageError(
                f"No task's prompt fits the context. {self._overflow} Shorten the prompts, or "
                "raise max_context if the model and the server allow it."
            )
        raise ForkgymError("The growth rule sampled no turns.")


class Summary:
    """A tally of all trees, one for each member of a mix, and one for each value of a tag."""

    def __init__(self, samples: int | None = None, tags: Sequence[str] = ()) -> None:
        self.whole = Tally(samples)
        self._members: defaultdict[str, Tally] = defaultdict(lambda: Tally(samples))
        self._tags: dict[str, defaultdict[str, Tally]] = {
            tag: defaultdict(lambda: Tally(samples)) for tag in tags
        }

    def add(self, tree: Tree) -> None:
        """Count a tree in every tally that it belongs to."""
        self.whole.add(tree)
        if ENV in tree.task:
            self._members[str(tree.task[ENV])].add(tree)
        for tag, tallies in self._tags.items():
            for value in tag_values(tree.task, tag):
                tallies[value].add(tree)

    def figures(self) -> dict[str, Any]:
        """The figures of all trees, with the breakdowns `by_env` and `by_tag` where they exist."""
        # A rate over a whole mix would count the episodes of a member without verdicts as failures.
        whole = self.whole.figures(has_rates=all(m.is_judged for m in self._members.values()))

        def each(tallies: dict[str, Tally]) -> dict[str, Any]:
            names = sorted(tallies, key=_natural)
            return {name: tallies[name].figures(whole["lowest_reward"]) for name in names}

        by_tag = {tag: each(tallies) for tag, tallies in self._tags.items() if tallies}
        parts = {"by_env": each(self._members), "by_tag": by_tag}
        return whole | {name: part for name, part in parts.items() if part}

    def check(self) -> None:
        """Like `Tally.check`, but also raise if any one member of a mix has no score.

        The mean would otherwise be that of the other members alone.
        """
        self.whole.check()
        for name, tally in self._members.items():
            try:
                tally.check()
            except ForkgymError as error:
                raise type(error)(f"In {name}: {error}") from None


def summarize(trees: Iterable[Tree], samples: int | None = None) -> Summary:
    """A `Summary` of these trees."""
    summary = Summary(samples)
    for tree in trees:
        summary.add(tree)
    return summary


def pass_sizes(samples: int) -> list[int]:
    """The k for which pass@k is reported: 1 to 8, the powers of two, and `samples` itself."""
    small = (k for k in range(1, samples + 1) if k <= _EVERY_K or k.bit_count() == 1)
    return sorted({*small, samples})


def tag_values(task: Task, tag: str) -> list[str]:
    """A task's values for the field `tag`, as text.

    In a mix they begin with the member's name, since one member's level 1 is not another's.
    """
    found = task.get(tag)
    values = found if isinstance(found, list) else [found]
    member = f"{task[ENV]}: " if ENV in task else ""
    return [*dict.fromkeys(f"{member}{v}" for v in values if isinstance(v, str | int | float))]


def chosen_tags(tasks: Sequence[Task], wanted: Sequence[str] | None) -> list[str]:
    """The task fields to break scores down by.

    These are the `wanted` fields or, by default, each of `USUAL_TAGS` that divides the tasks into a
    few groups.
    """
    tags = []
    for tag in USUAL_TAGS if wanted is None else wanted:
        count = len({value for task in tasks for value in tag_values(task, tag)})
        if wanted is not None and not 0 < count <= _MOST_VALUES:
            raise UsageError(
                f"by: the field {tag!r} has {count} values among the tasks, and must have 1 to "
                f"{_MOST_VALUES}. The fields are: {', '.join(map(str, tasks[0]))}."
            )
        if wanted is not None or 1 < count <= min(_MOST_VALUES, len(tasks) / 2):
            tags.append(tag)
    return tags


def cause_of(message: str) -> str:
    """The start of an error's message, by which errors are counted."""
    return message.partition("\n")[0][:200]


def _count_cause(causes: Counter[str], message: str) -> None:
    cause = cause_of(message)
    has_room = cause in causes or len(causes) < _MOST_CAUSES
    causes[cause if has_room else "other"] += 1


def _played(tree: Tree) -> list[Turn]:
    return [turn for turn in tree.turns() if "copy" not in turn.marks]


def _estimate(mean: Mean) -> dict[str, Any]:
    low, high = mean.fitting_interval() or (None, None)
    return {"value": _number(mean.value), "low": low, "high": high, "tasks": mean.tasks}


def _number(value: float | None) -> float | None:
    return None if value is None else float(value)


def _natural(name: str) -> tuple[int, str]:
    return (len(name) if name.isdecimal() else 0), name
