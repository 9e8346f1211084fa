"""Run by torchrun, or alone: several trainings of the toy task. python on_ranks.py MODEL PLAN"""

import json
import sys

import forkgym
from tests import toy

if __name__ == "__main__":
    usual = toy.settings(sys.argv[1]) | {"validation": {"tasks": 0}, "concurrency": 1}
    for settings in json.loads(sys.argv[2]):
        forkgym.train(**usual | {"tasks_per_step": 2, "steps": 2} | settings)
