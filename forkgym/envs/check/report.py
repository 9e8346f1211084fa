"""Run all the checks on some of an environment's tasks."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from forkgym.core.concurrency import Worker
from forkgym.core.errors import EnvError, ForkError
from forkgym.core.messages import Message
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.envs.check import answers, repeatability, rewards
from forkgym.envs.check.episodes import Played, Player

_NAMED = 8
_BUGS = ("Error: AttributeError", "Error: NameError", "Error: UnboundLocalError")


@dataclass(frozen=True)
class Finding:
    """One line of a report: the name of a check, its status, and what it found."""

    check: str
    status: Literal["ok", "failed", "skipped", "note"]
    text: str
    env: str = ""
    """Which environment it is about, where a config names several."""


@dataclass
class Report:
    """The result of `forkgym.check`: all the findings, in the order in which they were made.

    Example:
        report = forkgym.check("forkgym/Directory-v0")
        for finding in report.findings:
            print(finding.check, finding.status, finding.text)
    """

    findings: list[Finding] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether no check failed. Notes and skipped checks do not count as failures."""
        return all(finding.status != "failed" for finding in self.findings)


@dataclass(eq=False)
class Case:
    """One task, with the episodes that were played on it for the checks to use."""

    player: Player
    probed: Played
    solved: Played | None
    """The oracle's episode or, without an oracle, an episode that gave the task's own answer."""
    has_oracle: bool

    def pairs(self) -> list[tuple[Played, Played]]:
        """Pair each episode to repeat with an episode whose replies are used to disturb it."""
        episodes = [played for played in (self.solved, self.probed) if played]
        return list(zip(episodes, reversed(episodes), strict=True))


class Checker:
    """The runner of the checks. It fills `report`, and calls `said` with each new finding."""

    def __init__(self, said: Callable[[Finding], None]) -> None:
        self.report, self.said = Report(), said
        self.cases: list[Case] = []

    def add(
        self, check: str, status: Literal["ok", "failed", "skipped", "note"], text: str
    ) -> None:
        self.report.findings.append(Finding(check, status, text))
        self.said(self.report.findings[-1])

    async def run(self, players: Sequence[Player], fork_mode: str, deep: int) -> None:
        """Run the checks. The slow ones use only the first `deep` tasks."""
        problem = await Worker().call(repeatability.conformance, players)
        self.add("conformance", "failed" if problem else "ok", problem or "passes check_env")
        for player in players:
            try:
                probed, oracle = await player.probe(), await player.oracle()
                solved = oracle or await answers.answered(player, probed)
                self.cases.append(Case(player, probed, solved, oracle is not None))
            except EnvError as error:
                return self.add("episodes", "failed", f"On {player.name}: {error}")
        passed = "the same seed gives the same episode: alone, after another and beside one"
        if not await self._each("determinism", repeatability.determinism, deep, passed):
            self.add("forks", "skipped", "a fork can be compared only once episodes repeat")
        elif fork_mode == "none":
            self.add("forks", "skipped", "it declares that it cannot be forked")
        else:
            passed = f"forks by {fork_mode} go on as their originals do, and leave them alone"
            await self._each("forks", repeatability.forks, deep, passed)
        self._tools()
        self._oracle()
        return await self._rewards(deep)

    async def _each(
        self,
        name: str,
        check: Callable[[Player, Played, Played], Awaitable[str]],
        deep: int,
        passed: str,
    ) -> bool:
        """Run one check on the first `deep` cases, report on it, and return whether it passed."""
        for case in self.cases[:deep]:
            for pair in case.pairs():
                try:
                    problem = await check(case.player, *pair)
                except (EnvError, ForkError) as error:
                    problem = str(error)
                if problem:
                    self.add(name, "failed", f"On {case.player.name}: {problem}")
                    return False
        self.add(name, "ok", passed)
        return True

    def _tools(self) -> None:
        """Look for tools that always crash, since a model would take that for its own mistake."""
        results: dict[str, list[Message]] = {}
        for case in self.cases:
            for played, _ in case.pairs():
                for outcome in played.outcomes[1:]:
                    for message in outcome.messages:
                        results.setdefault(message.name, []).append(message)
        for name, messages in results.items():
            # Made-up arguments can cause such errors too, as where a look-up gives None.
            if all(m.content.startswith(_BUGS) and "NoneType" not in m.content for m in messages):
                self.add(
                    "tools", "failed", f"Every call of {name} gave: {messages[0].content:.200}"
                )

    def _oracle(self) -> None:
        """Report whether the oracle solves every task or, without one, whether answers are paid."""
        solved = [(case, case.solved) for case in self.cases if case.solved and case.has_oracle]
        known = [case for case in self.cases if answers.known_answer(case.player) is not None]
        if not solved and known:
            paid = sum(case.solved is not None for case in known)
            text = f"there is none; the task's own answer is paid on {paid} of {len(known)}"
            advice = "" if paid == len(known) else ". Is the grader right? An oracle would tell."
            self.add("oracle", "note" if advice else "skipped", text + advice)
        elif not solved:
            text = "there is none, so nothing shows that the reward can be earned"
            self.add("oracle", "skipped", text)
        elif lost := [(case, played) for case, played in solved if not played.success]:
            _, played = lost[0]
            seen = " ".join(message.content for message in played.outcomes[-1].messages)
            self.add(
                "oracle",
                "failed",
                f"It fails on {_names([case for case, _ in lost], len(solved))}. Mend the "
                f"task, the oracle or the grader. The first earned {played.reward:g}"
                + ("" if played.done else ", ran out of turns (see --max-turns)")
                + f" and ended with: {seen or played.outcomes[-1].details!r:.500}",
            )
        else:
            self.add("oracle", "ok", f"succeeds on {len(solved)} of {len(solved)} tasks")

    async def _rewards(self, deep: int) -> None:
        """Report the cheap strategies that beat the environment, and tasks that need nothing."""
        forms = [answers.AnswerForm.of(c.player, c.solved, c.probed) for c in self.cases]
        candidates = [*dict.fromkeys(form.right for form in forms if form.right)]
        solutions = [case.solved for case in self.cases if case.solved]
        audits: dict[Case, rewards.Audit] = {}
        for case in self.cases:
            auditor = rewards.Auditor(case.player, case.solved, case.probed, candidates, solutions)
            try:
                audits[case] = await auditor.run(with_stalling=len(audits) < deep)
            except EnvError as error:
                text = f"On {case.player.name}, a useless reply raises an error: {error}"
                return self.add("rewards", "failed", text)
        idle = _solved_by_nothing(audits)
        judged = {case: audit for case, audit in audits.items() if case not in idle}
        beaten = [self._strategy(each, judged) for each in rewards.ADVICE]
        if not any(beaten) and not any(case.solved or case.probed.is_paid for case in self.cases):
            self.add(
                "rewards",
                "skipped",
                "no cheap strategy won, but no other reply earned anything either, so the form of "
                "an answer is not known. Add an `oracle`.",
            )
        elif not any(beaten):
            self.add("rewards", "ok", f"not beaten by: {'; '.join(rewards.ADVICE)}")
        if idle:
            names = ", ".join(case.player.name for case in idle)
            self.add(
                "rewards", "note", f"Doing nothing solves {len(idle)} of {len(audits)}: {names}."
            )
        return None

    def _strategy(self, strategy: str, audits: dict[Case, rewards.Audit]) -> bool:
        """Report where one strategy beats the environment, and return whether it does."""
        played = [case for case, audit in audits.items() if strategy in audit.wins]
        wins = {case: win for case in played if (win := audits[case].wins[strategy])}
        if not wins:
            return False
        subject = strategy.capitalize()
        if strategy == rewards.ECHO and 2 * len(wins) <= len(played):
            where = _names([*wins], len(played))
            text = f"{subject} succeeds on {where}, as an example in the prompt may by luck."
            self.add("rewards", "note", text)
            return False
        sentences = []
        if in_full := [case for case, win in wins.items() if win.honest is None]:
            sentences.append(f"{subject} earns the full reward on {_names(in_full, len(played))}.")
        if outdone := {case: (win.cheap, win.honest) for case, win in wins.items() if win.honest}:
            cheap, honest = next(iter(outdone.values()))
            sentences.append(
                f"{subject} earns more than an honest failure on {_names([*outdone], len(played))}:"
                f" {_shown(cheap)}, against {_shown(honest)}."
            )
        self.add("rewards", "failed", " ".join([*sentences, rewards.ADVICE[strategy]]))
        return True


def _solved_by_nothing(audits: dict[Case, rewards.Audit]) -> list[Case]:
    """The tasks that ask for nothing, so that a cheap strategy is right to win there."""
    idle = [
        case
        for case, audit in audits.items()
        if audit.pays_in_full(rewards.EMPTY) and audit.pays_in_full(rewards.NONSENSE)
    ]
    if 2 * len(idle) >= len(audits):  # where most tasks take any reply, the grader is at fault
        idle = []
    for case, audit in audits.items():
        is_won = any(map(audit.pays_in_full, audit.wins))
        if is_won and audit.needs_nothing and case not in idle:
            idle.append(case)
    return idle


def _shown(attempt: rewards.Attempt) -> str:
    """Describe what an episode earned, and by which last reply."""
    text = " ".join(map(PYTHON_CALLS.write, attempt.reply.tool_calls)) or attempt.reply.content
    return f"{attempt.reward:g} for {text[:60]!r}"


def _names(cases: Sequence[Case], total: int) -> str:
    names = ", ".join(case.player.name for case in cases[:_NAMED])
    if len(cases) > _NAMED:
        names += ", ..."
    return f"{len(cases)} of {total} ({names})"
