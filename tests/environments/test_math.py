import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import Math, read_tasks
from forkgym.envs.builtin.math import answers
from forkgym.envs.env import prepare
from tests.support import kit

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


@pytest.mark.slow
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
        (5, r"\boxed{5 m}"),
        (-18, "The answer is negative 18"),
        (18, "First \\boxed{3}.\n\\[ 3 \\times 6 = \\boxed{18} \\]"),
        (r"\frac{1}{3} \pi r^2 h", r"\boxed{\frac{\pi h r^2}{3}}"),
        (r"\frac{\sqrt{3}}{4} s^2", r"\boxed{\frac{s^2\sqrt{3}}{4}}"),
        (r"2\sqrt{3} \text{ cm}", r"\boxed{\sqrt{12}}"),
        (r"\text{June 20}", r"\boxed{june 20}"),
        (r"\text{(E)}", r"\boxed{E}"),
        ("a^2 + abc", r"\boxed{abc + a^2}"),
        ("6 + 9i", "6+9 i"),
        (18, "#### Step 2\nShe makes 18 dollars a day."),
        (18, "#### Final Answer\nShe makes $18."),
        (18, "Answer: 18\n\nI hope that answer is helpful!"),
        (18, "The answer is:\n\\[\n18\n\\]"),
        (18, "```\n18\n```"),
        (18, r"\boxed{9} eggs, so \boxed{18 eggs}"),
        (18, r"\boxed{18\,\text{cm}^2}"),
        (r"18\pi", r"The answer is 18\pi square units"),
        ("x^2 -4", r"\boxed{(x-2)(x+2)}"),
        (r"90^\circ", "\\boxed{90\u00b0}"),
        (r"\sqrt{2}", "\\boxed{\u221a2}"),
        (r"so $\boxed 9$.", "9.0"),
        ("#### 4\nThe answer is: 4", "4.0"),
        ("9 (apples)", "9.0"),
        ("1.5 million", "1,500,000"),
        ("\uff11\uff18", "18.0"),
        (r"$\boxed{2}$ and, by the same argument, $\boxed{5}$.", r"\boxed{5, 2}"),
        ("1/3", "0.333333"),
        (r"\infty", r"\boxed{+\infty}"),
        (0, "0.0"),
        (25, r"\boxed{25\%}"),
        (r"4:30 \text{ p.m.}", "4:30 PM"),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}"),
        (1024, "2**10"),
        (1024, "2^10"),
        (1e-05, "0.00001"),
        (r"So $\boxed{\frac{\sqrt{2}}{2}}$.", "sqrt(2)/2"),
        (r"\frac{3}{2}", "1 1/2"),
        ("1/2", r"The probability is $\frac{2}{4}$."),
        (70000, r"\boxed{\mathbf{70,000}}"),
        (70000, r"\boxed{x=70,000}"),
        (70000, r"\boxed{\$\,70{,}000}"),
        (18, r"\boxed{\$18/\text{day}}"),
        (18, r"\boxed{18\,\mathrm{m/s^2}}"),
        (18, r"\boxed{\text{Total} = 18}"),
        (18, r"\boxed{18} or 1800 cents"),
        (18, "The answer is 18.\nTo check the answer: 18 / 2 = 9"),
        ("1/3", r"\boxed{0.\overline{3}}"),
        (r"1.1\overline{6}", r"\boxed{\frac{7}{6}}"),
        ("2, 3", r"\boxed{3} and \boxed{2}"),
        ("[1, 2)", r"\boxed{[1,2)}"),
        (r"\text{Evelyn}", r"\boxed{Evelyn}"),
        (12, "\\boxed{12}\n\nI have put it in \\boxed{}, as you asked."),
        (12, "As \\boxed{...} wants:\nAnswer: 12"),
        ("100, 200", r"\boxed{100,200}"),
        (100200, r"\boxed{100,200}"),
        (18000, r"\boxed{18\text{k}}"),
        (300, r"\boxed{300\text{ K}}"),
        (18, r"\boxed{x = 18.0 = 18}"),
        (18, "After selling half, she has won 18 times."),
    ],
)
def test_a_right_answer_in_another_form(answer, reply):
    assert score(answer, reply) == 1
    tasks = prepare(Math(data=[{"question": "?", "answer": answer}]))
    assert prepare(Math(data=tasks)) == tasks  # as when a run's stored tasks are read


@pytest.mark.parametrize(
    "reply",
    [
        *("", "118", "1", "-18", "18.5", "3 * 6?? no idea", "9**9**9**9", r"\boxed{18"),
        *("17, 18", "17 or 18", "17 18", "1 8", "16\n17\n18", "Answer: 18\n19", "$17$ or 18"),
        *(r"\boxed{17} \boxed{18}", r"\boxed{17, 18}", r"\boxed{18 \pm 1}"),
        *(r"\boxed{18 \text{ or 17}}", r"\boxed{18 \text{, or maybe 17}}", "It is 17 or x = 18"),
        *(r"\boxed{17} or, if I misread it, \boxed{18}", "The answer is not 18.", "At least 18"),
        *(r"\boxed{18 \text{ million}}", r"It is 18\pi square units", "It is 18 thousand"),
        *("It is \u201318 degrees", "It is 18\u00bd cups", "It is sqrt(18) units"),
        *("The answer is negative 18", r"\boxed{18 \text{ dozen}}", "The answer isn't 18"),
        *(r"\boxed{17=18}", r"\boxed{x=16=18}", r"\boxed{18 \text{ minus one}}"),
        *("The answer is half of 18", "The answer is 18 and a half", "It is twice 18"),
        *(r"\boxed{18\text{k}}", r"\boxed{}", "It is the square root of 18"),
        *(r"either \boxed{18} or 19 or 20", "It could be 16, 17, x = 18", r"\boxed{10 \quad 8}"),
        "The answer is 18.\nNo, the answer is twenty.",
        *("<think>#### 18</think>", "<answer>18</answer> No: <answer>17</answer>"),
    ],
)
def test_a_wrong_or_hedged_answer(reply):
    assert score(18, reply) == 0


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("1.6e-19", "3.2e-19"),
        ("0.0000001", "0.0"),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        ("2t", "2"),
        ("2ab", "2"),
        ("2 m", "2"),
        (r"2\mathrm{i}", "2"),
        ("4 xyz", "4"),
        (r"\frac{1}{3} \pi r^2 h", r"\frac{\pi r^2}{3}"),
        (r"\text{(E)}", "e^1"),
        ("52_8", "52_6"),
        ("4:30", "2:15"),
        ("no", "on"),
    ],
)
def test_what_math_verify_alone_would_accept(answer, reply):
    assert score(answer, rf"\boxed{{{reply}}}") == 0


@pytest.mark.parametrize(
    ("question", "answer", "reply", "reward"),
    [
        ("Compute 3 * 6.", 18, "Compute 3 * 6.", 0),
        ("Compute 3 * 6.", 18, r"\boxed{6 \times 3}", 0),
        ("Compute 3 * 6.", 18, r"\boxed{3 \times 6 = 18}", 1),
        ("What is 36/2?", 18, "36/2", 0),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{(x + 1)^2}", 0),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{1+2x+x^2}", 1),
        (r"Which is less, $\frac{1}{2}$ or 1?", "1/2", r"\boxed{\frac{1}{2}}", 1),
        (r"Two angles are $60^\circ$. The third?", 60, r"\boxed{60^{\circ}}", 1),
        ("50% is eaten. What is left?", 50, "The answer is 50%.", 1),
        (r"$y = \dfrac{\pi}{2}$. And y?", r"\frac{\pi}{2}", r"\boxed{\dfrac{\pi}{2}}", 1),
        ("How far?", 1500, r"\boxed{1.5 \times 10^3}", 1),
    ],
)
def test_the_work_cannot_be_left_to_the_checker(question, answer, reply, reward):
    assert kit.episode(Math(), {"question": question, "answer": answer}, reply)[0][1] == reward


@pytest.mark.parametrize("start", ["", "\\[", "$$", "\\boxed{1", "\\boxed{1}", "Answer: 1", "####"])
@pytest.mark.parametrize("piece", [" ", "\n", "1 ", "a ", "\\[", "*", "\\boxed{1} "])
@pytest.mark.timeout(30)
def test_a_degenerate_reply_is_read_without_hanging(start, piece):
    assert answers.stated(f"{start}{piece * 20_000}x") != "18"


def test_the_story_is_part_of_the_question():
    row = {"Body": "A pack costs 5.", "Question": "What do two cost?", "Answer": 10.0}
    assert Math().reset(options={"task": row})[0] == "A pack costs 5.\nWhat do two cost?"


def test_a_librarys_own_objects_last(env):
    python(env, "from sympy import *\nfrom mpmath import mp, quad, matrix\nfrom random import *")
    python(env, "mp.dps = 30; x = symbols('x'); m = matrix([[mp.mpf(1) / 3]]); import random")
    assert (
        python(env, "diff(x**2), str(m[0]), quad(abs, [0, 1]) * 2 == 1")
        == f"(2*x, '0.{'3' * 30}', True)"
    )
    assert (
        python(env, "random.seed(1); a = randint(1, 9**9); seed(1); a == randint(1, 9**9)")
        == "True"
    )
    odd = "class E(Exception):\n    def __init__(self, a, b): super().__init__(a)\ne = E(1, 2)"
    assert python(env, odd) == "[e is a E, which is not kept for later calls]"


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
    with pytest.raises(EnvError, match="The grader did not start"):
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
    assert "as they were before" in python(env, "import os; x = 9; print(x); os._exit(0)")
    assert "as they were before" in python(env, "x = bytes(70 << 20)")
    assert python(env, "x, y") == "(1, 2)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question;answer\nHalf of 7?;3,5", "line 2: the answer 3,5 may have a decimal comma"),
        ("question,answer\n?,She has two and then gets two more so 4", "no single value"),
        ("question\tanswer\n?\t3,50 \u20ac", "may have a decimal comma"),
        ("question\tanswer\n?\t0,125", "may have a decimal comma"),
        ('question,answer\n?,"3,1416"', "may have a decimal comma"),
        ("question;answer\n?;25.000", "may group thousands"),
        ("question,answer\n?,Add them: 12.", "no single value"),
        ("question,answer\n?,#DIV/0!", "a spreadsheet's error"),
        ("question,choices,answer\n?,a b,1", "does not show choices"),
        ("question,answer\n?,1\n?,", "line 3: 'answer' is empty"),
    ],
)
def test_an_answer_that_could_be_misread_is_refused(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        Math(data="t.csv").reset()


def test_a_row_keeps_its_group():
    (task,) = prepare(Math(data=[TASK | {"_group": "eggs"}]))
    assert task["_group"] == "eggs"
