"""Ray workers on two hosts that share no folder but the run's, and the loss of one of the hosts."""

import json
import secrets
import shutil
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from forkgym.envs import read_tasks
from tests.distributed.test_hosts import plant, torchrun
from tests.support import kit, toy
from tests.support.hosts import ADDRESSES, HOME, SHARED, WORK
from tests.support.project import (
    OUT,
    SECONDS,
    STEPS,
    assert_same_run,
    equipped_hosts,
    failed,
    succeeded,
    wait_for,
)
from tests.support.serving import eventually

pytestmark = pytest.mark.timeout(1800)
HEAD = f"{ADDRESSES['alpha']}:6379"
SERVER = f"http://{ADDRESSES['alpha']}:8000/v1"
ON_RAY = ["--set", "ray.workers=2", "--set", f"ray.address={HEAD}"]
SERVED = ["--base-url", SERVER, "--concurrency", 24, "--set", "learner.lora_rank=4"]
# The stand-in has no model, so its log-probabilities are made up.
ON_STAND_IN = [*SERVED, "--set", "learner.max_logprob_gap=1000"]
IMPATIENT = {"RAY_health_check_period_ms": "500"}


@pytest.fixture
def hosts(tmp_path, babbler):
    with equipped_hosts(tmp_path, babbler) as made:
        yield made


def start_ray(hosts, **variables):
    ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus", 1]
    ray += ["--object-store-memory", 10**8]
    head = ["--head", "--port", 6379, "--include-dashboard", "false"]
    variables["RAY_worker_niceness"] = "0"  # or a busy machine starves the workers
    token = secrets.token_hex(32)
    for host, role in zip(hosts, (head, ["--address", HEAD]), strict=True):
        (host.outside(HOME) / ".ray").mkdir(exist_ok=True)
        (host.outside(HOME) / ".ray/auth_token").write_text(token)
        start_node(host, [*ray, *role, "--node-ip-address", host.address], variables)


def start_node(host, command, variables):
    for _ in range(3):  # Ray gives a node 30 seconds, which a busy machine can miss
        node = host.start(*command, **variables)
        if has_started(node):
            return
    pytest.fail(node.output())


def has_started(node):
    eventually(lambda: "runtime started" in node.output() or node.poll() is not None, SECONDS)
    return node.poll() is None


def start_stand_in(host):
    tokenizer = AutoTokenizer.from_pretrained(host.work / "model")
    words = tokenizer.convert_tokens_to_ids(toy.WORDS[:7])
    flags = ["--model", f"{WORK}/model", "--host", host.address, "--port", 8000]
    flags += ["--replies", json.dumps([[word, tokenizer.eos_token_id] for word in words])]
    server = host.python("-m", "benchmarks.cluster.server", *flags)
    wait_for(lambda: "http" in server.output(), server)


def train(host, *flags, out=OUT):
    return host.python("-m", "forkgym", "train", "train.toml", "--out", out, *flags)


def assert_no_actors(*hosts):
    def actors():
        return [each for host in hosts for each in host.processes() if "ray::Actor" in each]

    assert eventually(lambda: not actors(), 60), actors()


def lose_beta(hosts, flags, loss):
    """Train on Ray, and lose the second host while its worker is inside an episode."""
    (hosts.beta.work / "hold").touch()
    run = train(hosts.alpha, *flags, *ON_RAY)
    wait_for((hosts.shared / "held").exists, run)
    getattr(hosts.beta, loss)()
    (output,) = succeeded(run)
    assert "a worker has died" in output
    assert "cannot reach" not in output  # so beta's worker has called the server itself
    assert_no_actors(hosts.alpha)


@pytest.mark.parametrize("loss", ["crash", kit.slow("unplug")])
def test_a_run_survives_the_loss_of_a_workers_whole_node(hosts, loss):
    start_stand_in(hosts.alpha)
    alone = train(hosts.alpha, *ON_STAND_IN, out=f"{SHARED}/alone")
    start_ray(hosts, **(IMPATIENT if loss == "crash" else {}))
    succeeded(alone)
    lose_beta(hosts, ON_STAND_IN, loss)
    assert_same_run(hosts.shared / "alone", hosts.shared / "run")


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["on both hosts", "the run's own"])
def test_a_lost_first_rank_leaves_no_actor_behind(hosts, cluster):
    start_stand_in(hosts.alpha)
    usual = [*ON_STAND_IN, "--set", "compute.parallel=fsdp"]
    succeeded(*(torchrun(host, *usual, "--out", f"{SHARED}/alone") for host in hosts))
    before = hosts.alpha.processes()
    on_ray = ON_RAY[:2]
    if cluster == "on both hosts":
        start_ray(hosts)
        on_ray = ON_RAY
    fault = plant(hosts, 0, "backward", steps=1)
    succeeded(*(torchrun(host, *usual, *on_ray, "--out", OUT, restarts=2) for host in hosts))
    assert fault.exists()
    assert_same_run(hosts.shared / "alone", hosts.shared / "run")
    assert_no_actors(*hosts)
    if cluster == "the run's own":
        assert eventually(lambda: hosts.alpha.processes() == before, 60), hosts.alpha.processes()


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


@pytest.mark.slow
def test_a_worker_with_other_files_is_refused(hosts):
    start_stand_in(hosts.alpha)
    start_ray(hosts)
    work = hosts.beta.work

    def change_all():
        edit(work / "agree.py", "/ 100", "/ 10")
        edit(work / "tasks.jsonl", '"n": 7', '"n": 8')
        edit(work / "model/tokenizer.json", "YES.", "YEP.")
        edit(work / "model/chat_template.jinja", "{", " {")

    for change, complaint in [
        (change_all, "in agree.py, the chat template, the tasks, the tokenizer."),
        (lambda: shutil.rmtree(work / "model"), f"{WORK}/model"),
        ((work / "tasks.jsonl").unlink, f"{WORK}/tasks.jsonl"),
        ((work / "agree.py").unlink, f"{WORK}/agree.py"),
    ]:
        change()
        (output,) = failed(train(hosts.alpha, *ON_STAND_IN, *ON_RAY))
        error = output.splitlines()[-1]
        assert "The Ray worker on beta cannot start" in error and complaint in error
    assert not (hosts.shared / "played-on-beta").exists()
    assert_no_actors(*hosts)


@pytest.mark.vllm
def test_workers_call_a_real_server_on_the_other_host(hosts):
    for host in hosts:
        shutil.rmtree(host.work / "model")
        tokenizer = kit.tokenizer()
        tokenizer.add_tokens(toy.WORDS)
        tokenizer.save_pretrained(host.work / "model")
        shape = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05}
        kit.model("Llama", len(tokenizer), **shape).save_pretrained(host.work / "model")
        edit(host.work / "train.toml", "max_tokens = 4", "max_tokens = 100")
    script = [kit.ROOT / "examples/serve_vllm_cpu.sh", f"{WORK}/model", 8000]
    server = hosts.alpha.start(*script, "--host", hosts.alpha.address, "--max-model-len", 2048)
    start_ray(hosts, **IMPATIENT)
    wait_for(lambda: "startup complete" in server.output(), server)
    lose_beta(hosts, SERVED, "crash")
    rows = read_tasks(hosts.shared / "run/metrics.jsonl")
    assert [row["step"] for row in rows] == [*range(1, STEPS + 1)]
    assert all(row["episodes"] == 24 and not row["errors"] for row in rows)
    assert all(row["grad_norm"] and row["logprob_gap_max"] < 1e-3 for row in rows)
