"""A tiny model that solves the toy task if it is given any note, and babbles otherwise."""

import random

from forkgym.agents.rendering.renderer import Renderer, load_tokenizer
from forkgym.agents.settings import Chat
from forkgym.algos import parts
from forkgym.core import Path
from forkgym.engine import weights
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Compute, Learning
from forkgym.harness.training.informed import Informer
from tests.support import toy


def save_reader(babbler, folder):
    """Teach the babbler its own episodes without a note, and its successes with one."""
    trees, _ = toy.one_step(toy.settings(babbler), folder / "run", algo="grpo", tasks_per_step=32)
    rules = [parts.SiblingNote(), parts.ContrastNote(), parts.CriteriaNote()]
    pairs = [(tree, episode) for tree in trees for episode in tree.kept()]
    notes = [[*filter(None, (rule(*pair) for pair in pairs))] for rule in rules]
    notes.append(["For reference: a"])
    episodes = [episode for _, episode in pairs]
    successes = [each for each in episodes if each.solved and len(each.turns[0].action_ids) == 1]

    learning = Learning(lr=0.01, lora_rank=0)
    model = weights.load_model(babbler, Compute(device="cpu"), learning)
    learner, rng = PackedLearner(Network(model), learning), random.Random(0)
    informer = Informer(Renderer.load(babbler, Chat()), None)
    for _ in range(80):
        paths = [Path.per_episode(each, 1.0) for each in rng.sample(episodes, 24)]
        for note in map(rng.choice, notes):
            turns = [informer.informed(turn, note) for turn in rng.choice(successes).turns]
            paths.append(Path.per_turn(turns, [1.0] * len(turns), weight=4))
        learner.update(paths, parts.Reinforce(), moved=True)
    model.save_pretrained(folder / "model")
    load_tokenizer(babbler).save_pretrained(folder / "model")
    return str(folder / "model")
