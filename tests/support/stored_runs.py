"""Assertions about the folders that runs leave."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import forkgym
from forkgym.algos import GiGPO


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def played(run):
    return [
        (tree.meta["step"], tree.task.id, [(t.action_ids, t.versions) for t in tree.turns()])
        for tree in forkgym.read_trees(run)
    ]


def assert_same_run(one, other):
    assert played(one) == played(other)
    files = sorted(Path(one, "checkpoints/last").glob("*.safetensors"))
    assert len(files) == 2
    for file in files:
        theirs = load_file(Path(other, "checkpoints/last", file.name))
        torch.testing.assert_close(load_file(file), theirs, rtol=0, atol=0)


def assert_no_credit(run):
    (tree,) = forkgym.read_trees(run)
    for turn in tree.turns():
        turn.action_ids = [1]
    paths = GiGPO()([tree])
    assert {value for path in paths for (value,) in path.advantages} == {0}
