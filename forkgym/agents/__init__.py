"""Policies, and the rendering and parsing between messages and a model's own tokens."""

from forkgym.agents.scripted import ScriptedPolicy
from forkgym.agents.vllm.weight_sync import Weights, WeightSync

__all__ = ["ScriptedPolicy", "WeightSync", "Weights"]
