"""Where a step's time went, on a clock that the tests move, and the advice that follows."""

import pickle
from types import SimpleNamespace

import pytest

from forkgym.core import episode_clock
from forkgym.core.episode_clock import EpisodeTime
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.training import step_clock
from forkgym.harness.training.step_clock import StepClock, Times, Wait
from forkgym.harness.training.time_advice import Advisor
from forkgym.harness.training.time_report import TimeReport

SERVERS = {"backend": "vllm", "base_url": "http://127.0.0.1:1/v1"}


@pytest.fixture
def now(monkeypatch):
    now = SimpleNamespace(seconds=0.0, monotonic=lambda: now.seconds)
    monkeypatch.setattr(step_clock, "time", now)
    monkeypatch.setattr(episode_clock, "time", now)
    return now


def episode(began, **seconds):
    return EpisodeTime(began, began + sum(seconds.values()), seconds)


def spent(times):
    return pytest.approx({part: seconds for part, seconds in times.seconds.items() if seconds})


def times(stragglers=0, **seconds):
    return Times(Times().seconds | seconds, stragglers)


def config(**settings):
    return TrainConfig(env="Calculator-v0", model="m", **settings)


def test_every_second_of_a_step_is_counted_once(now):
    clock = StepClock()
    with clock.part("validation"):
        now.seconds = 2
        with clock.part("weights"):
            now.seconds = 5
    now.seconds = 16
    with clock.part("update"):
        now.seconds = 36
    episodes = [episode(5, sampling=8, grading=2), episode(5, sampling=4, tools=6)]

    found = clock.lap(Wait(5, 16, episodes, []))

    parts = {"sampling": 6, "tools": 3, "grading": 1, "bookkeeping": 1}
    assert spent(found) == parts | {"validation": 2, "weights": 3, "update": 20}
    now.seconds = 37
    assert spent(clock.lap()) == {"bookkeeping": 1}


def test_a_straggler_counts_for_the_time_in_which_it_runs_alone(now):
    clock = StepClock()
    episodes = [*(episode(0, sampling=10) for _ in range(99)), episode(0, tools=50)]
    now.seconds = 50
    found = clock.lap(Wait(0, 50, episodes, []))
    assert spent(found) == {"sampling": 9.9, "tools": 40.1}
    assert found.straggler_seconds == 40


def test_an_asynchronous_wait_is_divided_as_the_whole_episodes_were(now):
    now.seconds = 90
    clock = StepClock()
    episodes = [*(episode(0, tools=5) for _ in range(19)), episode(0, sampling=90, grading=10)]
    now.seconds = 100
    found = clock.lap(Wait(90, 100, episodes, later=None))
    assert spent(found) == {"sampling": 9, "grading": 1}
    assert found.straggler_seconds == 0  # since later batches kept the servers busy


def test_a_checkpoint_counts_only_where_it_outlasts_the_episodes(now):
    clock = StepClock()
    with clock.part("checkpoint"):
        now.seconds = 12
    found = clock.lap(Wait(0, 12, [episode(0, sampling=10)], []))
    assert spent(found) == {"sampling": 10, "checkpoint": 2}


def test_an_episodes_times_arrive_on_the_clock_of_the_receiving_machine(now):
    now.seconds = 5000
    sent = pickle.dumps(episode(4990, sampling=7))
    now.seconds = 20
    assert pickle.loads(sent) == episode(10, sampling=7)


@pytest.mark.parametrize(
    ("found", "settings", "named"),
    [
        (times(sampling=9, update=1), SERVERS, "Add servers"),
        (times(sampling=9, update=1), {}, "Give it a GPU"),
        (times(sampling=1, update=9), SERVERS, "more learners"),
        (times(sampling=1, tools=9), SERVERS, "ray.workers"),
        (times(sampling=1, grading=9), SERVERS, "Grading takes longest"),
        (times(sampling=1, waiting_for_loop=9), SERVERS, "ray.workers"),
        (times(sampling=1, waiting_for_slot=9), SERVERS, "Raise concurrency"),
        (times(sampling=1, waiting_for_slot=9), {}, "Give it a GPU"),
        (times(tools=1, waiting_for_slot=9), {}, "Raise concurrency"),
        (times(sampling=1, weights=9), SERVERS, "learner.lora_rank"),
        (times(sampling=1, checkpoint=9), SERVERS, "checkpoint_every"),
        (times(sampling=1, validation=9), SERVERS, "validation.every"),
        (times(sampling=1, bookkeeping=9), SERVERS, "own process"),
        (times(sampling=9, update=1, stragglers=6), SERVERS, "Raise staleness"),
        (times(sampling=9, stragglers=6), SERVERS | {"vllm": {"sleep": True}}, "growth.spare"),
    ],
)
def test_the_advice_names_what_would_help(found, settings, named):
    assert named in Advisor(config(**settings), is_on_gpu=False).advice(found)


def test_overlapping_is_advised_only_where_the_servers_could_sample_meanwhile():
    def is_advised(found, **settings):
        return "staleness" in Advisor(config(**settings), is_on_gpu=True).advice(found)

    even = times(sampling=5, update=4)
    assert is_advised(even, **SERVERS)
    assert not is_advised(times(sampling=9, update=1), **SERVERS)
    assert not is_advised(even)
    assert not is_advised(even, **SERVERS, staleness=1)
    assert not is_advised(even, **SERVERS, vllm={"sleep": True})


def test_short_steps_share_a_line_and_advice_is_not_repeated():
    report, lines = TimeReport(config(), is_on_gpu=False), []
    for step in [times(validation=500), *[times(update=15, tools=5, weights=0.1)] * 6]:
        report.add_step(step)
        lines.append(report.lines_if_due())
    line = "time: update 75%  tools 25%"
    assert lines == [["time: validation 100%"], [], [], [line, report.advice()], [], [], [line]]
    assert report.advice().startswith("After the first step: The update takes longest")
