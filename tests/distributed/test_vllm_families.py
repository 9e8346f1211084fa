"""Adapters, full weights and exports of tiny models of several families, in a real vLLM server.

vLLM's build for CPUs cannot run a mixture of experts with adapters on, so there is none here.
"""

import asyncio
import os
from pathlib import Path

import peft
import pytest
import torch

import forkgym
from forkgym.core.sampling import Sampling
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.trial_adapter import exaggerate_adapter
from forkgym.engine.weights import load_model, save_weights
from forkgym.harness import resolve
from forkgym.harness.backends.backend import Backend
from tests.support import kit
from tests.support.families import save_family

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]
PROMPT = [*range(1, 100)]
CPU = Compute(device="cpu")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0}
YARN["original_max_position_embeddings"] = 256
OPTIONS = {
    "qwen3_5": {},
    "qwen3_vl": {},
    "gemma3": {},
    "gemma4": {"attention_k_eq_v": True},
    # vLLM does not scale the queries beyond the original context, so the prompt stays within it.
    "mistral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    # No layer has experts, and the latent attention has the only sizes that vLLM has kernels for.
    # Its positions are scaled as the published model's are. Unscaled, vLLM's base model differs.
    "deepseek_v3": {
        "first_k_dense_replace": 2,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "kv_lora_rank": 512,
        **dict.fromkeys(["qk_rope_head_dim", "head_dim"], 64),
        **dict.fromkeys(["qk_nope_head_dim", "v_head_dim"], 128),
    },
}
ONLY_IN_BFLOAT16 = {"qwen3_5"}


@pytest.fixture(autouse=True)
def _on_a_cpu(monkeypatch):
    folders = [kit.ROOT / "tests/support/vllm_site", kit.ROOT / ".venv-vllm/vision"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def with_server(model, family, use):
    """Start a server for a model or an adapter's base, as a run does, and await `use(server)`."""
    dtype = "bfloat16" if family in ONLY_IN_BFLOAT16 else "float32"
    vllm = {"python": str(kit.ROOT / ".venv-vllm/bin/python"), "start": 1}
    vllm["args"] = ["--dtype", dtype, "--enforce-eager"]
    settings = {"env": "e", "model": model, "vllm": vllm, "max_context": 256}
    settings["sampling"] = {"stop": []}
    config, *_ = resolve.eval_config({}, settings)

    async def run():
        async with Backend(config) as backend:
            (server,) = (await backend.vllm()).members
            await use(server)

    asyncio.run(run())


async def gap(server, model):
    """The mean difference between the server's log-probabilities of a reply and the model's."""
    reply = await server.complete(PROMPT, Sampling(max_tokens=24), seed=0, stop_ids=())
    own = kit.plain_logprobs(model, PROMPT, reply.ids)
    return (own - torch.tensor(reply.logprobs)).abs().mean().item()


@pytest.mark.parametrize("family", OPTIONS)
def test_the_server_applies_all_of_an_adapter_and_of_full_weights(family):
    base = save_family(Path("model").resolve(), family, **OPTIONS[family])
    exaggerate_adapter(model := load_model(base, CPU, Learning()).eval())
    save_weights(model, Path("adapter"))
    save_weights(load_model("adapter", CPU, Learning(lora_rank=0)), Path("full"))
    rounding = 0.03 if family in ONLY_IN_BFLOAT16 else 1e-4

    async def use(server):
        assert await gap(server, model) > 0.1
        if family == "qwen3_5":  # the trap: peft's own names load, and change nothing
            peft.PeftModel.save_pretrained(model, "pefts_names")
            await server.use_adapter(Path("pefts_names"), 1)
            assert await gap(server, model) > 0.1
        await server.use_adapter(Path("adapter"), 1)
        assert await gap(server, model) < rounding
        if family == "deepseek_v3":
            return  # vLLM fails to reload its weights in a server that has adapters on
        await server.tidy()
        await server.use_weights(Path("full"), 2)
        assert await gap(server, model) < rounding

    with_server("adapter", family, use)


def test_a_server_starts_from_the_export_of_qwen3_5_which_has_only_the_text_model(letters):
    settings = letters | {"model": save_family("model", "qwen3_5"), "algo": "grpo", "out": "run"}
    forkgym.train(**settings, steps=1, learner={"lr": 0.01}, validation={"tasks": 0})
    forkgym.export("run", "model", "served", quiet=True)
    base, trained = (load_model(name, CPU).eval() for name in ("model", "run/checkpoints/last"))

    async def use(server):
        assert await gap(server, trained) < 0.03 < 0.1 < await gap(server, base)

    with_server("served", "qwen3_5", use)
