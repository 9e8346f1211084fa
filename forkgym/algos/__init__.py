"""The parts that make up an algorithm: growth, credit, shaping, loss and schedule.

This package exports the parts that are most useful to build on. A config can reach every built-in
part by the name that `parts.py` gives it.
"""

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
