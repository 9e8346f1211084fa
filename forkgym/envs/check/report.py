"""Run all the checks on some of an environment's tasks."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from forkgym.core.concurrency import Worker
from forkgym.core.errors import EnvError, ForkError
from forkgym.core.messages import Message
from forkgym.envs.check import repeatability, rewards
from forkgym.envs.check.episodes import Played, Player

_NAMED = 8
_BUGS = ("Error: AttributeError", "Error: NameError", "Error: UnboundLocalError")


@dataclass(frozen=True)
class Finding:
    """One line of a report: the name of a check, its status, and what it found."""

    check: str
    status: Literal["ok", "failed", "skipped", "note"]
    text: str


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
        """Run the checks. The slow ones, determinism and forks, use only the first `deep` tasks."""
        problem = await Worker().call(repeatability.conformance, players)
        self.add("conformance", "failed" if problem else "ok", problem or "passes check_env")
        for player in players:
            try:
                probed, oracle = await player.probe(), await player.oracle()
                solved = oracle or await rewards.answered(player, probed)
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
        return await self._rewards()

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
                opening = played.outcomes[0].messages
                for message in played.conversation()[len(opening) :]:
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
        known = [case for case in self.cases if rewards.known_answer(case.player) is not None]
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

    async def _rewards(self) -> None:
        """Report the useless replies that earn the full reward, and the tasks that need nothing."""
        answers = (rewards.right_answer(case.player, case.solved) for case in self.cases)
        candidates = [*dict.fromkeys(filter(None, answers))]
        audits = []
        for case in self.cases:
            try:
                audit = await rewards.audit(case.player, case.solved, case.probed, candidates)
                audits.append((case, audit))
            except EnvError as error:
                text = f"On {case.player.name}, a useless reply is an error, not a failure: {error}"
                return self.add("rewards", "failed", text)
        # Where any reply wins, the task asks for nothing. If most are such, the grader is at fault.
        idle = [
            case for case, audit in audits if {rewards.EMPTY, rewards.NONSENSE} <= {*audit.winners}
        ]
        if 2 * len(idle) >= len(audits):
            idle = []
        for case, audit in audits:
            if audit.winners and audit.needs_nothing and case not in idle:
                idle.append(case)
        clean = True
        for kind, advice in rewards.ADVICE.items():
            if won := [c for c, audit in audits if kind in audit.winners and c not in idle]:
                clean = False
                text = f"{kind.capitalize()} earns the full reward on {_names(won, len(audits))}."
                self.add("rewards", "failed", f"{text} {advice}")
        if clean:
            tried = [rewards.EMPTY, rewards.ECHO]
            if candidates:
                tried.append(rewards.LIST)
            self.add("rewards", "ok", f"no full reward for: {'; '.join(tried)}")
        if not candidates:
            self.add(
                "rewards",
                "note",
                "no list of answers was tried: no oracle or `answer` field gives any",
            )
        if idle:
            names = ", ".join(case.player.name for case in idle)
            self.add(
                "rewards", "note", f"Doing nothing solves {len(idle)} of {len(audits)}: {names}."
            )
        return None


def _names(cases: Sequence[Case], total: int) -> str:
    names = ", ".join(case.player.name for case in cases[:_NAMED])
    if len(cases) > _NAMED:
        names += ", ..."
    return f"{len(cases)} of {total} ({names})"
