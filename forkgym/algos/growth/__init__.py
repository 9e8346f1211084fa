"""Growth rules, which decide where turns are sampled: from the start, or in forks.

A chain is an episode that is played from the start. A fork is an episode that goes on from the
middle of another.
"""
