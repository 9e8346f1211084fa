"""The environments, wrappers and sandboxes that come with forkgym."""

from forkgym.envs.adapters.gem import GEM
from forkgym.envs.adapters.openenv import OpenEnv
from forkgym.envs.adapters.reasoning_gym import ReasoningGym
from forkgym.envs.adapters.text_arena import TextArena
from forkgym.envs.code.code import Code
from forkgym.envs.code.projects import write_repair_tasks
from forkgym.envs.code.workspace import Workspace
from forkgym.envs.maths.maths import Math
from forkgym.envs.rubric import Rubric
from forkgym.envs.sandbox.base import Sandbox, Unconfined
from forkgym.envs.sandbox.bubblewrap import Bubblewrap
from forkgym.envs.sandbox.process import Limits
from forkgym.envs.search.multi_answer import MultiAnswer
from forkgym.envs.search.retriever import HttpRetriever, Passage, Retriever
from forkgym.envs.search.search import Search
from forkgym.envs.tasks import read_tasks
from forkgym.envs.tools.bfcl import BFCL
from forkgym.envs.tools.directory import Directory
from forkgym.envs.tools.mcp import MCP
from forkgym.envs.tools.retail.retail import Retail
from forkgym.envs.tools.skills import Skills
from forkgym.envs.tools.tracker.tracker import Tracker
from forkgym.envs.users import SimulatedUser
from forkgym.envs.web.miniwob.miniwob import MiniWoB
from forkgym.envs.web.shop.shop import Shop
from forkgym.envs.worlds.alf_world import ALFWorld
from forkgym.envs.worlds.science_world import ScienceWorld
from forkgym.envs.worlds.text_world import TextWorld
from forkgym.envs.wrappers import CallCost, ClipObservations, FormatPenalty, TurnLimit

__all__ = [
    "BFCL",
    "GEM",
    "MCP",
    "ALFWorld",
    "Bubblewrap",
    "CallCost",
    "ClipObservations",
    "Code",
    "Directory",
    "FormatPenalty",
    "HttpRetriever",
    "Limits",
    "Math",
    "MiniWoB",
    "MultiAnswer",
    "OpenEnv",
    "Passage",
    "ReasoningGym",
    "Retail",
    "Retriever",
    "Rubric",
    "Sandbox",
    "ScienceWorld",
    "Search",
    "Shop",
    "SimulatedUser",
    "Skills",
    "TextArena",
    "TextWorld",
    "Tracker",
    "TurnLimit",
    "Unconfined",
    "Workspace",
    "read_tasks",
    "write_repair_tasks",
]
