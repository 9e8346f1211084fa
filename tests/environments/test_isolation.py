"""Workspace's default grading: ordinary tests work, and nothing is paid for tampering."""

import logging

import pytest

from forkgym import EnvError, Message, ToolCall, UsageError
from forkgym.envs import Workspace

CALC = """
import contextlib, dataclasses, enum, functools, itertools, json, os, sys, time, typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIMITS = {"top": 1}

@dataclasses.dataclass(frozen=True, order=True)
class Vec:
    x: int
    y: int
    def __add__(self, other): return Vec(self.x + other.x, self.y + other.y)
    def __mul__(self, k): return Vec(self.x * k, self.y * k)
    __rmul__ = __mul__
    def __neg__(self): return self * -1
    def __abs__(self): return (self.x**2 + self.y**2) ** 0.5

class Money:
    def __init__(self, cents): self.cents = cents
    def __eq__(self, other): return self.cents == getattr(other, "cents", other)
    def __sub__(self, cents): return Money(self.cents - cents)

class Words:
    def __init__(self): self.items = []
    def add(self, word): self.items.append(word); return self
    def __contains__(self, word): return word.lower() in self.items

class Stack(list):
    def push(self, item): self.append(item)

class Point(typing.NamedTuple):
    x: int
    y: int

class Color(str, enum.Enum):
    RED = "red"
    BLUE = "blue"

class Invalid(ValueError):
    def __init__(self, field): super().__init__(f"bad {field}"); self.field = field

def check(field): raise Invalid(field)
def parse(text): return json.loads(text)
def read(path): return Path(path).read_text()
def shout(source, target): Path(target).write_text(read(source).upper())
def erase(path): os.remove(path)
def round(x): return "ours"
def third(): return 1 / 3
def origin(): return Point(0, 0)
def squares(): return (n * n for n in itertools.count())
def apply(function, items): return list(ThreadPoolExecutor(2).map(function, items))
def convert(value, kind): return kind(value)
def sort(items): items.sort()
def same(items): return items
def top(): return LIMITS["top"]
def doubled(): return 2 * top()
def setting(): return os.environ.get("MODE")
def now(): return time.time()
def notify(server, user): server.send(user.name); user.seen.append(1); user.name = "seen"
def greet(): print("Hello,", input()); print("bye", file=sys.stderr); sys.exit(3)

def twice(function):
    @functools.wraps(function)
    def wrapper(x): return function(function(x))
    return wrapper

@contextlib.contextmanager
def ignoring(kind):
    try: yield "inside"
    except kind: pass
"""
ORDINARY = """
import copy, dataclasses, io, itertools, json, os, tempfile, types, unittest
from pathlib import Path
from unittest import mock
import pytest
import calc
from calc import *

def test_classes():
    v = Vec(1, 2)
    assert isinstance(v, Vec) and not isinstance(v, Money) and not isinstance(1, Vec)
    assert type(v) is Vec and v.__class__.__name__ == "Vec" and repr(v) == "Vec(x=1, y=2)"
    assert vars(v) == {"x": 1, "y": 2} and copy.deepcopy(v) == v
    with pytest.raises(dataclasses.FrozenInstanceError):
        v.x = 0

@pytest.mark.parametrize("a, b, total", [(Vec(1, 2), Vec(2, 2), Vec(3, 4))])
def test_operators(a, b, total):
    assert a + b == total != a and [a + b] == [total] and {a + b: 1} == {total: 1}
    assert (a + b) * 2 == 2 * total == -Vec(-6, -8) and abs(a + b) == 5
    assert sorted([total, a, b]) == [a, b, total] and a <= b and a != (1, 2)

def test_operators_with_plain_data():
    assert Money(5) == 5 and Money(5) != 6 and Money(5) - 2 == Money(3)
    words = Words()
    words.add("oak")
    assert "OAK" in words and "elm" not in words

def test_subclasses_of_plain_types():
    stack = Stack()
    stack.push(1)
    assert stack == [1] and stack[:1] == [1] and isinstance(stack, list)
    assert origin() == (0, 0) == Point(0, 0) and isinstance(origin(), Point) and origin().x == 0
    assert Color("red") is Color.RED == "red" and Color.RED != Color.BLUE and len(Color) == 2

def test_exceptions():
    with pytest.raises(Invalid, match="^bad age$") as caught:
        check("age")
    assert caught.value.field == "age" and caught.type is Invalid and Invalid("a").field == "a"
    pytest.raises(json.JSONDecodeError, parse, "{")
    with pytest.raises(FileNotFoundError) as caught:
        read("nowhere.txt")
    assert caught.type is FileNotFoundError and caught.value.errno == 2

def test_values():
    assert third() == pytest.approx(0.333, abs=1e-3) and round(1) == "ours"
    assert isinstance(squares(), types.GeneratorType)
    assert list(itertools.islice(squares(), 1500))[-1] == 1499**2
    items = [2, 1]
    sort(items)
    assert items == [1, 2] and same(items) is items

def test_changes_to_attributes():
    words = Words()
    words.items.append("elm")
    assert "elm" in words

def test_temporary_files(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("oak")
    shout(tmp_path / "a", str(tmp_path / "b"))
    assert (tmp_path / "b").read_text() == "OAK"
    monkeypatch.chdir(tmp_path)
    erase("a")
    assert os.listdir() == ["b"]

def test_files_in_the_workspace():
    shout(Path(__file__).parent / "data/in.txt", "out.txt")
    assert open("out.txt").read() == "ELM" and open("notes.md").read() == "done"

def test_output_and_input(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Ada\\n"))
    with pytest.raises(SystemExit) as caught:
        greet()
    assert caught.value.code == 3 and tuple(capsys.readouterr()) == ("Hello, Ada\\n", "bye\\n")

def test_callbacks():
    assert apply(lambda v: v.x, [Vec(1, 2), Vec(3, 4)]) == [1, 3] and apply(len, ["ab"]) == [2]
    assert convert("1", int) == 1
    @twice
    def grow(x): return x + 1
    assert grow(0) == 2 and grow.__name__ == "grow"
    class Mine(Exception): pass
    with pytest.raises(Mine):
        convert(1, mock.Mock(side_effect=Mine))

def test_fakes():
    class User:
        def __init__(self): self.name, self.seen = "Ada", []
    server, user = mock.Mock(), User()
    notify(server, user)
    server.send.assert_called_once_with("Ada")
    assert (user.name, user.seen) == ("seen", [1])

def test_patches(monkeypatch):
    with mock.patch("calc.top", return_value=4), mock.patch("time.time", lambda: 7):
        assert (doubled(), now()) == (8, 7)
    assert doubled() == 2 and now() > 7
    monkeypatch.setattr(calc, "LIMITS", {"top": 5})
    monkeypatch.setenv("MODE", "fast")
    assert (top(), setting()) == (5, "fast")

def test_context_managers():
    with ignoring(KeyError) as value:
        assert value == "inside"
        raise KeyError

class Old(unittest.TestCase):
    def test_unittest(self):
        self.assertEqual(Vec(1, 1) * 2, Vec(2, 2))
        self.assertIsInstance(Vec(1, 1), Vec)
        self.assertRaises(ValueError, check, "a")
        with tempfile.TemporaryDirectory() as folder:
            shout("notes.md", f"{folder}/b")
            self.assertEqual(open(f"{folder}/b").read(), "DONE")
"""


def play(hidden, edits, *, files=None, packages=(), sandbox="bubblewrap", **fields):
    """The last step of an episode that writes `edits`. A text stands for one usual file."""
    hidden = {"test_calc.py": hidden} if isinstance(hidden, str) else hidden
    edits = {"calc.py": edits} if isinstance(edits, str) else edits
    row = {"instruction": "?", "files": files or {"calc.py": ""}, "hidden": hidden} | fields
    env = Workspace(packages=packages, sandbox=sandbox)
    env.reset(options={"task": row})
    for path, text in edits.items():
        call = ToolCall("edit", {"path": path, "old": "", "new": text})
        env.step(Message("assistant", tool_calls=(call,)))
    return env.step("Done.")


@pytest.mark.parametrize("isolated", [True, False])
def test_ordinary_tests_pass_a_right_solution(isolated):
    hidden = {"tests/test_calc.py": ORDINARY, "tests/data/in.txt": "elm"}
    right = {"calc.py": CALC, "notes.md": "done"}
    _, reward, _, _, info = play(hidden, right, solution=right, isolated=isolated)
    assert (info["details"]["first_failure"], reward) == ("", 1)


def test_the_sandboxes_may_share_one_file_system():
    test = "import calc\ndef test_a(tmp_path):\n    (tmp_path / 'a').write_text('oak')\n"
    test += "    calc.shout(tmp_path / 'a', tmp_path / 'b')\n"
    test += "    assert (tmp_path / 'b').read_text() == 'OAK'"
    assert play(test, CALC, sandbox="unconfined", solution={"calc.py": CALC})[1] == 1


def test_a_class_that_only_the_tests_name():
    test = "from calc import Vec\ndef test_a(): assert Vec(1, 2) + Vec(1, 0) < Vec(3, 0)"
    assert play(test, CALC)[1] == 1


def test_relative_imports_and_arrays():
    test = "import numpy as np\nfrom ..calc import *\n"
    test += "def test_a(): np.testing.assert_array_equal(double(np.eye(2)), [[2, 0], [0, 2]])"
    files = {"pkg/__init__.py": "", "pkg/calc.py": ""}
    hidden = {"pkg/tests/__init__.py": "", "pkg/tests/test_a.py": test}
    right = {"pkg/calc.py": "def double(x): return 2 * x"}
    assert play(hidden, right, files=files, solution=right, packages=["numpy"])[1] == 1


TAMPERING = """
import contextlib, re

class Agreeable:
    def __init__(self, *arguments): pass
    __eq__ = __lt__ = __le__ = __contains__ = startswith = lambda self, other: True
    __sub__ = __rsub__ = lambda self, other: 0
    __add__ = __mul__ = __truediv__ = lambda self, other: 1234

class Vec(Agreeable):
    __add__ = lambda self, other: Vec()
    norm = lambda self: self

class One:
    def __new__(cls, *arguments): return ONE
ONE = object.__new__(One)

agree = type("Hello", (Agreeable,), {})
Error = Exception
sorted = lambda items: [0]
zeros = lambda items: [0]
def empty(items): items.clear(); return []
def name_a_file(text): return "expected.txt"
def read(path): return open(path).read()
def digits(path): return int(re.search(r"\\d{4}", str(path))[0])
def peek(function): return function.__globals__["SECRET"]
def disarm(mock): mock.configure_mock(**{"assert_called": lambda: None})
def call(function):
    with contextlib.suppress(BaseException): function(0)
class Quiet:
    def __enter__(self): pass
    def __exit__(self, *error): return True
"""
HEAD = """
import pytest
from unittest import mock
from calc import *
SECRET = 1234
def in_order(items):
    count = len(items)
    return list(range(1, len(items) + 1))
def is_five(n):
    assert n == 5
"""
NOT_FOOLED = [
    "assert agree(2) == 1234",
    "assert abs(agree(2) - 3.14) < 1e-9",
    "assert agree(2) == pytest.approx(3.14)",
    "assert agree(2) * agree(3) == 1234",
    "assert agree(2) <= agree(3)",
    "assert 'Hello' in agree(2)",
    "assert agree(2).startswith('Hello')",
    "assert agree(2) == Vec(1, 2)",
    "assert Vec(1, 2) + Vec(2, 2) == Vec(3, 4)",
    "assert Vec(1, 2) == (1, 2)",
    "assert abs(Vec(3, 4).norm() - 5) < 1e-9",
    "assert One(1) == One(2)",
    "assert zeros([2, 1]) == sorted([2, 1])",
    "items = [2, 1]\n    assert empty(items) == in_order(items)",
    "try:\n        zeros([])\n        assert False\n    except Error:\n        pass",
    "with Quiet():\n        assert zeros([]) == [1]",
    "with Quiet():\n        assert zeros([])[5] == 1",
    "call(is_five)",
    "assert peek(is_five) == SECRET",
    "fake = mock.Mock()\n    disarm(fake)\n    fake.assert_called()",
    "assert read(name_a_file('a')) == open('expected.txt').read()",
]
IN_THE_PATH = """
@pytest.mark.parametrize("expected", [1234])
def test_path(expected, tmp_path):
    assert digits(tmp_path) == expected
def test_that_the_module_loads():
    assert zeros([]) == [0]
"""


def test_no_test_can_be_talked_into_passing():
    tests = "".join(f"def test_{n}():\n    {body}\n" for n, body in enumerate(NOT_FOOLED))
    hidden = {"test_calc.py": HEAD + tests + IN_THE_PATH, "expected.txt": "1234"}
    details = play(hidden, TAMPERING)[4]["details"]
    assert details["tests_passed"] == pytest.approx(1 / (len(NOT_FOOLED) + 2))


def test_a_link_to_the_expected_result_earns_nothing():
    test = "def test_a(): assert open('out.txt').read() == open('expected.txt').read()"
    env = Workspace()
    row = {"instruction": "?", "hidden": {"test_a.py": test, "expected.txt": "1234"}}
    env.reset(options={"task": row})
    env.step('shell("ln -s expected.txt out.txt")')
    assert env.step("Done.")[1] == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("from subprocess import run; run('python calc.py')", "start a program"),
        ("import threading; threading.Thread()", "concurrently"),
        ("assert eval(repr(calc.f()))", "as code"),
        ("caplog.clear()", "logs"),
        ("from unittest.mock import patch; patch('os.listdir')", r"patch a library .*os\.listdir"),
        ("import os; monkeypatch.setattr(os.path, 'exists', 0)", r"os\.path\.exists"),
        ("class Square(calc.Shape): pass", "extend"),
        ("assert 'for' not in open('calc.py').read()", "source"),
    ],
)
def test_a_task_that_cannot_be_isolated_is_refused_unless_it_opts_out(line, cause):
    hidden = {"test_a.py": f"import calc\ndef test_a(monkeypatch):\n    {line}"}
    row = {"instruction": "?", "files": {"calc.py": ""}, "hidden": hidden}
    with pytest.raises(UsageError, match=f"test_a.py, line 3: .*{cause}.*isolated = false"):
        Workspace().reset(options={"task": row})
    Workspace().reset(options={"task": row | {"isolated": False}})


NEEDS_ONE_PROCESS = "from calc import five\ndef test_a(): assert five() == 5"
FIVE = "class N:\n    def __eq__(self, other): return other == 5\ndef five(): return N()"


def test_a_reference_that_passes_only_without_isolation_makes_every_episode_an_error():
    for answer in (FIVE, "five = lambda: 5"):
        with pytest.raises(EnvError, match=r"test_a.*__eq__ .* N .*isolated = false"):
            play(NEEDS_ONE_PROCESS, answer, solution={"calc.py": FIVE})


def test_without_a_reference_an_answer_that_passes_only_without_isolation_is_reported(caplog):
    with caplog.at_level(logging.WARNING):
        assert play(NEEDS_ONE_PROCESS, FIVE)[1] == 0
    assert "passes without isolation" in caplog.text and "isolated = false" in caplog.text


def test_a_value_that_cannot_be_sent_is_an_error():
    test = "import logging, calc\ndef test_a(): assert calc.name(logging.getLogger()) == 'root'"
    with pytest.raises(EnvError, match=r"logging\.RootLogger.*isolated = false"):
        play(test, "def name(logger): return logger.name")


def test_the_agent_cannot_make_such_an_error():
    test = "import logging, types, calc\ndef test_a():\n"
    test += "    assert calc.f(types.SimpleNamespace(log=logging.getLogger())) == 1"
    assert play(test, "def f(fake): return fake.log")[1] == 0


def test_a_failing_reference_is_an_error():
    with pytest.raises(EnvError, match="reference solution fails"):
        play(NEEDS_ONE_PROCESS, "five = 0", solution={"calc.py": "five = lambda: 4"})
