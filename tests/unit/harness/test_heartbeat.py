"""What can be told of a run's process by looking at its folder."""

import fcntl
import shutil
import socket
import threading
import time
from pathlib import Path

from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs import heartbeat
from forkgym.harness.runs.claim import claim

CONFIG = TrainConfig(env="forkgym/Directory-v0", model="m", out="run")
RUN = Path("run")


def test_a_folder_is_locked_only_while_it_is_claimed_and_looking_writes_nothing():
    RUN.mkdir()
    assert not heartbeat.is_locked(RUN) and not [*RUN.iterdir()]
    (RUN / "config.toml").touch()
    with claim(CONFIG, "train"):
        assert heartbeat.is_locked(RUN)
        assert heartbeat.last_heartbeat(RUN).host == socket.gethostname()
    assert not heartbeat.is_locked(RUN) and heartbeat.last_heartbeat(RUN) is None


def test_a_run_that_starts_during_a_look_waits_for_it():
    RUN.mkdir()
    with (RUN / ".lock").open("w") as look:
        fcntl.flock(look, fcntl.LOCK_SH)
        assert not heartbeat.is_locked(RUN)  # another look is no run
        threading.Timer(0.1, fcntl.flock, (look, fcntl.LOCK_UN)).start()
        with claim(CONFIG, "train"):
            assert heartbeat.is_locked(RUN)


def test_the_heartbeat_goes_on_and_tells_another_host_from_a_copy(monkeypatch):
    monkeypatch.setattr(heartbeat, "_SECONDS_BETWEEN_BEATS", 0.01)
    with claim(CONFIG, "train"):
        first = heartbeat.last_heartbeat(RUN)
        while heartbeat.last_heartbeat(RUN).time == first.time:
            time.sleep(0.01)
        shutil.copytree(RUN, "copy", ignore=shutil.ignore_patterns("*.draft"))
    assert not first.is_alive_elsewhere
    monkeypatch.setattr(socket, "gethostname", lambda: "the login node")
    assert first.is_alive_elsewhere
    copied = heartbeat.last_heartbeat(Path("copy"))
    assert copied.is_copy and not copied.is_alive_elsewhere
    monkeypatch.setattr(heartbeat, "_SECONDS_UNTIL_STALE", 0)
    assert not first.is_alive_elsewhere
