"""What a run needs in order to be restarted by torchrun, as far as one process can show it."""

import socket
import threading
from pathlib import Path

import filelock
import pytest

import forkgym
from forkgym import UsageError
from forkgym.engine import rendezvous
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs.claim import claim


def test_only_a_run_that_may_have_been_restarted_waits_for_its_folder(monkeypatch):
    config = TrainConfig(env="forkgym/Directory-v0", model="m", out="run")
    earlier = filelock.FileLock("run/.lock", thread_local=False)
    earlier.acquire()
    with pytest.raises(UsageError, match="Another run is using"), claim(config, "train"):
        pass
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "1")
    threading.Timer(0.2, earlier.release).start()
    with claim(config, "train"):
        assert not earlier.is_locked


def test_a_restart_that_could_not_find_its_folder_is_refused_beforehand(toy, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "1")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "False")
    with pytest.raises(UsageError, match="Give --out"):
        forkgym.train(**toy)
    assert not Path("runs").exists()


def test_ranks_without_a_launcher_are_refused(toy, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="Start several ranks with torchrun"):
        forkgym.train(**toy)


@pytest.mark.parametrize(("sent", "ranks"), [(b"two", [2]), (b"six", []), (b"", [])])
def test_the_first_rank_admits_only_a_caller_that_has_a_secret(sent, ranks):
    first, caller = socket.socketpair()
    with first, caller:
        caller.sendall(sent)
        caller.shutdown(socket.SHUT_WR)
        assert [*rendezvous._admitted(first, {1: "one", 2: "two"})] == ranks
