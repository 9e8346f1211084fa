"""Model loading, the learner and the built-in sampler. These modules need the [train] extra."""

import os

# A pass on a CPU writes gigabytes of fresh memory, which Linux hands out faster in huge pages.
# torch reads this variable once, when it makes its first tensor, so it is set before any is made.
if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
