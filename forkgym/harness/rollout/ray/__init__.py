"""Episodes on Ray actors. They call vLLM themselves, and the run's own process directs them."""
