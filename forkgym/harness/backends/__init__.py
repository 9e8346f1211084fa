"""Where the model runs: in this process, on vLLM servers, or behind a chat endpoint."""
