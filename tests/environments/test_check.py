"""`forkgym check` passes every built-in environment, and finds each kind of fault."""

import itertools
import random
from pathlib import Path
from typing import ClassVar

import pytest

import forkgym
from tests.support import kit

ROWS = [{"question": f"Is it red{n} or blue{n}?", "answer": f"red{n}"} for n in range(6)]


class Quiz(forkgym.ToolEnv):
    def start(self, task):
        self.notes = []
        return task["question"]

    @forkgym.tool
    def note(self, text: str) -> int:
        """Keep a note."""
        self.notes.append(text)
        return len(self.notes)

    def score(self, answer):
        return answer == self.task["answer"]


class Dicey(Quiz):
    def start(self, task):
        return super().start(task) + str(random.random())


class Forgetful(Quiz):
    def setup(self):
        self.notes = []

    def start(self, task):
        return task["question"]


class Global(Quiz):
    notes: ClassVar[list] = []

    def start(self, task):
        self.notes.clear()
        return task["question"]


class Sharing(Quiz):
    shared = ("notes",)


class Lossy(Quiz):
    def snapshot(self):
        return {"notes": []}

    def restore(self, snapshot):
        self.notes = []


class Uncopyable(Quiz):
    def setup(self):
        self.numbers = (n for n in itertools.count())


class Searching(Quiz):
    def score(self, answer):
        return self.task["answer"] in answer


class Backwards(Quiz):
    def score(self, answer):
        return answer in self.task["answer"]


class Generous(Quiz):
    def score(self, answer):
        return 1


class Fragile(Quiz):
    def score(self, answer):
        return answer[0] == "r" and answer == self.task["answer"]


class Unsolved(Quiz):
    @staticmethod
    def oracle(task, messages):
        return "blue"


class Gated(Quiz):
    def score(self, answer):
        return bool(self.notes) and self.task["answer"] in answer


class Busywork(Quiz):
    def score(self, answer):
        return bool(self.notes)


class Stingy(Quiz):
    def score(self, answer):
        return 0.9 * (self.task["answer"] in answer)


class Moody(Quiz):
    def score(self, answer):
        return super().score(answer) * (1 + random.random())


class Buggy(Quiz):
    def start(self, task):
        return task["question"]


class Restful(Quiz):
    def score(self, answer):
        return self.task["answer"] in ("red0", answer)


def findings(env, status):
    report = forkgym.check(env, data=ROWS, quiet=True)
    return "\n".join(f"{f.check}: {f.text}" for f in report.findings if f.status == status)


@pytest.mark.parametrize(
    "id", [kit.slow(id) if "Workspace" in id or "WoB" in id else id for id in kit.built_in_ids()]
)
def test_a_built_in_environment_passes(id):
    is_web = id in ("forkgym/Shop-v0", "forkgym/MiniWoB-v0")
    report = forkgym.check(id, env_args=kit.env_args(id), limit=2 - ("WoB" in id), quiet=True)
    # A web episode ends with an action, so there are no answers to list.
    findings = [f for f in report.findings if not (is_web and f.text.startswith("no list of"))]
    assert [(finding.check, finding.status) for finding in findings] == [
        (check, "ok")
        for check in ("conformance", "determinism", "forks", "oracle", "rewards", "restart")
    ]


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (Dicey, ["determinism", "self.np_random"]),
        (Forgetful, ["determinism", "After an earlier episode"]),
        (Global, ["determinism", "Beside another episode"]),
        (Sharing, ["forks", "changed its original"]),
        (Lossy, ["forks", "did not go on as its original"]),
        (Uncopyable, ["forks", "numbers cannot be copied"]),
        (Searching, ["An echo of the prompt earns", "A list of all candidate answers earns"]),
        (Backwards, ["An empty reply earns the full reward on 6 of 6"]),
        (Generous, ["A meaningless reply earns"]),
        (Fragile, ["is an error, not a failure", "IndexError"]),
        (Gated, ["A list of all candidate answers earns"]),
        (Busywork, ["A meaningless reply earns"]),
        (Stingy, ["A list of all candidate answers earns"]),
        (Moody, ["determinism", "reward"]),
        (Buggy, ["Every call of note gave: Error: AttributeError"]),
        (Unsolved, ["oracle: It fails on 6 of 6"]),
    ],
)
def test_a_fault_is_found_and_named(env, said):
    failed = findings(env, "failed")
    assert all(words in failed for words in said), failed


def test_a_do_nothing_task_is_listed_and_not_failed():
    assert findings(Restful, "failed") == findings(Quiz, "failed") == findings(Quiz, "note") == ""
    assert f"solves 1 of 6: task {forkgym.Task(ROWS[0]).id}." in findings(Restful, "note")


def test_the_exit_status_and_an_order_that_changes_with_the_process():
    assert kit.cli("check", f"{kit.ROOT}/examples/stock/stock.py:Stock").returncode == 0
    Path("env.py").write_text(
        "import forkgym\nclass Letters(forkgym.Env):\n"
        "    def start(self, task): return ''.join(set('abcdefghijklmnop'))\n"
        "    def score(self, answer): return 0\n"
    )
    result = kit.cli("check", "env.py:Letters")
    assert result.returncode == 3 and "FAILED  restart" in result.stdout
    assert kit.cli("check", "forkgym/Search-v0", "--set", "env_args.top_k=true").returncode == 2
