"""Whole runs with full weights, against servers that start at once and fail on request."""

import asyncio
import contextlib
import shutil
import threading
from pathlib import Path

import pytest
import torch

import forkgym
from benchmarks.gpu import nccl as nccl_check
from benchmarks.gpu.report import CheckError
from forkgym import ForkgymError, UsageError
from forkgym.core.errors import MismatchError
from forkgym.core.ports import new_secret
from forkgym.engine import shared_card
from forkgym.engine.network import Network
from forkgym.engine.whole_weights import WholeWeights
from forkgym.envs import read_tasks
from forkgym.harness.backends.gpu_sync import links
from forkgym.harness.backends.served_weights import ServedWeights
from forkgym.harness.runs import checkpoints
from tests.support import kit, no_gpu
from tests.support.families import save_family
from tests.support.full_weights import (
    assert_sampled_from_the_learners_weights,
    imitate,
    train_on_two_sharded_ranks,
)
from tests.support.no_gpu.receiver import NoSuchRouteError, Receiver, serving

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
TRANSFERS_BEFORE_STEP_2 = 2  # the trial, and version 0


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return no_gpu.build_nccl(tmp_path_factory.mktemp("nccl"))


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch, library):
    no_gpu.patch_sender(monkeypatch.setattr)
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", library)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def train(letters, *receivers, vllm=None, lr=0.01, **settings):
    usual = {"steps": 3, "tasks_per_step": 2, "algo": "dr_grpo", "growth": {"episodes": 2}}
    usual |= {"validation": {"tasks": 0}, "server": {"retries": 0}, "out": "run", "quiet": False}
    usual |= {"credit": imitate, "sampling": {"max_tokens": 2, "stop": ["."]}}
    with contextlib.ExitStack() as stack:
        first, *others = [stack.enter_context(serving(each)) for each in receivers]
        vllm = {"replicas": others, "patience": 30} | (vllm or {})
        learner = {"lr": lr, "lora_rank": 0}
        forkgym.train(**letters | usual | settings, base_url=first, vllm=vllm, learner=learner)
    return read_tasks("run/metrics.jsonl")


def assert_is_as_found(receiver):
    base = Receiver(receiver.base).model.state_dict()
    torch.testing.assert_close(receiver.model.state_dict(), base, rtol=0, atol=0)
    assert (receiver.label, receiver.is_updating) == ("default", False)


def in_second_bucket_of_version_1(receiver, fault):
    def before(route):
        starts = [n for n, call in enumerate(receiver.calls) if call == "/start_weight_update"]
        if len(starts) == TRANSFERS_BEFORE_STEP_2 + 1 and len(receiver.calls) == starts[-1] + 3:
            fault()

    receiver.before = before


def test_one_reading_of_the_weights_feeds_servers_of_both_kinds(tiny, letters, capsys, monkeypatch):
    readings, scorings = [], []
    tensors, logprobs = WholeWeights.tensors, Network.logprobs
    monkeypatch.setattr(WholeWeights, "tensors", lambda *a: readings.append(1) or tensors(*a))
    monkeypatch.setattr(Network, "logprobs", lambda *a: scorings.append(1) or logprobs(*a))
    servers = [Receiver(tiny, "nccl", workers=2), Receiver(tiny, "nccl"), Receiver(tiny, "ipc")]
    assert_sampled_from_the_learners_weights(train(letters, *servers))

    said = capsys.readouterr()
    assert "Full weights go to vLLM in float32, over NCCL and CUDA IPC." in said.out + said.err
    transfers = servers[0].calls.count("/finish_weight_update")
    assert transfers == 4 and len(scorings) == 3
    assert len(readings) <= transfers + 1  # the checkpoint may be read in the same way
    assert [server.groups for server in servers] == [[3], [2], []]
    assert not list(Path().glob("*.ipc"))
    for server in servers:
        assert_is_as_found(server)
        assert server.calls.count("/collective_rpc") == 1  # only to give it its own weights back


def test_servers_on_several_machines_share_a_broadcast_for_each(tiny, letters):
    servers = [Receiver(tiny, "nccl", workers=2), Receiver(tiny, "nccl")]
    servers.append(Receiver(tiny, "nccl", host="localhost"))
    assert_sampled_from_the_learners_weights(train(letters, *servers))
    assert [server.groups for server in servers] == [[4], [4], [2]]


@pytest.mark.parametrize("backend", [None, "nccl"])
def test_a_server_in_bfloat16_gets_bfloat16(tiny, letters, backend):
    server, seen = Receiver(tiny, backend, dtype="bfloat16"), set()
    server.before = lambda route: route == "/v1/completions" and seen.update(server.received_dtypes)
    train(letters, server, steps=1)
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize("backend", [None, "nccl"])
def test_one_skipped_weight_is_found_however_small_the_updates(tiny, letters, backend):
    server = Receiver(tiny, backend)
    server.ignores = lambda name: name == "model.layers.1.input_layernorm.weight"
    with pytest.raises(MismatchError, match=r"kept 1 of its 21 .* model\.layers\.1\.input_layer"):
        train(letters, server, lr=1e-9)
    assert not Path("run/metrics.jsonl").exists()
    assert_is_as_found(server)


def test_a_cpu_server_of_a_mixture_of_experts_is_refused_before_a_reload_spoils_it(letters):
    server = Receiver(model := save_family(Path("model").resolve(), "qwen3_moe"))
    server.device = "cpu"
    with pytest.raises(UsageError, match="for CPUs cannot take new weights for a mixture"):
        train(letters, server, model=model)
    assert not server.calls


def test_a_server_that_keeps_trained_weights_is_named_without_its_secret_path(letters, caplog):
    def before(route):
        assert not (route == "/collective_rpc" and Path("run/adapters/base").exists())

    server = Receiver(model := kit.save_model(Path("model").resolve(), tie_word_embeddings=True))
    server.device, server.root, server.before = "cpu", f"/{new_secret()}", before
    train(letters, server, model=model, steps=1)
    assert "to reset its weights" in caplog.text and server.root not in caplog.text


def test_a_transfer_that_does_nothing_is_found_without_checksums(tiny, letters):
    def before(route):
        if route == "/weight_checker":
            raise NoSuchRouteError

    server = Receiver(tiny)
    server.before = before
    train(letters, server, lr=1e-9, steps=1, out="run")
    server.restart()
    server.ignores = lambda _: True
    with pytest.raises(MismatchError, match="the whole model"):
        train(letters, server, lr=1e-9, out="other")


def test_a_server_that_dies_in_mid_transfer_is_left_out_and_later_gets_a_new_group(
    tiny, letters, caplog
):
    mortal, other = Receiver(tiny, "nccl"), Receiver(tiny, "nccl")
    in_second_bucket_of_version_1(mortal, mortal.die)

    async def growth(tasks, rollouts):
        if mortal.is_dead:
            mortal.restart()
            while "is back" not in caplog.text:
                await asyncio.sleep(0.05)
        return await forkgym.algos.Flat(episodes=2)(tasks, rollouts)

    assert_sampled_from_the_learners_weights(train(letters, mortal, other, growth=growth))
    assert "is lost" in caplog.text and (mortal.groups, other.groups) == ([2, 2], [2])
    assert mortal.calls.count("/finish_weight_update") == 4


def test_a_server_that_falls_silent_in_mid_transfer_holds_up_no_other(
    tiny, letters, monkeypatch, caplog
):
    silent, other, end = Receiver(tiny, "nccl"), Receiver(tiny, "nccl"), threading.Event()

    def fall_silent():
        silent.before = lambda _: end.wait()
        end.wait()

    in_second_bucket_of_version_1(silent, fall_silent)
    monkeypatch.setattr(links, "STEP_SECONDS", 4)
    monkeypatch.setattr(links, "_SECONDS_TO_LEAVE", 1)
    try:
        assert_sampled_from_the_learners_weights(train(letters, silent, other))
    finally:
        end.set()
    assert "is given up" in caplog.text and silent.label == "forkgym-loading"


def test_a_server_that_returns_after_an_update_waits_for_the_next_version(
    tiny, letters, monkeypatch, caplog
):
    """The learner has version 2 by then, which must not be sent as version 1."""
    mortal, other = Receiver(tiny, "nccl"), Receiver(tiny, "nccl")
    in_second_bucket_of_version_1(mortal, mortal.die)
    publish, calls_while_outdated = ServedWeights.publish, []

    async def publish_late(self, *arguments):
        if mortal.is_dead:
            mortal.restart()
            before = len(mortal.calls)
            await asyncio.sleep(2.5)
            calls_while_outdated.append(mortal.calls[before:])
        await publish(self, *arguments)
        while calls_while_outdated and "is back" not in caplog.text:
            await asyncio.sleep(0.05)

    monkeypatch.setattr(ServedWeights, "publish", publish_late)
    assert_sampled_from_the_learners_weights(train(letters, mortal, other))
    assert calls_while_outdated == [[]]


def test_a_server_that_restarted_unnoticed_gets_a_new_group(tiny, letters):
    server = Receiver(tiny, "nccl")

    def credit(trees):
        server.restart()
        return imitate(trees)

    assert_sampled_from_the_learners_weights(train(letters, server, credit=credit))
    assert server.groups == [2, 2, 2]


def test_a_server_that_refuses_the_weights_stops_the_run_with_its_words(tiny, letters):
    def before(route):
        assert route != "/update_weights", "There is no module named 'x'"

    server = Receiver(tiny, "nccl")
    server.before = before
    with pytest.raises(ForkgymError, match="no module named 'x'"):
        train(letters, server)
    assert_is_as_found(server)


def test_a_sleeping_server_drops_its_weights_and_gets_them_before_its_cache(tiny, letters):
    server, steps = Receiver(tiny, "ipc"), []

    def credit(trees):  # the second step makes no update, so its weights are sent twice
        steps.append(1)
        return [] if len(steps) == 2 else imitate(trees)

    rows = train(letters, server, vllm={"sleep": True}, credit=credit, steps=4)
    assert_sampled_from_the_learners_weights(rows, steps=4)
    shown = [call for call in server.calls if call.startswith(("/sleep", "/wake", "/finish"))]
    turn = ["/wake_up?tags=weights", "/finish_weight_update", "/wake_up?tags=kv_cache"]
    assert shown[5:17] == ["/sleep?level=2", *turn] * 3
    assert_is_as_found(server)


@pytest.mark.parametrize(("free", "is_awake"), [(2**30, True), (2**10, False)])
def test_a_shared_card_saves_while_it_samples_if_it_has_room(
    tiny, letters, monkeypatch, free, is_awake
):
    server, save, awake = Receiver(tiny, "ipc"), checkpoints.save, []

    def noting(*arguments):
        turns = [call for call in server.calls if call.startswith(("/sleep", "/wake"))]
        awake.append(turns[-1].startswith("/wake"))
        save(*arguments)

    monkeypatch.setattr(shared_card, "free_bytes", lambda device: free)
    monkeypatch.setattr(checkpoints, "save", noting)
    rows = train(letters, server, vllm={"sleep": True}, checkpoint_every=1, steps=3)
    assert_sampled_from_the_learners_weights(rows, steps=3)
    assert awake[:2] == [is_awake] * 2


def test_sharded_ranks_share_their_cards_with_a_server_each(letters):
    model = kit.save_model(Path("model").resolve(), tie_word_embeddings=True)
    with serving(Receiver(model, "ipc")) as first, serving(Receiver(model, "nccl")) as second:
        settings = letters | {"model": model, "algo": "dr_grpo", "growth": {"episodes": 2}}
        settings |= {"steps": 3, "tasks_per_step": 2, "validation": {"tasks": 0}, "out": "run"}
        settings |= {"base_url": first, "vllm": {"replicas": [second], "sleep": True}}
        settings |= {"sampling": {"max_tokens": 2, "stop": ["."]}}
        rows = train_on_two_sharded_ranks(settings | {"learner": {"lr": 0.01, "lora_rank": 0}})
    assert_sampled_from_the_learners_weights(rows)


@pytest.mark.slow
def test_the_gpu_check_of_a_bare_broadcast_passes_on_the_stand_in(monkeypatch):
    monkeypatch.syspath_prepend(kit.ROOT)
    nccl_check.broadcast(no_gpu.CPU, no_gpu.CPU, 1000, row := {})
    assert row["first_gb_per_second"] > 0


@pytest.mark.slow
def test_that_check_fails_and_does_not_hang_if_its_receiver_cannot_start(monkeypatch, tmp_path):
    (tmp_path / "benchmarks.py").touch()  # which hides the real folder from the receiver
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CheckError, match="ended before it could join"):
        nccl_check.broadcast(no_gpu.CPU, no_gpu.CPU, 1000, {})


def test_without_a_working_nccl_the_disk_is_taken_unless_nccl_was_asked_for(
    tiny, letters, monkeypatch, capsys
):
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", "/nowhere/libnccl.so")
    train(letters, Receiver(tiny, "nccl"), steps=1)
    said = capsys.readouterr()
    assert "through the disk. NCCL cannot be loaded" in said.out + said.err
    with pytest.raises(UsageError, match="NCCL cannot be loaded"):
        train(letters, Receiver(tiny, "nccl"), vllm={"weight_sync": "nccl"}, out="other")
    with pytest.raises(UsageError, match="started without --weight-transfer-config"):
        train(letters, Receiver(tiny, "nccl"), vllm={"weight_sync": "ipc"}, out="other")
