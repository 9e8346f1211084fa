"""The parts of the transfer of full weights that need no server."""

import hashlib
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import forkgym
from forkgym import UsageError
from forkgym.core.errors import MismatchError
from forkgym.engine.whole_weights import WholeWeights
from forkgym.harness import resolve
from forkgym.harness.backends import sync_choice, trial_weights
from forkgym.harness.backends.cards import server_devices
from forkgym.harness.backends.gpu_sync.sync import buckets
from forkgym.harness.backends.vllm_process import Launcher
from tests.support import kit
from tests.support.cards import list_cards

SERVER = SimpleNamespace(client=SimpleNamespace(url="http://sampler-1:8000/v1"))


def flag(launcher, name):
    words = launcher.command()
    given = [words[n + 1] for n, word in enumerate(words) if word == name]
    return given[-1] if given else None


def launchers(monkeypatch, tmp_path, lora_rank=0, **vllm):
    list_cards(monkeypatch, tmp_path, 80, 80, 80)
    settings = {"env": "e", "model": "m", "learner": {"lora_rank": lora_rank}}
    config, _ = resolve.train_config({}, settings | {"vllm": {"start": 2} | vllm})
    return [Launcher(config, n, own) for n, own in enumerate(server_devices(config))]


@pytest.mark.parametrize(
    ("settings", "backends"),
    [
        ({}, ["nccl", "nccl"]),
        ({"sleep": True}, ["ipc", "nccl"]),
        ({"devices": ["2", "1,0"]}, ["nccl", "ipc"]),
        ({"weight_sync": "ipc"}, ["ipc", "ipc"]),
        ({"weight_sync": "disk", "sleep": True}, [None, None]),
        ({"lora_rank": 8, "sleep": True}, [None, None]),
    ],
)
def test_only_a_server_on_the_first_ranks_card_takes_ipc_and_unpickles(
    monkeypatch, tmp_path, settings, backends
):
    for server, backend in zip(launchers(monkeypatch, tmp_path, **settings), backends, strict=True):
        given = flag(server, "--weight-transfer-config")
        assert given == (backend and f'{{"backend": "{backend}"}}')
        assert ("VLLM_ALLOW_INSECURE_SERIALIZATION" in server.variables()) == (backend == "ipc")


def test_a_server_that_sleeps_leaves_room_for_the_learner_unless_told(monkeypatch, tmp_path):
    name = "--gpu-memory-utilization"
    settings = [{}, {"sleep": True}, {"sleep": True, "args": [name, "0.3"]}]
    shares = [flag(launchers(monkeypatch, tmp_path, **each)[0], name) for each in settings]
    assert shares == [None, "0.6", "0.3"]


@pytest.mark.parametrize(
    ("name", "complaint"), [("ncl", "Give disk, nccl, ipc"), ("nccl", "is for full weights")]
)
def test_a_weight_sync_that_cannot_be_meant_is_refused_before_any_server_starts(
    tiny, name, complaint
):
    with pytest.raises(UsageError, match=complaint):
        vllm = {"start": 1, "weight_sync": name}
        forkgym.train(env=f"{kit.ENVS}:Letters", model=tiny, vllm=vllm, quiet=True)


def test_nccl_is_not_tried_across_machines_while_it_is_kept_to_loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with pytest.raises(UsageError, match="set NCCL_SOCKET_IFNAME"):
        sync_choice._choose_interface([SERVER])


def test_a_bucket_is_read_only_when_the_one_before_has_gone():
    read = []

    def tensors():
        for name, size in zip("abcde", [3, 3, 20, 1, 1], strict=True):
            read.append(name)
            yield name, torch.zeros(size, dtype=torch.uint8)

    seen = [("".join(bucket), "".join(read)) for bucket in buckets(tensors(), 5)]
    assert seen == [("ab", "ab"), ("c", "abc"), ("de", "abcde")]


def test_the_trial_changes_the_bytes_of_every_weight_and_leaves_the_model_alone(tmp_path):
    model = kit.model("Qwen2")  # its biases are zeros
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    flipped = trial_weights.Flipped(WholeWeights(model))
    flipped.save(tmp_path)
    for sent in (dict(flipped.tensors()), load_file(tmp_path / "model.safetensors")):
        assert sent.keys() == before.keys()
        assert all((sent[name].signbit() != before[name].signbit()).all() for name in sent)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_tied_output_layer_can_be_saved_under_its_own_name_too(tmp_path):
    whole = WholeWeights(kit.model(tie_word_embeddings=True))
    whole.with_ties_repeated().save(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert torch.equal(saved.pop("lm_head.weight"), saved["model.embed_tokens.weight"])
    assert saved.keys() == {spec.name for spec in whole.specs()}


@pytest.mark.parametrize(
    ("kept", "is_a_fault"),
    [
        ("tp1:language_model.model.layers.0.attn.k_norm.weight", True),
        ("tp0:language_model.model.layers.1.attn.qkv_proj.weight", True),
        ("tp0:language_model.model.norm.weight", True),
        ("tp0:language_model.model.layers.1.attn.k_norm.weight", False),
        ("tp0:language_model.model.layers.0.attn.qkv_proj.weight_scale", False),
        ("tp0:visual.blocks.0.norm.weight", False),
    ],
)
def test_which_unchanged_weights_fail_the_trial(kept, is_a_fault):
    sent = ["model.layers.0.attn.k_norm.weight", "model.layers.1.attn.q_proj.weight"]
    same = {kept: "same", "tp0:language_model.empty": hashlib.sha256().hexdigest()}
    trial, true = (same | {"tp0:language_model.lm_head.weight": each} for each in "ab")
    if is_a_fault:
        with pytest.raises(MismatchError, match="kept 1 of its 2"):
            trial_weights.require_all_replaced(SERVER, trial, true, sent)
    else:
        trial_weights.require_all_replaced(SERVER, trial, true, sent)
