"""The settings that `--gpus` gives a job, on machines that are only described."""

import asyncio
from pathlib import Path

import pytest
from transformers import Qwen3Config

from forkgym import UsageError
from forkgym.harness.backends.cards import Card
from forkgym.harness.launch.choice import choose
from forkgym.harness.launch.division import GIB
from forkgym.harness.launch.job import Job
from forkgym.harness.launch.node import Machine
from forkgym.harness.launch.request import read_request
from tests.support import kit
from tests.support.cards import STAND_INS

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936}
SCALE = kit.ROOT / "examples/scale"


@pytest.fixture(autouse=True)
def _a_vllm(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS))


def chosen(gpus, command="train", file=None, *, nodes=1, shape=None, **settings):
    Qwen3Config(**(shape or QWEN3_8B | {"num_hidden_layers": 2})).save_pretrained("model")
    settings = {"env": "forkgym/Tracker-v0", "model": "model"} | settings
    cards = [Card(str(10 + n), 80 * GIB, 80 * GIB) for n in range(gpus)]
    machines = [Machine(f"10.0.0.{n}", cards, 96) for n in range(nodes)]
    request = read_request(Job(command, file and str(file), settings))
    return asyncio.run(choose(request, machines, "10.0.0.0:6379" if nodes > 1 else None))


def test_the_manual_shows_what_a_node_of_eight_is_told():
    choice = chosen(8, file=SCALE / "one_node.toml", shape=QWEN3_8B)
    config = choice.config
    assert (config.backend, config.compute.device, config.vllm.sleep) == ("vllm", "cuda", False)
    assert config.vllm.devices == ("14", "15", "16", "17")
    assert config.vllm.args == ("--gpu-memory-utilization=0.85",)
    said = "\n".join(choice.explanation).replace("10,11,12,13", "0,1,2,3")
    said = said.replace("14,15,16,17", "4,5,6,7")
    assert said in (kit.ROOT / "docs/scaling.md").read_text(), said


def test_the_other_examples_fit_their_machines():
    assert chosen(1, file=SCALE / "one_gpu.toml").config.vllm.sleep
    config = chosen(8, file=SCALE / "several_nodes.toml", nodes=4, shape=QWEN3_8B).config
    assert (config.vllm.start, config.compute.parallel) == (16, "fsdp")
    assert config.ray.address == "10.0.0.0:6379" and config.ray.workers > 4


def test_the_users_settings_are_kept():
    vllm = {"args": ["-tp", "2", "--gpu-memory-utilization", "0.5"]}
    config = chosen(4, vllm=vllm, concurrency=700, ray={"workers": 0}, tasks_per_step=64).config
    assert (config.vllm.devices, config.vllm.args) == (("10,11", "12,13"), tuple(vllm["args"]))
    assert (config.concurrency, config.ray.workers) == (700, 0)


def test_servers_are_started_only_where_they_are_needed():
    own = chosen(2, base_url="http://127.0.0.1:1/v1")
    assert (own.division.learners, own.config.vllm.start) == ((0, 1), 0)
    supervised = chosen(2, "sft", vllm={"python": "/no/such/python"})
    assert (supervised.division.learners, supervised.config.backend) == ((0, 1), "local")
    evaluation = chosen(2, "eval")
    assert (evaluation.division.learners, evaluation.config.vllm.devices) == ((), ("10", "11"))


def test_a_run_that_the_built_in_sampler_began_goes_on_with_it():
    Path("run").mkdir()
    Path("run/config.toml").write_text('backend = "local"\n[record]\nformat = 1\nkind = "train"')
    assert chosen(2, out="run").config.backend == "local"


def test_concurrency_and_workers_heed_the_environment_and_the_growth_rule():
    Path("envs.py").write_text(
        "import forkgym\n"
        "class Plain(forkgym.Env):\n"
        "    def start(self, task): return 'Go'\n"
        "    def score(self, answer): return 0\n"
        "class Shared(Plain):\n"
        "    exclusive = True\n"
    )
    Path("runs.py").write_text("import subprocess\n" + Path("envs.py").read_text())

    def playing(env, **settings):
        config = chosen(8, env=env, tasks_per_step=256, **{"algo": "grpo"} | settings).config
        return config.concurrency, config.ray.workers

    assert playing("envs.py:Plain") == (8 * 512, 256 * 8 // 128)
    assert playing("envs.py:Plain", growth={"name": "dynamic"}) == (8 * 512, 0)
    assert playing("envs.py:Shared") == (1, 0)
    assert playing("runs.py:Plain") == (4 * (96 - 16), 3)
    assert playing("runs.py:Plain", nodes=4, concurrency=256) == (256, 4)


def test_a_critic_counts_as_an_adapter_and_a_teacher_is_sharded():
    def held(**settings):
        choice = chosen(8, shape=QWEN3_8B, learner={"lora_rank": 0}, **settings)
        return choice.division.learner_bytes / GIB

    alone = held(algo="dr_grpo")
    assert 0 < held(algo="ppo") - alone < 1
    # The embeddings and the output layer whole, and an eighth of the layers.
    taught = held(algo="distill", teacher="model")
    assert taught - alone == pytest.approx(2.32 + 12.94 / 8, abs=0.01)


def test_it_says_when_long_episodes_would_overrun_the_caches():
    said = chosen(1, shape=QWEN3_8B, algo="grpo", max_context=32768).explanation
    assert "The caches hold only about 16 episodes" in said[-1]


def test_it_says_when_a_step_is_too_small_for_the_servers():
    assert "Only about 32 episodes" in chosen(8, algo="grpo").explanation[-1]


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("train", {"vllm": {"python": "/no/such/python"}}, "cannot run /no/such/python"),
        ("train", {"vllm": {"devices": ["0"]}}, "may name each of 10, 11 once"),
        ("train", {"compute": {"device": "cuda:1"}}, "unset compute.device"),
        ("train", {"vllm": {"args": ["--gpu-memory-utilization=nan"]}}, "must be over 0"),
        ("train", {"vllm": {"args": ["--gpu-memory-utilization=0"]}}, "must be over 0"),
        ("train", {"vllm": {"args": ["-tp", "-1"]}}, "must be a whole number"),
        ("eval", {"base_url": "http://127.0.0.1:1/v1"}, "does not go with base_url"),
    ],
)
def test_settings_that_do_not_suit_are_refused(command, settings, message):
    with pytest.raises(UsageError, match=message):
        chosen(2, command, **settings)


def test_a_missing_vllm_is_found_before_anything_starts(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(UsageError, match="has no vLLM"):
        chosen(2)
