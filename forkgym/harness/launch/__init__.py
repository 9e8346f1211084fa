"""`--gpus`: divide the cards between vLLM servers and learners, and run both."""
