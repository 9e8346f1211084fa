"""The work of `test_devices.py`, done in a process where models go to the faked device."""

import faulthandler
import random
from collections import Counter
from unittest import mock

import torch

import forkgym
from benchmarks.gpu.batches import random_tree
from benchmarks.gpu.blocking_sampler import BlockingSampler
from forkgym.algos.recipes import RECIPES
from forkgym.core.sampling import Sampling
from forkgym.engine import weights
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from forkgym.engine.shared_card import SharedCard
from tests.support import fake_device, kit, toy

DEVICE = f"{fake_device.NAME}:0"


def start():
    faulthandler.enable()  # or a crash would leave no trace
    device = fake_device.install()
    weights.device_of = lambda name: device


class Lottery(toy.Agree):
    """Read, then agree."""

    async def score(self, answer):
        """Pay at random, so that even a small group has advantages. The oracle always wins."""
        is_right = await super().score(answer)
        return float(is_right or self.np_random.random() < 0.5)


def train(settings):
    """Return the run's summary, and how often it read from the device."""
    with fake_device.host_reads() as reads:
        summary = forkgym.train(**settings | {"env": Lottery})
    return summary, reads.total()


def _loss_with_a_host_tensor(batch):
    return (batch.logprobs * torch.ones(len(batch.logprobs))).mean()


def train_with_a_mistake_in_the_loss(settings):
    train(settings | {"loss": _loss_with_a_host_tensor})


def train_with_a_mistake_in_the_engine(settings):
    with mock.patch.object(Network, "tensor", lambda _, ids: torch.tensor(ids, dtype=torch.long)):
        train(settings)


def take_turns(is_shared):
    """Make two steps of Adam. Return the weights, and where its moments were between the steps."""
    learner = PackedLearner(Network(kit.model().to(DEVICE)), Learning(lora_rank=0, lr=0.1))
    card, optimizer, places = SharedCard(learner, None), learner.optimizer, set()
    for step in range(2):
        for weight in learner.parameters.values():
            weight.grad = weight.detach() + step
        optimizer.step()
        if is_shared:
            card.leave()
        places |= {str(each.device) for each in learner.moments().values() if each.dim()}
        card.take()
    return torch.cat(
        [each.detach().flatten() for each in learner.parameters.values()]
    ).tolist(), places


def reads_in_an_update(recipe, pack_tokens) -> tuple[int, Counter[str]]:
    """Return the passes and the reads of an update with this recipe's loss."""
    model = kit.model(num_hidden_layers=1).to(DEVICE)
    settings = Learning(lora_rank=0, pack_tokens=pack_tokens)
    teacher = Network(kit.model(num_hidden_layers=1).to(DEVICE))
    decode = lambda ids: "." if ids[0] % 3 else "a"  # noqa: E731
    learner = PackedLearner(
        Network(model), settings, reference=True, teacher=teacher, decode=decode
    )
    paths = random_tree(0, model.config.vocab_size, prompt=12, action=4, result=4, forks=[2, 2])
    passes = []
    with (
        model.register_forward_hook(lambda *_: passes.append(1)),
        fake_device.host_reads() as reads,
    ):
        learner.update(paths, RECIPES[recipe]["loss"])
    return len(passes), reads


def reads_in_sampling(packing, sampling, sequences) -> Counter[str]:
    """Return the reads while so many different sequences sample their tokens."""
    model = kit.model().to(DEVICE)
    sampler, rng = BlockingSampler(Network(model, packing=packing)), random.Random(0)
    prompts = [rng.choices(range(model.config.vocab_size), k=6) for _ in range(sequences)]
    with fake_device.host_reads() as reads:
        sampler.complete(prompts, Sampling(**sampling))
    return reads
