"""Choose a run's settings for its machines, and say what was chosen and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from forkgym.envs.resource_pool import closing_idle
from forkgym.harness.backends.cards import cards_per_server, flag_value
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.config.values import NONE, Values
from forkgym.harness.launch.division import GIB, Division, Hardware, Needs, divide
from forkgym.harness.launch.job import Job
from forkgym.harness.launch.needs import needs_of, require_vllm
from forkgym.harness.launch.node import Machine
from forkgym.harness.launch.playing import Playing, choose_playing, episodes_at_hand
from forkgym.harness.launch.request import MEMORY_FLAG, Request, checked_config
from forkgym.harness.rollout.setup import taskset_of

_EPISODES_PER_OWN_SERVER = 256
"""For the user's own servers, whose memory is not known. It is vLLM's smallest default batch."""
_FEW_EPISODES_PER_SERVER = 32


@dataclass(frozen=True)
class Choice:
    """A job with the settings that were chosen for it."""

    job: Job
    config: RunConfig
    division: Division
    explanation: list[str]


async def choose(request: Request, machines: Sequence[Machine], ray_address: str | None) -> Choice:
    """Complete a request for these machines, which are the Ray cluster's at any `ray_address`.

    Raises:
        UsageError: If the run cannot work on them, or its environment does not load.
    """
    cards = [card for machine in machines for card in machine.cards]
    hardware = Hardware(
        nodes=len(machines),
        cards_per_node=len(machines[0].cards),
        total=min(card.total for card in cards),
        free=min(card.free for card in cards),
    )
    wishes = request.wishes(machines[0].cards, hardware.nodes)
    if request.serves and hardware.nodes == 1:  # a cluster's first machine need not serve
        require_vllm(request.config.vllm.python)
    needs = needs_of(request.config, request.algorithm)
    division = divide(hardware, needs, wishes)
    playing = await _playing(request, division, machines)

    settings = _server_settings(request, division, machines)
    if division.learners:
        # With `auto`, a torch without CUDA would quietly train on the CPU.
        device = "cpu" if request.config.compute.device == "cpu" else "cuda"
        settings["compute"] = {"device": device, "parallel": division.parallel}
    workers = playing.workers if playing else request.given.get("ray.workers", 0)
    address = ray_address or request.config.ray.address
    settings["ray"] = {"workers": workers, "address": address if workers else None}
    if playing:
        settings["concurrency"] = playing.concurrency
    job = request.job.with_settings(settings)
    config, _ = checked_config(job)

    lines = [_overview(request, hardware, division)]
    if division.learners:
        lines.append(_about_learners(request, division, needs, machines))
    if division.servers:
        lines.append(_about_servers(division, machines))
    if playing:
        lines += _about_playing(request, division, playing)
    return Choice(job, config, division, lines)


async def _playing(
    request: Request, division: Division, machines: Sequence[Machine]
) -> Playing | None:
    """How the episodes are played. The built-in sampler's defaults need no change."""
    config = request.config
    capacity = len(division.servers) * division.episodes_per_server
    if config.base_url:
        capacity = (1 + len(config.vllm.replicas)) * _EPISODES_PER_OWN_SERVER
    if not capacity or (request.algorithm and not request.algorithm.samples):
        return None
    taskset = taskset_of(config, LiveObjects())
    await closing_idle(taskset.load(config.eval_data if isinstance(config, TrainConfig) else None))
    # A card's server has two busy processes, and its learner one.
    cores = min(machine.cores - 2 * len(machine.cards) for machine in machines)
    return choose_playing(
        config,
        taskset,
        request.algorithm,
        capacity=capacity,
        cores=max(1, cores),
        nodes=len(machines),
        workers=config.ray.workers if "ray.workers" in request.given else None,
    )


def _server_settings(request: Request, division: Division, machines: Sequence[Machine]) -> Values:
    config = request.config
    if not division.servers:
        # A supervised run may have been given a config whose servers are for RL.
        return {"vllm": NONE} if config.vllm.start else {}
    args, width = list(config.vllm.args), len(division.servers[0])
    if flag_value(args, MEMORY_FLAG) is None:
        args.append(f"{MEMORY_FLAG}={division.server_share:g}")
    if cards_per_server(args) is None and width > 1:
        args.append(f"--tensor-parallel-size={width}")
    vllm: Values = {"start": len(division.servers), "sleep": division.sleep, "args": args}
    if len(machines) == 1:
        cards = machines[0].cards
        vllm["devices"] = [",".join(cards[n].name for n in group) for group in division.servers]
    return {"vllm": vllm}


def _overview(request: Request, hardware: Hardware, division: Division) -> str:
    count = _counted(hardware.cards_per_node, "GPU")
    nodes = f"{hardware.nodes} nodes with " if hardware.nodes > 1 else ""
    config = request.config
    if not isinstance(config, TrainConfig):
        use = "All sample."
    elif config.base_url:
        use = "All learn, since the servers are your own."
    elif request.algorithm and not request.algorithm.samples and not division.servers:
        use = "All learn, since a supervised run needs no servers."
    elif not division.servers:
        use = "All learn, and the run's backend is the built-in sampler."
    elif division.sleep:
        use = "Servers and learners take turns on them, since the run is synchronous."
    elif config.staleness:
        use = "They are divided, since the servers sample while the learners learn."
    else:
        use = "They are divided as [vllm] says. Without staleness, each part waits for the other."
    return f"{nodes}{count} of {hardware.total / GIB:.0f} GiB. {use}"


def _about_learners(
    request: Request, division: Division, needs: Needs, machines: Sequence[Machine]
) -> str:
    where = _places(division.learners, machines)
    if request.config.compute.device == "cpu":
        where = f"the CPU, as set, in place of {where}"
    line = f"  {_counted(len(division.learners), 'learner')} on {where}"
    if len(division.learners) > 1:
        line += f", under {division.parallel.upper()}"
    line += f": {division.learner_bytes / GIB:.1f} GiB each for weights and optimiser"
    if division.parallel == "fsdp":
        line += f", of {(needs.learner_state + needs.undivided_state) / GIB:.1f} in all"
    return line


def _about_servers(division: Division, machines: Sequence[Machine]) -> str:
    where = _places([card for group in division.servers for card in group], machines)
    width = len(division.servers[0])
    return (
        f"  {_counted(len(division.servers), 'vLLM server')} on {where}: "
        f"{division.server_share:.0%} of {_counted(width, 'card')} each, which caches about "
        f"{division.cached_tokens:,} tokens"
    )


def _about_playing(request: Request, division: Division, playing: Playing) -> list[str]:
    lines = [
        f"  concurrency {playing.concurrency}, {playing.why_concurrency}",
        f"  ray.workers {playing.workers}, {playing.why_workers}",
    ]
    episodes, servers = episodes_at_hand(request.config), len(division.servers)
    cached = servers * division.cached_episodes
    if 0 < cached < min(playing.concurrency, episodes or playing.concurrency):
        lines.append(
            f"  The caches hold only about {cached} episodes of full length. If most are that "
            "long, lower concurrency, or their prompts are computed again at each turn."
        )
    if episodes and episodes < _FEW_EPISODES_PER_SERVER * servers:
        lines.append(
            f"  Only about {episodes} episodes can be in progress, which leaves "
            f"{_counted(servers, 'server')} mostly idle. Raise tasks_per_step."
        )
    return lines


def _places(positions: Sequence[int], machines: Sequence[Machine]) -> str:
    """Name some cards, as in `GPU 0,1` or, on several nodes, `10.0.0.1 (GPU 0,1)`."""
    size, named = len(machines[0].cards), []
    for node, machine in enumerate(machines):
        names = [machine.cards[n % size].name for n in positions if n // size == node]
        if names:
            # The start of a UUID is enough to find it in nvidia-smi's list.
            cards = f"GPU {','.join(name.removeprefix('GPU-')[:8] for name in names)}"
            named.append(f"{machine.address} ({cards})" if len(machines) > 1 else cards)
    return ", ".join(named)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
