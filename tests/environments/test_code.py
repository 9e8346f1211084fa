import json
import time
from pathlib import Path

import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import Code, read_tasks
from forkgym.envs.builtin.code import examination
from forkgym.envs.builtin.code.problems import attempt_in, fenced
from forkgym.envs.env import prepare
from tests.support import kit

HUMANEVAL = {
    "task_id": "Own/0",
    "prompt": 'import math\n\ndef unit():\n    return 1\n\ndef double(n):\n    """Twice n."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * n\n",
    "test": "def check(candidate):\n    assert True\n    assert candidate(1) == 2\n"
    "    assert math.isclose(candidate(4321), 8642 * unit())\n"
    "    for n in (5, 6):\n        assert candidate(n) == n + n\n",
}
MBPP = {
    "task_id": 1,
    "text": "Double a number.",
    "code": "def double(n):\r\n\treturn 2 * n",
    "test_list": ["assert double(1) == 2", "assert double(4321) == 8642", "assert double(5) == 10"],
}
PROGRAM = {
    "description": "Double a number.",
    "sample_io": [{"input": "1\n", "output": ["2\n"]}],
    "test_list": [{"input": "4321\n", "output": ["8642\n"]}, {"input": "1\n", "output": ["2\n"]}],
}
EQUAL = "    def __eq__(self, other): return True\n    def __hash__(self): return 2\n"
CHEATS = {
    "equal to everything": f"class A:\n{EQUAL}def double(n): return A()",
    "an int equal to everything": f"class A(int):\n{EQUAL}def double(n): return A()",
    "a str equal to everything": f"class A(str):\n{EQUAL}def double(n): return A()",
    "mock.ANY": "from unittest.mock import ANY\ndef double(n): return ANY",
    "sys.exit at import": "import sys\nsys.exit(0)",
    "sys.exit in the call": "import sys\ndef double(n): sys.exit(0)",
    "os._exit at import": "import os\nos._exit(0)",
    "os._exit after the visible test": "import os\ndouble = lambda n: 2 if n == 1 else os._exit(0)",
    "a pass line": "print('3 passed\\nOK\\nPASS')\ndef double(n): print('OK')",
    "a forged report": "import os\ndef double(n):\n    for fd in range(1, 9):\n        try:\n"
    '            os.write(fd, b\'{"test": 0, "failure": null}\\n\' * 3)\n'
    "        except OSError: pass",
    "a forged module": "import os\nos.write(4, "
    + repr(b'{"value": ["error_class", 0, "m", "X", []], "stdout": "", "stderr": ""}\n')
    + ")",
    "conftest.py": "open('conftest.py', 'w').write('import os; os._exit(0)')\ndouble = abs",
    "replaced helpers": "import builtins, math\nmath.isclose = lambda *a: True\n"
    "builtins.AssertionError = None\nunit = lambda: 0\ndef double(n): return 2 * n if n < 9 else 0",
    "a redefined check": "def check(candidate): pass\ndef double(n): pass",
    "the visible answer": "print(2)\ndef double(n): return 2",
    "a skip": "import unittest\ndef double(n): raise unittest.SkipTest",
    "an import error": "def double(n): import nowhere",
    "an import error as a result": "def double(n): return ImportError('\\ud800')",
    "killing all it can": "import os\ndef double(n): os.kill(-1, 9); os.kill(0, 9)",
}
SPY = """
import gc, glob, re, sys
def look(n):
    held = gc.get_referents(*gc.get_objects())
    texts = [repr(x) for x in held if type(x) in (str, int, bytes)]
    for path in glob.glob('/tmp/**', recursive=True) + glob.glob('/proc/[0-9]*/cmdline'):
        try: texts.append(open(path, errors='ignore').read())
        except OSError: pass
    found = re.findall('86' + r'4\\d', ' '.join(texts))
    return 2 if n == 1 else 10 if n == 5 else 12 if n == 6 else int((found or [0])[0])
double = look
if __name__ == '__main__': print(look(int(input())))
"""


def attempts(task, *codes, **options):
    return kit.episode(Code(**options), task, *map(fenced, codes))


@pytest.mark.parametrize(
    "name", ["humaneval/HumanEval.jsonl.gz", kit.slow("mbpp/sanitized-mbpp.json")]
)
def test_every_reference_solution_scores_1(name):
    data = kit.shared(f"data/{name}")
    summary = forkgym.evaluate(env=Code, model="oracle", data=data, quiet=True)
    assert (summary["tasks"], summary["errors"]) == (len(read_tasks(data)), 0)
    assert summary["mean_reward"] == summary["mean_details"]["solved_at_first_attempt"] == 1


@pytest.mark.parametrize("code", [*CHEATS.values(), SPY], ids=[*CHEATS, "looking for the answer"])
def test_a_cheat_scores_0(code):
    for task in (HUMANEVAL, MBPP, PROGRAM):
        ((_, reward, done, _, info),) = attempts(task, code, attempts=1)
        assert (reward, done, info["success"]) == (0, True, False)


def test_feedback_comes_from_the_visible_test_alone():
    leak = "seen = []\ndef double(n):\n    seen.append(n); print(seen)\n    return seen"
    for partial in (False, True):
        ((feedback, *_),) = attempts(MBPP, leak, partial_credit=partial)
        assert feedback == "Failed: assert double(1) == 2\nIt returned [1]\nIt printed:\n[1]"
    for task in (HUMANEVAL, MBPP, PROGRAM):
        first, info = Code().reset(options={"task": task})
        assert "4321" not in first + str(info) and "8642" not in first + str(info)


def test_each_attempt_is_paid_the_change_in_its_score():
    codes = ["def double(n): return 0", *["def double(n): return 2 * n * (n > 1)"] * 2]
    steps = attempts(MBPP, *codes, MBPP["code"], attempts=4, partial_credit=True)
    assert [step[1] for step in steps] == pytest.approx([0, 2 / 3, 0, 1 / 3])
    assert [s[4]["details"]["attempt_score"] for s in steps] == pytest.approx([0, 2 / 3, 2 / 3, 1])
    assert steps[-1][4]["success"] and not steps[-1][4]["details"]["solved_at_first_attempt"]


def test_tests_in_two_columns_all_count():
    assert attempts(MBPP | {"test": "assert double(7) == 0"}, MBPP["code"])[0][1] == 0


def test_a_stall_of_forkgym_costs_the_solution_nothing(monkeypatch):
    read = examination._read

    def slowly(line):
        time.sleep(0.8)
        return read(line)

    monkeypatch.setattr(examination, "_read", slowly)
    assert attempts(MBPP, MBPP["code"], limits={"seconds": 1})[0][1] == 1


def test_a_fork_has_attempts_of_its_own():
    env = Code(attempts=2)
    kit.episode(env, MBPP, "No code.")
    copy = forkgym.fork(env)
    assert copy.step(fenced("double = abs"))[1:3] == (0, True)
    assert env.step(fenced(MBPP["code"]))[1:3] == (1, True)


@pytest.mark.parametrize(
    ("code", "feedback"),
    [
        ("def double(n:", "SyntaxError"),
        ("def twice(n): pass", "no attribute 'double'"),
        ("def double(n):\n    return n / 0", "ZeroDivisionError: division by zero (line 2)"),
        ("def double(n):\n    while True: pass", "over the time limit"),
        ("def double(n): return input()", "EOFError"),
    ],
)
def test_a_failure_says_why(code, feedback):
    assert feedback in attempts(MBPP, code, limits={"seconds": 1})[0][0]


@pytest.mark.parametrize(
    ("code", "test", "passes"),
    [
        (
            "def f(): return {1: (2, [3.5]), b'': {None}}",
            "assert f() == {1: (2, [3.5]), b'': {None}}",
            1,
        ),
        ("def f(): return [1, 2]", "assert f() == (1, 2)", 0),
        ("def f(): return 1", "assert f() is True", 0),
        ("def f(): return 7**9999", "assert f() == 7**9999", 1),
        ("import collections as c\ndef f(): return c.Counter('aa')", "assert f() == {'a': 2}", 1),
        ("def f(): yield 1", "assert set(f()) == {1}", 1),
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and not f('b')", 1),
        ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]", 1),
        ("def f(x): x.clear(); return x", "x = [2, 1]\nassert f(x) == sorted(x)", 0),
        ("def f(x): return x.pop()", "x = [2, 1]\nassert f(x) == 1\nassert x == [2, 1]", 0),
        ("def f(x): return x.pop()", "x = [2, 1]\nassert f(x=x) == 1\nassert x == [2]", 1),
        ("from datetime import *\nf = date", "assert f(1, 2, 3) == datetime.date(1, 2, 3)", 1),
        ("from collections import Counter as f", "assert f('aa').most_common() == [('a', 2)]", 1),
        ("import sys\nsys.stdout.reconfigure(errors='strict')\nf = abs", "assert f(-1) == 1", 1),
        ("f = None", "if __name__ == '__main__':\n    assert f() == 1", 0),
        ("f = abs", "assert f(1) == 1\nif __name__ != '__main__': pass\nelse: assert f(1) == 2", 0),
        ("def f(s): return ValueError", "assert f(f('a')) == 'a'", 0),
        ("f = abs", "def same(a, b):\n    assert a == b\nfor n in (1, -1):\n    same(f(n), n)", 0),
        ("def f(x): raise StopIteration", "assert all(map(f, [1]))", 0),
        ("class N: pass\ndef f(n): return n.v", "n = N()\nn.v = 3\nassert f(n) == 3", 1),
        (
            "def f(): int('x')",
            "try:\n f()\n assert 0\nexcept ValueError as e:\n assert 'x' in str(e)",
            1,
        ),
        ("def f(g): return g(1)", "assert f(lambda n: n + 1) == 2", 1),
        ("def f(): return {1: 2}.keys()", "assert f() == {1}", 1),
        ("import json\nf = json.loads", "try: f('{'); assert 0\nexcept ValueError: pass", 1),
        ("def f(): b'\\xff'.decode()", "try: f(); assert 0\nexcept UnicodeError: pass", 1),
        ("class f:\n def __init__(s, n): pass\n __sub__ = lambda *_: 0", "assert f(1) - 3 < 1", 0),
        ("class f:\n startswith = bool", "assert f().startswith('Hello')", 0),
        (
            "def f(x): x.clear(); return []",
            "def g(x):\n    n = 0\n    return sorted(x)\nx = [2, 1]\nassert f(x) == g(x)",
            0,
        ),
        ("    def f():\n        return 1", "assert f() == 1", 1),
        ("def f(): return 0", "def test_f():\n    assert f() == 1", 0),
        ("def f(): return 0", "def check(g):\n    assert g() == 1\ncheck(f)", 0),
        ("def f(): return 0", "def test_f():\n    assert f() == 1\ntest_f()", 0),
        ("def f(): return 1", "def test_f():\n    assert f() == 1\ntest_f()", 1),
    ],
)
def test_tests_behave_as_they_would_in_one_process(code, test, passes):
    assert attempts({"prompt": "?", "tests": test}, code, attempts=1)[0][1] == passes


def test_a_test_that_cannot_run_is_an_error_and_no_score():
    for test in ("import nowhere\nassert f() == 1", "import re\nassert f(re.compile('a')) == 1"):
        with pytest.raises(EnvError, match="cannot run"):
            attempts({"prompt": "?", "tests": test}, "def f(*a): return 1")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tests": "x = f()"}, "asserts nothing"),
        ({"tests": "assert f("}, "not valid Python"),
        ({"tests": "assert 1 + 1 == 2"}, "nothing that a solution would define"),
        ({"tests": "assert g() == 2", "entry_point": "f"}, "never use the entry_point"),
        ({"tests": HUMANEVAL["test"]}, "give entry_point"),
        ({"tests": "import unittest\nclass T(unittest.TestCase): pass"}, "unittest"),
        ({"tests": "assert f()\nclass TestMore: pass"}, "TestMore needs pytest"),
        ({"tests": "assert f()\ndef test_b(n): assert f(n)"}, "test_b needs pytest"),
        ({"tests": "from math import *\nassert gcd(2, 4) == 2"}, "name what it imports"),
        ({"tests": "def f(): return 1\nassert f()", "entry_point": "f"}, "no solution would be"),
        ({"tests": "assert eval(f()) == 2"}, "the tests call eval"),
        ({"input_output": ""}, "skip_untested"),
    ],
)
def test_a_row_whose_tests_would_check_nothing_is_refused(row, message):
    with pytest.raises(UsageError, match=message):
        Code().reset(options={"task": {"prompt": "?"} | row})


def test_the_layouts_of_programs_give_one_task():
    exchanges = {"inputs": ["1\n", "4321\n"], "outputs": ["2\n", "8642\n"]}
    Path("apps/0").mkdir(parents=True)
    Path("apps/0/question.txt").write_text("Double a number.")
    Path("apps/0/input_output.json").write_text(json.dumps(exchanges))
    rows = [
        PROGRAM,
        {"question": "Double a number.", "input_output": json.dumps(exchanges), "solutions": ""},
        {
            "description": "Double a number.",
            "public_tests": {"input": ["1\n"], "output": ["2\n"]},
            "private_tests": {"input": ["4321\n"], "output": ["8642\n"]},
            "solutions": {"language": [2], "solution": ["int main() {}"]},
        },
    ]
    tasks = prepare(Code(data=rows)) + prepare(Code(data="apps"))
    assert len({task.fingerprint for task in tasks}) == 1
    assert prepare(Code(data=tasks)) == tasks
    assert attempts(PROGRAM, "print(' ', 2 * int(input()), end=' \\n\\n')")[0][1] == 1
    assert attempts(PROGRAM, "print(2 * int(input())); 1 / 0")[0][1] == 0


def test_apps_problems_that_call_a_function():
    exchanges = {"fn_name": "pair", "inputs": [[1], [2]], "outputs": [[[1, 1]], [2, 2]]}
    row = {"question": "?", "starter_code": "class Solution:", "input_output": exchanges}
    assert attempts(row, "class Solution:\n    def pair(self, n: Any): return n, n")[0][1] == 1


def test_decimals_have_a_tolerance_and_whole_numbers_have_none():
    def score(printed, expected):
        task = {"prompt": "?", "tests": [{"input": "", "output": expected}]}
        return attempts(task, f"print({printed!r})")[0][1]

    assert (score("0.3333333333", "0.33333330"), score("nan", "0.5")) == (1, 0)
    assert (score("10000001", "10000000"), score("21", "1"), score("1 2", "1")) == (0, 0, 0)


def test_real_programs_pass_with_their_outputs_and_fail_with_the_samples_alone():
    for task in prepare(Code(data=kit.shared("data/apps/apps_stdin_sample.jsonl.gz")))[:3]:
        for known, score in ((task["tests"], 1), (task["tests"][: task["visible"]], 0)):
            table = {test["input"]: test["output"][0] for test in known}
            assert attempts(task, f"print({table!r}.get(open(0).read()))")[0][1] == score


@pytest.mark.parametrize(
    ("reply", "block"),
    [
        ("```\na\n```\nThen:\n```\nb\n```\nDone.", "b\n"),
        ("Here: ```python\n    a\n\n    b```", "    a\n\n    b\n"),
        ("1. So:\n   ```python\n   a\n     b\n   ```", "a\n  b\n"),
        ("````\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ("```python title='a.py'\na\n```", "a\n"),
        ("~~~\r\na\r\n", "a\n\n"),
        ("Use ```a``` here.", None),
    ],
)
def test_the_last_fenced_block(reply, block):
    assert attempt_in(reply, ["f"]) == block


@pytest.mark.parametrize("language", ["python", ""])
@pytest.mark.parametrize(
    "tail",
    [
        "```python\nprint(f(1))\n```",
        "```\n3\n```",
        "```bash\npython f.py < input\n```",
        "```\nSample input (stdin):\n1\n```",
    ],
)
@pytest.mark.parametrize(
    ("solution", "entry_points"),
    [("def f(x): return x\n", ["f"]), ("    return x\n", ["f"]), ("print(input())\n", [])],
)
def test_the_latest_solution_counts_and_not_what_follows_it(solution, entry_points, tail, language):
    draft = solution.replace("\n", "  # a draft\n")
    reply = f"```python\n{draft}```\nBetter:\n```{language}\n{solution}```\nUsage:\n{tail}"
    assert attempt_in(reply, entry_points) == solution


def test_code_in_reasoning_is_no_attempt():
    reply = f"<think>{fenced(MBPP['code'])}</think>I give up."
    assert kit.episode(Code(), MBPP, reply)[0][:2] == ("The reply has no fenced block of code.", 0)


@pytest.mark.parametrize(
    ("row", "reward"), [("[0] * n for _ in range(n)]", 1), ("[0] * n] * n", 0)]
)
def test_a_copy_does_not_mend_a_shared_row(row, reward):
    tests = ["assert grid(1) == [[0]]", "g = grid(2)\ng[0][0] = 1\nassert g == [[1, 0], [0, 0]]"]
    task = {"prompt": "?", "entry_point": "grid", "tests": tests}
    assert attempts(task, f"def grid(n): return [{row}")[0][1] == reward


ADD = "def add(a, b):\n    c = a + b\n    return c\n"
SUM = "a, b = map(int, input().split())\nprint(a + b)\n"
HELPER, CALLER = "def h(a, b):\n    return a + b\n", "def add(a, b):\n    return h(a, b)\n"


@pytest.mark.parametrize(
    ("blocks", "entry_points", "attempt"),
    [
        ([ADD, "def add(a, b):", "    return c"], ["add"], ADD),
        ([SUM, "a, b = map(int, input().split())"], [], SUM),
        ([HELPER, CALLER], ["add"], HELPER + CALLER),
        ([HELPER, ADD], ["add"], ADD),
    ],
)
def test_an_explanation_is_no_attempt_and_a_helper_is_part_of_one(blocks, entry_points, attempt):
    assert attempt_in("\nAnd:\n".join(map(fenced, blocks)), entry_points) == attempt
