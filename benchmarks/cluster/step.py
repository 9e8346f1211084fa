"""Take steps through the real training loop, and measure what they cost outside the model.

Ray's workers, their tokenizer, HTTP, credit, statistics and files are real. The server is a
stand-in, the weights that it is sent are a tiny model's, and the learner's passes are left out.
"""

import contextlib
import functools
import gc
import json
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import psutil
import torch
import transformers

import forkgym
from benchmarks import random_models
from benchmarks.cluster import ranks, server
from benchmarks.cluster.engine import Delays
from benchmarks.cluster.episodes import REPLY, LongTalk
from forkgym.core.garbage import full_collections_postponed
from forkgym.envs import read_tasks
from forkgym.harness.rollout.ray import transport
from forkgym.harness.training.collector import RolloutCollector
from forkgym.harness.training.loop import TrainingLoop
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.step_log import StepLog
from forkgym.harness.training.updater import Updater
from tests.support import kit

SERVERS_IN_ONE = 32
"""The one stand-in has the throughput of so many GPUs, or a step would take an hour."""
_LONGEST_HOLD_SECONDS = 300
FILES = "files"
LISTENING = "listening to the workers while they play"
RECEIVING, FREEING = "receiving trees", "freeing the trees"
_HANDING_OUT = "handing out tasks and slots"
_PHASES = {
    LISTENING: (RolloutCollector, "next_batch"),
    "credit": (Updater, "assign_credit"),
    "statistics": (StepLog, "record_step"),
    FILES: (StepLog, "write_step"),
    "weights and their check": (TrainedModel, "sync_weights"),
}


@dataclass(frozen=True)
class Size:
    tasks: int = 256
    episodes: int = 8
    turns: int = 30
    vocabulary: int = 150_000
    workers: int = 2


@dataclass
class Costs:
    """What one step was measured to cost."""

    cpu_seconds: Counter = field(default_factory=Counter)
    """Of the run's own process, on all its threads, by phase. The updates are apart."""
    workers_cpu_seconds: float = 0.0
    updates: dict[int, ranks.Measured] = field(default_factory=dict)
    """By the number of ranks."""
    served: Counter = field(default_factory=Counter)
    """What the server counted while the batch grew."""
    peak_in_flight: int = 0
    row: dict = field(default_factory=dict)
    """The step's line of `metrics.jsonl`."""


class _Meter:
    """Reads the CPU clock around the phases of a run's one step."""

    def __init__(self, size, stand_in, rank_counts, sharded):
        self.costs = Costs()
        self._size, self._server = size, stand_in
        self._rank_counts, self._sharded = rank_counts, sharded
        self._left_out = 0.0
        self._began = None
        self._is_in_step = False

    def clock(self):
        """The process's CPU seconds, less those of the benchmark's own work."""
        return time.process_time() - self._left_out

    @contextlib.contextmanager
    def _leaving_out(self):
        began = time.thread_time()
        yield
        self._left_out += time.thread_time() - began

    def schedule(self, paths, loss, learner):
        """Stands in for the update. The new version makes the run send weights and check them."""
        print("The batch has arrived.", flush=True)
        with self._leaving_out():
            for count in self._rank_counts:
                self.costs.updates[count] = ranks.measure(paths, loss, count, sharded=self._sharded)
        learner.network.version += 1
        return {}

    @contextlib.contextmanager
    def attached(self):
        with contextlib.ExitStack() as patches:

            def wrap(owner, name, wrapper):
                method = functools.partialmethod(wrapper, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, method))

            for phase, (owner, name) in _PHASES.items():
                wrap(owner, name, functools.partial(self._timed, phase))
            receive = functools.partial(self._receive, transport.unpack)
            patches.enter_context(mock.patch.object(transport, "unpack", receive))
            wrap(TrainingLoop, "step", functools.partial(self._step))
            wrap(TrainingLoop, "train", functools.partial(self._train))
            yield

    def _receive(self, unpack, packed):
        began = time.thread_time()
        trees = unpack(packed)
        if self._is_in_step:
            self._within_batch(RECEIVING, time.thread_time() - began)
        return trees

    def _within_batch(self, phase, seconds):
        """Move some of the time in which the batch grows to a phase of its own."""
        self.costs.cpu_seconds[phase] += seconds
        self.costs.cpu_seconds[LISTENING] -= seconds

    async def _timed(self, phase, instance, method, *arguments, **options):
        began = self.clock()
        result = await method(instance, *arguments, **options)
        if self._began is not None:
            self.costs.cpu_seconds[phase] += self.clock() - began
        return result

    async def _train(self, loop, train, **options):
        with full_collections_postponed():  # as they would still be before a second step
            await train(loop, **options)
        phases = self.costs.cpu_seconds
        began = self.clock()
        gc.collect()  # which frees the step's trees, as the next step would
        phases[FREEING] = self.clock() - began
        phases["the rest"] = self.clock() - self._began - phases.total()

    async def _step(self, loop, step):
        before, workers_before = self._served(), _workers_cpu_seconds()
        self._server.inject(hang=True)
        self._began, self._is_in_step = self.clock(), True
        threading.Thread(target=self._release_when_all_wait, daemon=True).start()
        await step(loop)
        self._is_in_step = False
        with self._leaving_out():
            self.costs.workers_cpu_seconds = _workers_cpu_seconds() - workers_before
            self.costs.served = self._served() - before
            self.costs.peak_in_flight = self._server.stats()["peak_in_flight"]

    def _served(self):
        stats = self._server.stats()
        return Counter({k: stats[k] for k in ("requests", "generated_tokens", "prefilled_tokens")})

    def _release_when_all_wait(self):
        """Hold the first replies back until every episode has asked, however slow the workers."""
        episodes = self._size.tasks * self._size.episodes
        deadline = time.monotonic() + _LONGEST_HOLD_SECONDS
        with self._leaving_out():
            while self._server.stats()["in_flight"] < episodes and time.monotonic() < deadline:
                time.sleep(0.2)
        self._within_batch(_HANDING_OUT, self.clock() - self._began)
        self._server.inject(hang=False)
        print("The server has begun to answer.", flush=True)


def _workers_cpu_seconds():
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it has ended meanwhile
            if "".join(child.cmdline()).startswith("ray::Actor"):
                times = child.cpu_times()
                seconds += times.user + times.system
    return seconds


def _save_model(folder, vocabulary):
    tokenizer = random_models.make_tokenizer(kit.CHATML, random_models.make_words(vocabulary))
    shape = random_models.TINY | {"vocab_size": len(tokenizer)}
    random_models.make_model(shape, torch.device("cpu"), torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _server_options(size, model):
    usual = Delays()
    first_word = 256
    return {
        "model": model,
        "max_model_len": 40_960,
        "reply_tokens": REPLY,
        "lowest_id": first_word,
        "highest_id": first_word + size.vocabulary - 1,
        "sequence_ms": usual.sequence_ms / SERVERS_IN_ONE,
        "prefill_ms": usual.prefill_ms / SERVERS_IN_ONE,
        "max_running": usual.max_running * SERVERS_IN_ONE,
    }


def measure(size: Size, rank_counts: list[int], *, sharded: bool) -> Costs:
    """Run one step, whose update is measured for each of these numbers of ranks."""
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # so that one thread's clock sees all of an update
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = _save_model(folder / "model", size.vocabulary)
        # The validations before and after the step are short. The first warms the workers up,
        # and the second has the new weights sent.
        held_out = [{"id": f"held-{number}", "turns": 1} for number in range(size.workers)]
        (folder / "held.jsonl").write_text("\n".join(map(json.dumps, held_out)))
        with server.started(**_server_options(size, model)) as stand_in:
            meter = _Meter(size, stand_in, rank_counts, sharded)
            with meter.attached():
                forkgym.train(
                    env=LongTalk,
                    env_args={"vocabulary": size.vocabulary},
                    data=[{"id": number, "turns": size.turns} for number in range(size.tasks)],
                    eval_data=str(folder / "held.jsonl"),
                    model=model,
                    backend="vllm",
                    base_url=stand_in.url,
                    ray={"workers": size.workers},
                    algo="graph",
                    growth={"episodes": size.episodes},
                    schedule=lambda *arguments: meter.schedule(*arguments),
                    steps=1,
                    tasks_per_step=size.tasks,
                    concurrency=size.tasks * size.episodes,
                    max_turns=size.turns,
                    sampling={"max_tokens": 2 * REPLY},
                    learner={"max_logprob_gap": 100},  # the stand-in makes its numbers up
                    out=folder / "run",
                    quiet=True,
                )
        (meter.costs.row,) = read_tasks(folder / "run/metrics.jsonl")
    return meter.costs
