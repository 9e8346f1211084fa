"""Every built-in part, by the name that a config gives it."""

from typing import Any

from forkgym.algos.auto import AutoCredit, AutoGrowth
from forkgym.algos.credit.a_lol import ALoL
from forkgym.algos.credit.ampo import AMPOCredit
from forkgym.algos.credit.archer import ArCHer
from forkgym.algos.credit.bfs_prover import BFSProver
from forkgym.algos.credit.deepsearch import DeepSearch
from forkgym.algos.credit.expectation import Expectation
from forkgym.algos.credit.fr3e import FR3E
from forkgym.algos.credit.gae import StepPO, TokenGAE
from forkgym.algos.credit.gigpo import GiGPO
from forkgym.algos.credit.graft import Graft
from forkgym.algos.credit.graph import Graph
from forkgym.algos.credit.imitation import Best, Imitate, NoCredit
from forkgym.algos.credit.laser import LaSeR
from forkgym.algos.credit.lte import LTE
from forkgym.algos.credit.mrt import MRT
from forkgym.algos.credit.murphy import MURPHY
from forkgym.algos.credit.nudge import Nudge
from forkgym.algos.credit.outcome import GRPO, RLOO
from forkgym.algos.credit.passk import PassAtK
from forkgym.algos.credit.pppo import PPPO
from forkgym.algos.credit.progress import Progress
from forkgym.algos.credit.r3l import R3L
from forkgym.algos.credit.reinforce import ReinforcePlusPlus
from forkgym.algos.credit.rose import ROSE
from forkgym.algos.credit.seeupo import SeeUPO
from forkgym.algos.credit.skillgate import SkillGate
from forkgym.algos.credit.smoothed import DCPOCredit
from forkgym.algos.credit.spader import SPADER
from forkgym.algos.credit.spae import SPAE
from forkgym.algos.credit.sweet import SweetRL
from forkgym.algos.credit.tempo import TEMPO
from forkgym.algos.credit.tree_grpo import TreeGRPO
from forkgym.algos.credit.treerl import TreeRL
from forkgym.algos.curriculum.composition import Composition
from forkgym.algos.curriculum.dots import DOTS
from forkgym.algos.curriculum.hardest import Hardest
from forkgym.algos.curriculum.mixed import MixedOutcomes
from forkgym.algos.curriculum.re_schedule import ReSchedule
from forkgym.algos.curriculum.semantic_entropy import SemanticEntropy
from forkgym.algos.growth.ampo import AMPOGrowth
from forkgym.algos.growth.arpo import ARPOGrowth
from forkgym.algos.growth.best_first import BestFirst
from forkgym.algos.growth.conditioned import Labelled, RewardConditioned
from forkgym.algos.growth.cure import CUREGrowth
from forkgym.algos.growth.deepsearch import DeepSearchGrowth
from forkgym.algos.growth.deepsearch_buffer import BufferedDeepSearch
from forkgym.algos.growth.demonstrated import Demonstrated
from forkgym.algos.growth.dynamic import DynamicSampling
from forkgym.algos.growth.every_turn import EveryTurn
from forkgym.algos.growth.flat import Flat
from forkgym.algos.growth.fr3e import FR3EGrowth
from forkgym.algos.growth.go_explore import GoExplore
from forkgym.algos.growth.graft import GraftGrowth
from forkgym.algos.growth.guided import JumpStart
from forkgym.algos.growth.lte import LTEGrowth
from forkgym.algos.growth.mintrl import MInTRLGrowth
from forkgym.algos.growth.mrt import MRTGrowth
from forkgym.algos.growth.murphy import MURPHYGrowth
from forkgym.algos.growth.nudge import NudgeGrowth
from forkgym.algos.growth.open import OpenForks
from forkgym.algos.growth.pppo import PPPOGrowth
from forkgym.algos.growth.r3l import R3LGrowth
from forkgym.algos.growth.rgr import RGRGrowth
from forkgym.algos.growth.rose import ROSEGrowth
from forkgym.algos.growth.search import SearchGrowth
from forkgym.algos.growth.soup import SOUP
from forkgym.algos.growth.synplan import SynPlanGrowth
from forkgym.algos.growth.t2po import T2POGrowth
from forkgym.algos.growth.trace import TRACEGrowth
from forkgym.algos.growth.tree import RandomForks
from forkgym.algos.growth.treerl import TreeRLGrowth
from forkgym.algos.losses.a_lol import ALoLLoss
from forkgym.algos.losses.clipped import AMPO, CTPO, Clipped, DCPOLoss
from forkgym.algos.losses.copg import CoPG
from forkgym.algos.losses.dash import DASH
from forkgym.algos.losses.dhpo import DHPO
from forkgym.algos.losses.direct_opd import DirectOPD
from forkgym.algos.losses.divergence import Divergence
from forkgym.algos.losses.eksft import EKSFT
from forkgym.algos.losses.laser import LaSeRLoss
from forkgym.algos.losses.masked import CPPO, SAO
from forkgym.algos.losses.nudge import NudgeLoss
from forkgym.algos.losses.preference import Preference
from forkgym.algos.losses.regression import Regression
from forkgym.algos.losses.reinforce import CISPO, VESPO, Reinforce
from forkgym.algos.losses.rover import ROVER
from forkgym.algos.losses.sspo import SSPO
from forkgym.algos.notes.criteria import CriteriaNote
from forkgym.algos.notes.privileged import PrivilegedNote
from forkgym.algos.notes.siblings import ContrastNote, SiblingNote
from forkgym.algos.schedules.by_turn import LastTurnFirst
from forkgym.algos.schedules.passes import Passes
from forkgym.algos.shaping.aent import AEnt
from forkgym.algos.shaping.bonuses.cde import CDE
from forkgym.algos.shaping.bonuses.counts import Count, EValues
from forkgym.algos.shaping.bonuses.diver import DIVER
from forkgym.algos.shaping.bonuses.frugal import Frugal
from forkgym.algos.shaping.bonuses.rnd import RND
from forkgym.algos.shaping.cripo import CriPO
from forkgym.algos.shaping.critical_kl import CriticalKL
from forkgym.algos.shaping.distilled_rl import DistilledRL
from forkgym.algos.shaping.entropy import ArcherClip, EntropyAdvantage, ForkingTokens
from forkgym.algos.shaping.gepo import GEPO
from forkgym.algos.shaping.gtpo import GTPO
from forkgym.algos.shaping.less import LESS
from forkgym.algos.shaping.lp_reg import LpReg
from forkgym.algos.shaping.perplexity_position import Perplexity, Position
from forkgym.algos.shaping.rapo import RAPO
from forkgym.algos.shaping.rewards import Overlong, StepScores
from forkgym.algos.shaping.rlpr import RLPR
from forkgym.algos.shaping.rlrt import RLRT
from forkgym.algos.shaping.rsi import RSI
from forkgym.algos.shaping.span_weights import SpanWeights
from forkgym.algos.shaping.stare import STARE
from forkgym.algos.shaping.steer import STEER
from forkgym.algos.shaping.supervised import CHORD, Distillation
from forkgym.algos.shaping.ulorl import UloRL
from forkgym.algos.shaping.unanimous import RLZVP, Miner
from forkgym.core.settings import Settings

PARTS: dict[str, dict[str, type[Settings]]] = {
    "growth": {
        "flat": Flat,
        "dynamic": DynamicSampling,
        "open": OpenForks,
        "search": SearchGrowth,
        "auto": AutoGrowth,
        "jump_start": JumpStart,
        "lte": LTEGrowth,
        "ampo": AMPOGrowth,
        "synplan": SynPlanGrowth,
        "nudge": NudgeGrowth,
        "rgr": RGRGrowth,
        "graft": GraftGrowth,
        "mintrl": MInTRLGrowth,
        "go_explore": GoExplore,
        "best_first": BestFirst,
        "soup": SOUP,
        "deepsearch_buffer": BufferedDeepSearch,
        "every_turn": EveryTurn,
        "tree": RandomForks,
        "treerl": TreeRLGrowth,
        "arpo": ARPOGrowth,
        "trace": TRACEGrowth,
        "murphy": MURPHYGrowth,
        "t2po": T2POGrowth,
        "r3l": R3LGrowth,
        "rose": ROSEGrowth,
        "fr3e": FR3EGrowth,
        "cure": CUREGrowth,
        "deepsearch": DeepSearchGrowth,
        # Probes.
        "mrt": MRTGrowth,
        "pppo": PPPOGrowth,
        # Supervision.
        "conditioned": RewardConditioned,
        "demonstrated": Demonstrated,
        "labelled": Labelled,
    },
    "credit": {
        "graph": Graph,
        "expectation": Expectation,
        "auto": AutoCredit,
        "lte": LTE,
        "ampo": AMPOCredit,
        "nudge": Nudge,
        "graft": Graft,
        "grpo": GRPO,
        "rloo": RLOO,
        "reinforce_pp": ReinforcePlusPlus,
        "passk": PassAtK,
        "gigpo": GiGPO,
        "spader": SPADER,
        "tempo": TEMPO,
        "seeupo": SeeUPO,
        "skillgate": SkillGate,
        "progress": Progress,
        "tree_grpo": TreeGRPO,
        "treerl": TreeRL,
        "murphy": MURPHY,
        "r3l": R3L,
        "rose": ROSE,
        "fr3e": FR3E,
        "deepsearch": DeepSearch,
        "dcpo": DCPOCredit,
        # Probes.
        "spae": SPAE,
        "mrt": MRT,
        "pppo": PPPO,
        "laser": LaSeR,
        # Critics.
        "gae": TokenGAE,
        "steppo": StepPO,
        "archer": ArCHer,
        "sweet_rl": SweetRL,
        # Supervision.
        "best": Best,
        "bfs_prover": BFSProver,
        "a_lol": ALoL,
        "imitate": Imitate,
        "none": NoCredit,
    },
    "loss": {
        "clipped": Clipped,
        "ampo": AMPO,
        "laser": LaSeRLoss,
        "nudge": NudgeLoss,
        "regression": Regression,
        "reinforce": Reinforce,
        "a_lol": ALoLLoss,
        "cispo": CISPO,
        "vespo": VESPO,
        "ctpo": CTPO,
        "cppo": CPPO,
        "dcpo": DCPOLoss,
        "sao": SAO,
        "rover": ROVER,
        "sspo": SSPO,
        "dhpo": DHPO,
        "copg": CoPG,
        "eksft": EKSFT,
        "preference": Preference,
        "divergence": Divergence,
        "dash": DASH,
        "direct_opd": DirectOPD,
    },
    "schedule": {"passes": Passes, "last_turn_first": LastTurnFirst},
    "curriculum": {
        "mixed": MixedOutcomes,
        "dots": DOTS,
        "hardest": Hardest,
        "semantic_entropy": SemanticEntropy,
        "re_schedule": ReSchedule,
        "composition": Composition,
    },
    "note": {
        "privileged": PrivilegedNote,
        "sibling": SiblingNote,
        "contrast": ContrastNote,
        "criteria": CriteriaNote,
    },
}
SHAPERS: dict[str, type[Settings]] = {
    "forking_tokens": ForkingTokens,
    "entropy_advantage": EntropyAdvantage,
    "archer_clip": ArcherClip,
    "stare": STARE,
    "lp_reg": LpReg,
    "miner": Miner,
    "rl_zvp": RLZVP,
    "aent": AEnt,
    "span_weights": SpanWeights,
    "steer": STEER,
    "ulorl": UloRL,
    "gepo": GEPO,
    "gtpo": GTPO,
    "rsi_s": RSI,
    "less": LESS,
    "perplexity": Perplexity,
    "position": Position,
    "rapo": RAPO,
    "critical_kl": CriticalKL,
    "step_scores": StepScores,
    "rlpr": RLPR,
    "overlong": Overlong,
    "frugal": Frugal,
    "count": Count,
    "rnd": RND,
    "e_values": EValues,
    "diver": DIVER,
    "cde": CDE,
    "distill": Distillation,
    "distilled_rl": DistilledRL,
    "rlrt": RLRT,
    "cripo": CriPO,
    "chord": CHORD,
}
NAMES = {cls: name for known in (*PARTS.values(), SHAPERS) for name, cls in known.items()}


def part_name(part: Any) -> str:
    """A part's name in a config file: its built-in name, or else `module:QualifiedName`."""
    maker = part if hasattr(part, "__qualname__") else type(part)
    return NAMES.get(maker) or f"{maker.__module__}:{maker.__qualname__}"
