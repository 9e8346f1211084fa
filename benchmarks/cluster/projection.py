"""Project for how long 64 H100s would wait on forkgym in a step of an 8B model's full weights.

The step's length with forkgym's costs is compared with its length if they were nothing. All CPU
time of the run's own process counts as holding up the GPUs, but for what it does while they work:
listening to the workers, writing files and, by the kind of run, receiving or freeing trees.
`ranks.py` and `engine.py` have the assumptions about the GPUs' speed, and the others are here.
"""

from dataclasses import dataclass

from benchmarks.cluster.engine import Delays
from benchmarks.cluster.ranks import WEIGHTS
from benchmarks.cluster.step import FILES, FREEING, LISTENING, RECEIVING, Costs, Size
from forkgym.harness.backends.weights_check import PROBE_TOKENS

GPUS = 64
ASYNCHRONOUS_LEARNERS = 32
"""As `--gpus` divides the cards."""
FASTEST_LEARNERS = 40
"""Of the divisions into whole nodes of 8, this one has the shortest step."""
WORKERS = 64
WEIGHTS_BYTES_A_SECOND = 25e9
"""Half of one link of 400 Gbit/s. The weights are gathered in bfloat16, and then broadcast."""
SCORED_PROBES = 4
"""The different probes in one weights check. For each, the ranks gather the weights once."""
SLEEP_AND_WAKE_SECONDS = 2.0
CHECKPOINT_BYTES = 12 * WEIGHTS
"""The weights and Adam's two moments, in float32."""
DISK_BYTES_A_SECOND = 2e9
STEPS_A_CHECKPOINT = 10
SERIAL_SHARE_IN_UPDATE = 0.1
"""An asynchronous run receives and writes trees during the update, a little at a time. This share
of that is counted, for holding the interpreter's lock when the model's thread wants it."""
_CHECKPOINT_SECONDS = CHECKPOINT_BYTES / DISK_BYTES_A_SECOND
_TRANSFER_SECONDS = 2 * WEIGHTS / WEIGHTS_BYTES_A_SECOND
_SOMETIMES_BESIDE = (LISTENING, FILES, RECEIVING, FREEING)
_ASSUMED = "(assumed)"


@dataclass(frozen=True)
class Projection:
    name: str
    gpu_seconds: float
    """The step's length if forkgym cost nothing."""
    waits: dict[str, float]
    """The seconds that forkgym adds, by cause."""

    @property
    def step_seconds(self):
        return self.gpu_seconds + sum(self.waits.values())

    @property
    def waiting_share(self):
        return 1 - self.gpu_seconds / self.step_seconds


def synchronous(costs: Costs, size: Size, assumed: float = 1) -> Projection:
    """All cards sample, and then all learn, as with `vllm.sleep`. Every wait is then all GPUs'.

    The waits that are assumed, and not measured, are multiplied by `assumed`.
    """
    sampling = _sampling_seconds(costs, size, servers=GPUS)
    # The servers are sampling again during the weights check, the files, a checkpoint and freeing.
    beside_sampling = _check_seconds() + _CHECKPOINT_SECONDS
    beside_sampling += costs.cpu_seconds[FILES] + costs.cpu_seconds[FREEING]
    outlasting = max(0, beside_sampling - sampling) / STEPS_A_CHECKPOINT
    waits = _learners_waits(costs, GPUS) | {
        RECEIVING: costs.cpu_seconds[RECEIVING],
        "a tenth of a checkpoint, where it outlasts the sampling (assumed)": outlasting,
        "workers, between an episode's requests": _workers_delay(costs, size, sampling),
        "servers' sleep and waking (assumed)": SLEEP_AND_WAKE_SECONDS,
    }
    name = f"synchronous, {GPUS} cards shared"
    return Projection(name, sampling + costs.updates[GPUS].model_seconds, _scaled(waits, assumed))


def asynchronous(
    costs: Costs, size: Size, assumed: float = 1, learners: int = ASYNCHRONOUS_LEARNERS
) -> Projection:
    """Servers and learners have cards of their own, and the slower side sets the pace."""
    servers = GPUS - learners
    sampling = _sampling_seconds(costs, size, servers) + _refill_seconds(costs, servers)
    learning = costs.updates[learners].model_seconds
    phases = costs.cpu_seconds
    during_update = phases[RECEIVING] + phases[FILES]
    learners_waits = _learners_waits(costs, learners) | {
        FREEING: phases[FREEING],
        "a tenth of receiving and writing trees": SERIAL_SHARE_IN_UPDATE * during_update,
        "the weights check (assumed)": _check_seconds(),
        "a tenth of a checkpoint (assumed)": _CHECKPOINT_SECONDS / STEPS_A_CHECKPOINT,
    }
    servers_waits = _weights_waits() | {
        "workers, between an episode's requests": _workers_delay(costs, size, sampling),
    }
    sides = [
        Projection("learners", learning, _scaled(learners_waits, assumed)),
        Projection("servers", sampling, _scaled(servers_waits, assumed)),
    ]
    slower = max(sides, key=lambda side: side.step_seconds)
    ideal = max(sampling, learning)
    waits = dict(slower.waits)
    if slower.gpu_seconds < ideal:
        waits["less the time that this side has to spare"] = slower.gpu_seconds - ideal
    name = f"asynchronous, {servers} servers and {learners} learners"
    return Projection(f"{name}, paced by the {slower.name}", ideal, waits)


def _scaled(waits, assumed):
    return {
        name: seconds * assumed if name.endswith(_ASSUMED) else seconds
        for name, seconds in waits.items()
    }


def _sampling_seconds(costs, size, servers):
    """The time in which the servers decode all episodes side by side, and prefill their prompts."""
    delays, served = Delays(), costs.served
    steps = served["generated_tokens"] / (size.tasks * size.episodes)
    shared_out = (
        delays.sequence_ms * served["generated_tokens"]
        + delays.prefill_ms * served["prefilled_tokens"]
    )
    return (delays.step_ms * steps + shared_out / servers) / 1000


def _refill_seconds(costs, servers):
    """New weights find one step's episodes under way, whose prompts are then computed again."""
    row = costs.row
    tokens = row["episodes"] * row["prompt_tokens"] / costs.served["requests"]
    return Delays().prefill_ms * tokens / servers / 1000


def _workers_delay(costs, size, sampling_seconds):
    """What the workers add to an episode. A request also queues for its worker, as in M/M/1."""
    load = min(0.99, costs.workers_cpu_seconds / WORKERS / sampling_seconds)
    return size.turns * costs.workers_cpu_seconds / costs.served["requests"] / (1 - load)


def _weights_waits():
    return {"gathering and sending the weights (assumed)": 2 * _TRANSFER_SECONDS}


def _check_seconds():
    return PROBE_TOKENS * Delays().step_ms / 1000 + SCORED_PROBES * _TRANSFER_SECONDS


def _learners_waits(costs, learners):
    update, phases = costs.updates[learners], costs.cpu_seconds
    slowest = update.passes_seconds - update.model_seconds
    return {
        **{name: seconds for name, seconds in phases.items() if name not in _SOMETIMES_BESIDE},
        "the first rank: layout, dividing, loss, metrics": update.serial_seconds,
        "sending the shares": update.sending_seconds,
        "a rank's packing": update.rank_cpu_seconds,
        "waiting for the slowest rank, and for the loss": slowest,
        **_weights_waits(),
    }
