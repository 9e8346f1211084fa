"""The chat templates whose call syntax forkgym refuses, and the name that it gives each syntax."""

REFUSED = {"deepseek-v3.1": "DeepSeek", "gpt-oss": "Harmony"}
