"""Code that runs inside a vLLM server. This folder goes on its path, since forkgym is not there."""
