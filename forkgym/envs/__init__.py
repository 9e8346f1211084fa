"""Environments: their base classes, forking, the registry, and those that come with forkgym."""

from forkgym.envs.env import Env
from forkgym.envs.forking import fork
from forkgym.envs.registry import register
from forkgym.envs.tasks import read_tasks
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv
from forkgym.envs.tools.directory import Directory

__all__ = ["Directory", "Env", "ToolEnv", "fork", "read_tasks", "register", "tool"]
