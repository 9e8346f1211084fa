"""Full weights into a real vLLM server, through its own routes and its own receiving code.

Only NCCL and CUDA's shared memory are stood in for, by `tests/support/no_gpu`, which also has
the CPU build repack the experts that it is sent.
"""

import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest

import forkgym
from benchmarks.gpu import served
from forkgym.agents import Weights
from forkgym.core.errors import MismatchError
from forkgym.core.sampling import Sampling
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.backends import sync_choice
from forkgym.harness.backends.backend import Backend
from forkgym.harness.backends.gpu_sync.links import NcclLink
from tests.support import kit, no_gpu
from tests.support.families import save_family
from tests.support.full_weights import (
    assert_sampled_from_the_learners_weights,
    imitate,
    train_on_two_sharded_ranks,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]
SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "initializer_range": 0.05}
SIZES |= {"eos_token_id": [*range(60)], "tie_word_embeddings": True}
ARGS = ["--dtype", "float32", "--enforce-eager", "--block-size", "32"]
ARGS += ["--worker-extension-cls", "tests.support.no_gpu.vllm_worker.Extension"]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch, tmp_path):
    no_gpu.patch_sender(monkeypatch.setattr)
    folders = [kit.ROOT, kit.ROOT / "tests/support/vllm_site", kit.ROOT / ".venv-vllm/vision"]
    variables = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables["VLLM_NCCL_SO_PATH"] = no_gpu.build_nccl(tmp_path)
    variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def settings(model, **more):
    usual = {"env": f"{kit.ENVS}:Letters", "model": model, "algo": "dr_grpo", "max_context": 256}
    usual |= {"steps": 3, "tasks_per_step": 2, "growth": {"episodes": 2}, "out": "run"}
    # The low limit makes the weights check strict, which also covers asynchronous steps.
    learner = {"lr": 0.001, "lora_rank": 0, "max_logprob_gap": 1e-3}
    usual |= {"learner": learner, "validation": {"tasks": 0}}
    usual |= {"compute": {"dtype": "float32"}, "sampling": {"max_tokens": 32}}
    return usual | more


def started(way, *args):
    python = str(kit.ROOT / ".venv-vllm/bin/python")
    return {"python": python, "start": 1, "weight_sync": way, "args": [*ARGS, *args]}


def train(model, **more):
    forkgym.train(**settings(model, **more), credit=imitate, quiet=True)
    return read_tasks(f"{more.get('out', 'run')}/metrics.jsonl")


def with_own_server(model, way, use):
    """Start a server, and call `use(base_url)` on a thread, as if the server were the user's."""
    config, *_ = resolve.train_config({}, settings(model, vllm=started(way)))

    async def run():
        async with Backend(config) as backend:
            (server,) = (await backend.vllm()).members

            async def state():  # the checksums leave out a CPU's copy of a tied output layer
                reply = await server.complete([1, 2], Sampling(max_tokens=4), seed=0, stop_ids=())
                return reply.logprobs, await server.control(
                    "/weight_checker", {"action": "checksum"}
                )

            before = await state()
            await asyncio.to_thread(use, server.client.url)
            assert await state() == before
            await server.check_is_base()

    asyncio.run(run())


@pytest.mark.parametrize("way", ["nccl", "ipc"])
def test_runs_sample_from_the_learners_weights_and_hand_the_server_back(way, monkeypatch):
    model = kit.save_model(Path("model").resolve(), **SIZES)

    def without_one_norm(self):
        tensors = self.source.tensors(self.dtype)
        return (pair for pair in tensors if pair[0] != "model.layers.1.input_layernorm.weight")

    def use(url):
        vllm = {"weight_sync": way}
        ahead = train(model, base_url=url, vllm=vllm, staleness=1, out="ahead")
        assert_sampled_from_the_learners_weights(ahead)

        on_disk = train(model, base_url=url, vllm={"weight_sync": "disk"}, out="disk")
        assert_sampled_from_the_learners_weights(on_disk)

        # Two sharded ranks, beside a server that sleeps.
        given = settings(model, base_url=url, vllm=vllm | {"sleep": True}, out="sharded")
        assert_sampled_from_the_learners_weights(train_on_two_sharded_ranks(given))
        assert not list(Path().glob("*.ipc"))

        monkeypatch.setattr(Weights, "tensors", without_one_norm)
        with pytest.raises(MismatchError, match=r"kept 1 of .*layers\.1\.input_layernorm"):
            train(model, base_url=url, vllm=vllm, out="skipping")

    with_own_server(model, way, use)


def test_a_server_that_is_killed_in_mid_transfer_is_replaced(monkeypatch, caplog):
    send, kills = NcclLink.send, []

    async def send_to_the_dying(self, bucket):
        if Path("run/metrics.jsonl").exists() and "model.norm.weight" in bucket and not kills:
            children = psutil.Process().children()
            (server,) = [each for each in children if "api_server" in " ".join(each.cmdline())]
            kills.append(os.killpg(server.pid, signal.SIGKILL))
        await send(self, bucket)

    monkeypatch.setattr(NcclLink, "send", send_to_the_dying)
    rows = train(kit.save_model("model", **SIZES), vllm=started("nccl"), server={"retries": 0})
    assert_sampled_from_the_learners_weights(rows)
    assert kills and "is back" in caplog.text


def test_the_gpu_checks_run_against_the_cpu_server(monkeypatch):
    monkeypatch.setenv(served.PYTHON_VARIABLE, started("ipc")["python"])
    vllm = {"weight_sync": "ipc", "args": [*ARGS, *served.SERVER_ARGS]}
    served.train("cpu", row := {}, vllm)
    assert 0 < row["mean_gap"] < served.MEAN_GAP


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "qwen3_moe"])
def test_the_trial_passes_where_vllm_and_transformers_hold_weights_differently(family, monkeypatch):
    """They have shared keys, a vision tower that the learner lacks, and stacked experts."""
    dtype = "float32" if family == "gemma4" else "bfloat16"  # all that the CPU build offers
    monkeypatch.setattr(sync_choice, "has_stacked_experts", lambda _: False)  # see `vllm_worker`
    chosen, choose = [], sync_choice.SyncChoice
    monkeypatch.setattr(sync_choice, "SyncChoice", lambda *a: chosen.append(a[2]) or choose(*a))
    model = save_family(Path("model").resolve(), family)
    more = {"steps": 2, "sampling": {"max_tokens": 8, "stop": []}, "compute": {"dtype": dtype}}
    more["learner"] = {"lora_rank": 0}
    forkgym.train(**settings(model, vllm=started("nccl", "--dtype", dtype), **more), quiet=True)
    assert chosen == [f"Full weights go to vLLM in {dtype}, over NCCL."]
