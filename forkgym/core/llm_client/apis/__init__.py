"""The HTTP APIs of chat models, each as a translation from and to OpenAI's chat completions."""
