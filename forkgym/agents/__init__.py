"""Policies, and the rendering and parsing between messages and a model's own tokens."""

from forkgym.agents.scripted import ScriptedPolicy

__all__ = ["ScriptedPolicy"]
