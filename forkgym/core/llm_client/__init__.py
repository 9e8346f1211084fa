"""The HTTP client for chat endpoints and vLLM servers, with its retries and costs."""
