"""forkgym's samplers against stand-in vLLM servers, whose tokens tell which weights gave them."""

import contextlib
from pathlib import Path

from benchmarks.cluster.server import logprob_of
from forkgym.agents.vllm.replicas import Replicas
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.core.llm_client.client import Client
from forkgym.core.llm_client.settings import ServerSettings


@contextlib.asynccontextmanager
async def replicas_of(*servers, model="m", **settings):
    async with contextlib.AsyncExitStack() as stack:
        members = []
        for server in servers:
            client = Client(server.url, ServerSettings(**{"retries": 0} | settings))
            stack.push_async_callback(client.close)
            members.append(await VllmSampler.connect(client, model))
        replicas = Replicas(members, patience=60)
        stack.push_async_callback(replicas.close)
        yield replicas


async def publish(replicas, version, *, is_adapter):
    """Have the servers load a folder that looks enough like weights."""
    (folder := Path(f"v{version}")).mkdir(exist_ok=True)
    for name in ("model.safetensors", "config.json"):
        (folder / name).write_text("{}")
    use = VllmSampler.use_adapter if is_adapter else VllmSampler.use_weights
    await replicas.load(lambda member: use(member, folder, version))


def true_versions(*sampled):
    """The versions in these turns or completions, each checked against the weights that gave it."""
    for each in sampled:
        assert each.logprobs == [logprob_of(version) for version in each.versions]
    return {version for each in sampled for version in each.versions}
