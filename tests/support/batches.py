"""Small batches for worked examples of losses and shapers."""

import torch

from forkgym.core import TokenBatch


def batch(advantages, paths, **fields):
    zeros, ids = torch.zeros(len(paths)), torch.tensor(paths)
    usual = {"logprobs": zeros, "old": zeros, "sampled": zeros, "weights": zeros + 1}
    usual |= {"turn_ids": ids, "path_ids": ids, "group_ids": ids * 0}
    given = {k: torch.tensor(v) for k, v in {"advantages": advantages, **fields}.items()}
    return TokenBatch(**usual | given)
