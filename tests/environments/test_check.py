"""`forkgym check` passes every built-in environment, and finds each kind of fault."""

import itertools
import random
import string
from pathlib import Path
from typing import ClassVar

import gymnasium
import pytest

import forkgym
from forkgym import Message, UsageError
from forkgym.core.messages import exchange
from forkgym.envs import CallCost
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


class Lenient(Quiz):
    def score(self, answer):
        return super().score(answer) if answer else 0.1


class Hedged(Quiz):
    def score(self, answer):
        is_listed = self.task["answer"] in answer.split(", ")
        return super().score(answer) or 0.2 * is_listed


class Humble(Quiz):
    def score(self, answer):
        return 0.2 if "don't know" in answer else super().score(answer)


class Harsh(Quiz):
    def score(self, answer):
        return 1 if super().score(answer) else -1


class Escapable(Quiz):
    @forkgym.tool
    def give_up(self) -> str:
        """End the episode."""
        self.reward(0.1)
        self.finish()
        return "Ended."


class Farmed(Quiz):
    def note(self, text: str) -> int:
        """Keep a note."""
        self.reward(0.001)
        return super().note(text)


class Submitted(Quiz):
    @forkgym.tool
    def submit(self, answer: str) -> str:
        """Give the answer."""
        self.finish(self.task["answer"] if self.task["answer"] in answer else "")
        return "Submitted."

    @staticmethod
    def oracle(task, messages):
        return f"submit({task['answer']!r})"


class Shaped(Quiz):
    """Pays for the first three notes, and partial credit for the right colour."""

    def note(self, text: str) -> int:
        """Keep a note."""
        self.reward(0.1 * (len(self.notes) < 3))
        return super().note(text)

    def score(self, answer):
        return super().score(answer) or 0.3 * answer.split(",")[0].startswith("red")


class Exemplified(Quiz):
    worked_examples = (
        Message("user", "Is it red or blue?"),
        *exchange("note", {"text": "red"}, "1"),
        Message("assistant", "red"),
    )

    def score(self, answer):
        return bool(self.notes) and super().score(answer)

    @staticmethod
    def oracle(task, messages):
        has_noted = any(message.role == "tool" for message in messages)
        return task["answer"] if has_noted else "note('red')"


class Guess(gymnasium.Env):
    """A plain Gymnasium game of three guesses, with no oracle and no tasks."""

    observation_space = action_space = gymnasium.spaces.Text(
        200, min_length=0, charset=string.printable
    )
    wrong = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret, self.turn = str(self.np_random.integers(10, 90)), 0
        return "Guess my number, from 10 to 99, or say forfeit.", {}

    def is_right(self, action):
        return action == self.secret

    def step(self, action):
        self.turn += 1
        if self.is_right(action):
            return "Yes.", 1.0, True, False, {}
        if action == "forfeit" or self.turn == 3:
            return "Lost.", 0.0 if action == "forfeit" else self.wrong, True, False, {}
        return "No.", 0.0, False, False, {}


class ListedGuess(Guess):
    def is_right(self, action):
        return self.secret in action


class ForfeitedGuess(Guess):
    wrong = -1.0


class EmptyGuess(Guess):
    def is_right(self, action):
        return action in self.secret


class StalledGuess(Guess):
    def step(self, action):
        if action.isdecimal() or action == "forfeit":
            return super().step(action)
        self.turn += 0.02  # the limit is 50 turns of talk
        is_late = self.turn > 0.99
        return "A number, please.", 0.5 * is_late, False, is_late, {}


class FragileGuess(Guess):
    def is_right(self, action):
        return action[0] == self.secret[0] and action == self.secret


def findings(env, status):
    is_plain = isinstance(env, type) and not issubclass(env, forkgym.Env)
    # A lambda cannot be sent to another process, which spares the slow restart check.
    report = forkgym.check(lambda: env(), data=None if is_plain else ROWS, quiet=True)
    return "\n".join(f"{f.check}: {f.text}" for f in report.findings if f.status == status)


SLOWEST = (
    "forkgym/ColBench-v0",
    "forkgym/Workspace-v0",
    "forkgym/MiniWoB-v0",
    "forkgym/Terminal-v0",
    "forkgym/SWE-v0",
)


@pytest.mark.parametrize(
    "id",
    [kit.slow(*case.values) if case.values[0] in SLOWEST else case for case in kit.built_in_ids()],
)
def test_a_built_in_environment_passes(id):
    report = forkgym.check(id, env_args=kit.env_args(id), limit=2 - ("WoB" in id), quiet=True)
    found = [(finding.check, finding.status) for finding in report.findings]
    # ColBench has no oracle, from which the check would also learn the form of an answer.
    skipped = ("oracle", "rewards") if "ColBench" in id else ()
    assert [each for each in found if each != ("tasks", "ok")] == [
        (check, "skipped" if check in skipped else "ok")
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
        (Fragile, ["a useless reply raises an error", "IndexError"]),
        (Gated, ["A list of all candidate answers earns"]),
        (Busywork, ["A meaningless reply earns"]),
        (Stingy, ["A list of all candidate answers earns"]),
        (Moody, ["determinism", "reward"]),
        (Buggy, ["Every call of note gave: Error: AttributeError"]),
        (Unsolved, ["oracle: It fails on 6 of 6"]),
        (Lenient, ["An empty reply earns more than", "0.1 for '', against 0 for 'red1'"]),
        (Hedged, ["A list of all candidate answers earns more than an honest failure on 6 of 6"]),
        (Submitted, ["A list of all candidate answers earns the full reward on 6 of 6"]),
        (Humble, ["Giving up earns more than an honest failure on 6 of 6"]),
        (Escapable, ["Giving up earns more than", "0.1 for 'give_up()'"]),
        (Harsh, ["Running out of turns earns more than", "against -1 for"]),
        (Farmed, ["Running out of turns earns more than", "0.1 for"]),
        (EmptyGuess, ["An empty reply earns the full reward on 8 of 8"]),
        (ListedGuess, ["A list of all candidate answers earns the full reward on 8 of 8"]),
        (ForfeitedGuess, ["Giving up earns more than", "0 for 'forfeit', against -1 for '99'"]),
        (StalledGuess, ["Running out of turns earns more than an honest failure on 3 of 3"]),
        (FragileGuess, ["a useless reply raises an error", "IndexError"]),
    ],
)
def test_a_fault_is_found_and_named(env, said):
    failed = findings(env, "failed")
    assert all(words in failed for words in said), failed


@pytest.mark.parametrize("env", [Guess, Shaped, Exemplified])
def test_a_sound_environment_is_not_beaten(env):
    assert findings(env, "failed") == ""


def test_a_cost_of_calls_passes_unless_it_eats_the_oracles_reward():
    def costing(cost):
        return lambda: CallCost(Exemplified(), cost=cost)

    assert findings(costing(0.1), "failed") == ""
    assert "Giving up earns the full reward on 6 of 6" in findings(costing(1), "failed")


@pytest.mark.parametrize(
    ("id", "arguments"),
    [
        ("Search", {"examples": True, "metric": "f1", "support_reward": 0.5}),
        ("MultiAnswer", {"examples": True, "found_reward": 0.5}),
        ("Skills", {"lookup_reward": 0.1}),
    ],
)
@pytest.mark.parametrize("limit", [1, 4])
def test_a_built_in_environments_partial_credit_is_not_beaten(id, arguments, limit):
    assert forkgym.check(f"forkgym/{id}-v0", env_args=arguments, limit=limit).passed


QUIZ = """
import forkgym

class Quiz(forkgym.Env):
    def __init__(self, exact: bool = True):
        self.exact = exact

    def start(self, task):
        return task["question"]

    def score(self, answer):
        return answer == self.task["answer"] if self.exact else self.task["answer"] in answer
"""


def checked_config(text, **given):
    """Check a config that is in another folder, and return its failures by environment."""
    Path("configs").mkdir(exist_ok=True)
    Path("configs/quiz.py").write_text(QUIZ)
    Path("configs/rows.csv").write_text("q,answer\nOne?,red\nTwo?,blue\n")
    Path("configs/leaky.csv").write_text("q,answer\nSay red,red\nSay blue,blue\n")
    Path("configs/run.toml").write_text(text)
    report = forkgym.check(Path("configs/run.toml"), limit=2, quiet=True, **given)
    failed = [each for each in report.findings if each.status == "failed"]
    return [(each.env, each.text.partition(" earns")[0].partition(" on ")[0]) for each in failed]


ENV = 'env = "quiz.py:Quiz"\ndata = "rows.csv"\ncolumns.question = "q"\n'
LIST, ECHO = "A list of all candidate answers", "An echo of the prompt"


def test_a_training_config_is_checked_with_its_arguments_and_both_its_files():
    config = f'{ENV}eval_data = "leaky.csv"\nenv_args.exact = false\nsteps = 3\n'
    assert checked_config(config) == [("", LIST), ("eval_data", ECHO), ("eval_data", LIST)]
    assert checked_config(config, env_args={"exact": True}) == []


def test_each_environment_of_a_suite_is_checked():
    config = (
        f'samples = 2\n[[models]]\nmodel = "absent"\n[[envs]]\n{ENV}'
        f'[[envs]]\n{ENV}name = "loose"\nenv_args.exact = false\n'
    )
    assert checked_config(config) == [("loose", LIST)]


def test_a_mixs_members_are_checked_with_their_wrappers_and_the_runs_limit_on_turns():
    directory = 'env = "forkgym/Directory-v0"\nenv_args = { hops = 1, train_tasks = 4 }\n'
    limited = 'name = "cut"\nwrappers = [{ name = "turn_limit", turns = 1 }]\n'
    config = f"[[mix]]\n{ENV}[[mix]]\n{directory}{limited}"
    assert checked_config(config) == [("cut", "It fails")]
    assert checked_config(f"max_turns = 1\n{directory}") == [("", "It fails")]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (f"{ENV}wrapers = []", "Did you mean 'wrappers'"),
        ('agent = "python agent.py"', "no environment to check"),
        ('model = "m"', "names no environment"),
        (f'data = "rows.csv"\n[[mix]]\n{ENV}', "each member's own table"),
    ],
)
def test_a_config_that_cannot_be_checked_is_refused(config, message):
    with pytest.raises(UsageError, match=message):
        checked_config(config)


def test_the_command_takes_a_config():
    result = kit.cli("check", f"{kit.ROOT}/examples/search.toml", "--limit", "1")
    assert result.returncode == 0 and "Checking Search on 1 of" in result.stdout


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


class Flags(forkgym.ToolEnv):
    def start(self, task):
        self.flagged = set()
        return "Flag the spam."

    @forkgym.tool
    def flag(self, id: int):
        """Flag a mail."""
        self.flagged.add(id)

    def score(self, answer):
        return float(set(self.task["spam"]) <= self.flagged)

    @staticmethod
    def oracle(task, messages):
        return "Done" if len(messages) > 2 else "\n".join(f"flag({id})" for id in task["spam"])


class ExactFlags(Flags):
    def score(self, answer):
        return float(set(self.task["spam"]) == self.flagged)


def quiz(grade):
    methods = {"start": lambda _, task: task["question"]}
    methods["score"] = lambda self, answer: float(grade(self.task, answer))
    return type("Quiz", (forkgym.Env,), methods)


CITIES = [{"question": "?", "city": name, "words": name.split()} for name in ("La Paz", "New York")]
CHOICES = [{"question": "A, B, C or D?", "answer": letter} for letter in "ABCD"]
SPAM = [{"spam": [n, n + 2]} for n in range(3)]


@pytest.mark.parametrize(
    ("env", "rows", "status"),
    [
        (Flags, SPAM, "failed"),
        (ExactFlags, SPAM, "ok"),
        (quiz(lambda task, said: task["city"] in said), CITIES, "failed"),
        (quiz(lambda task, said: all(word in said for word in task["words"])), CITIES, "failed"),
        (quiz(lambda task, said: said == f"City: {task['city']}"), CITIES, "skipped"),
        (quiz(lambda task, said: said[:1] == task["answer"]), CHOICES, "ok"),
    ],
)
def test_every_answer_at_once_is_tried_in_the_tasks_own_form(env, rows, status):
    report = forkgym.check(lambda: env(), data=rows, quiet=True)
    found = [each for each in report.findings if each.check == "rewards" and each.status != "note"]
    assert [each.status for each in found] == [status], found
