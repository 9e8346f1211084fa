import os
import signal

# Two workers on two cores. Set before torch is imported, here and in every subprocess.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import pytest

import forkgym
from tests.support import kit
from tests.support import toy as toys

# The support modules that assert, so that a failure there shows its values.
pytest.register_assert_rewrite(
    "tests.support.gradients",
    "tests.support.project",
    "tests.support.ranks",
    "tests.support.stored_runs",
)

# The same examples every time, except under `make fuzz`.
_unhurried = {
    "deadline": None,
    "database": None,
    "suppress_health_check": [*hypothesis.HealthCheck],
}
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, **_unhurried)
hypothesis.settings.register_profile("fuzz", derandomize=False, max_examples=10_000, **_unhurried)
hypothesis.settings.load_profile(os.environ.get("FORKGYM_EXAMPLES", "seeded"))

# A background job ignores Ctrl-C, and nohup a hangup. So would the runs that tests stop with them.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # a handler is not inherited


_LONG_FOLDERS = ("distributed", "environments", "learning", "viewer")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in _LONG_FOLDERS:
            item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["FORKGYM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def letters(tiny):
    """Settings under which the tiny model plays `Letters`: any one token ends a turn."""
    stops = [chr(code) for code in range(128)] + ["\ufffd"]
    return {
        "env": f"{kit.ENVS}:Letters",
        "model": tiny,
        "sampling": {"max_tokens": 2, "stop": stops},
        "quiet": True,
    }


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    return toys.save_babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture
def toy(babbler):
    return toys.settings(babbler)


@pytest.fixture(scope="session")
def master(babbler, tmp_path_factory):
    """A run in which the babbler learnt the toy task. Its trees hold successes and failures."""
    out = tmp_path_factory.mktemp("master")
    return forkgym.train(**toys.settings(babbler), steps=12, tasks_per_step=2, out=out)["out"]


@pytest.fixture(scope="session")
def reader(babbler, tmp_path_factory):
    """A model that solves the toy task only if its context has a note."""
    from tests.support.reader import save_reader

    return save_reader(babbler, tmp_path_factory.mktemp("reader"))


@pytest.fixture(scope="session")
def adapted(babbler, tmp_path_factory):
    """A run in which an adapter on the babbler learnt the toy task."""
    settings = toys.settings(babbler) | {"learner": {"lr": 0.02}, "validation": {"tasks": 0}}
    out = tmp_path_factory.mktemp("adapted")
    return forkgym.train(**settings, algo="graph", steps=12, tasks_per_step=2, out=out)["out"]
