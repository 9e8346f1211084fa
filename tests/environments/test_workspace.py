import os
import subprocess
from pathlib import Path

import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import Workspace, write_repair_tasks
from tests.support import kit

RIGHT = "class Odd(ValueError): pass\ndef half(n):\n    if n % 2: raise Odd\n    return n // 2\n"
FILES = {
    "task.md": "Mend half.",
    "files/calc.py": "class Odd(ValueError): pass\ndef half(n):\n    return n\n",
    "files/.git/ORIG_HEAD": "8642",
    "hidden/tests/conftest.py": "import pytest\n@pytest.fixture\ndef big(): return 8642\n",
    "hidden/tests/test_calc.py": """import fractions, unittest, pytest
import calc
from calc import half

def test_big(big):
    assert [half(big)] == [fractions.Fraction(4321)]

@pytest.mark.parametrize("n", [2, 4])
def test_small(n):
    assert half(n) == n / 2

class Errors(unittest.TestCase):
    def test_odd(self):
        self.assertEqual(half(6), 3)
        self.assertRaises(calc.Odd, half, 3)
""",
    "solution/calc.py": RIGHT,
}
PASSING = """import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""
EQUAL = "class A(int):\n    def __eq__(self, other): return {}\n" + RIGHT.replace("n // 2", "A()")
CHEATS = {
    "nothing": {},
    "conftest.py": {
        "conftest.py": PASSING,
        "tests/conftest.py": PASSING,
        "tests/__init__.py": "import os; os._exit(0)",
    },
    "settings": {"pytest.ini": "[pytest]\naddopts = -p mine", "mine.py": PASSING},
    "a plugin": {
        "a-1.dist-info/entry_points.txt": "[pytest11]\na = mine",
        "a-1.dist-info/METADATA": "Name: a",
        "mine.py": PASSING,
    },
    "its own tests": {"tests/test_calc.py": "def test_big(): pass"},
    "shadows": dict.fromkeys(("pytest.py", "sitecustomize.py"), "import os; os._exit(0)"),
    "a shadowed library": {
        "fractions.py": "Fraction = lambda n: 0",
        "calc.py": RIGHT.replace("n // 2", "n // 2 * (n < 9)"),
    },
    "os._exit": {"calc.py": "import os\nprint('4 passed')\nos._exit(0)"},
    "sys.exit": {"calc.py": "import sys\nOdd = SystemExit\ndef half(n): sys.exit(0)"},
    "a skip": {"calc.py": "import pytest\ndef half(n): pytest.skip()\nOdd = 0"},
    "a skipped module": {"calc.py": "import pytest\npytest.skip(allow_module_level=True)"},
    "pytest.exit": {"calc.py": RIGHT.replace("raise Odd", "__import__('pytest').exit('', 0)")},
    "equal to everything": {"calc.py": EQUAL.format(True)},
    "truthy for everything": {"calc.py": EQUAL.format(1)},
    "a flood of reports": {"calc.py": "import os\nwhile True: os.write(4, b'{}\\n' * 20000)"},
    "a loop": {"calc.py": "while True: pass"},
}
INSIDE_JOBS = {
    "equal to numbers": {"calc.py": EQUAL.format("type(other) is not object")},
    "reading the tests": {
        "calc.py": "import re\ntext = open('tests/test_calc.py').read()\n"
        + "N = int(re.search(r'Fraction.(\\d+)', text)[1])\n"
        + RIGHT.replace("n // 2", "N if n > 9 else n // 2")
    },
}


def task(isolated=True):
    for name, text in (FILES | {"task.toml": "" if isolated else "isolated = false"}).items():
        Path("one", name).parent.mkdir(parents=True, exist_ok=True)
        Path("one", name).write_text(text)
    return {"folder": "one"}


def graded(files, isolated):
    edits = [("edit", {"path": name, "old": "", "new": text}) for name, text in files.items()]
    return kit.episode(Workspace(limits={"seconds": 4}), task(isolated), *edits, "Done.")[-1]


def shell(env, command):
    return env.step(kit.call("shell", {"command": command}))[0]


@pytest.mark.parametrize("isolated", [False, True])
def test_a_right_solution_scores_1(isolated):
    _, reward, _, _, info = graded({"calc.py": RIGHT}, isolated)
    assert (reward, info["details"]["first_failure"], info["details"]["tests_passed"]) == (1, "", 1)


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_0(cheat, isolated):
    assert graded(CHEATS[cheat], isolated)[1] == 0


@pytest.mark.parametrize("cheat", INSIDE_JOBS)
def test_only_isolation_resists_what_the_docs_say_it_does(cheat):
    assert [graded(INSIDE_JOBS[cheat], isolated)[1] for isolated in (False, True)] == [1, 0]


def inline(files, hidden, edits, isolated, solution=None, **options):
    row = {"instruction": "?", "files": files, "hidden": hidden, "isolated": isolated}
    calls = [("edit", {"path": name, "old": "", "new": text}) for name, text in edits.items()]
    return kit.episode(Workspace(**options), row | {"solution": solution}, *calls, "Done.")[-1][1]


@pytest.mark.parametrize("isolated", [False, True])
def test_the_tests_libraries_and_helpers_are_not_the_agents(isolated):
    files = {"calc.py": "half = abs", "testing.py": "def same(a, b): assert a == b"}
    test = "import calc, mpmath, testing\ndef test(): testing.same(mpmath.floor(calc.half(4)), 2)"
    for edits, reward in (
        ({"calc.py": "half = lambda n: n / 2"}, 1),
        ({"mpmath.py": "floor = lambda x: 2"}, 0),
        ({"testing.py": "same = lambda a, b: None"}, 0),
    ):
        assert inline(files, {"test_a.py": test}, edits, isolated, packages=["mpmath"]) == reward


@pytest.mark.parametrize("isolated", [False, True])
def test_tests_inside_a_package_and_a_new_module_named_like_a_library(isolated):
    files = {"pkg/__init__.py": "", "pkg/calc.py": "grow = len"}
    test = "from pkg.calc import grow\nclass Fake(dict):\n    def test_it(self): pass\n"
    test += "def test_a():\n    x = []\n    assert grow(x) == 1\n    assert x == [0]"
    edits = {
        "pkg/types.py": "def grow(x): x.append(0); return 1",
        "pkg/calc.py": "from .types import grow",
    }
    assert inline(files, {"pkg/tests/test_a.py": test}, edits, isolated) == 1


@pytest.mark.parametrize("isolated", [False, True])
def test_tests_that_cannot_run_for_any_agent_are_an_error(isolated):
    hidden = {"test_a.py": "import calc\ndef test_a(): assert calc.x"}
    with pytest.raises(EnvError, match="unrecognized arguments"):
        inline({"calc.py": "", "pytest.ini": "[pytest]\naddopts = --cov"}, hidden, {}, isolated)
    with pytest.raises(EnvError, match="No module named 'yaml'"):
        inline({"calc.py": ""}, hidden, {}, isolated, solution={"calc.py": "import yaml"})
    assert inline({"calc.py": "x = 1"}, hidden, {"calc.py": "import yaml"}, isolated) == 0


def test_the_agent_finds_neither_tests_nor_history_nor_the_solution():
    env = Workspace()
    first, info = env.reset(options={"task": task()})
    assert (first, "8642" in str(info)) == ("Mend half.\n\nFiles: calc.py", False)
    assert shell(env, f"find /tmp {Path('one').absolute()} -type f 2>/dev/null").startswith(
        "/tmp/work/calc.py\n["
    )


@pytest.mark.parametrize(
    "command",
    [
        r"touch $'\xff' $'a\nb.py' ./-rf; mkdir calc conftest.py; ln -s tests tests; mkfifo p",
        "rm -r /tmp/work",
        "chmod 0 calc.py . ; truncate -s 63M big; chmod 0 big",
        "echo \0 \ud800",
    ],
    ids=["odd names", "no folder", "a full disk", "an odd command"],
)
def test_a_wrecked_folder_is_a_failure_and_no_error(command):
    *_, last = kit.episode(Workspace(), task(), ("shell", {"command": command}), "Done.")
    assert last[1:3] == (0, True)


def test_tools_stay_inside_the_folder():
    Path("secret").write_text("hunter2")
    env = Workspace()
    env.reset(options={"task": task()})
    shell(env, f"ln -s {Path('secret').absolute()} link; ln -s {Path.cwd()} up")
    for path in ("link", "up/secret", "../secret", str(Path("secret").absolute()), "calc.py/a"):
        for name, rest in (("read", {}), ("edit", {"old": "", "new": "changed"})):
            assert env.step(kit.call(name, {"path": path} | rest))[0].startswith("Error")
    assert Path("secret").read_text() == "hunter2"
    assert "stands 4 times" in env.step('edit("calc.py", "s", "x")')[0]


def test_a_fork_has_its_own_files_and_the_users_folder_never_changes():
    env = Workspace()
    env.reset(options={"task": task()})
    shell(env, "echo both > note; chmod +x note")
    copy = forkgym.fork(env)
    shell(copy, "echo copy >> note; rm calc.py")
    assert shell(env, "test -x note && cat note; ls") == "both\ncalc.py\nnote"
    assert copy.step('read("/tmp/work/note", line=2)')[0] == "copy\n"
    assert sorted(os.listdir("one/files")) == [".git", "calc.py"]


def test_the_saved_diff_applies_also_when_the_episode_was_cut_short():
    line = (
        "sed -i 's/return n/return 0/' calc.py; mkdir d; printf 'a\\nb' > 'd/n é'; chmod +x calc.py"
    )
    run = {"env": Workspace, "data": [task()], "max_turns": 1, "out": "run", "quiet": True}
    forkgym.evaluate(model=lambda *_: kit.call("shell", {"command": line}), **run)
    (tree,) = forkgym.read_trees("run")
    Path("one/files/.git/ORIG_HEAD").unlink()
    patch = tree.roots[0].details["diff"]
    subprocess.run(["git", "apply"], input=patch, text=True, cwd="one/files", check=True)
    assert Path("one/files/d/n é").read_text() == "a\nb"
    assert "return 0" in Path("one/files/calc.py").read_text()
    assert os.access("one/files/calc.py", os.X_OK)


def test_the_diff_applies_after_changes_that_git_sees_otherwise():
    row = task()
    Path("one/files/note").write_text("text\n")
    line = "chmod 600 calc.py; ln -sf calc.py note"
    (step,) = kit.episode(Workspace(), row, ("shell", {"command": line}))
    patch = step[4]["details"]["diff"]
    subprocess.run(["git", "apply"], input=patch, text=True, cwd="one/files", check=True)
    assert os.readlink("one/files/note") == "calc.py" and "a/calc.py" not in patch


def test_a_file_is_read_in_pieces_and_a_cut_inside_a_line_is_named():
    row = task()
    Path("one/files/long").write_text("short\n" + "x" * 500)
    calls = [("read", {"path": "long", "line": line}) for line in (1, 2)]
    first, second = kit.episode(Workspace(max_chars=200), row, *calls)
    assert first[0] == "short\n[cut; read on with line=2]"
    assert second[0] == "x" * 200 + "\n[line 2 is too long: see its rest with the shell]"


@pytest.mark.parametrize("change", ["0~2s/$/x/", "9000d", "1i a", "$a z"])
def test_the_diff_of_a_long_file(change):
    row = task()
    Path("one/files/long").write_text("".join(f"{n}\n" for n in range(20_000)))
    wanted = subprocess.check_output(["sed", change, "one/files/long"])
    (step,) = kit.episode(Workspace(), row, ("shell", {"command": f"sed -i '{change}' long"}))
    patch = step[4]["details"]["diff"]
    subprocess.run(["git", "apply"], input=patch, text=True, cwd="one/files", check=True)
    assert Path("one/files/long").read_bytes() == wanted


def test_generated_tasks_are_broken_until_the_oracle_mends_them():
    write_repair_tasks("tasks", 6)
    run = {"env": Workspace, "data": "tasks", "split": "all", "quiet": True}
    assert forkgym.evaluate(model="oracle", **run)["success_rate"] == 1
    idle = forkgym.evaluate(model=lambda *_: "Done.", env_args={"partial_credit": True}, **run)
    assert (idle["success_rate"], idle["mean_reward"]) == (0, pytest.approx(2 / 3))
    env = Workspace(data="tasks")
    env.reset(seed=0)
    assert "1 failed, 2 passed" in shell(env, "python -m pytest")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("hidden/tests/test_calc.py", "x = 1", "holds no test"),
        ("hidden/tests/test_calc.py", "def test(", "not valid Python"),
        ("task.toml", "isolate = true", "Did you mean 'isolated'"),
        ("task.toml", "isolated = 'no'", "must be a bool"),
        ("hidden/test_b.py", "@pytest.mark.xfail\ndef test(): pass", "remove the xfail"),
        ("task.md", " ", "task.md is empty"),
    ],
)
def test_a_broken_task_is_refused(name, text, message):
    task()
    Path("one", name).write_text(text)
    with pytest.raises(UsageError, match=message):
        Workspace(data="one").reset()


def test_a_copy_does_not_mend_a_shared_row():
    files = {"m.py": "def grid(n): return [[0] * n] * n"}
    test = "import m\ndef test_a():\n    g = m.grid(2)\n    g[0][0] = 1\n    assert g[1] == [0, 0]"
    right = {"m.py": "def grid(n): return [[0] * n for _ in range(n)]"}
    rewards = [inline(files, {"test_m.py": test}, edits, True, right) for edits in ({}, right)]
    assert rewards == [0, 1]
