"""The real sandbox: what it hides, what it limits, and that it leaves nothing behind."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from forkgym import EnvError, UsageError
from forkgym.envs import Bubblewrap, Code, Limits, Sandbox, Unconfined
from forkgym.envs.sandbox import bubblewrap
from tests.support import kit

LIMITS = Limits(seconds=5, memory_mb=200, processes=8, disk_mb=4, output_kb=16)


class AsNobody(Bubblewrap):
    """As an ordinary user starts it, with a Python that such a user can read."""

    def python(self, limits):
        words = super().python(limits)
        mounts = [
            word
            for path in ("usr", "lib", "lib64", "bin")
            for word in ("--ro-bind-try", f"/{path}", f"/{path}")
        ]
        user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        first = words.index("/dev/shm") + 1
        return [
            *user,
            *words[:first],
            *mounts,
            *words[words.index("/") - 1 : -1],
            "/usr/bin/python3",
        ]

    def _as_root(self):
        return False


@pytest.fixture(params=[Bubblewrap, AsNobody])
def sandbox(request):
    if request.param is AsNobody and (os.getuid() or not os.path.exists("/usr/bin/python3.11")):
        pytest.skip("changing the user needs root and the system's Python 3.11")
    return request.param(LIMITS)


def python(sandbox, code, **options):
    return sandbox.run(["python", "-c", code], **options)


def test_input_output_and_files(sandbox):
    line = "cat; cat a/b >&2; rm gone; ln -s /etc/passwd link; mkdir d; echo new > d/e; exit 3"
    result = sandbox.run(line, stdin="é" * 5000, files={"a/b": "old", "gone": b"\0"})
    assert (result.stdout, result.stderr, result.ending) == ("é" * 5000, "old", "exit code 3")
    assert {name: file.text for name, file in result.files.items()} == {
        "a": "",
        "a/b": "old",
        "d": "",
        "d/e": "new\n",
        "link": "/etc/passwd",
    }


def test_nothing_of_the_host_is_in_sight(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET_KEY", "hunter2")
    (secret := tmp_path / "secret").write_text("hunter2")
    seen = sandbox.run(f"env; cat /proc/*/environ {secret}; ls {kit.ROOT}/tests")
    assert "PYTHONHASHSEED" in seen.stdout and "hunter2" not in seen.stdout
    assert "kit.py" not in seen.stdout
    assert "No module named 'forkgym'" in python(sandbox, "import forkgym").stderr
    assert sandbox.run("touch /a /usr/lib/a /dev/a").stderr.count("Read-only") == 3
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        assert "ConnectionRefusedError" in python(sandbox, code).stderr


def test_only_the_named_packages_can_be_imported():
    assert python(Bubblewrap(packages=["sympy"]), "import mpmath").exit_code == 0
    assert python(Bubblewrap(), "import mpmath").exit_code == 1
    assert python(Bubblewrap(), "import pip").exit_code == 1
    with pytest.raises(UsageError, match="nmupy is not installed"):
        python(Bubblewrap(packages=["nmupy"]), "")


@pytest.mark.parametrize(
    ("code", "stopped", "said"),
    [
        ("while True: print('x' * 999)", "output", ""),
        ("x = b'x' * 300_000_000", None, "MemoryError"),
        ("os.fork(); os.fork(); x = b'x' * 100_000_000; time.sleep(4)", "memory", ""),
        ("while os.fork(): pass\ntime.sleep(4)", None, "BlockingIOError"),
        ("open('/tmp/f', 'wb').write(bytes(5 << 20))", None, "OSError"),
        ("for n in range(9): open(f'/tmp/{n}', 'wb').write(bytes(1 << 20))", None, "No space"),
        ("for n in range(9): open(f'{n}', 'wb').truncate(1 << 20)", "disk", ""),
        ("for n in range(10**6): os.mkdir(f'/tmp/{n}')", "disk", ""),
        ("os.memfd_create('m')", None, "PermissionError"),
        ("import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))", None, "Permission"),
        ("for s in (2, 9, 15, 19): os.kill(1, s)\n1 / 0", None, "ZeroDivisionError"),
    ],
)
def test_limits(sandbox, code, stopped, said):
    result = python(sandbox, f"import os, time\n{code}")
    assert result.stopped == stopped and said in result.stderr
    assert len(result.stdout) <= 16 << 10


@pytest.mark.parametrize("kind", [Bubblewrap, Unconfined])
@pytest.mark.parametrize("line", ["touch made; sleep 60", "touch made; while :; do :; done"])
def test_a_command_that_runs_out_of_time_changes_nothing(kind, line):
    result = kind(Limits(seconds=0.3)).run(line, files={"kept": ""})
    assert (result.stopped, [*result.files]) == ("time", ["kept"])


def test_waiting_for_a_core_is_not_counted():
    core = {min(os.sched_getaffinity(0))}
    loop = [sys.executable, "-c", f"import os; os.sched_setaffinity(0, {core})\nwhile True: pass"]
    rivals = [subprocess.Popen(loop, start_new_session=True) for _ in range(2)]
    code = f"import os, time; os.sched_setaffinity(0, {core})\nwhile time.process_time() < 1: pass"
    try:
        assert python(Bubblewrap(Limits(seconds=2)), code).ending == ""
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def test_without_bubblewrap_it_refuses_unless_told_to_run_unconfined(monkeypatch):
    monkeypatch.setattr(bubblewrap, "_program", lambda: None)
    with pytest.raises(UsageError, match=r"apt-get install bubblewrap.*sandbox=unconfined"):
        Code().reset()
    env = Code(sandbox="unconfined")
    env.reset(seed=0)
    assert env.step(Code.oracle(env.task, []))[1] == 1


def test_another_sandbox_plugs_in_and_its_failure_is_no_score():
    class Elsewhere(Sandbox):
        launcher = Bubblewrap().python

        def python(self, limits):
            return self.launcher(limits)

    env = Code(sandbox=Elsewhere())
    env.reset(seed=0)
    assert env.step(Code.oracle(env.task, []))[1] == 1

    class Broken(Sandbox):
        def python(self, limits):
            return ["sh", "-c", "echo no such image >&2"]

    with pytest.raises(UsageError, match="no such image"):
        Broken().run("true")

    class Failing(Broken):
        async def check(self):
            """It worked when the run began."""

    env = Code(sandbox=Failing())
    env.reset(seed=0)
    with pytest.raises(EnvError, match="no such image"):
        env.step(Code.oracle(env.task, []))


UNRULY = [
    "while True: pass",
    "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass",
    "import os\nwhile True: os.write(1, b'x' * 9999); print('x' * 9999)",
    "import os, time\nif not os.fork(): os.setsid(); time.sleep(99)",
    "import tempfile\nwhile True: tempfile.mkdtemp()",
]
RUN = """
import json, sys, forkgym, psutil
me = psutil.Process()
rows = [json.loads(line) for line in open("rows.jsonl")]
def run(rows, seconds):
    return forkgym.evaluate(env="forkgym/Code-v0", model="oracle", data=rows, quiet=True,
        env_args={"attempts": 1, "limits": {"seconds": seconds}})
run(rows[:2], 0.1)
before = me.num_fds()
print("started", flush=True)
summary = run(rows, float(sys.argv[1]))
print(json.dumps([summary["episodes"], summary["errors"], summary["mean_reward"],
    me.num_fds() - before, len(me.children(recursive=True))]))
"""


def start_unruly_run(seconds, solutions=UNRULY):
    """Half are functions and half are programs."""
    tests = (["assert f() == 1"], [{"input": "", "output": "1"}])
    rows = [
        {"id": n, "prompt": "?", "tests": tests[n % 2], "solution": solutions[n % len(solutions)]}
        for n in range(200)
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("temp").mkdir()
    variables = os.environ | {"TMPDIR": str(Path("temp").absolute())}
    command = [sys.executable, "-c", RUN, str(seconds)]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)
    assert run.stdout.readline() == "started\n"
    return run


def descendants(run):
    try:
        return psutil.Process(run.pid).children(recursive=True)
    except psutil.Error:
        return []


def survivors(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    deadline = time.monotonic() + 20
    while (left := [*filter(lives, processes)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


@pytest.mark.slow
def test_200_unruly_solutions_leave_nothing():
    run, seen = start_unruly_run(0.15), set()
    while run.poll() is None:
        seen.update(descendants(run))
        time.sleep(0.1)
    assert json.loads(run.stdout.read()) == [200, 0, 0, 0, 0]
    assert len(seen) > 200 and not survivors(seen) and not os.listdir("temp")


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_run_stopped_by_a_signal_leaves_nothing(sent):
    # Only fork bombs: they never end, so any other kind could keep them out of every slot.
    run = start_unruly_run(1000, UNRULY[1:2])
    try:
        while len(seen := descendants(run)) < 35:  # one is at its limit
            assert run.poll() is None
            time.sleep(0.1)
        run.send_signal(sent)
        assert run.wait(60) != 0
    finally:
        run.kill()
    assert not survivors(seen) and not os.listdir("temp")
