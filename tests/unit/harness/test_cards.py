"""Which GPUs there are, and which of them a rank or a started server takes."""

import pytest
import torch

from forkgym import UsageError
from forkgym.engine.devices import device_of
from forkgym.harness import resolve
from forkgym.harness.backends.cards import server_devices, visible_cards
from tests.support.cards import list_cards, uuid


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["0", "1", "2"]),
        ("2, 0", ["2", "0"]),
        (f"{uuid(1)},GPU-2ff", [uuid(1), uuid(2)]),
        ("1,7,0", ["1"]),
        ("", []),
        ("-1", []),
    ],
)
def test_cards_are_those_that_cuda_would_show(monkeypatch, tmp_path, visible, names):
    list_cards(monkeypatch, tmp_path, 80, 80, 80)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(card.name, card.free) for card in visible_cards()] == [(n, 80 * 2**30) for n in names]


def test_unlike_cards_count_as_the_smallest_unless_their_order_is_known(monkeypatch, tmp_path):
    list_cards(monkeypatch, tmp_path, 80, 24)
    assert [card.total >> 30 for card in visible_cards()] == [24, 24]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [card.total >> 30 for card in visible_cards()] == [80, 24]


def test_started_servers_keep_off_each_other_and_off_the_learners(monkeypatch, tmp_path):
    list_cards(monkeypatch, tmp_path, *[80] * 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)

    def devices(device="auto", **vllm):
        given = {"env": "e", "model": "m", "vllm": vllm, "compute": {"device": device}}
        return server_devices(resolve.train_config(None, given)[0])

    assert devices(start=2) == ("5", "6")
    assert devices("cuda:1", start=2) == ("4", "6")
    evaluation, _ = resolve.eval_config({}, {"env": "e", "model": "m", "vllm": {"start": 2}})
    assert server_devices(evaluation) == ("4", "5")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert devices(start=1, args=["-tp", "2"]) == ("6,7",)
    assert devices(start=2, sleep=True, args=["--tensor_parallel_size=2"]) == ("4,5", "6,7")
    assert devices(start=1, devices=["4"]) == ("4",)
    with pytest.raises(UsageError, match=r"needs 3 .* has 4, of which the learners take 2"):
        devices(start=3)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert devices(start=1, args=["--gpu-memory-utilization", "0.4"]) == ("4",)


TORCHRUN = {"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 2, "TORCHELASTIC_RUN_ID": "a"}
SLURM_TASK = {"WORLD_SIZE": 8, "SLURM_LOCALID": 2}


@pytest.mark.parametrize(
    ("name", "cards", "variables", "expected"),
    [
        ("auto", 4, TORCHRUN, "cuda:2"),
        ("cuda", 4, TORCHRUN, "cuda:2"),
        ("cuda:1", 4, {}, "cuda:1"),
        ("cuda:1", 4, TORCHRUN | {"LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0}, "cuda:1"),
        ("cuda:1", 4, TORCHRUN, "4 ranks on one GPU"),
        ("auto", 3, TORCHRUN, "4 ranks, each of which needs a GPU, and they see 3"),
        ("auto", 1, TORCHRUN | {"SLURM_LOCALID": 0}, "they see 1"),
        ("auto", 1, SLURM_TASK | {"LOCAL_RANK": 2}, "cuda:0"),
        ("cuda", 4, SLURM_TASK, "cuda:2"),
        ("cuda", 4, {"SLURM_LOCALID": 2}, "cuda:0"),
        ("cuda", 0, {}, "this machine has cpu"),
        ("auto", 0, TORCHRUN, "cpu"),
    ],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, name, cards, variables, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    for key, value in variables.items():
        monkeypatch.setenv(key, str(value))
    if " " in expected:
        with pytest.raises(UsageError, match=expected):
            device_of(name)
    else:
        assert str(device_of(name)) == expected
