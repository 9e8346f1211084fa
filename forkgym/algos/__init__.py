"""The parts of algorithms. Those to build on are here; a config reaches all of them by name."""

from forkgym.algos.parts import (
    GRPO,
    RLOO,
    Clipped,
    EveryTurn,
    Flat,
    GiGPO,
    Graph,
    OpenForks,
    Passes,
    RandomForks,
    Reinforce,
)

__all__ = [
    "GRPO",
    "RLOO",
    "Clipped",
    "EveryTurn",
    "Flat",
    "GiGPO",
    "Graph",
    "OpenForks",
    "Passes",
    "RandomForks",
    "Reinforce",
]
