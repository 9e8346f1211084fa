"""Models, the packed learner and the built-in sampler. Its modules need the [train] extra."""
