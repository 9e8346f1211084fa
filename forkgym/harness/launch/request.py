"""Read a job's settings, to learn what the user has decided and what is left for `--gpus`."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.harness import resolve
from forkgym.harness.backends.backend import ORACLE
from forkgym.harness.backends.cards import Card, cards_per_server, flag_value
from forkgym.harness.config.config_file import read_config
from forkgym.harness.config.objects import LiveObjects, gathered
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.config.values import NONE, Values, flatten
from forkgym.harness.evaluation import suite
from forkgym.harness.launch.division import Group, Wishes
from forkgym.harness.launch.job import Job
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.training import build
from forkgym.harness.training.algorithm import Algorithm
from forkgym.harness.training.auto_defaults import with_auto_defaults

MEMORY_FLAG = "--gpu-memory-utilization"


@dataclass(frozen=True)
class Request:
    """A job whose settings have been checked."""

    job: Job
    config: RunConfig
    """Where servers are still to be chosen, it has one, so that their settings are accepted."""
    algorithm: Algorithm | None
    """None for an evaluation."""
    given: dict[str, Any]
    """What the file and the flags set, by dotted keys."""
    serves: bool
    """Whether forkgym starts servers."""

    def wishes(self, cards: Sequence[Card], nodes: int) -> Wishes:
        """What the user has decided about the cards. `cards` are those of the first node."""
        config, vllm = self.config, self.config.vllm
        if vllm.devices and nodes > 1:
            raise UsageError("vllm.devices names the cards of one machine. Unset it for --nodes.")
        share = flag_value(vllm.args, MEMORY_FLAG)
        if share is not None and not 0 < share <= 1:
            raise UsageError(f"vllm.args: {MEMORY_FLAG} must be over 0 and at most 1.")
        return Wishes(
            learns=isinstance(config, TrainConfig),
            serves=self.serves,
            is_asynchronous=isinstance(config, TrainConfig) and bool(config.staleness),
            sleep=vllm.sleep if "vllm.sleep" in self.given else None,
            parallel=config.compute.parallel if "compute.parallel" in self.given else None,
            servers=vllm.start if self.given.get("vllm.start") else None,
            server_cards=_positions(vllm.devices, cards),
            cards_per_server=cards_per_server(vllm.args),
            server_share=share,
        )


def read_request(job: Job) -> Request:
    """Check a job's settings. Raises `UsageError` if they are wrong, or do not suit `--gpus`."""
    for section in ("vllm", "ray", "compute"):
        if job.settings.get(section) == NONE:
            raise UsageError(f"--gpus sets keys of [{section}], so it cannot be unset as a whole.")
    stored = read_config(job.config) if job.config else {}
    if job.command == "eval" and suite.is_suite(stored, job.settings):
        raise UsageError("--gpus takes one model and one environment. For a suite, set vllm.start.")
    values, _ = gathered(stored, job.settings)
    given = dict(flatten(values))
    backend = values.get("backend")
    if backend is None and job.command != "eval" and not _names_servers(given):
        backend = _backend_of_stored_run(values.get("out"))
    serves = backend in (None, "vllm") and not values.get("base_url")

    provisional: Values = {}
    if serves and not given.get("vllm.start"):
        devices = given.get("vllm.devices")
        provisional["vllm"] = {
            "start": len(devices) if isinstance(devices, list) and devices else 1
        }
    if given.get("ray.address") and "ray.workers" not in given:
        provisional["ray"] = {"workers": 1}
    config, algorithm = checked_config(job.with_settings(provisional))
    _refuse_unsuited(config, serves)
    asks_for_servers = backend == "vllm" or given.get("vllm.start")
    if algorithm and not algorithm.samples and not asks_for_servers:
        serves = False
    if isinstance(config, TrainConfig):
        # Only this default is wanted: the others would then count as set by the user.
        tasks = with_auto_defaults(config).tasks_per_step
        config = config.model_copy(update={"tasks_per_step": tasks})
    return Request(job, config, algorithm, given, serves)


def checked_config(job: Job) -> tuple[RunConfig, Algorithm | None]:
    """A job's settings as its run will have them, with the algorithm if it trains."""
    if job.command == "eval":
        stored = read_config(job.config) if job.config else {}
        return resolve.eval_config(stored, job.settings).config, None
    read = resolve.sft_config if job.command == "sft" else resolve.train_config
    config, _ = read(job.config, job.settings)
    algorithm, config = build.build(config, LiveObjects())
    return config, algorithm


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Hold back the warnings about settings and tasks, which the run itself will give."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _names_servers(given: Values) -> bool:
    return bool(given.get("base_url") or given.get("vllm.start"))


def _backend_of_stored_run(out: object) -> str | None:
    """`local` if `out` holds a run that the built-in sampler began, and must therefore finish."""
    with contextlib.suppress(UsageError):  # there is no run yet, or resuming says what is wrong
        if isinstance(out, str) and StoredRun.open(out).config.get("backend") == "local":
            return "local"
    return None


def _refuse_unsuited(config: RunConfig, serves: bool) -> None:
    if not isinstance(config, TrainConfig):
        if not serves or config.model == ORACLE:
            raise UsageError(
                "In an evaluation --gpus starts vLLM servers for a model, so it does not go with "
                "base_url, another backend or the oracle."
            )
    elif config.compute.device not in ("auto", "cuda", "cpu"):
        raise UsageError(
            f"--gpus chooses the learners' cards, so unset compute.device = "
            f"{config.compute.device!r}. CUDA_VISIBLE_DEVICES says which it may choose from."
        )


def _positions(devices: Sequence[str], cards: Sequence[Card]) -> tuple[Group, ...]:
    """The positions of the cards that `vllm.devices` names."""
    names = [card.name for card in cards]
    groups = [[name.strip() for name in entry.split(",")] for entry in devices]
    named = [name for group in groups for name in group]
    for name in named:
        if name not in names or named.count(name) > 1:
            raise UsageError(
                f"vllm.devices names the card {name!r}. With --gpus {len(cards)} it may name each "
                f"of {', '.join(names)} once."
            )
    return tuple(tuple(map(names.index, group)) for group in groups)
