"""Run by torchrun: a training that sends weights as from a GPU. python on_ranks.py SETTINGS"""

import json
import sys

import forkgym
from tests.support import no_gpu
from tests.support.full_weights import imitate

if __name__ == "__main__":
    no_gpu.patch_sender()
    forkgym.train(**json.loads(sys.argv[1]), credit=imitate)
