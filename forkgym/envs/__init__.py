"""The environments, wrappers and sandboxes that come with forkgym."""

from forkgym.envs.adapters.gem import GEM
from forkgym.envs.adapters.inspect.env import Inspect
from forkgym.envs.adapters.openenv import OpenEnv
from forkgym.envs.adapters.reasoning_gym import ReasoningGym
from forkgym.envs.adapters.text_arena import TextArena
from forkgym.envs.adapters.verifiers.env import Verifiers
from forkgym.envs.benchmarks.downloads import GitFolder, HubFile, Splits, Unzipped, WebFile
from forkgym.envs.builtin.code.env import Code
from forkgym.envs.builtin.code.projects import write_repair_tasks
from forkgym.envs.builtin.code.workspace import Workspace
from forkgym.envs.builtin.colbench.env import ColBench
from forkgym.envs.builtin.math.env import Math
from forkgym.envs.builtin.multiple_choice import MultipleChoice
from forkgym.envs.builtin.search.env import Search
from forkgym.envs.builtin.search.multi_answer import MultiAnswer
from forkgym.envs.builtin.search.retriever import HttpRetriever, Passage, Retriever
from forkgym.envs.builtin.search.search_r1 import SearchR1
from forkgym.envs.builtin.swe.env import SWE
from forkgym.envs.builtin.terminal.env import Terminal
from forkgym.envs.builtin.tool_use.bfcl import BFCL
from forkgym.envs.builtin.tool_use.directory import Directory
from forkgym.envs.builtin.tool_use.mcp import MCP
from forkgym.envs.builtin.tool_use.retail.env import Retail
from forkgym.envs.builtin.tool_use.skills import Skills
from forkgym.envs.builtin.tool_use.tau2.env import Tau2
from forkgym.envs.builtin.tool_use.tracker.env import Tracker
from forkgym.envs.builtin.web.miniwob.env import MiniWoB
from forkgym.envs.builtin.web.shop.env import Shop
from forkgym.envs.builtin.worlds.alf_world import ALFWorld
from forkgym.envs.builtin.worlds.science_world import ScienceWorld
from forkgym.envs.builtin.worlds.text_world import TextWorld
from forkgym.envs.data.tasks import read_tasks
from forkgym.envs.sandbox.base import Sandbox, Unconfined
from forkgym.envs.sandbox.bubblewrap import Bubblewrap
from forkgym.envs.sandbox.process import Limits
from forkgym.envs.user_words import user_says
from forkgym.envs.wrappers.basic import CallCost, ClipObservations, FormatPenalty, TurnLimit
from forkgym.envs.wrappers.compose import Compose
from forkgym.envs.wrappers.rubric import Rubric
from forkgym.envs.wrappers.simulated_user import SimulatedUser

__all__ = [
    "BFCL",
    "GEM",
    "MCP",
    "SWE",
    "ALFWorld",
    "Bubblewrap",
    "CallCost",
    "ClipObservations",
    "Code",
    "ColBench",
    "Compose",
    "Directory",
    "FormatPenalty",
    "GitFolder",
    "HttpRetriever",
    "HubFile",
    "Inspect",
    "Limits",
    "Math",
    "MiniWoB",
    "MultiAnswer",
    "MultipleChoice",
    "OpenEnv",
    "Passage",
    "ReasoningGym",
    "Retail",
    "Retriever",
    "Rubric",
    "Sandbox",
    "ScienceWorld",
    "Search",
    "SearchR1",
    "Shop",
    "SimulatedUser",
    "Skills",
    "Splits",
    "Tau2",
    "Terminal",
    "TextArena",
    "TextWorld",
    "Tracker",
    "TurnLimit",
    "Unconfined",
    "Unzipped",
    "Verifiers",
    "WebFile",
    "Workspace",
    "read_tasks",
    "user_says",
    "write_repair_tasks",
]
