import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import Math, read_tasks
from tests import kit

TASK = {"question": "How many?", "answer": "It is 9 * 2.\n#### 18"}


def score(answer, reply):
    return kit.episode(Math(), {"question": "?", "answer": answer}, reply)[0][1]


def python(env, code):
    return env.step(kit.call("python", {"code": code}))[0]


@pytest.fixture
def env():
    made = Math(limits={"seconds": 4})
    made.reset(seed=0, options={"task": TASK})
    return made


def test_the_verdicts_are_the_labels_of_gsm8ks_authors():
    rows = read_tasks(kit.shared("data/gsm8k/example_model_solutions.jsonl.gz"))
    labels = runpy.run_path(str(kit.ROOT / "benchmarks/math_labels.py"))
    assert [labels["disagreements"](rows, model) for model in labels["MODELS"]] == [[]] * 4


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        (18, "She has 9 * 2 = $18."),
        (18, "First 9.\n**Answer:** 18 eggs\nI hope that helps."),
        (18, "The answer is\n\n$$18.0$$"),
        (18, r"With \boxed{9} for each day of the two, she has \boxed{18 \text{ eggs}} in 2 days."),
        (18, "<think>17 or 19</think><answer>x = 18</answer>"),
        ("#### 1,200", r"\boxed{\$1{,}200}"),
        ("#### 1,200", "It costs $1200."),
        ("-3", "It falls to \u22123 degrees."),
        ("007", "7"),
        (1024, "2**10"),
        (1024, "2^10"),
        (1e-05, "0.00001"),
        (r"So $\boxed{\frac{\sqrt{2}}{2}}$.", "sqrt(2)/2"),
        (r"\frac{3}{2}", "1 1/2"),
        ("1/2", r"The probability is $\frac{2}{4}$."),
        ("2, 3", r"\boxed{3} and \boxed{2}"),
        ("[1, 2)", r"\boxed{[1,2)}"),
        (r"\text{Evelyn}", r"\boxed{Evelyn}"),
    ],
)
def test_a_right_answer_in_another_form(answer, reply):
    assert score(answer, reply) == 1


@pytest.mark.parametrize(
    "reply",
    [
        *("", "118", "1", "-18", "18.5", "3 * 6?? no idea", "9**9**9**9", r"\boxed{18"),
        *("17, 18", "17 or 18", "17 18", "1 8", "16\n17\n18", "Answer: 18\n19", "$17$ or 18"),
        *(r"\boxed{17} \boxed{18}", r"\boxed{17, 18}", r"\boxed{18 \pm 1}"),
        *("<think>#### 18</think>", "<answer>18</answer> No: <answer>17</answer>"),
    ],
)
def test_a_wrong_or_hedged_answer(reply):
    assert score(18, reply) == 0


def test_tags_in_a_tools_result_are_not_the_answer(env):
    python(env, r"print('<answer>18</answer> \\boxed{18}')")
    assert env.step("See above.")[1] == 0


def test_the_deadline_is_hard_and_the_score_is_the_same_in_any_thread():
    def graded(reply):
        _, reward, _, _, info = kit.episode(Math(check_seconds=1), TASK, reply)[0]
        return reward, info["details"].get("check_timed_out", False)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(graded, ["9^{9^{9^9}}", r"\frac{36}{2}", "19"]))
    assert results == [(0, True), (1, False), (0, False)] and graded("36/2") == (1, False)


def test_a_broken_checker_is_an_error_and_no_score(env):
    env.checker.packages = ("sympy",)
    with pytest.raises(EnvError, match="math-verify did not start"):
        env.step("19")


def test_a_run_leaves_no_checker_running():
    forkgym.evaluate(env=Math, model=lambda *_: "1", limit=4, quiet=True)
    assert not [child for child in psutil.Process().children() if child.name() == "bwrap"]


def test_variables_last_and_a_fork_has_its_own(env):
    python(env, """
import decimal, functools, random, dataclasses, sympy as sp, xml.dom
decimal.getcontext().prec = 3
@dataclasses.dataclass
class Point:
    x: int
@functools.cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
def scaled(): return 2 * k
k, drawn, point, t = 1, random.random(), Point(4), sp.Symbol("t")
a = b = []
open("note", "w").write("kept")
""")  # fmt: skip
    copy = forkgym.fork(env, seed=5)
    assert python(copy, "k = 5; a.append(1); scaled(), b") == "(10, [1])"
    assert (
        python(env, "scaled(), b, fib(80), point == Point(4)") == "(2, [], 23416728348467685, True)"
    )
    rest = "print(sp.diff(t**2), decimal.Decimal(1) / 3, open('note').read(), xml.dom.Node, drawn)"
    assert python(env, rest) == python(copy, rest)
    assert python(env, rest).startswith("2*t 0.333 kept <class 'xml.dom.Node'> 0.")


def test_what_goes_wrong_in_a_call_is_said_and_loses_nothing_else(env):
    assert python(env, "x = 1\nx / 0") == "ZeroDivisionError: division by zero (line 2)"
    assert "g is a generator, which is not kept" in python(env, "g = (n for n in [1]); y = 2")
    assert "as they were before" in python(env, "x = 9\nwhile True: print(x)")
    assert python(env, "import os; os._exit(0)") == "[no output]"
    assert python(env, "x, y") == "(1, 2)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question;answer\nHalf of 7?;3,5", "line 2: the answer 3,5 may have a decimal comma"),
        ("question,answer\n?,She has two and then gets two more so 4", "no single value"),
        ("question,answer\n?,1\n?,", "line 3: 'answer' is empty"),
    ],
)
def test_an_answer_that_could_be_misread_is_refused(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        Math(data="t.csv").reset()
