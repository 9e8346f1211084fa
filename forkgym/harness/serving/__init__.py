"""`forkgym serve`: an environment over OpenEnv's WebSocket protocol. See docs/serving.md."""
