"""`forkgym rescore`: stored replies are graded again, and never where they no longer hold."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import forkgym
from forkgym import ForkgymError, UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.harness.viewer.report import write_report
from tests import promised
from tests.support import kit
from tests.support.faulty_server import chat, serve
from tests.support.stored_runs import rows

QUIZ = '''
import os, time
import forkgym

class Quiz(forkgym.ToolEnv):
    """Look the word up, and say it."""

    def __init__(self, any_case=False, tries=1, note="", api_key=None, broken=False):
        self.any_case, self.tries, self.note, self.broken = any_case, tries, note, broken

    def load_tasks(self):
        return [{"id": f"t{n}", "n": n, "answer": "yes"} for n in range(4)]

    def start(self, task):
        self.left = self.tries
        return f"Word {task['n']}"

    @forkgym.tool
    def look(self) -> str:
        """Look it up."""
        if self.broken == "look":
            raise forkgym.EnvError("the dictionary is down")
        return f"{self.np_random.integers(10**9)} {self.note}"

    def respond(self, message):
        self.left -= 1
        if self.is_right(message.content) or not self.left:
            self.finish(message.content)
        return "Right." if self.is_right(message.content) else "Wrong."

    def is_right(self, text):
        return (text.lower() if self.any_case else text) == self.task["answer"]

    def score(self, answer):
        if self.broken == "score":
            raise ValueError("a fault in the grader")
        if "GRADED" in os.environ:
            with open(os.environ["GRADED"], "a") as file:
                print(self.task["id"], file=file)
            while self.task["n"] == 2 and "HANG" in os.environ:
                time.sleep(0.1)
        return float(self.is_right(answer))
'''
ANY_CASE = {"any_case": True}


@pytest.fixture(autouse=True)
def _quiz():
    Path("quiz.py").write_text(QUIZ)


def player(task, messages):
    """Looks, and then is right for task 0, wrong for task 3, and else right in capitals."""
    if not any(message.role == "tool" for message in messages):
        return "look()"
    return ["yes", "YES", "YES", "no"][task["n"]]


def play(out="old", **settings):
    usual = {} if {"mix", "envs"} & settings.keys() else {"env": "quiz.py:Quiz"}
    return forkgym.evaluate(**usual | {"model": player} | settings, out=out, quiet=True)


def rescore(run="old", out="new", **settings):
    return forkgym.rescore(run, out=out, quiet=True, **settings)


def rewards(run):
    return [row["rewards"] for row in rows(f"{run}/scores.jsonl")]


def turns(run):
    return [row["turns"] for row in rows(f"{run}/trees.jsonl")]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rubric(url, **judge):
    judge = {"model": "j", "base_url": url, "retries": 0, **judge}
    return {"name": "rubric", "judge": judge, "criteria": {"kind": "It is kind."}}


def test_a_mended_file_gives_an_ordinary_evaluation_and_says_what_changed():
    play(samples=2)
    before = contents("old")
    Path("quiz.py").write_text(QUIZ.replace("any_case=False", "any_case=True"))
    done = kit.cli("rescore", "old", "--out", "new", "--require", "success_rate>=0.9")
    assert done.returncode == 3, done.stderr
    assert "success rate  0.250   0.750" in done.stdout
    assert "4 of 8 episodes have another score. 4 are now successes" in done.stdout
    assert "t2    1       0       1 (success)" in done.stdout
    assert contents("old") == before
    assert rewards("new") == [[1, 1], [1, 1], [1, 1], [0, 0]]
    assert [row["id"] for row in rows("new/changes.jsonl")] == ["t1", "t1", "t2", "t2"]
    summary = json.loads(Path("new/summary.json").read_text())
    assert summary["rescored"]["source"] == os.path.abspath("old")

    write_report("new", "report.html", 10)
    forkgym.export("new", "messages", "good.jsonl", quiet=True)
    assert sum("YES" in json.dumps(row) for row in rows("good.jsonl")) >= 2
    (pair,) = forkgym.compare("old", "new", quiet=True)["comparisons"]
    assert pair["same_replies"]
    assert [task["id"] for task in pair["gained"]] == ["t1", "t2"]


def test_neither_command_writes_into_the_others_folder():
    play()
    rescore()
    before = contents("old"), contents("new")
    with pytest.raises(UsageError, match="results of `forkgym rescore`"):
        play(out="new")
    for inside in ("old", "old/new"):
        with pytest.raises(UsageError, match="never changed"):
            rescore(out=inside)
    play(out="other", seed=1)
    with pytest.raises(UsageError, match="results of `forkgym eval`"):
        rescore(out="other")
    with pytest.raises(UsageError, match="episodes to rescore differ"):
        rescore("other")
    with pytest.raises(UsageError, match=r"env_args\.any_case"):
        rescore(env_args=ANY_CASE)
    assert (contents("old"), contents("new")) == before


def test_two_runs_compare_once_they_are_rescored_with_the_same_grader():
    play("a")
    play("b", model=lambda task, messages: "Yes", env_args={"note": ""})
    rescore("a", "a2", env_args=ANY_CASE | {"note": ""})
    rescore("b", "b2", env_args=ANY_CASE)
    (pair,) = forkgym.compare("a2", "b2", quiet=True)["comparisons"]
    assert (pair["same_replies"], pair["success_rate"]["difference"]) == (False, 0.25)
    with pytest.raises(UsageError, match="cannot be compared"):
        forkgym.compare("a", "b2", quiet=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"samples": 3},
        {"max_turns": 2, "env_args": {"tries": 5}},
        {"cue": "Be brief."},
        {"context": {"strategy": "summary", "every": 1}, "env_args": {"tries": 3}},
        {"context": {"strategy": "window", "turns": 1}, "env_args": {"tries": 3}},
        {"attempts": {"count": 3}, "samples": 2, "model": lambda t, m: "no" if t["n"] else "yes"},
        {"attempts": {"count": 2, "method": "icrl"}, "cue": "Be brief."},
        {"wrappers": [{"name": "call_cost", "cost": 0.1}, {"name": "turn_limit", "turns": 2}]},
        {"wrappers": [{"name": "simulated_user", "user": "script"}]},
        {"mix": [{"env": "quiz.py:Quiz"}, {"env": f"{kit.ENVS}:Long"}], "limit": 2}
        | {"model": lambda task, messages: "yes"},
        {"data": [{"n": 1, "answer": "YES"}, {"n": 1, "answer": "YES"}, {"n": 3, "answer": "x"}]},
        {"shuffle": True, "limit": 2, "seed": 5},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_an_unchanged_grader_reproduces_every_turn(settings):
    before = play(**settings)
    now = rescore()
    assert turns("new") == turns("old")
    assert now.pop("rescored")["changed"] == len(rows("new/changes.jsonl")) == now["errors"] == 0
    assert now | {"out": ""} == before | {"out": ""}


@pytest.mark.parametrize(
    ("budgets", "reason"),
    [
        ({"sampling": {"max_tokens": 2}}, "turn_tokens"),
        ({"max_episode_tokens": 1}, "episode_tokens"),
        ({"max_context": 100}, "context"),
    ],
)
def test_cut_off_episodes_stay_so_and_the_model_is_not_needed(letters, budgets, reason):
    model = shutil.copytree(letters["model"], "model")
    settings = letters | {"model": model, "env": f"{kit.ENVS}:Long"} | budgets
    before = forkgym.evaluate(**settings, limit=3, out="old")
    assert before["truncated_by"][reason]
    shutil.rmtree(model)
    rescore()
    assert turns("new") == turns("old")


@pytest.mark.parametrize("has_ids", [True, False])
def test_mended_answers_are_read_from_the_data(has_ids):
    def write(name, answers):
        ids = ({"id": f"t{n}"} if has_ids else {} for n in range(4))
        tasks = [{**id, "n": n, "answer": answers[n]} for n, id in enumerate(ids)]
        Path(name).write_text("\n".join(map(json.dumps, tasks[::-1] if has_ids else tasks)))

    write("tasks.jsonl", ["yes"] * 4)
    play(data="tasks.jsonl")
    write("tasks.jsonl", ["yes", "YES", "yes", "no"])
    summary = rescore()
    assert (summary["success_rate"], summary["rescored"]["changed_tasks"]) == (0.75, 2)
    (pair,) = forkgym.compare("old", "new", quiet=True)["comparisons"]
    assert (pair["tasks"], len(pair["gained"])) == (4, 2)

    write("other.jsonl", ["no"] * 4)
    assert rescore(out="other", data="other.jsonl")["success_rate"] == 0.25
    with pytest.raises(UsageError, match="not in the data any more"):
        rescore(out="fewer", data=rows("tasks.jsonl")[:2])
    os.remove("tasks.jsonl")
    rescore(out="stored")
    assert rewards("stored") == rewards("old")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('note=""', 'note="x"', "answers differently"),
        ("Look the word up", "Find the word", "prompt differs"),
        ("Look it up", "Find it", "tools differ"),
        ('return f"{self.np', 'self.reward(1e99); return f"{self.np', "fails before the end"),
    ],
)
def test_replies_to_something_else_get_no_score(old, new, cause):
    play()
    Path("changed.py").write_text(QUIZ.replace(old, new))
    with pytest.raises(ForkgymError, match=f"All 4 episodes ended in an error.*{cause}"):
        rescore(env="changed.py:Quiz")
    assert rewards("new") == [[]] * 4
    assert [row["replay"] for row in rows("new/changes.jsonl")] == ["diverged"] * 4


def test_an_episode_that_would_go_on_is_an_error(capsys):
    play()
    summary = forkgym.rescore("old", out="new", env_args={"tries": 2})
    assert rewards("new") == [[1], [], [], []]
    assert summary["rescored"]["diverged"] == summary["errors"] == 3
    assert summary["success_rate"] == summary["rescored"]["in_both"]["before"]["success_rate"] == 1
    assert summary["requirements"] == [{"rule": "rescored.diverged<=0", "value": 3, "met": False}]
    printed = capsys.readouterr().out
    assert "DIVERGED: in 3 episodes" in printed
    assert "success rate of the 1 scored both times  1.000   1.000" in printed
    (allowed,) = rescore(env_args={"tries": 2}, max_error_rate=0.75)["requirements"]
    assert allowed["met"]
    rescore("new", "again", env_args={"tries": 1})  # its errors do not turn into scores
    assert rewards("again") == rewards("new")


def test_an_episode_that_ends_earlier_scores_as_if_it_were_played_anew():
    play(env_args={"tries": 3})
    summary = rescore(env_args=ANY_CASE)
    play("anew", env_args={"tries": 3} | ANY_CASE)
    assert summary["rescored"]["ended_earlier"] == 2
    assert rewards("new") == rewards("anew") == [[1], [1], [1], [0]]
    assert [*map(len, turns("new"))] == [*map(len, turns("anew"))] == [2, 2, 2, 4]


def test_timings_may_differ_and_other_text_only_if_it_is_named():
    play(env_args={"note": "2 passed in 0.02s on Monday"})
    summary = rescore(env_args={"note": "2 passed in 1.50s on Monday"})
    assert summary["rescored"]["noise"] == 4
    assert rewards("new") == rewards("old")
    assert "0.02s" in turns("new")[0][0]["observation"][0]["content"]
    on_friday = {"env_args": {"note": "2 passed in 0.02s on Friday"}}
    with pytest.raises(ForkgymError, match=r"In turn 1, .*Monday' is now .*Friday'"):
        rescore(out="strict", **on_friday)
    assert rescore(out="lenient", ignore=r"\w+day", **on_friday)["errors"] == 0
    with pytest.raises(ForkgymError, match="answers differently"):
        rescore(out="fewer", env_args={"note": "1 passed in 0.02s on Monday"}, ignore=r"\w+day")


def test_attempts_count_only_while_the_model_was_told_the_same():
    def model(task, messages):
        is_retry = "Now try the task again" in messages[-1].content
        return "yes" if is_retry else ["yes", "YES", "no", "no"][task["n"]]

    play(model=model, attempts={"count": 2})
    summary = rescore(env_args=ANY_CASE)
    assert [each["success_rate"] for each in summary["by_attempt"]] == [0.5, 1]
    assert [*map(len, turns("new"))] == [1, 1, 3, 3]

    capitals = [{"id": f"t{n}", "n": n, "answer": "YES"} for n in range(4)]
    rescore(out="capitals", data=capitals)
    assert rewards("capitals") == [[], [1], [0], [0]]  # task 0 has no second attempt

    play("icrl", model=model, attempts={"count": 2, "method": "icrl"})
    rescore("icrl", "icrl2", env_args=ANY_CASE)
    assert rewards("icrl2") == [[1], [], [1], [1]]  # task 1 was told a reward of 0


def test_a_crash_of_the_grader_is_mended_and_an_unfinished_episode_is_not():
    with pytest.raises(ForkgymError, match="crashed"):
        play(env_args={"broken": "score"})
    rescore(env_args={"broken": False})
    assert rewards("new") == [[1], [0], [0], [0]]

    def model(task, messages):
        if task["n"] == 1:
            raise ConnectionError("the model is down")
        return player(task, messages) if task["n"] else "yes"

    play("outage", model=model, env_args={"broken": "look"})
    summary = rescore("outage", "outage2", env_args={"broken": False})
    assert rewards("outage2") == [[1], [], [], []]
    assert sorted(summary["errors_by"].values()) == [1, 2]
    assert summary["rescored"]["diverged"] == 0


def test_an_unchanged_grader_reproduces_the_scores_that_count_errors():
    def model(task, messages):
        if task["n"] == 1 and len(messages) > 2:
            raise ConnectionError("the model is down")
        return "look()" if task["n"] == 1 else "yes"

    before = play(model=model, wrappers=[{"name": "call_cost", "cost": 2}])
    now = rescore()
    assert now["with_errors"]["mean_reward"] == before["with_errors"]["mean_reward"] == 0.25
    assert turns("new") == turns("old")


def test_a_judges_outage_is_mended_and_each_verdict_is_paid_once():
    asked, down = [], {"Word 1", "Word 2"}

    def judge(path, body):
        asked.append(body)
        return (500, "down") if any(word in str(body) for word in down) else chat("YES")

    with serve(judge) as url:
        assert play(wrappers=[rubric(url, input_price=1e5, output_price=0)])["errors"] == 2
        down.remove("Word 1")
        summary = rescore(max_cost=1, concurrency=1)
        assert (summary["complete"], summary["episodes"], summary["spent"]) == (False, 1, 1)
        assert rescore()["errors"] == 1
        down.clear()
        asked.clear()
        summary = rescore()
    assert len(asked) == 1
    assert rewards("new") == [[2], [1], [1], [1]]
    assert (summary["rescored"]["mended"], summary["cost"], summary["spent"]) == (2, 4, 4)


def test_a_simulated_user_is_not_asked_again():
    asked, is_judge_down = [], True

    def answer(path, body):
        if body["model"] == "j":
            return (
                (500, "down")
                if is_judge_down and "YES" in body["messages"][1]["content"]
                else chat("YES")
            )
        asked.append(body)
        if "Word 3" in str(body) and len(body["messages"]) > 2:
            return 500, "the user is down"
        return chat(f"Remark {len(asked)}" if len(body["messages"]) < 6 else "###STOP###")

    with serve(answer) as url:
        user = {"name": "simulated_user", "user": {"model": "u", "base_url": url, "retries": 0}}
        play(wrappers=[user, rubric(url)], cue="Be brief.")
        assert rewards("old") == [[2], [], [], []]
        asked.clear()
        is_judge_down = False
        summary = rescore(env_args=ANY_CASE)
        assert rewards("new") == [[2], [2], [2], []]
        assert "the user is down" in summary["first_error"]

        other_briefs = [{"id": f"t{n}", "n": n * 2, "answer": "yes"} for n in range(4)]
        assert "brief differs" in rescore(out="briefs", data=other_briefs)["first_error"]
        with pytest.raises(UsageError, match="user cannot be changed"):
            rescore(out="other", wrappers={"0": {"user": {"model": "another"}}})

        trees = rows("old/trees.jsonl")  # as they were before the user's words had a mark
        for turn in (turn for tree in trees for turn in tree["turns"]):
            turn.get("marks", {}).pop("user", None)
        Path("old/trees.jsonl").write_text("".join(json.dumps(tree) + "\n" for tree in trees))
        rescore(out="unmarked")
        assert rewards("unmarked") == [[2], [], [], []]
        with pytest.raises(ForkgymError, match="reply that is not stored"):
            rescore(out="unknown", data=[task | {"n": 9} for task in other_briefs])
    assert asked == []


def test_a_function_cannot_take_a_scripted_users_place():
    play(wrappers=[{"name": "simulated_user", "user": "script"}])
    with pytest.raises(UsageError, match="user cannot be changed"):
        rescore(wrappers={"0": {"user": "quiz.py:user"}})


def test_a_user_with_tools_gets_its_calls_back():
    class Phone(forkgym.Env):
        """The user presses a switch, or does not, and then leaves without a word."""

        def __init__(self, screen="It is on."):
            self.screen = screen

        def start(self, task):
            self.is_on = False
            return "Help."

        async def respond(self, message):
            known = [message]
            while said := await forkgym.envs.user_says(partial(ask, known), "Get it on.", known):
                self.is_on = said.tool_calls[0].arguments["on"]
                known += [said, Message("tool", self.screen)]
            self.finish()

        def score(self, answer):
            return self.is_on

    async def ask(known):
        asked.append(known)
        press = ToolCall("press", {"on": len(asked) == 1}, id="u1")
        return Message("user", tool_calls=(press,)) if len(known) == 1 else None

    asked = []
    play(env=Phone, model=lambda task, messages: "Press it.", limit=3, concurrency=1)
    with pytest.raises(UsageError, match="Give it again"):
        rescore()
    rescore(env=Phone)
    assert rewards("new") == rewards("old") == [[1], [0], [0]]
    with pytest.raises(ForkgymError, match="user is told something else"):
        rescore(out="dark", env=Phone, env_args={"screen": "It stays dark."})
    assert len(asked) == 6


def test_a_killed_rescoring_goes_on():
    play()
    arguments = ["rescore", "old", "--concurrency", 1]
    variables = os.environ | {"GRADED": "graded.txt"}
    graded = Path("graded.txt")
    with subprocess.Popen(kit.command(*arguments), env=variables | {"HANG": "1"}) as process:
        while process.poll() is None and not (graded.exists() and "t2" in graded.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    with open("runs/old-rescored/trees.jsonl", "a") as file:
        file.write('{"format":1,"ta')
    assert kit.cli(*arguments, env=variables).returncode == 0
    assert graded.read_text().split() == ["t0", "t1", "t2", "t2", "t3"]
    assert turns("runs/old-rescored") == turns("old")
    assert rescore(out=None, env_args=ANY_CASE)["out"].endswith("runs/old-rescored-2")


def test_a_suite_is_rescored_cell_by_cell():
    envs = [{"env": "quiz.py:Quiz", "name": "one"}, {"env": "quiz.py:Quiz", "name": "two"}]
    play(envs=envs)
    summary = rescore(env_args=ANY_CASE)
    assert [(row["env"], row["success_rate"]) for row in summary["runs"]] == [
        ("one", 0.75),
        ("two", 0.75),
    ]
    assert "0.750" in Path("new/table.md").read_text()
    with pytest.raises(UsageError, match="suite of `forkgym rescore`"):
        play("new", envs=envs)
    with pytest.raises(UsageError, match="never changed"):
        rescore(out="old")
    with pytest.raises(UsageError, match="several environments"):
        rescore(env="quiz.py:Quiz")


def test_a_benchmark_keeps_its_official_score():
    def write(answer):
        tasks = [{"question": f"{n} + 1?", "answer": f"#### {answer or n + 1}"} for n in range(2)]
        Path("sums.jsonl").write_text("\n".join(map(json.dumps, tasks)))

    write(None)
    settings = {"benchmark": "gsm8k", "data": "sums.jsonl", "out": "old", "quiet": True}
    before = forkgym.evaluate(**settings, model=lambda task, messages: r"\boxed{2}")["benchmark"]
    assert rescore(out="same")["benchmark"] == before
    write(2)
    summary = rescore(require="benchmark.score>=1")
    assert (summary["rescored"]["before"]["benchmark_score"], before["score"]) == (0.5, 0.5)
    assert summary["requirements"][0]["met"]

    tasks = [{"id": row["id"], "answer": "#### 2"} for row in rows("old/scores.jsonl")]
    tasks[0]["question"], tasks[1]["question"] = "0 + 1?", "9 + 1?"
    differences = rescore(out="asked", data=tasks, env_args={"tool": False})["benchmark"]
    assert "1 of the errors are episodes that diverged" in differences["differences"][-1]


@pytest.mark.long
def test_calls_that_write_outside_are_repeated_only_on_request():
    server = {"command": [sys.executable, str(kit.ROOT / "tests/support/mcp_server.py")]}
    arguments = kit.env_args("forkgym/MCP-v0") | {"server": server, "safe_to_fork": False}
    play(env="forkgym/MCP-v0", env_args=arguments, model="oracle")
    with pytest.raises(UsageError, match="--repeat-effects"):
        rescore()
    assert not Path("new").exists()
    assert rescore(repeat_effects=True)["success_rate"] == 1


def test_only_the_environments_keys_are_asked_for_and_none_is_stored():
    key = "sk-9f3a1c7e5b2d4f6a8c0e"
    play(env_args={"api_key": key}, chat={"template_args": {"access_token": key}})
    with pytest.raises(
        UsageError, match=r"stored with a run\. Give --set env_args.api_key=VALUE.$"
    ):
        rescore()
    rescore(env_args={"api_key": key})
    assert not any(key.encode() in content for content in contents("new").values())


def test_someone_elses_folder_runs_no_code_without_trust(monkeypatch, tmp_path):
    play(trust=True)
    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "another-cache"))
    with pytest.raises(UsageError, match="--trust"):
        rescore()
    rescore(trust=True)
    for run in ("old", "new"):  # trust holds for one command
        with pytest.raises(UsageError, match="--trust"):
            rescore(run, "again")
    assert rescore(out="own", env="quiz.py:Quiz")["success_rate"] == 0.25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "other"}, "model decides how episodes are played"),
        ({"sampling": {"temperature": 0}}, "sampling decides"),
        ({"max_turns": 3}, "max_turns decides"),
        ({"wrapers": []}, "Unknown setting 'wrapers'"),
        ({"wrappers": [{"name": "simulated_user", "user": "script"}]}, "user cannot be changed"),
        ({"ignore": "("}, "regular expressions"),
        ({"ignore": [3]}, "regular expressions"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    play()
    with pytest.raises(UsageError, match=message):
        rescore(**settings)
    assert not Path("new").exists()


def test_runs_that_cannot_be_replayed_are_refused():
    with pytest.raises(UsageError, match="training run"):
        rescore(promised.HOME / "format-1/train")
    play()
    Path("old/trees.jsonl").write_text(Path("old/trees.jsonl").read_text().partition("\n")[2])
    with pytest.raises(UsageError, match="damaged"):
        rescore()
    Path("old/summary.json").write_text('{"tasks": 3}')
    with pytest.raises(UsageError, match="has no planned_episodes"):
        rescore()
    os.remove("old/summary.json")
    with pytest.raises(UsageError, match="has not ended"):
        rescore()
    config = Path("old/config.toml")
    config.write_text(config.read_text().replace(os.path.abspath("quiz.py:Quiz"), "agent"))
    with pytest.raises(UsageError, match="your own agent"):
        rescore()


def test_a_run_in_the_first_format_is_rescored():
    home = promised.HOME / "format-1"
    shutil.copytree(home / "eval", "old")
    rescore(env=f"{home}/env.py:Ascii")
    write_report("new", "report.html", 10)
    assert turns("new") == turns("old")
    (pair,) = forkgym.compare("old", "new", quiet=True)["comparisons"]
    assert pair["mean_reward"]["difference"] == 0
