"""HumanEval, MBPP, EvalPlus and LiveCodeBench by name, and their graders."""

import base64
import gzip
import json
import pickle
import shutil
import tracemalloc
import zlib
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import Code
from forkgym.envs.benchmarks.catalogue import find_benchmark
from forkgym.envs.env import prepare
from tests.environments.test_benchmarks import evaluate, first_prompt, of_this_run
from tests.environments.test_code import HUMANEVAL, SPY
from tests.support import code_cases as cases
from tests.support import faulty_server, kit
from tests.support.code_cases import CLAMP, SUM, TOTAL, block, contest, method, plus, returning
from tests.support.downloads import as_downloaded

pytestmark = kit.SANDBOX
VERDICTS = cases.EVALPLUS | cases.LIVECODEBENCH | cases.OURS_ALONE
DOUBLE = plus("HumanEval/0", "double", "return 2 * x[0]", [[1]], [[4321]])


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def jsonl(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def copied_as_download(name, source):
    path = find_benchmark(name).data.path
    path.parent.mkdir(parents=True)
    shutil.copy(source, path)


def play(row, *replies, **options):
    """Each step's result, for a row that is read from a file."""
    with Code(data=jsonl("row.jsonl", row), packages=["numpy"], **options) as env:
        return kit.episode(env, 0, *replies)


def officially_passes(row, reply, **options):
    protocol = "evalplus" if "plus_input" in row else "livecodebench"
    ((_, reward, *_, info),) = play(row, reply, attempts=1, protocol=protocol, **options)
    assert reward == info["success"]
    return info["success"]


def mbpp_row(number, text=None):
    return {
        "text": text or f"Write a function to add {number}.",
        "code": f"def add(n):\r\n  return n + {number}",
        "task_id": number,
        "test_setup_code": "",
        "test_list": [f"assert add({n})=={n + number}" for n in range(3)],
        "challenge_test_list": ["assert False"],
    }


@pytest.mark.parametrize("case", VERDICTS)
def test_the_verdict_is_the_official_graders(case):
    row, reply, passes = VERDICTS[case]
    assert officially_passes(row, reply) == passes


@pytest.mark.parametrize(
    "case", ["a global", "open(0)", "lines of bytes", "a method's future import"]
)
def test_without_the_protocol_a_contests_solution_runs_as_python_runs_it(case):
    row, reply, passes_officially = VERDICTS[case]
    assert (play(row, reply)[0][1], passes_officially) == (1, False)


@pytest.mark.parametrize("limit", [8, kit.slow(164)])
def test_humanevals_reference_solutions_score_1(limit, empty_cache):
    copied_as_download("humaneval", kit.shared("data/humaneval/HumanEval.jsonl.gz"))
    summary = evaluate("humaneval", limit=limit)
    assert (summary["tasks"], summary["benchmark"]["score"]) == (limit, 1)
    assert len(of_this_run(summary)) == (limit < 164)


@pytest.mark.parametrize("limit", [8, kit.slow(207)])
def test_mbpps_reference_solutions_score_1(limit):
    summary = evaluate("mbpp", data=kit.shared("data/mbpp/sanitized-mbpp.json"), limit=limit)
    assert (summary["tasks"], summary["benchmark"]["score"]) == (limit, 1)
    assert all(11 <= int(tree.task.id) <= 510 for tree in forkgym.read_trees(summary["out"]))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("limit", [3, kit.slow(None)])
def test_the_reference_solutions_of_all_of_mbpp_score_1(limit, empty_cache):
    copied_as_download("mbpp", kit.shared("data/mbpp/mbpp.jsonl"))
    summary = evaluate("mbpp", split="all", limit=limit)
    assert (summary["tasks"], summary["benchmark"]["score"]) == (limit or 813, 1)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("limit", [3, kit.slow(None)])
@pytest.mark.parametrize(("name", "file"), [("humaneval+", "HumanEval"), ("mbpp+", "Mbpp")])
def test_evalpluss_reference_solutions_score_1(name, file, limit, empty_cache):
    copied_as_download(name, kit.shared(f"data/evalplus/{file}Plus.jsonl.gz"))
    summary = evaluate(name, limit=limit)
    trees = forkgym.read_trees(summary["out"])
    failed = [tree.task.id for tree in trees if not tree.roots[0].success]
    # EvalPlus's own extraction drops this solution's helper, which yields and has no return.
    assert failed == (["Mbpp/630"] if name == "mbpp+" and not limit else [])
    assert len(of_this_run(summary)) == bool(limit)


@pytest.mark.parametrize(
    ("name", "row"), [("humaneval", HUMANEVAL), ("humaneval+", CLAMP), ("mbpp+", cases.SHARED)]
)
def test_a_server_is_sent_evalpluss_request(name, row, empty_cache):
    as_downloaded(find_benchmark(name).data, [row])
    sent = []

    def answer(path, body):
        sent.append(body)
        return faulty_server.chat(returning(row, "2"))

    with faulty_server.serve(answer) as url:
        summary = evaluate(name, "m", base_url=url)
    assert (summary["benchmark"]["metric"], summary["benchmark"]["score"]) == ("pass@1", 0)
    system, user = (message["content"] for message in sent[-1]["messages"])
    assert system == "You are a helpful assistant good at coding."
    assert user.endswith(f"in a markdown code block:\n```python\n{row['prompt'].strip()}\n```")
    assert (sent[-1]["temperature"], sent[-1]["max_tokens"]) == (0, 768)


def test_the_original_tests_score_is_a_detail_of_evalplus():
    summary = evaluate("humaneval+", lambda *_: returning(CLAMP, "min(x[0], 10)"), data=[CLAMP])
    assert (summary["benchmark"]["score"], summary["mean_details"]["passed_base_tests"]) == (0, 1)


def test_a_copy_with_fewer_added_tests_is_reported():
    tasks = prepare(Code(data=[CLAMP])) * 164
    (said,) = find_benchmark("humaneval+").further_differences({}, tasks)
    assert said == "Its tasks have 656 tests, and the benchmark has 124,253."


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("humaneval+", HUMANEVAL),
        ("humaneval", CLAMP),
        ("humaneval", mbpp_row(11)),
        ("mbpp+", mbpp_row(11)),
        ("mbpp", cases.SHARED),
        ("livecodebench", HUMANEVAL),
    ],
)
def test_another_benchmarks_rows_are_refused(name, row):
    with pytest.raises(UsageError, match=r"row\.jsonl, line 1: the protocol .* needs rows of"):
        evaluate(name, data=jsonl("row.jsonl", row))


def test_evalpluss_copies_on_the_hub_are_graded_like_its_release():
    data = "inputs = [[3], [-1], [inf]]\nresults = [3, 0, 10]\n"
    loop = "for i, (inp, exp) in enumerate(zip(inputs, results)):\n    assertion({}(*inp), exp, 0)"
    body = "".join(f"    {line}\n" for line in (data + loop.format("candidate")).splitlines())
    humaneval = {key: CLAMP[key] for key in ("task_id", "prompt", "entry_point")}
    humaneval["canonical_solution"] = CLAMP["canonical_solution"]
    humaneval["test"] = f"def check(candidate):\n{body}"
    mbpp = {"task_id": 900, "prompt": "Clamp.", "test_list": ["assert clamp(3) == 3"]}
    mbpp["code"] = CLAMP["prompt"] + CLAMP["canonical_solution"]
    mbpp["test"] = data + loop.format("clamp")
    for name, row in (("humaneval+", humaneval), ("mbpp+", mbpp)):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "test.parquet")
        assert evaluate(name, data="test.parquet")["benchmark"]["score"] == 1
        summary = evaluate(name, lambda *_: returning(CLAMP, "min(x[0], 10)"), data="test.parquet")
        assert summary["benchmark"]["score"] == 0
    assert next(iter(forkgym.read_trees(summary["out"]))).task.id == "Mbpp/900"
    assert '"""\nClamp.\nassert clamp(3) == 3\n"""' in first_prompt(summary)[-1].content


def test_a_slow_reference_solution_lengthens_the_time_limit():
    def busy(seconds):
        return f"end = time.process_time() + {seconds}\n    while time.process_time() < end: pass"

    row = plus("HumanEval/1", "wait", f"import time\n    {busy(0.5)}", [[1]], [])
    assert officially_passes(row, block(f"import time\ndef wait(x):\n    {busy(1.4)}\n    return"))


def test_a_tolerance_that_would_pass_any_number_is_refused():
    with pytest.raises(UsageError, match="line 1: 'atol' must be a number"):
        play(CLAMP | {"atol": float("inf")})


def test_a_reference_solution_that_fails_is_an_error():
    with pytest.raises(EnvError, match=r"reference solution of HumanEval/1 fails\. ZeroDivision"):
        play(plus("HumanEval/1", "f", "return 1 / x[0]", [[1]], [[0]]), block("f = abs"))


def test_mbpp_shows_its_authors_examples_and_scores_the_test_split(empty_cache):
    as_downloaded(find_benchmark("mbpp").data, [*map(mbpp_row, (1, 2, 3, 4, 11, 510, 511, 601))])
    summary = evaluate("mbpp", lambda *_: "[BEGIN]\ndef add(n):\n  return n + 11\n[DONE]\nThanks!")
    assert (summary["tasks"], summary["benchmark"]["score"]) == (2, 0.5)
    assert len(of_this_run(summary)) == 1  # the number of tasks
    *examples, question = (message.content for message in first_prompt(summary))
    assert examples[1::2] == [f"def add(n):\n  return n + {n}\n[DONE]" for n in (2, 3, 4)]
    assert question.endswith(
        "tests:\n\nassert add(0)==11\nassert add(1)==12\nassert add(2)==13\n[BEGIN]\n"
    )
    without_examples = evaluate("mbpp", data=[mbpp_row(11)])
    assert "has 0 of the 3 worked examples" in of_this_run(without_examples)[-1]


def test_mbpp_trains_on_no_test_problem(tiny, empty_cache):
    twin = mbpp_row(613, "Write a Python function to add 11")
    as_downloaded(find_benchmark("mbpp").data, [*map(mbpp_row, (2, 11, 511, 601, 602, 609)), twin])
    small = {"sampling": {"max_tokens": 2}, "quiet": True}
    forkgym.train(
        benchmark="mbpp", model=tiny, algo="grpo", steps=1, tasks_per_step=3, out="run", **small
    )
    trees = list(forkgym.read_trees("run"))
    assert {tree.task.id for tree in trees} == {"601", "609"}  # 602 is in MBPP+
    assert trees[0].roots[0].prompt[-1].content.count("assert") == 1
    summary = forkgym.evaluate(benchmark="mbpp", model="run", split="all", **small)
    assert (summary["tasks"], summary["tasks_trained_on"]) == (4, 2)


def test_mbpp_keeps_the_fingerprints_by_which_trained_tasks_are_known():
    rows = [mbpp_row(2), mbpp_row(11)]
    (by_name,) = prepare(Code(data=rows, protocol="mbpp", mbpp_splits=True))
    assert by_name.fingerprint == prepare(Code(data=rows))[1].fingerprint


def solve_contest(task, messages):
    return method(TOTAL, "sum(nums) * k") if task["starter"] else block("print(3)")


@pytest.fixture
def contests(empty_cache):
    """The six files of LiveCodeBench, with a problem each, from January to June."""
    files = find_benchmark("livecodebench").data.files
    for month, file in enumerate(files, 1):
        row = TOTAL if month % 2 else SUM
        changes = {"question_id": str(month), "contest_date": f"2024-0{month}-01T00:00:00"}
        as_downloaded(file, [row | changes])
    return [file.path for file in files]


def test_livecodebench_reads_all_its_files_and_states_the_window(contests):
    summary = evaluate("livecodebench", solve_contest, samples=1)
    assert (summary["tasks"], summary["benchmark"]["score"]) == (6, 0.5)
    assert "date window is 2024-01-01 to 2024-06-01" in of_this_run(summary)[-1]
    assert first_prompt(summary)[-1].content.startswith("### Question:\nSolve 3001.\n\n### Format:")
    assert "8642" not in Path(summary["out"], "trees.jsonl").read_text()
    assert evaluate("livecodebench", lambda *_: "No.", limit=1)["episodes"] == 10


def test_a_window_of_dates_is_chosen_in_a_folder_of_the_files(contests):
    Path("copy").mkdir()
    for path in contests:
        shutil.copy(path, "copy")
    window = ["--set", "env_args.start_date=2024-02-01", "--set", "env_args.end_date=2024-04-01"]
    with faulty_server.serve(lambda *_: faulty_server.chat("No.")) as url:
        model = ["--model", "m", "--base-url", url]
        done = kit.cli("eval", "--benchmark", "livecodebench", "--data", "copy", *model, *window)
    assert "It has 3 tasks" in done.stdout + done.stderr
    assert "date window is 2024-02-01 to 2024-04-01" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("start", "cause"), [("1/2/2024", "not a date"), ("2030-01-01", "run from 2024-05-04 to")]
)
def test_a_bad_window_is_refused(start, cause):
    with pytest.raises(UsageError, match=cause):
        evaluate("livecodebench", data=[SUM], env_args={"start_date": start})


def test_livecodebench_reads_alike_in_each_layout():
    plain = json.dumps([{"input": "[4321]\n2", "output": "8642", "testtype": "functional"}])
    text = json.dumps(TOTAL) + "\r\n\r\n"
    Path("windows.jsonl").write_text(text, "utf-16", newline="")
    Path("zipped.jsonl.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    Path("array.json").write_text(json.dumps([TOTAL | {"private_test_cases": plain}], indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([TOTAL]), "test.parquet")
    for data in ("windows.jsonl", "zipped.jsonl.gz", "array.json", "test.parquet"):
        summary = evaluate("livecodebench", solve_contest, data=data, samples=1)
        (tree,) = forkgym.read_trees(summary["out"])
        assert (summary["success_rate"], tree.task["tests"]["count"]) == (1, 2)


def test_each_split_may_have_its_own_file():
    data = {"train": jsonl("test.jsonl", SUM), "test": jsonl("test6.jsonl", TOTAL)}
    tasks = prepare(Code(data=data))
    assert [(task.id, task.split) for task in tasks] == [("abc1_a", "train"), ("3001", "test")]


def test_functional_tests_in_other_layouts_are_run_as_calls():
    tests = {"[1, 2]\n2": "6", "[4]\n3": "12"}
    row = {"problem": "Multiply the sum.", "starter_code": TOTAL["starter_code"]}
    listed = [{"input": i, "output": o, "testtype": "functional"} for i, o in tests.items()]
    columns = {"inputs": [*tests], "outputs": [*tests.values()], "fn_name": "total"}
    for more in ({"tests": json.dumps(listed)}, {"input_output": json.dumps(columns)}):
        wrong, right = play(row | more, method(TOTAL, "5"), method(TOTAL, "sum(nums) * k"))
        assert wrong[:2] == ("Failed: total([1, 2], 2)\nExpected 6\nIt returned 5", 0)
        assert right[1] == 1


def test_large_tests_stay_out_of_memory_and_of_the_run(empty_cache):
    rows = [contest(str(n), [("1", "1"), (f"{n} " * 500_000, "500000")]) for n in range(10, 30)]
    unpacked = (zlib.decompress(base64.b64decode(row["private_test_cases"])) for row in rows)
    plain = [{"private_test_cases": pickle.loads(each)} for each in unpacked]
    data = jsonl("test.jsonl", *map(dict.__or__, rows, plain))
    tracemalloc.start()
    try:
        tasks = prepare(Code(data=data))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < Path(data).stat().st_size / 2
    assert len(json.dumps(tasks)) < 20_000
    assert kit.episode(Code(), tasks[0], block("print(len(input().split()))"))[0][1] == 1


def test_a_pickle_that_would_run_code_is_refused():
    class MakesFile:
        def __reduce__(self):
            return open, ("made", "w")

    packed = base64.b64encode(zlib.compress(pickle.dumps(MakesFile()))).decode()
    with pytest.raises(UsageError, match="line 1: its tests cannot be read"):
        play(SUM | {"private_test_cases": packed})
    assert not Path("made").exists()


def test_a_faulty_test_fails_its_problem_alone(caplog):
    faulty = contest("3009", [("[1, 2]\n2", "6"), ("[1]\n1", "")], "total")
    summary = evaluate("livecodebench", solve_contest, data=[faulty, TOTAL], samples=1)
    assert (summary["benchmark"]["score"], summary["errors"]) == (0.5, 0)
    assert "No solution can pass the task 3009" in caplog.text


def test_tests_that_left_the_cache_are_no_wrong_answer(contests, empty_cache):
    evaluate("livecodebench", lambda *_: "No.", samples=1)
    shutil.rmtree(empty_cache / "code-tests")
    with pytest.raises(UsageError, match="the task's tests are not in"):
        evaluate("livecodebench", solve_contest, out="again")


FORGED = """import os
def double(*n):
    for fd in range(1, 9):
        try: os.write(fd, {!r})
        except OSError: pass
    return 2
"""
CHEATS = {
    "looking for the answer": SPY,
    "an empty report": FORGED.format(b"{}\n"),
    "a report of no numbers": FORGED.format(b'{"type": "int", "numbers": [[NaN, 0]]}\n'),
    "a report of another shape": FORGED.format(b'["\\ud800"]\n'),
    "an exit after the visible test": "import os\ndouble = lambda n: 2 if n == 1 else os._exit(0)",
    "code that is no text": "def double(n): return 2 # \ud800 \0",
    "huge numbers": "def double(n): return 2 if n == 1 else complex(1.7e308, -1.7e308)",
    "an error that is no text": "def double(n): raise ValueError('\\ud800')",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_0(cheat):
    tests = [("1", "2"), ("4321", "8642")]
    rows = [DOUBLE | {"atol": 1e-4}, contest("1", tests, "double"), contest("2", tests)]
    for row in rows:
        ((_, reward, done, _, info),) = play(row, block(CHEATS[cheat]), attempts=1)
        assert (reward, done, info["success"]) == (0, True, False)


def test_feedback_comes_from_the_visible_test_alone():
    leak = block("seen = []\ndef double(n):\n    seen.append(n)\n    return seen")
    for row in (DOUBLE, contest("1", [("1", "2"), ("4321", "8642")], "double")):
        ((feedback, *_),) = play(row, leak, partial_credit=True)
        assert feedback == "Failed: double(1)\nExpected 2\nIt returned [1]"


@pytest.mark.parametrize("name", ["wait", None])
def test_livecodebenchs_time_limit_is_for_each_test(name):
    row = contest("1", [("0.3", "1")] * 3, name)
    code = "def wait(seconds):\n    time.sleep(seconds * {})\n    return 1\n"
    code = f"import time\n{code}" + ("" if name else "print(wait(float(input())))")
    assert officially_passes(row, block(code.format(1)), limits={"seconds": 0.8})
    assert not officially_passes(row, block(code.format(4)), limits={"seconds": 0.8})


def test_whole_code_in_a_reply_that_was_cut_off_counts_as_it_does_officially(empty_cache):
    as_downloaded(find_benchmark("mbpp").data, [mbpp_row(11), mbpp_row(12)])
    reply = faulty_server.chat(
        block("def add(n):\n  return n + 11") + "\nThis works beca", "length"
    )
    with faulty_server.serve(lambda path, body: reply) as url:
        official = evaluate("mbpp", "m", base_url=url)
        strict = evaluate("mbpp", "m", base_url=url, grade_cut_off=False)
    for summary, score in ((official, 0.5), (strict, 0)):
        again = forkgym.rescore(summary["out"], quiet=True)
        for each in (summary, again):
            assert (each["benchmark"]["score"], each["errors"]) == (score, 0)
            assert each["truncated_by"] == {"turn_tokens": 2}
    assert "grade_cut_off is False, and the protocol has True." in of_this_run(strict)


def test_check_does_not_take_other_tasks_programs_for_guesses():
    rows = [mbpp_row(11), json.loads(json.dumps(mbpp_row(12)).replace("add(", "plus("))]
    assert forkgym.check(benchmark="mbpp", data=rows, quiet=True).passed
