"""Forking through the viewer's server, without a model in memory."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import forkgym
from forkgym.harness.viewer import report
from tests.support import faulty_server, kit, viewing
from tests.support.envs import Sums
from tests.support.faulty_server import chat
from tests.support.forking import Client, Refused, contents, dice_run, forking, roll_of, solve

KEY = "sk-proj-Zx81Qm4Tt7Lp0Vw3Ny6Bc9Dk2Hs5Jf8Ra1Ue4"


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def test_typed_turns_make_a_branch_that_is_kept_outside_the_run():
    dice_run()
    before = contents("run")
    with forking() as client:
        stored = client.turns()
        values = client.shown().values
        # The answer is right only if the replay has repeated the stored roll.
        answered = client.type(stored[2], roll_of(client, stored[1]))
        assert (answered["outcome"], answered["reward"], answered["first"]) == ("solved", 1.5, 3)
        branch = solve(client, stored[1])
        assert (branch["outcome"], branch["reward"], len(branch["turns"])) == ("solved", 1.5, 2)
        assert roll_of(client, branch["turns"][0]) != roll_of(client, stored[1])
        below = client.type(branch["turns"][1], "no")
        assert (below["outcome"], below["parent"]) == ("failed", branch["turns"][0])
        assert [*client.shown().values.values()] == [*values.values()]
        with pytest.raises(Refused, match="ends with this turn"):
            client.type(stored[2], "more", after=True)
        listed = client.ask("branches")
    assert contents("run") == before
    assert len([*Path(listed["folder"]).iterdir()]) == 3

    report.write_report("run", "report.html", 10)
    assert stored[1] in Path("report.html").read_text()
    assert branch["turns"][0] not in Path("report.html").read_text()

    with forking() as client:
        assert client.ask("branches")["branches"] == listed["branches"]
        client.post("delete", branch=branch["id"])
        assert client.turns() == [*stored, *answered["turns"]]
        Path(listed["folder"], f"{answered['id']}.json").write_text("{")
        assert "damaged" in client.branch(answered["id"])["error"]
        assert client.turns() == stored


@pytest.mark.long
def test_branches_follow_their_run_and_outlast_the_cache(monkeypatch, tmp_path):
    def branches(folder):
        with forking(folder) as client:
            return [(row["turns"], row["elsewhere"]) for row in client.ask("branches")["branches"]]

    dice_run()
    with forking() as client:
        turns = client.type(client.turns()[0], "done")["turns"]
    edit("run/config.toml", "concurrency = 32", "concurrency = 3")  # as resuming may
    assert branches("run") == [(turns, None)]
    Path("run").rename("renamed")
    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "emptied"))
    assert branches("renamed") == [(turns, str(tmp_path / "run"))]
    dice_run(max_turns=9)
    assert branches("run") == []


@pytest.mark.long
def test_a_changed_grader_is_noted_and_a_renumbered_task_is_found():
    Path("grader.py").write_text("def grade(answer):\n    return 0.0\n")
    Path("quiz.py").write_text(
        "import forkgym, grader\n"
        "class Quiz(forkgym.ToolEnv):\n"
        "    def start(self, task): return 'Guess.'\n"
        "    def score(self, answer): return grader.grade(answer) + (answer == self.task['a'])\n"
    )
    Path("tasks.jsonl").write_text('{"id": "a", "a": "old"}\n')
    command = kit.command("eval", "--env", "quiz.py:Quiz", "--data", "tasks.jsonl", "--out", "run")
    with faulty_server.serve(lambda *_: chat("no")) as url:
        subprocess.run([*command, "--model", "m", "--base-url", url], check=True)
    Path("tasks.jsonl").write_text('{"id": "a", "a": "new"}\n{"id": "b", "a": "old"}\n')
    with forking() as client:
        (turn,) = client.turns()
        edit("grader.py", "def grade", "# A comment changes nothing.\ndef grade")
        branch = client.type(turn, "old")
        assert (branch["reward"], branch["notes"]) == (1, [])
        edit("grader.py", "0.0", "0.5")
        branch = client.type(turn, "old")
        assert branch["reward"] == 1.5
        assert "has changed since the run (grader.py)" in branch["notes"][0]


def test_a_replay_tells_what_differs_and_plays_nothing_after_a_divergence():
    dice_run()
    with forking(ignore=["rolled|threw"]) as client:
        first, second, last = client.turns()
        edit("run/dice.py", "0.25", "0.5")
        edit("run/dice.py", "You rolled", "You threw")
        branch = client.type(second, "done")
        assert branch["outcome"] == "failed"
        changed, reward, noise = branch["notes"]
        assert "has changed since the run (dice.py)" in changed
        assert "Turn 1 earns 0.5 in the replay, and 0.25 as stored" in reward
        assert "may differ" in noise

        edit("run/dice.py", "self.reward(0.5)", "self.last and self.np_random.integers(9)")
        branch = client.type(last, "done")
        assert branch["turns"] == []
        divergence = branch["divergence"]
        assert (divergence["turn"], branch["way"]) == (2, [first, second])
        assert divergence["stored"] == f"You rolled {roll_of(client, second)}"
        assert divergence["now"].startswith("You threw")

        edit("run/dice.py", "self.last and self.np_random.integers(9)", "self.finish()")
        assert client.type(last, "done")["divergence"]["cause"] == "the episode now ends"
        edit("run/dice.py", "Roll a die.", "Roll two dice.")
        assert client.type(first, "done")["divergence"]["cause"] == "the tools differ"
        edit("run/dice.py", "Roll for", "Throw for")
        divergence = client.type(first, "done")["divergence"]
        assert [*divergence.values()] == [0, "the prompt differs", "Roll for a.", "Throw for a."]


def test_only_the_page_of_a_viewer_with_fork_can_act():
    dice_run()
    edit("run/dice.py", "import forkgym\n", "import forkgym\nopen('ran', 'w')\n")
    with viewing.served("run") as url:
        client = Client(url, "run", viewing.tree_keys("run")["a"])
        turn = client.turns()[0]
        assert client.ask("fork_point", turn=turn) == {"is_on": False}
        with pytest.raises(Refused, match=r"403 .*--fork"):
            client.type(turn, "done")
    with forking() as client:
        assert client.ask("fork_point", turn=turn)["reply"]["calls"][0]["name"] == "roll"
        body = {"turn": turn, "reply": {"text": "done"}}
        with pytest.raises(Refused, match="403"):
            client.post("fork", {"Origin": "http://127.0.0.1:1"}, **body)
        with pytest.raises(Refused, match="415"):
            client.post("fork", {"Content-Type": "text/plain"}, **body)
        without_secret = Client(client.url.rsplit("/", 2)[0] + "/x/", "run", client.about["tree"])
        with pytest.raises(Refused, match="403"):
            without_secret.post("fork", **body)
        call = {"name": "roll", "arguments": [{"name": "times", "text": "two", "is_json": True}]}
        with pytest.raises(Refused, match="times must be JSON"):
            client.post("fork", turn=turn, reply={"calls": [call]})
        assert client.ask("branches")["branches"] == []
    assert not Path("ran").exists()


def test_viewing_imports_nothing_that_only_forking_needs():
    code = "import sys, forkgym.harness.viewer.server; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "forkgym.harness.rescore", "forkgym.harness.rollout.branch"} & {*modules}


def test_a_strangers_environment_runs_only_with_trust(monkeypatch, tmp_path):
    dice_run()
    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "another user"))
    with forking() as client:
        turn = client.turns()[0]
        assert "--trust" in client.ask("fork_point", turn=turn)["refusal"]
        with pytest.raises(Refused, match="--trust"):
            client.type(turn, "done")
    with forking(trust=True) as client:
        assert client.type(turn, "done")["outcome"] == "failed"


@pytest.mark.long
def test_a_runs_endpoint_gets_a_key_only_if_the_user_has_used_it(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    keys = []

    def answer(path, body, headers):
        keys.append(headers["Authorization"])
        return chat("no")

    with faulty_server.serve(answer, with_headers=True) as url:
        dice_run(model="m", base_url=url)
        with forking() as client:
            turn = client.turns()[0]
            assert client.sample(turn)["outcome"] == "failed"
            # Its environment is still one that the user has run.
            edit("run/config.toml", "[server]\n", '[server]\napi_key_env = "MY_KEY"\n')
            with pytest.raises(Refused, match="--trust"):
                client.sample(turn)
            client.sample(turn, source="endpoint", name="m", base_url=url)
            assert set(keys) == {"Bearer none"}
            client.sample(turn, source="endpoint", name="m", base_url=url, api_key_env="MY_KEY")
            assert keys[-1] == f"Bearer {KEY}"
            with pytest.raises(Refused, match="not the key") as refused:
                client.sample(turn, source="endpoint", name="m", base_url=url, api_key_env=KEY)
            assert KEY not in str(refused.value)
            client.type(turn, f"My key is {KEY}")
            kept = Path(client.ask("branches")["folder"])
    assert not any(KEY in file.read_text() for file in kept.iterdir())


@pytest.mark.long
def test_an_endpoint_goes_on_within_the_runs_budgets_and_can_be_stopped():
    window = {"strategy": "window", "turns": 1}
    dice_run(max_turns=4, cue="Be quick.", context=window, sampling={"max_tokens": 77})
    asked, replies = [], []
    call = {"id": "c", "type": "function", "function": {"name": "roll", "arguments": "{}"}}

    def answer(path, body):
        asked.append(body)
        return replies.pop(0) if replies else chat(tool_calls=[call])

    with faulty_server.serve(answer) as url, forking() as client:
        model = {"source": "endpoint", "name": "m", "base_url": url, "temperature": 0.5}
        first, _, third, _ = client.turns()
        branch = client.sample(first, **model)
        assert (branch["reason"], len(branch["turns"])) == ("max_turns", 4)
        assert {(body["max_tokens"], body["temperature"]) for body in asked} == {(77, 0.5)}
        assert {body["messages"][1]["content"] for body in asked} == {"Roll for a.\n\nBe quick."}
        assert [len(body["messages"]) for body in asked] == [2, 4, 4, 4]
        assert len(client.sample(third, **model)["turns"]) == 2
        client.sample(first, **model)
        assert len({body["seed"] for body in asked}) == len(asked) == 10

        replies += [chat(tool_calls=[call]), faulty_server.HANG]
        growing = client.start_sampling(first, **model)
        client.branch(growing, until=lambda branch: not replies)
        with pytest.raises(Refused, match="Stop it first"):
            client.post("delete", branch=growing)
        client.post("stop", branch=growing)
        branch = client.branch(growing)
        assert (branch["outcome"], branch["error"]) == ("unfinished", None)
        (tip,) = branch["turns"]
        replies += [(500, "It is broken.")] * 50
        assert "It is broken." in client.sample(tip, after=True, **model)["error"]
        branch = client.type(tip, roll_of(client, tip), after=True)
        assert (branch["id"], branch["outcome"], branch["error"]) == (growing, "solved", None)
        assert branch["by"] == [f"m at {url}, temperature 0.5", "typed"]


def hang(client, file):
    """Start a branch that hangs, and return it with the processes that it holds."""
    reply = {"text": f"hang(file={str(Path(file).absolute())!r})"}
    branch = client.post("fork", turn=client.turns()[1], reply=reply)["branch"]
    client.branch(branch, until=lambda _: Path(file).exists() and Path(file).read_text())
    return branch, [psutil.Process(int(pid)) for pid in Path(file).read_text().split()]


def have_ended(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(400):
        if not any(map(runs, processes)):
            return True
        time.sleep(0.05)
    return False


@pytest.mark.long
def test_the_viewer_outlives_a_crash_and_a_hang_and_leaves_nothing_running():
    dice_run()
    with viewing.viewing("run", "--fork") as url:
        client = Client(url, "run", viewing.tree_keys("run")["a"])
        assert "status 7" in client.type(client.turns()[1], "die()")["error"]
        branch, processes = hang(client, "first")
        client.post("stop", branch=branch)
        assert client.branch(branch)["error"] is None
        assert have_ended(processes)
        _, processes = hang(client, "second")
    assert have_ended(processes)


@pytest.mark.slow
def test_a_killed_viewer_leaves_nothing_running():
    dice_run()
    with subprocess.Popen(kit.command("view", "run", "--fork"), stdout=subprocess.PIPE) as viewer:
        url = viewer.stdout.readline().split()[3].decode()
        try:
            _, processes = hang(Client(url, "run", viewing.tree_keys("run")["a"]), "pids")
        finally:
            viewer.send_signal(signal.SIGKILL)
    assert have_ended(processes)


@pytest.mark.long
def test_a_later_attempt_keeps_its_advice_and_is_no_demonstration():
    dice_run(attempts={"count": 2})
    with forking() as client:
        shown = client.shown()
        first, reflection, retry = shown.tree.roots
        assert "reflection" in client.ask("fork_point", turn=shown.ids[reflection])["refusal"]
        branch = solve(client, shown.ids[retry])
        assert branch["outcome"] == "solved"
        assert client.shown().turn(branch["turns"][0]).prompt == retry.prompt != first.prompt
        with pytest.raises(Refused, match="advice"):
            client.post("save", branch=branch["id"], file="shown.jsonl", first_learnt=1)


@pytest.mark.long
def test_a_mixs_member_is_forked_and_a_simulated_user_says_only_new_words():
    Path("user.py").write_text(
        "import secrets\n"
        "def user(brief, messages):\n"
        "    return '###STOP###' if len(messages) > 5 else secrets.token_hex(4)\n"
    )
    wrapper = {"name": "simulated_user", "user": "user.py:user"}
    mix = [{"env": f"{kit.ENVS}:Counter"}, {"env": f"{kit.ENVS}:Sums", "wrappers": [wrapper]}]
    forkgym.evaluate(mix=mix, model=lambda *_: "Well?", limit=1, out="run", quiet=True)
    with forking(task="t0") as client:
        first, _, last = client.turns()
        assert client.type(last, "0")["outcome"] == "solved"
        (turn,) = client.type(first, "Hello")["turns"]
        shown = client.shown()
        assert shown.turn(turn).prompt == shown.turn(first).prompt
        assert shown.turn(turn).observation != shown.turn(first).observation
        turn = client.type(turn, "And?", after=True)["turns"][-1]
        assert client.type(turn, "0", after=True)["outcome"] == "solved"


@pytest.mark.long
def test_what_cannot_be_forked_says_why_and_what_to_do():
    def refusal(folder):
        with forking(folder, task=None) as client:
            return client.ask("fork_point", turn=client.turns()[0])["refusal"]

    forkgym.evaluate(env=Sums, model=lambda *_: "1", data=[{"n": 2}], out="live", quiet=True)
    assert "Python object Sums. Start the viewer with --fork --env" in refusal("live")
    with forking("live", task=None, given={"env": f"{kit.ENVS}:Sums"}) as client:
        assert client.type(client.turns()[0], "2")["outcome"] == "solved"
    dice_run("moved")
    Path("moved/dice.py").unlink()
    assert "dice.py is gone" in refusal("moved")
    edit("moved/trees.jsonl", '"seed":', '"other":')
    assert "no seed" in refusal("moved")
    edit("moved/trees.jsonl", '{"id":0,', '{"id":0,"kind":"captured",')
    assert "Your own agent" in refusal("moved")


@pytest.mark.long
def test_calls_that_may_write_outside_are_replayed_only_if_the_user_says_so():
    dice_run()
    edit("run/dice.py", "    def load_tasks", '    fork_mode = "none"\n    def load_tasks')
    with forking() as client:
        assert "--repeat-effects" in client.type(client.turns()[1], "done")["error"]
    with forking(repeat_effects=True) as client:
        assert solve(client, client.turns()[1])["outcome"] == "solved"


@pytest.mark.long
def test_a_branch_of_an_episode_that_was_played_again_is_not_grafted():
    dice_run()
    with forking() as client:
        stored = client.turns()
        branch = client.type(stored[1], "done")
    edit("run/trees.jsonl", "You rolled", "You rolled 1")
    with forking() as client:
        assert client.turns() == stored
        orphan = client.branch(branch["id"])
        assert "no longer" in orphan["error"]
        assert orphan["stored_turns"] == 1
    shutil.copytree("run", "repeat")
    with forking("repeat") as client:  # which must not offer to delete another run's work
        assert client.ask("branches")["branches"] == []


def test_saving_adds_a_branch_once_and_spares_other_files():
    dice_run(split="all")
    with forking() as client:
        stored = client.turns()
        solved, failed = solve(client, stored[1]), client.type(stored[1], "no")

        def save(branch, file="shown.jsonl", first_learnt=2, **more):
            more |= {"branch": branch["id"], "file": file, "first_learnt": first_learnt}
            return client.post("save", **more)["result"]

        assert [save(solved), save(solved)] == ["added", "known"]
        with pytest.raises(Refused, match="has not succeeded"):
            save(failed)
        # As an editor on Windows would leave it.
        Path("shown.jsonl").write_text(Path("shown.jsonl").read_text().strip(), "utf-8-sig")
        assert save(failed, even_if_unsolved=True) == "added"
        assert save(solved, first_learnt=1) == "replaced"
        assert len([*forkgym.read_trees("shown.jsonl")]) == 2

        Path("mine.jsonl").write_text('{"messages": []}\n')
        Path("link").symlink_to("run")
        before = contents(".")
        for file, cause in [
            ("mine.jsonl", "something other"),
            ("run/shown.jsonl", "never changed"),
            ("link/shown.jsonl", "never changed"),
            ("run/trees.jsonl", "belongs to a run"),
            ("missing/shown.jsonl", "folder that exists"),
            ("shown.txt", "ends in .jsonl"),
        ]:
            with pytest.raises(Refused, match=cause):
                save(solved, file)
        assert contents(".") == before

        client.about["tree"] = viewing.tree_keys("run")["held"]
        with pytest.raises(Refused, match="held out"):
            save(solve(client, client.turns()[1]))
