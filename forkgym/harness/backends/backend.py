"""Open the policy that a config asks for. Each backend imports its heavy packages on use."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.scripted import ScriptedPolicy
from forkgym.agents.token_policy import TokenPolicy
from forkgym.core.concurrency import Worker, gather, uninterrupted
from forkgym.core.errors import UsageError, require
from forkgym.core.llm_client.makers import ChatBackend
from forkgym.core.model_folders import base_of
from forkgym.core.protocols import Policy
from forkgym.engine.settings import Learning
from forkgym.harness.backends.cards import server_devices
from forkgym.harness.config.schema import RunConfig, TrainConfig

if TYPE_CHECKING:
    from forkgym.agents.vllm.replicas import Replicas
    from forkgym.core.llm_client.client import Client
    from forkgym.engine.network import Network
    from forkgym.engine.sampler import LocalSampler

ORACLE = "oracle"


class Backend(AsyncExitStack):
    """Opens the pieces of a policy, and closes them all when its context ends."""

    def __init__(self, config: RunConfig, run: Path | None = None) -> None:
        """`run` is the folder that keeps the logs of the servers that are started."""
        super().__init__()
        self.config = config
        self._run_folder = run
        self.worker = Worker()
        """The one thread that touches the model."""
        # After its last call, the thread may still be freeing tensors or a process group. If Python
        # begins to exit meanwhile, it kills the thread inside a C++ destructor, which aborts.
        self.push_async_callback(self.worker.close)

    def client(self, url: str | None = None, api: ChatBackend = "openai") -> "Client":
        """An HTTP client for the server at `url`, by default the config's `base_url`."""
        from forkgym.core.llm_client.client import Client

        client = Client(url or self.config.base_url, self.config.server, api)
        self.push_async_callback(client.close)
        return client

    async def vllm(self) -> "Replicas":
        """Connect to the run's vLLM servers, starting them first if `vllm.start` is set."""
        from forkgym.agents.vllm.replicas import Replicas
        from forkgym.agents.vllm.sampler import VllmSampler
        from forkgym.harness.backends.vllm_process import Launcher

        config = self.config
        devices = server_devices(config) or [None] * config.vllm.start
        launchers = [Launcher(config, n, own, self._run_folder) for n, own in enumerate(devices)]
        started = {launcher.url: launcher for launcher in launchers}
        self.push_async_callback(lambda: uninterrupted(gather(e.close() for e in launchers)))
        await gather(each.start() for each in started.values())
        urls = [*started] or [config.base_url or "", *config.vllm.replicas]
        members = [await VllmSampler.connect(self.client(u), base_of(config.model)) for u in urls]
        if not isinstance(config, TrainConfig) or config.learner.lora_rank:
            await gather(member.check_is_base() for member in members)
        restart = (lambda member: started[member.client.url].restart()) if started else None
        replicas = Replicas(members, config.vllm.patience, restart)
        self.push_async_callback(replicas.close)
        return replicas

    async def renderer(self) -> Renderer:
        """Load the model's tokenizer and chat template."""
        renderer: Renderer = await self.run(Renderer.load, self.config.model, self.config.chat)
        return renderer

    async def network(
        self, learning: Learning | None = None, resumed: Path | None = None
    ) -> "Network":
        """Load the model into this process. With `learning`, it is set up for training.

        `resumed` is the checkpoint that training will go on from.
        """

        def load() -> "Network":
            from forkgym.engine.network import Network
            from forkgym.engine.precision import compute_dtype
            from forkgym.engine.weights import load_model

            compute = self.config.compute
            model = load_model(self.config.model, compute, learning, self.config.seed, resumed)
            dtype = compute_dtype(compute.dtype, model.device, model.config)
            return Network(model, packing=compute.packing, attention=compute.attention, dtype=dtype)

        network: Network = await self.run(load)
        return network

    async def local(self, network: "Network", renderer: Renderer) -> "LocalSampler":
        """Make the built-in sampler, which samples from `network` in this process."""
        from forkgym.engine.sampler import LocalSampler

        # On the model's thread: with a second thread's pool, OpenMP would sleep between all calls.
        arguments = (network, self.worker, renderer.decode, self.config.compute.cache_gb)
        sampler: LocalSampler = await self.run(LocalSampler, *arguments)
        self.push_async_callback(sampler.idle)
        return sampler

    async def run(self, function: Any, *args: Any) -> Any:
        """Call a function on the model's thread, and let it finish even if the caller is cancelled.

        Python aborts if it exits while a thread is inside torch.
        """
        return await uninterrupted(self.worker.call(function, *args))


@asynccontextmanager
async def open_policy(
    config: RunConfig, given: Any, env: type, run: Path | None = None
) -> AsyncIterator[Policy]:
    """The policy to evaluate. `given` is a Python object passed as the model, if one was."""
    if given is None and config.model == ORACLE:
        given = getattr(env, ORACLE, None)
        if given is None:
            raise UsageError(f"{env.__name__} has no `oracle` script.")
    if given is not None:
        if hasattr(given, "act"):
            yield given
        elif callable(given) and not hasattr(given, "parameters"):  # a torch module is callable too
            yield ScriptedPolicy(given)
        else:
            raise UsageError("model must be a name, a folder, a policy or script(task, messages).")
        return
    async with Backend(config, run) as backend:
        if config.backend == "vllm":
            require("vllm", "The vllm backend", "transformers", "jinja2")
            sampler = await backend.vllm()
            renderer = await backend.renderer()
            if base_of(config.model) != config.model:
                folder, probe = Path(config.model), renderer.template.probe()
                await sampler.load(lambda member: member.use_trained_adapter(folder, probe))
            yield TokenPolicy(renderer, sampler)
        elif config.backend == "local":
            require("train", "The local backend", "torch", "transformers", "peft")
            renderer = await backend.renderer()
            yield TokenPolicy(renderer, await backend.local(await backend.network(), renderer))
        else:
            from forkgym.agents.chat_policy import ChatPolicy

            client = backend.client(api=config.backend)
            yield await ChatPolicy.connect(client, config.model, config.chat)
