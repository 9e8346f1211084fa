"""Ranks on two hosts that share no folder but the run's, and what happens when one is lost."""

import json
import shutil
import signal
import time

import psutil
import pytest

from forkgym.harness.runs import checkpoints
from tests.support import kit
from tests.support.hosts import SHARED, WORK
from tests.support.project import (
    OUT,
    STEPS,
    assert_same_run,
    equipped_hosts,
    failed,
    succeeded,
    wait_for,
)
from tests.support.ranks import assert_same
from tests.support.serving import eventually

pytestmark = pytest.mark.timeout(1200)
WITH_FAULTS = kit.ROOT / "tests/support/with_faults.py"


@pytest.fixture
def hosts(tmp_path, babbler):
    with equipped_hosts(tmp_path, babbler) as made:
        yield made


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, babbler):
    """Gives the folder of a run across the hosts that lost nothing, for `ddp` or `fsdp`."""
    runs = {}

    def run(parallel):
        if parallel not in runs:
            with equipped_hosts(tmp_path_factory.mktemp(parallel), babbler) as hosts:
                succeeded(*launch(hosts, parallel))
            runs[parallel] = hosts.shared / "run"
        return runs[parallel]

    return run


def torchrun(host, *flags, restarts=0, rendezvous="c10d", ranks=1, **options):
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "alpha:29400", "--rdzv-id", "job"]
    if rendezvous == "static":
        meeting = ["--master-addr", "alpha", "--node-rank", int(host.name != "alpha")]
    sizes = ["--nnodes", 2, "--nproc-per-node", ranks, "--max-restarts", restarts]
    command = [WITH_FAULTS, SHARED, "train", f"{WORK}/train.toml", *flags]
    return host.python("-m", "torch.distributed.run", *sizes, *meeting, *command, **options)


def launch(hosts, parallel, **options):
    flags = ["--out", OUT, "--set", f"compute.parallel={parallel}"]
    return [torchrun(host, *flags, **options) for host in hosts]


def plant(hosts, rank, order, steps, action="die", after=False):
    """Have a fault strike, as `with_faults.py` describes. Returns the file that says it has."""
    fault = {"rank": rank, "order": order, "steps": steps, "action": action, "after": after}
    file = hosts.shared / f"fault-{rank}-{order}-{steps}.json"
    file.write_text(json.dumps(fault))
    return file.with_suffix(".struck")


def assert_idle(*hosts):
    for host in hosts:
        assert eventually(lambda host=host: not host.processes(), 60), host.processes()


def test_a_run_survives_the_loss_of_each_rank(hosts, undisturbed):
    faults = [plant(hosts, 1, "backward", steps=1), plant(hosts, 0, "save", steps=3, after=True)]
    first, _ = succeeded(*launch(hosts, "fsdp", restarts=3))
    assert all(fault.exists() for fault in faults)
    assert "Resuming after step 1" in first and "Resuming after step 2" in first
    assert_same_run(undisturbed("fsdp"), hosts.shared / "run")
    assert_idle(*hosts)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_hosts_give_the_update_of_one_process(hosts, undisturbed, parallel):
    succeeded(hosts.alpha.python("-m", "forkgym", "train", "train.toml", "--out", OUT))
    assert_same(hosts.shared / "run", undisturbed(parallel))


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["c10d", "static"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_any_rank_may_die_in_an_update_or_in_a_save(hosts, undisturbed, parallel, rendezvous):
    faults = [
        plant(hosts, 1, "backward", steps=0),  # before there is any checkpoint
        plant(hosts, 0, "backward", steps=1),
        plant(hosts, 1, "save", steps=2),
        plant(hosts, 0, "save", steps=STEPS, after=True),
    ]
    succeeded(*launch(hosts, parallel, restarts=4, rendezvous=rendezvous))
    assert all(fault.exists() for fault in faults)
    assert_same_run(undisturbed(parallel), hosts.shared / "run")
    assert_idle(*hosts)


@pytest.mark.slow
def test_a_restart_finds_the_folder_of_a_run_that_was_given_none(hosts, undisturbed):
    fault = plant(hosts, 1, "backward", steps=2)
    succeeded(*(torchrun(host, restarts=1, cwd=SHARED) for host in hosts))
    (run,) = (hosts.shared / "runs").iterdir()
    assert fault.exists()
    assert_same_run(undisturbed("ddp"), run)


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["c10d", "static"])
def test_an_error_on_the_first_rank_restarts_the_other_host_too(hosts, undisturbed, rendezvous):
    (hosts.alpha.work / "outage").touch()
    jobs = launch(hosts, "ddp", restarts=2, rendezvous=rendezvous)
    wait_for(lambda: "Error: " in jobs[0].output(), *jobs)
    (hosts.alpha.work / "outage").unlink()
    succeeded(*jobs)
    assert_same_run(undisturbed("ddp"), hosts.shared / "run")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_silent_host_is_noticed_and_a_slow_rank_is_waited_for(hosts, undisturbed, parallel):
    slow = plant(hosts, 0, "backward", steps=0, action="wait")
    midstep = plant(hosts, 1, "backward", steps=2, action="wait")
    jobs = launch(hosts, parallel, restarts=2, SILENT_SECONDS="4")
    wait_for(slow.exists, *jobs)
    time.sleep(12)
    slow.unlink()
    wait_for(midstep.exists, *jobs)
    assert not any("Error" in job.output() for job in jobs)

    hosts.beta.unplug()
    midstep.unlink()
    for job, other in zip(jobs, ("Rank 1 on beta", "Rank 0 on alpha"), strict=True):
        complaint = f"{other} has not answered for 4 seconds"
        assert eventually(lambda job=job, text=complaint: text in job.output(), 60), job.output()
    hosts.beta.plug_in()
    succeeded(*jobs)
    assert_same_run(undisturbed(parallel), hosts.shared / "run")
    assert_idle(*hosts)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["alpha", "beta"])
def test_the_same_commands_resume_after_a_whole_host_has_crashed(hosts, undisturbed, lost):
    midstep = plant(hosts, 0, "backward", steps=2, action="wait")
    jobs = launch(hosts, "fsdp")
    wait_for(midstep.exists, *jobs)
    getattr(hosts, lost).crash()
    failed(*jobs)
    assert_idle(*(host for host in hosts if host.name != lost))
    hosts.__exit__()
    with hosts:
        first, _ = succeeded(*launch(hosts, "fsdp"))
    assert "Resuming after step 2" in first
    assert_same_run(undisturbed("fsdp"), hosts.shared / "run")


@pytest.mark.slow
def test_sigterm_in_the_middle_of_a_save_leaves_a_run_that_resumes(hosts, undisturbed):
    saving = plant(hosts, 1, "save", steps=2, action="wait")
    jobs = launch(hosts, "fsdp")
    wait_for(saving.exists, *jobs)
    (launcher,) = psutil.Process(jobs[0].pid).children()
    launcher.send_signal(signal.SIGTERM)
    assert "forcefully" not in "".join(failed(*jobs))  # which torchrun says of a rank that hangs
    assert_idle(*hosts)
    assert checkpoints.latest(hosts.shared / "run").name == "step-1"
    succeeded(*launch(hosts, "fsdp"))
    assert_same_run(undisturbed("fsdp"), hosts.shared / "run")


@pytest.mark.slow
def test_hosts_may_keep_their_files_in_different_folders_and_have_several_ranks(hosts, undisturbed):
    shutil.move(hosts.beta.work / "model", hosts.beta.work / "copy")
    (hosts.beta.work / "tasks.jsonl").unlink()  # which only the first rank reads
    succeeded(
        torchrun(hosts.alpha, "--out", OUT, ranks=2),
        torchrun(hosts.beta, "--out", OUT, "--model", "copy", ranks=2),
    )
    assert_same(undisturbed("ddp"), hosts.shared / "run")


def other_weights(work):
    weights = work / "model/model.safetensors"
    content = bytearray(weights.read_bytes())
    content[-2] ^= 1
    weights.write_bytes(content)


def other_rate(work):
    config = work / "train.toml"
    config.write_text(config.read_text().replace("lr = 0.01", "lr = 0.02"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "on_alpha", "on_beta"),
    [
        (other_weights, "the hash of the model is", "the hash of the model is"),
        (other_rate, "learner.lr is 0.02 there and 0.01", "Rank 1 on beta does not agree"),
        (lambda work: shutil.rmtree(work / "model"), "beta", "model"),
        (lambda work: (work / "train.toml").unlink(), "Rank 1 on beta has ended", "train.toml"),
        (lambda work: (work / "agree.py").unlink(), "Rank 1 on beta has ended", "agree.py"),
    ],
    ids=["weights", "settings", "no model", "no config", "no environment"],
)
def test_a_host_with_other_files_is_refused(hosts, change, on_alpha, on_beta):
    change(hosts.beta.work)
    outputs = failed(*launch(hosts, "ddp", rendezvous="static"))
    for output, expected in zip(outputs, (on_alpha, on_beta), strict=True):
        (error,) = (line for line in output.splitlines() if line.startswith("Error: "))
        assert expected in error
    assert not (hosts.shared / "run").exists()


@pytest.mark.slow
def test_a_run_folder_that_is_not_shared_is_refused(hosts):
    first, _ = failed(*(torchrun(host, "--out", "run") for host in hosts))
    assert f"Rank 1 on beta does not see the first rank's folder {WORK}/run" in first
